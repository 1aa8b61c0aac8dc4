"""The warp-specialised kernel's cost model: which tilings there are, and how long each takes.

Times are in nanoseconds, fitted to an H100 over 176 shapes. `benchmarks.gpu.shapes` checks them.
Nothing has been fitted for `tcgen05`, whose tensor cores are taken to be twice as fast.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gemmsmith.cuda.codegen.hopper.atoms import LINE_BYTES, Atom
from gemmsmith.cuda.codegen.hopper.config import SLAB_ROWS, Tiling
from gemmsmith.cuda.targets import Target
from gemmsmith.graph.operations import OPERATIONS
from gemmsmith.kernel.problem import Problem
from gemmsmith.kernel.views import View

SPLIT_COLUMNS = 64
"""A reduction takes so many of a row's columns at a time. Its splits are multiples of that."""

STAGGERED_STEPS = 8
"""Up to so many stages of K, the consumers of a run of tiles are staggered."""
_WORKING_REGISTERS = 56

_INSTRUCTIONS = {
    **dict.fromkeys(("accumulator", "constant"), 0),
    **{op: 10 for op, operation in OPERATIONS.items() if operation.cost == "transcendental"},
}

WIDEST = 256
MENU = [
    *(Tiling(128, columns, 2) for columns in (256, 128, 96, 64, 16)),
    *(Tiling(128, columns, 2, is_pingpong=True) for columns in (192, 160, 128)),
    *(Tiling(64, columns, 2, is_pingpong=True) for columns in (256, 128)),
    *(Tiling(64, columns, 1) for columns in (192, 128, 96, 64, 32, 16)),
    *(Tiling(192, columns, 3) for columns in (192, 96)),
]
PROMOTING_MENU = [
    *(tiling for tiling in MENU if not tiling.is_pingpong),
    *(Tiling(256, 128, 2), Tiling(128, 192, 2), Tiling(128, 32, 2)),
    *(Tiling(192, columns, 3) for columns in (64, 32, 16)),
    *(Tiling(256, columns, 4) for columns in (32, 16)),
]
"""Consumers that promote must all work at once, to keep the tensor cores busy."""
DEEP_MENU = [*MENU, Tiling(192, 144, 3), Tiling(128, 208, 2)]
"""These fit a few more widths into one wave. Their narrow subtiles need a long K to hide behind."""
_DEEP_STEPS, _NARROW = 32, 1024
UNFOLDING_MENU = [*MENU, *(Tiling(256, columns, 2) for columns in (128, 96, 64, 32, 16))]
"""Patches take TMA longest, so a convolution with few outputs wants few lines of its filter."""
CLUSTERS = [(1, 1), (2, 1), (1, 2)]
TCGEN05_MENU = [
    Tiling(128, columns, 2, cluster=cluster, is_paired=is_paired)
    for columns in (256, 192, 128, 64, 32, 16)
    for is_paired, clusters in ((False, CLUSTERS), (True, [(2, 1), (2, 2)]))
    for cluster in clusters
]

_LAUNCH, _CLUSTER_LAUNCH, _FIRST_LINE = 4090, 390, 3.8
_MERGE_LAUNCH, _MERGE_BYTES_PER_NS = 1520, 2060
_MEMORY_BYTES_PER_NS = 3110
_REREAD_MISSES = 0.07
"""The share of an operand that has left L2 when another tile wants it."""

# What bounds a stage: the tensor cores, for each element; `wgmma` reading a line of shared memory;
# TMA loading a line, or taking one from another block; and the round trip through the barriers.
_SUM, _READ_LINE, _LOAD_LINE, _RECEIVE_LINE, _LEAST_STAGE = 0.0165, 0.63, 0.9, 1.32, 88
_STRADDLING, _SHORT_LINE = 2.13, 1.3
_CROWDED_LINE, _CROWDED_BYTE = 0.227, 0.0027
"""What a line loaded and a byte of the epilogue add when all multiprocessors compete for L2."""

