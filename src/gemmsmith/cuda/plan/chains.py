"""Plans a chain's kernel: which chains it takes, the keys of a step, and its shared memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import TypeGuard

from gemmsmith.cuda.codegen.chains.config import (
    LONGEST,
    CellOrder,
    ChainConfig,
    ChainStorage,
    KeyTiling,
    Reach,
    StagedMatrix,
    subtile_columns,
)
from gemmsmith.cuda.codegen.hopper.config import (
    ITEMSIZE,
    SLAB_ROWS,
    WARP_ROWS,
    FastDivmod,
    Mapped,
)
from gemmsmith.cuda.codegen.warps import WARP
from gemmsmith.cuda.launches import SHARED_BYTES, AnyMap
from gemmsmith.cuda.plan import ampere, middles, streams
from gemmsmith.cuda.plan.kernels import ALIGNED, Buffers, KernelPlan, Scratch
from gemmsmith.cuda.plan.streams import Links, padded
from gemmsmith.cuda.plan.tensor_maps import Lines
from gemmsmith.cuda.targets import Target
from gemmsmith.graph import tapes
from gemmsmith.graph.dtypes import FLOAT32
from gemmsmith.kernel.chains import ChainProblem, ChainSizes, ChainTiling, Stage
from gemmsmith.kernel.parameters import Runtime
from gemmsmith.kernel.problem import Problem, ReductionSplits
from gemmsmith.kernel.program import Program
from gemmsmith.kernel.views import View

_STEPS = _LONG, _, _SHORT = 128, 64, 32
"""The keys that a step may take. With fewer than 128, the first products wait for shared memory."""

_WIDEST = 256
"""The greatest depth, and the most columns that the second products may have in all."""

_TILE_REGISTERS = {1: 200, 2: 200, 4: 84}
"""For so many consumers, those of each for its accumulators, its weights and the middle's loads."""

_TALL, _NARROW = 4 * SLAB_ROWS, 64
_TALL_TIME = 1.7
"""Narrow products leave two consumers waiting for their middles. Four do a cell of twice the
height in so many times as long."""

_FEW_SPLITS = 16
"""Up to so many, each number of splits is merged by a kernel of its own."""

_WORTH_REPEATING = 1 << 26
"""A middle of so many elements takes about 50 us, of which a mask may save half."""

_MOST_CROSSED = 1 << 26
"""A kernel that reduces along the rows keeps a state for every 16 of them in each column."""

_MOST_STAGES = 4
_SECTION_BYTES = 16 << 20
"""The keys of the matrices that are in flight together stay in L2 if they take so much."""

_CELL_STEPS, _MERGE_STEPS, _STORED_ROWS = 2, 6, 12
"""Estimates in long steps: a cell's start and end, and a merge. One stores so many partial rows."""


