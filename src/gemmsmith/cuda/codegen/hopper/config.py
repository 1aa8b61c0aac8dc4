"""The records from which a warp-specialised kernel is generated."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple

from gemmsmith.cuda.codegen.accessors import Access
from gemmsmith.cuda.codegen.fragments import WarpTile
from gemmsmith.cuda.codegen.hopper.atoms import LINE_BYTES, Atom
from gemmsmith.cuda.codegen.warps import WARP
from gemmsmith.cuda.targets import Architecture
from gemmsmith.kernel.parameters import Runtime
from gemmsmith.kernel.problem import Problem
from gemmsmith.kernel.views import View

WARPGROUP = 4 * WARP
SLAB_ROWS = 64
"""A slab is the rows of one `wgmma`. Each warp of a warpgroup holds `WARP_ROWS` of them."""
WARP_ROWS = 16
ITEMSIZE = 2
"""Of the matrices that an epilogue stages in shared memory."""
BARRIER_BYTES = 8
SPLITTERS = 3
"""The warps that split float32 into pieces: all of the producer's warpgroup but the first."""
GATHERERS = 3
"""The same warps, when they copy rows that an index chooses."""
SCALE_WORD_BYTES = 4 * 128
"""For `tcgen05`: a word of four block scales for each of a tile's lines."""
MESSAGE_BYTES = 128
"""A warp's partial reductions, as it sends them to another block: 64 bits for each row."""