# The epilogue: its start; for each element an instruction and a scattered access; and each slab's
# exchanges within a cluster.
_EPILOGUE, _INSTRUCTION, _SCATTERED, _EXCHANGE = 144, 0.0044, 0.128, 914
_SCATTERED_LOAD = 4
"""In scattered stores. A warp has registers for few such loads, and waits for memory each time."""
_LONE_WARPGROUP = 1.51
"""One warpgroup cannot hide the latency of its own instructions."""

# Checked on a few shapes only: the wait at the end of a period, promoting one column of a slab,
# decoding a slab's stage, and what each consumer adds to that by competing to issue.
_PERIOD, _PROMOTE_COLUMN, _DECODE, _DECODE_BESIDE = 50, 0.45, 130, 75
_FIRST_SCALES = 700
"""A tile's first scales are not loaded ahead, and a decoded weight's come from memory."""
_RAGGED_COLUMNS = 1.04
"""Such a result is stored value by value, since a group may start at any address."""
_DECODING_REGISTERS, _PIECES_REGISTERS = 56, 32


class Workload(NamedTuple):
    """All that the model knows of a problem. Each pass has so many Bs, and so many stages of K.

    The rest is for each element of the result. A tile's columns are a multiple of `unit`.
    """

    matrices: int
    rows: int
    columns: int
    passes: tuple[tuple[int, int], ...]
    instructions: float = 1
    epilogue_bytes: float = 2
    scattered: int = 0
    unit: int = 64
    holds_whole_rows: bool = False
    is_split: bool = False  # or ragged: its tiles differ in their number of stages
    straddles: bool = False  # an operand's lines each lie across two lines of L2
    reduces_columns: bool = False
    run_columns: int | None = None  # in a split of the rows' reductions
    state_registers: int = 0  # for each slab
    is_one_block: bool = False  # no cluster can share its rows
    periods: int = 0  # in a stage, if it promotes
    a_bytes: int = LINE_BYTES  # of each row in a stage
    b_bytes: int = LINE_BYTES
    splits: bool = False  # a stage is six products of half the depth
    scale_columns: int = 0  # how many share a scale that changes along K, if there is one
    ragged: str | None = None  # the axis whose size is only the groups' mean
    has_scales: bool = False  # which the tensor cores apply
    sums_passes: bool = False  # into one plane of accumulators
    patch_lines: tuple[int, int] = (0, 0)  # what TMA unfolds for a row of A, and a column of B
    overlaps: tuple[int, int] = (1, 1)  # how many of their patches share a value in memory

    def multiplied_by(self, atom: Atom) -> Workload:
        return self._replace(
            periods=atom.period and atom.depth // atom.period,
            a_bytes=atom.depth * atom.codes.bits // 8 if atom.codes else LINE_BYTES,
            b_bytes=atom.depth * atom.b.itemsize if atom.codes else LINE_BYTES,
            splits=atom.splits,
            has_scales=bool(atom.scales),
            unit=max(self.unit, 16 * (atom.is_integer or atom.splits)),
        )

    @classmethod
    def of(cls, problem: Problem, passes: tuple[tuple[int, int], ...]) -> Workload:
        ops = [step.op for step in problem.epilogue.instructions]
        work = sum(_INSTRUCTIONS.get(op, 1) for op in ops)
        wide = [sweep for sweep in problem.epilogue.sweeps if sweep.width is None]
        loaded = {number for sweep in wide for number in sweep.views("load")}
        used = {number for sweep in wide for number in sweep.views("load", "store", "total")}
        views = ((number, view) for number, view in enumerate(problem.views) if number in used)
        matrices = {number: x for number, x in views if _is_matrix(x)}
        scattered = (number for number, x in matrices.items() if x.column_stride != x.itemsize)
        return cls(
            *(problem.matrices, problem.rows, problem.columns, passes),
            instructions=work + 3 * len(problem.epilogue.reductions),
            epilogue_bytes=sum(view.itemsize for view in matrices.values()),
            scattered=sum(_SCATTERED_LOAD if number in loaded else 1 for number in scattered),
            holds_whole_rows=problem.splits.columns is None,
            sums_passes=problem.sums_terms,
            reduces_columns=bool(problem.column_states),
            run_columns=problem.splits.columns if problem.epilogue.reductions else None,
            is_one_block=any(x.targets for x in problem.epilogue.reductions),
        )

    @property
    def planes(self) -> int:
        return 1 if self.sums_passes else sum(bs for bs, _ in self.passes)