def chain_tiling(sizes: ChainSizes, target: Target, ignores_batch: bool) -> ChainTiling | None:
    """None if the kernel cannot take it. If it `ignores_batch`, other rows change no row's bits."""
    *batch, rows, keys = sizes.shape
    height = SLAB_ROWS * (1 + (rows > SLAB_ROWS))
    cells = math.prod(batch) * -(-rows // height)
    if not (
        target.architecture.has_wgmma
        and sizes.dtype == FLOAT32
        and sizes.depths
        and not sizes.has_distances
        and {x.name for x in sizes.operands} in ({"float16"}, {"bfloat16"})
        and min(*sizes.shape, *sizes.depths, *sizes.widths) > 0
        and max(*sizes.depths, sum(map(padded, sizes.widths))) <= _WIDEST
        and max(keys, rows, cells) < LONGEST // 2
    ):
        return None
    tiling = partial(ChainTiling, worth_repeating=_WORTH_REPEATING, most_crossed=_MOST_CROSSED)
    if ignores_batch:
        return tiling(2 * SLAB_ROWS, _SHORT)
    blocks = target.room_for(1)
    if not (split_keys := tapes.derived(_split_keys, cells, min(rows, height), keys, blocks)):
        if _is_narrow(sizes):
            shape = math.prod(batch), rows, sizes.is_masked, blocks
            height = _TALL if tapes.decided(_prefers_tall, *shape) else height
        return tiling(height, _SHORT)
    # Idle blocks take empty splits, so that a growing cache keeps its merging kernel.
    least = min(blocks // cells, _FEW_SPLITS) if rows < SLAB_ROWS else 0
    splits = tapes.derived(max, -(-keys // split_keys), least)
    return tiling(height, _SHORT, split_keys, splits=splits)


def _is_narrow(sizes: ChainSizes) -> bool:
    """Whether four consumers would have registers enough."""
    extents = *sizes.depths, *sizes.widths
    return len(extents) == 2 and max(extents) <= _NARROW and not sizes.reads_matrix


def _prefers_tall(matrices: int, rows: int, is_masked: bool, blocks: int) -> bool:
    """Under a causal mask, a cell also visits half its own height of keys for nothing."""

    def waves(height: int) -> float:
        return -(-matrices * -(-rows // height) // blocks) * (1 + is_masked * height / rows)

    return _TALL_TIME * waves(_TALL) < waves(_TALL // 2)


def _split_keys(cells: int, rows: int, keys: int, blocks: int) -> int:
    """Few cells share out their keys, so that every multiprocessor has some to read."""
    steps = -(-keys // _LONG)

    def time(splits: int) -> int:
        each = -(-steps // splits) + _CELL_STEPS + (splits > 1) * (rows // _STORED_ROWS)
        return -(-cells * splits // blocks) * each + (splits > 1) * _MERGE_STEPS

    best = min((min(max(waves * blocks // cells, 1), steps) for waves in (0, 1, 2, 4)), key=time)
    return -(-steps // best) * _LONG if best > 1 else 0


class Planner:
    """Operands that TMA cannot take are first copied, by kernels of their own."""

    def __init__(self, problem: ChainProblem, target: Target, buffers: Buffers) -> None:
        self._target, self._buffers = target, buffers
        problem, self._copies = streams.make_loadable(problem, buffers)
        self._problem = middles.prepared(problem)
        self._middle_reaches = tuple(self._reaches(self._problem.middle, problem.shape))
        self._down = -(-problem.rows // problem.tile_rows)
        self._cells = problem.matrices * self._down
        self._tickets: int | None = None
        if problem.ranges and self._cells > target.room_for(1):
            self._tickets = buffers.add(Scratch(8, is_zeroed=True))

    def plan(self) -> list[KernelPlan]:
        architecture = self._target.architecture
        copies = [ampere.plan(copy, architecture, self._buffers, False) for copy in self._copies]
        return [*copies, next(filter(None, map(self._kernel, self.tilings())))]

    def tilings(self) -> list[KeyTiling]:
        """Those that the registers allow, the most promising first. The last always fits."""
        *options, last = (
            KeyTiling(self._problem.tile_rows // SLAB_ROWS, keys, overlaps)
            for keys in _STEPS
            for overlaps in (True, False)
            if keys == _SHORT or 2 * self._problem.keys > keys
        )
        return [*(x for x in options if self._registers(x) <= _TILE_REGISTERS[x.consumers]), last]

    def _kernel(self, tiling: KeyTiling) -> KernelPlan | None:
        """None if shared memory is too small for it."""
        problem, maps = self._problem, list[AnyMap]()
        links = streams.linked(problem, tiling.keys, self._buffers, maps)
        matrix = self._staged_matrix(tiling, maps)
        if (shared := _shared(tiling, links, matrix)) is None:
            return None
        widths = [*(second.width for second in problem.seconds), 1]
        reaches = tuple(
            tuple(self._reaches(stage, (*problem.shape[:-1], width), maps))
            for stage, width in zip(problem.epilogues, widths, strict=True)
        )
        room = self._target.room_for(1)
        blocks = min(self._cells, room)
        config = ChainConfig(
            *(self._target.architecture, problem.for_any_size(), tiling, *links),
            order=self._order(links),
            shared=shared,
            matrix=matrix,
            middle_reaches=self._middle_reaches,
            epilogue_reaches=reaches,
            # A step of decoding gains nothing from it, and would change kernels as its keys grow.
            has_whole_tiles=problem.rows >= SLAB_ROWS and problem.keys % tiling.keys == 0,
            overlaps_next=Runtime(4 * blocks > 3 * room),
        )
        family = f"chain of {links.firsts[0].product.atom.opcode(tiling.keys)}"
        return KernelPlan(config, family, blocks, tiling.threads, shared.nbytes, maps=tuple(maps))

    def _staged_matrix(self, tiling: KeyTiling, maps: list[AnyMap]) -> StagedMatrix | None:
        """The first matrix that every step reads and TMA can take."""
        problem = self._problem
        for number in (x.detail for x in problem.whole.instructions if x.op == "load"):
            view = problem.whole.operands[number]
            if tiling.keys == _SHORT or not _is_matrix(view) or view.itemsize > 4 or view.scales:
                continue
            if (lines := Lines(view, problem.shape)).fit_tma(self._buffers):
                matrix = StagedMatrix(number, Mapped(0, ()), view.format, tiling.keys)
                return matrix._replace(array=lines.mapped((matrix.line_length, WARP_ROWS), maps))
        return None

    def _registers(self, tiling: KeyTiling) -> int:
        problem, slab, staged = self._problem, tiling.keys // 2, self._staged_matrix(tiling, [])
        count = sum(padded(second.width) for second in problem.seconds) // 2
        count += max(len(problem.firsts), problem.tiles) * slab
        count += problem.tiles * slab // 2 * tiling.overlaps
        for number, view in enumerate(problem.middle.operands):
            if _is_matrix(view) and not (staged and staged.number == number):
                is_vector = self._middle_reaches[number] == "vectors"
                pair = -(-view.itemsize // 2) if is_vector else 2 * -(-view.itemsize // 4)
                count += pair * slab // 2 + 16 * bool(problem.keys % tiling.keys)
            elif isinstance(view, View) and view.column_stride and not view.row_stride:
                count += -(-view.itemsize // 4) * tiling.keys // WARP
        return count

    def _reaches(
        self, stage: Stage, shape: tuple[int, ...], maps: list[AnyMap] | None = None
    ) -> Iterator[Reach]:
        """With `maps`, one matrix of 16-bit values may be stored by TMA."""
        sized = Problem(shape, FLOAT32, (), (), Program(()), (), ReductionSplits())
        stored = {step.detail for step in stage.instructions if step.op == "store"}
        for number, view in enumerate(stage.operands):
            if not isinstance(view, View):
                yield None
                continue
            # TMA writes whole groups of 16 bytes, even at the end of a line.
            is_even = view.itemsize == ITEMSIZE and not shape[-1] * ITEMSIZE % ALIGNED
            lines = Lines(view, shape)
            if maps is not None and number in stored and is_even and lines.fit_tma(self._buffers):
                yield lines.mapped((subtile_columns(padded(shape[-1])), WARP_ROWS), maps)
                maps = None
            else:
                yield self._buffers.direct_access(view, sized, lanes=2)

    def _order(self, links: Links) -> CellOrder:
        problem, height = self._problem, 1
        if problem.ranges:
            lengths = (x.operand.depth if x.is_early else x.operand.size for x in links.streams)
            most = max(_SECTION_BYTES // (ITEMSIZE * sum(lengths) * problem.keys), 1)
            height = -(-problem.matrices // -(-problem.matrices // most))
        return CellOrder(
            Runtime(self._cells),
            Runtime(self._down),
            tuple(map(FastDivmod.of, problem.shape[1:-2])),
            section=FastDivmod.of(height * self._down),
            height=FastDivmod.of(height),
            last_height=FastDivmod.of(problem.matrices % height or height),
            whole_sections=Runtime(problem.matrices // height),
            tickets=self._tickets,
        )


def _is_matrix(operand: object) -> TypeGuard[View]:
    """Whether it is in memory, and changes along both the rows and the keys."""
    return isinstance(operand, View) and all(operand.strides[-2:]) and not operand.is_ruler


def _shared(tiling: KeyTiling, links: Links, matrix: StagedMatrix | None) -> ChainStorage | None:
    """The least that keeps the loads ahead, then a second subtile, and then more stages."""
    seconds = {link.stream for link in links.seconds}

    def least(number: int, is_early: bool) -> int:
        if tiling.overlaps:
            return 2 + (is_early and number in seconds)
        return 2 if is_early or tiling.keys > _SHORT else 1

    rings = [(x.operand.nbytes, least(i, x.is_early)) for i, x in enumerate(links.streams)]
    rings.append((tiling.consumers * sum(link.product.a.nbytes for link in links.firsts), 1))
    subtile = WARP_ROWS * ITEMSIZE * max(subtile_columns(x.product.columns) for x in links.seconds)
    matrix_bytes = matrix.nbytes if matrix else 0
    plan = ChainStorage(tuple(rings), 4 * tiling.consumers, 1, subtile, matrix_bytes)
    if plan.nbytes > SHARED_BYTES:
        return None
    if (larger := plan._replace(subtiles=2)).nbytes <= SHARED_BYTES:
        plan = larger
    for most in range(3, _MOST_STAGES + 1):
        for number, (nbytes, stages) in enumerate(plan.rings):
            is_wanted = stages < (most if number < len(links.streams) else 2)
            grown = *plan.rings[:number], (nbytes, stages + 1), *plan.rings[number + 1 :]
            if is_wanted and (larger := plan._replace(rings=grown)).nbytes <= SHARED_BYTES:
                plan = larger
    return plan