class Tiling(NamedTuple):
    """How the result is shared out. No choice of these changes a product's bits.

    Consumer warpgroups split each tile's rows, or with `is_pingpong` take whole tiles in turn, so
    that one multiplies while the other runs its epilogue. A `cluster` of blocks takes so many
    neighbouring tiles, down and across, and multicasts what they share.

    If it `is_paired`, which needs `tcgen05`, each two blocks of a column multiply their tiles as
    one, and each stages half of B.
    """

    rows: int
    columns: int
    consumers: int
    is_pingpong: bool = False
    cluster: tuple[int, int] = (1, 1)
    is_paired: bool = False

    @property
    def blocks(self) -> int:
        """How many multiply as one."""
        return 1 + self.is_paired

    @property
    def schedule(self) -> str:
        if self.is_paired:
            return "pairs of blocks"
        if self.is_pingpong:
            return "ping-pong"
        return "cooperative" if self.consumers > 1 else "one consumer"

    @property
    def sharing(self) -> int:
        """How many warpgroups work on one tile."""
        return 1 if self.is_pingpong else self.consumers

    @property
    def slabs(self) -> int:
        """How many slabs one warpgroup holds."""
        return self.rows // (SLAB_ROWS * self.sharing)

    @property
    def threads(self) -> int:
        return (1 + self.consumers) * WARPGROUP

    @property
    def cluster_size(self) -> int:
        return math.prod(self.cluster)

    @property
    def subtile_columns(self) -> int:
        """The epilogue stages a warp's rows in shared memory, in subtiles this wide."""
        return math.gcd(self.columns, LINE_BYTES // ITEMSIZE)

    @property
    def subtile_bytes(self) -> int:
        return WARP_ROWS * self.subtile_columns * ITEMSIZE


class Mapped(NamedTuple):
    """An array behind one of the kernel's tensor maps.

    The plane of a matrix is the sum of its batch coordinates, each times its step.

    If groups cut its `lines`, TMA may have to stop at a group's `edge`, which no map knows. Such a
    map has a plane for each line. For loads, plane p starts at line p. A store cannot begin before
    its plane, so there plane p ends at line p, and the map starts before the array. A load from
    such a map would fault: it touches the map's first address for whatever is out of bounds.
    """

    map: int
    plane_steps: tuple[int, ...]
    edge: Literal["start", "end"] | None = None
    lines: int = 0


class FastDivmod(NamedTuple):
    """To divide a number below 2^31 by `value`, multiply it and shift it."""

    value: int
    multiplier: int
    shift: int

    @classmethod
    def of(cls, value: int) -> FastDivmod:
        shift = 31 + (value - 1).bit_length()
        return cls(Runtime(value), Runtime(-(-(1 << shift) // value)), Runtime(shift))


class UnfoldedAxis(NamedTuple):
    outputs: FastDivmod
    taps: FastDivmod
    stride: int
    dilation: int
    before: int


class Unfolded(NamedTuple):
    """How a convolution's patches lie in an image. Its `axes` go from the innermost out.

    One axis of the batch may count groups of so many `channels`.
    """

    channels: FastDivmod
    axes: tuple[UnfoldedAxis, ...]
    group_axis: int | None


class Gathered(NamedTuple):
    """An operand that needs no map. Its rows are chosen by indices, and are `depth` long."""

    view: View
    depth: int


class StagedOperand(NamedTuple):
    """A stage has `size` of the `extent` rows of A, or columns of B. So many `sharers` need it.

    Each has `depth` elements along K, as TMA counts them: if it `has_pairs`, those are bytes of
    two codes, or complex numbers. If it `is_along_k`, each is a line, and K may take several boxes.
    Otherwise each step of K is a line, in boxes side by side. Several blocks may load a share of
    each box's lines.

    TMA takes three times as long over a line beyond the edge, so those are left as they were: no
    result that they reach is used. Along K, the next map has a box for the last lines.
    """

    array: Mapped
    size: int
    extent: int
    is_along_k: bool
    sharers: int
    depth: int
    itemsize: int
    has_pairs: bool = False
    unfolded: Unfolded | None = None
    longest_line: int = LINE_BYTES
    is_ragged: bool = False  # a tile starts anywhere, and also loads what follows its group
    gathered: Gathered | None = None

    @property
    def piece(self) -> StagedOperand:
        """One bfloat16 piece of a float32 operand. Its lines run the same way."""
        depth = self.depth << self.has_pairs
        return self._replace(depth=depth, itemsize=2, has_pairs=False, longest_line=LINE_BYTES // 2)

    @property
    def row_bytes(self) -> int:
        return self.depth * self.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.row_bytes

    @property
    def line_length(self) -> int:
        return math.gcd(
            self.depth if self.is_along_k else self.size, self.longest_line // self.itemsize
        )

    @property
    def line_bytes(self) -> int:
        return self.line_length * self.itemsize

    @property
    def lines(self) -> int:
        return self.size if self.is_along_k else self.depth

    @property
    def row_step(self) -> int:
        """The bytes from a slab to the next, for each of its rows."""
        return self.line_bytes if self.is_along_k else self.row_bytes

    @property
    def boxes(self) -> int:
        return self.nbytes // (self.lines * self.line_bytes)

    @property
    def shares(self) -> int:
        """A share is a whole number of the swizzle's groups of 8 lines."""
        return math.gcd(self.lines // 8, 1 << (self.sharers.bit_length() - 1))

    @property
    def box(self) -> tuple[int, int]:
        return self.line_length, self.lines // self.shares


class Pass(NamedTuple):
    """One run over K, for the terms that share an A. Their Bs lie side by side, and act as one.

    All of K is so many `steps` of one stage each.
    """

    atom: Atom
    a: StagedOperand
    bs: tuple[StagedOperand, ...]
    planes: tuple[int, ...]
    steps: int
    is_swapped: bool = False  # in a stage, A follows the only B

    def swapped(self) -> Pass:
        """The same stages, as B'A'."""
        return self._replace(a=self.bs[0], bs=(self.a,), is_swapped=True)

    @property
    def starts(self) -> tuple[int, int]:
        """Of A and of the Bs, in a stage."""
        return (self.bs[0].nbytes, 0) if self.is_swapped else (0, self.a.nbytes)

    @property
    def columns(self) -> int:
        return sum(b.size for b in self.bs)

    @property
    def nbytes(self) -> int:
        """B's pieces, or the scales of A and of B, follow the operands."""
        pieces = self.atom.pieces * self.bs[0].piece.nbytes
        return self.offsets[-1] + pieces + 2 * self.atom.scale_words * SCALE_WORD_BYTES

    @property
    def offsets(self) -> list[int]:
        """Where A and each B start in a stage, and where the last ends."""
        return [0, *accumulate(operand.nbytes for operand in (self.a, *self.bs))]


class TileOrder(NamedTuple):
    """The order of the clusters' tiles: matrix by matrix, and in each in bands of rows, to suit L2.

    `batch` has all but its first size. A matrix has `each` tiles, and a band `band`. Bands are
    `height` tiles tall, but for those from number `whole_bands` on. With a `slice_depth`, the first
    batch axis counts the slices of a split K.

    Along a `ragged` axis, the problem's cut gives groups, and the first batch axis counts those. If
    that is the rows or the columns, each group has tiles of its own, and "down" runs along it.

    With `run_columns`, each "tile" here is a run of tiles along the rows, of that width in all.
    """

    tiles: int
    batch: tuple[FastDivmod, ...]
    each: FastDivmod
    band: FastDivmod
    height: FastDivmod
    last_height: FastDivmod
    whole_bands: int
    across: int
    slice_depth: int | None
    ragged: Literal["rows", "columns", "depth"] | None = None
    run_columns: int | None = None


class SharedStorage(NamedTuple):
    """What shared memory holds: the stages, and then for each consumer warp its own buffers.

    A warp has `output_subtiles`, and `input_subtiles` for each of the epilogue's `inputs` that TMA
    brings. It gets `messages` from the blocks that hold the rest of its rows.

    So many `preparers`, which are warps, may work on each full stage before it is multiplied.
    """

    stages: int
    stage_bytes: int
    warps: int
    subtile_bytes: int
    output_subtiles: int
    inputs: int
    input_subtiles: int
    messages: int
    preparers: int = 0
    accumulator_barriers: int = 2  # for taking turns, or for the buffers in tensor memory
    gatherers: int = 0  # the warps that fill a part of each stage
    sum_bytes: int = 0  # after the stages, if a tile's sums are transposed there

    @property
    def sums_at(self) -> int:
        return self.stages * self.stage_bytes

    @property
    def subtiles_at(self) -> int:
        return self.sums_at + self.sum_bytes

    @property
    def subtiles(self) -> int:
        return self.output_subtiles + self.inputs * self.input_subtiles

    @property
    def messages_at(self) -> int:
        return self.subtiles_at + self.warps * self.subtiles * self.subtile_bytes

    @property
    def barriers_at(self) -> int:
        return self.messages_at + self.warps * self.messages * MESSAGE_BYTES

    @property
    def pipeline_barriers(self) -> int:
        """Each stage is full, empty, and maybe prepared. The warps' own barriers follow these."""
        return (2 + bool(self.preparers)) * self.stages + self.accumulator_barriers

    @property
    def warp_barriers(self) -> int:
        return self.inputs * self.input_subtiles + 2 * bool(self.messages)

    @property
    def barriers(self) -> int:
        return self.pipeline_barriers + self.warps * self.warp_barriers

    @property
    def nbytes(self) -> int:
        return self.barriers_at + self.barriers * BARRIER_BYTES


class Reach(NamedTuple):
    """For a section, what `HopperConfig` has under these names for a problem without any."""

    accesses: tuple[Access, ...]
    mapped: tuple[Mapped | None, ...]
    warp_tile: WarpTile


@dataclass(frozen=True)
class HopperConfig:
    """`mapped` has an entry for each of the epilogue's views, if its access is "TMA"."""

    architecture: Architecture
    problem: Problem
    tiling: Tiling
    passes: tuple[Pass, ...]
    order: TileOrder
    shared: SharedStorage
    accesses: tuple[Access, ...]
    mapped: tuple[Mapped | None, ...]
    state_registers: int  # what each slab's reductions carry through a run of tiles
    is_staggered: bool  # consumers that share a tile start it in turn
    overlaps_next: int  # whether the next kernel may start while this one ends
    has_whole_tiles: bool  # along the rows; known only if the kernel reduces them
    is_transposed: bool  # the problem is B'A' in place of AB
    warp_tile: WarpTile  # what a consumer warp takes through the epilogue at a time
    may_split_cluster: bool = False  # the device may start its blocks, or its pairs, on their own
    sections: tuple[Reach, ...] = ()
    prefetches_weights: bool = False  # into L2, while the kernel before it still runs

    @property
    def registers(self) -> tuple[int, int]:
        """How many a producer's thread has, and a consumer's. Groups and patches take more."""
        if self.tiling.consumers > 2:
            return 32, 160 if self.tiling.consumers == 3 else 112
        if self.architecture.has_tcgen05:
            return (88, 208) if self.passes[0].atom.scales else (40, 232)
        if self.shared.preparers or self.shared.gatherers:
            return 56, 224
        unfolds = any(view.windows for view in self.problem.operands)
        return (40, 232) if self.order.ragged or unfolds else (24, 240)