def _is_matrix(view: View) -> bool:
    """Whether it changes along both axes, by its strides or by its indices."""
    parts = [view, view.indices or view]
    return any(x.row_stride for x in parts) and any(x.column_stride for x in parts)


def widest(planes: int, has_scales: bool = False) -> int:
    """The most columns of a tile that has so many planes of accumulators.

    In tensor memory, block scales take the room of half of them.
    """
    return WIDEST >> ((planes - 1).bit_length() + has_scales)


def tilings(work: Workload, target: Target) -> Iterator[Tiling]:
    offered = _for_tcgen05(work) if target.architecture.has_tcgen05 else _for_wgmma(work)
    return (tiling for tiling in offered if room_for(work, tiling, target))


def room_for(work: Workload, tiling: Tiling, target: Target) -> int:
    """How many of its clusters run at once. Those that may be split fill any gaps."""
    least = least_cluster(work, tiling, target)
    return target.room_for(least) * least // tiling.cluster_size


def least_cluster(work: Workload, tiling: Tiling, target: Target) -> int:
    """The size of the clusters that the device may start in place of its own."""
    may_split = target.architecture.has_tcgen05 and not work.holds_whole_rows
    return tiling.blocks if may_split else tiling.cluster_size


def _for_tcgen05(work: Workload) -> Iterator[Tiling]:
    """The ISA allows widths in steps of 8, but CUTLASS keeps to 16 with so many rows."""
    for tiling in TCGEN05_MENU:
        columns = tiling.columns * widest(work.planes, work.has_scales) // WIDEST
        found = tiling._replace(columns=columns)
        if not columns or columns % (math.lcm(work.unit, 16) * tiling.blocks):
            continue
        if work.run_columns and (tiling.cluster[1] > 1 or not _suits_runs(work, found)):
            continue
        if work.run_columns and work.reduces_columns and columns == WIDEST:  # it would spill
            continue
        if not work.holds_whole_rows:
            yield found
        elif tiling.cluster_size == 1 and not (work.is_one_block and columns < work.columns):
            yield found._replace(cluster=(1, -(-work.columns // columns)))


def _for_wgmma(work: Workload) -> Iterator[Tiling]:
    is_deep = len(work.passes) == work.planes == 1 and work.passes[0][1] >= _DEEP_STEPS
    is_narrow = work.columns <= _NARROW and work.epilogue_bytes <= 2 and not work.is_split
    menu = UNFOLDING_MENU if work.patch_lines[0] else DEEP_MENU if is_deep and is_narrow else MENU
    for tiling in PROMOTING_MENU if work.periods else menu:
        columns = tiling.columns * widest(work.planes) // WIDEST
        if not columns or columns % work.unit or (tiling.is_pingpong and work.is_split):
            continue
        if work.periods and not _has_room_to_promote(work, tiling, columns):
            continue
        keeps_states = work.holds_whole_rows or work.reduces_columns
        if keeps_states and tiling.slabs * tiling.columns > WIDEST:  # it would spill
            continue
        if work.run_columns and not _suits_runs(work, tiling._replace(columns=columns)):
            continue
        if work.holds_whole_rows and work.is_one_block and columns < work.columns:
            continue
        # Blocks that share a group's rows each wait for the other's weights to come from memory.
        clusters = [
            x for x in CLUSTERS if x[1] == 1 or not (work.run_columns or work.ragged == "rows")
        ]
        for cluster in [(1, -(-work.columns // columns))] if work.holds_whole_rows else clusters:
            yield tiling._replace(columns=columns, cluster=cluster)


def _has_room_to_promote(work: Workload, tiling: Tiling, columns: int) -> bool:
    registers = (work.planes * tiling.slabs + 1) * columns // 2
    if work.scale_columns % columns:  # each column has this stage's scale, the next, and an address
        registers += 5 * columns // 4
    if tiling.consumers > 3 and (work.b_bytes == LINE_BYTES or work.run_columns):
        return False  # only decoding gains from so many
    if work.splits:
        registers += _PIECES_REGISTERS
        if tiling.consumers > 2 or tiling.slabs > 1:  # no registers would be left for the splitters
            return False
    if work.b_bytes > LINE_BYTES:
        registers += (_DECODING_REGISTERS + 12 * work.periods) * tiling.slabs
    return registers <= {3: 120, 4: 100}.get(tiling.consumers, 192)


def _suits_runs(work: Workload, tiling: Tiling) -> bool:
    """Its tiles must fill a run, and leave room for the states. The narrowest always serve."""
    length = min(work.run_columns or 0, work.columns)
    if length < work.columns and length % tiling.columns:
        return False
    if tiling.is_pingpong and length > tiling.columns:  # the other consumer has other states
        return False
    taken = tiling.slabs * (work.planes * tiling.columns // 2 + work.state_registers)
    taken += tiling.columns // 2 * bool(work.periods) + _WORKING_REGISTERS
    return tiling.columns == SPLIT_COLUMNS or taken <= (240 if tiling.consumers < 3 else 160)


def is_staggered(work: Workload, tiling: Tiling, target: Target) -> bool:
    steps = sum(steps for _, steps in work.passes)
    is_short = steps <= STAGGERED_STEPS and target.architecture.has_wgmma
    return bool(work.run_columns) and tiling.sharing == 2 and is_short and not work.periods


def seconds(work: Workload, tiling: Tiling, target: Target) -> float:
    (down, across), size = tiling.cluster, tiling.cluster_size
    tall = _tiles(work.rows, tiling.rows * down, work.ragged == "rows")
    wide = _tiles(work.columns, tiling.columns * across, work.ragged == "columns")
    each = -(-min(work.run_columns or 1, work.columns) // tiling.columns)
    runs = math.ceil(work.matrices * tall * (-(-wide // each) if each > 1 else wide))
    waves = -(-runs // room_for(work, tiling, target))
    crowding = -(-runs // waves) * size / target.room_for(1)
    waves *= each

    in_memory = target.architecture.has_tcgen05
    multiplying = sum(n * _stage(work, tiling, bs, crowding, in_memory) for bs, n in work.passes)
    multiplying += _CROWDED_BYTE * tiling.rows * tiling.columns * work.epilogue_bytes * crowding
    finishing = _epilogue(work, tiling) + _FIRST_SCALES * (work.b_bytes > LINE_BYTES)
    if in_memory:
        computing = waves * max(multiplying, finishing) + min(multiplying, finishing)
    elif tiling.is_pingpong:
        computing = max(waves * multiplying + finishing, -(-waves // 2) * (multiplying + finishing))
    elif is_staggered(work, tiling, target):
        computing = waves * max(multiplying, multiplying / 2 + finishing) + finishing
    else:
        computing = waves * (multiplying + finishing)

    a = work.rows * (1 + _REREAD_MISSES * min(wide - 1, 3)) / work.overlaps[0]
    b = work.columns * (1 + _REREAD_MISSES * min(tall - 1, 3)) / work.overlaps[1]
    nbytes = sum((a * work.a_bytes + bs * b * work.b_bytes) * steps for bs, steps in work.passes)
    nbytes += work.rows * work.columns * work.epilogue_bytes
    streaming = work.matrices * nbytes / _MEMORY_BYTES_PER_NS
    streaming *= _RAGGED_COLUMNS if work.ragged == "columns" else 1

    first_lines = sum(_lines(work, tiling, work.passes[0][0]))
    start = _LAUNCH + _CLUSTER_LAUNCH * (size > 1) + _FIRST_LINE * first_lines
    return 1e-9 * (start + _overlapped([computing, streaming], sharpness=3.65))


def in_whole_tiles(size: int) -> int:
    """Every wide tile is a multiple of 32, so sizes that round alike can share an estimate."""
    return size if size <= SLAB_ROWS else -(-size // 32) * 32


def merge_seconds(partial_sums: int) -> float:
    """Of the kernel that adds up the slices of a split K."""
    return 1e-9 * (_MERGE_LAUNCH + 4 * partial_sums / _MERGE_BYTES_PER_NS)


def _tiles(length: int, size: int, is_ragged: bool) -> float:
    """On average, a ragged group's last tile is half empty."""
    return max(length / size + 0.5, 1) if is_ragged else -(-length // size)


def _lines(work: Workload, tiling: Tiling, bs: int) -> tuple[int, int]:
    """Of A and of the Bs, in a stage."""
    return min(tiling.rows, work.rows), min(
        tiling.columns, work.columns
    ) * bs * work.b_bytes // LINE_BYTES


def _stage(work: Workload, tiling: Tiling, bs: int, crowding: float, in_memory: bool) -> float:
    """With accumulators `in_memory`, one instruction takes all the rows, so it reads B once."""
    (a, b), (down, across), width = _lines(work, tiling, bs), tiling.cluster, bs * tiling.columns
    width *= 3 if work.splits else work.b_bytes // LINE_BYTES
    own, rows = a / across + b / down, tiling.rows if in_memory else SLAB_ROWS
    requests = own * (_STRADDLING if work.straddles else 1)
    for lines, count in zip((a / across, b / down), work.patch_lines, strict=True):
        requests += lines * max(count - 1, 0) * _SHORT_LINE
    bounds = [
        _SUM * tiling.rows * width / (1 + in_memory),
        _READ_LINE * (tiling.rows // rows) * (rows + width // tiling.blocks),
        _LOAD_LINE * requests + _RECEIVE_LINE * (a + b / tiling.blocks - own),
        _promoting(work, tiling, width) if work.periods else _LEAST_STAGE,
    ]
    return _overlapped(bounds, sharpness=9.4) + _CROWDED_LINE * crowding * requests


def _promoting(work: Workload, tiling: Tiling, width: int) -> float:
    """One consumer's stage, in which nothing overlaps."""
    periods = (work.periods + work.splits) * (_PERIOD + _PROMOTE_COLUMN * tiling.columns)
    decodes = work.b_bytes > LINE_BYTES or work.splits
    decoding = decodes * (_DECODE + _DECODE_BESIDE * tiling.consumers)
    return _LEAST_STAGE + tiling.slabs * (_SUM * SLAB_ROWS * width + periods + decoding)


def _epilogue(work: Workload, tiling: Tiling) -> float:
    each = _INSTRUCTION * (work.instructions + 1)
    each += _SCATTERED * work.scattered * min(1, work.columns / tiling.columns)
    each *= _LONE_WARPGROUP if tiling.sharing == 1 else 1
    exchanges = _EXCHANGE * tiling.slabs * work.holds_whole_rows
    return _EPILOGUE + tiling.rows * tiling.columns * each + exchanges


def _overlapped(times: Sequence[float], sharpness: float) -> float:
    """The longest, and somewhat more where others come close."""
    return math.pow(sum(time**sharpness for time in times), 1 / sharpness)
