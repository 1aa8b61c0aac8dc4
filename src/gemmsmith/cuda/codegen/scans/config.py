"""What a scan's kernel is generated from: its tile, how that is moved, and its shared memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from gemmsmith.cuda.codegen.ampere.atoms import TensorAtom
from gemmsmith.cuda.codegen.warps import WARP
from gemmsmith.cuda.targets import Architecture
from gemmsmith.ir import F32, WORD, Type
from gemmsmith.kernel.scan_operators import Operator
from gemmsmith.kernel.scans import ScanProblem

VECTOR_BYTES = 16
STATE_BYTES = 16
"""What a word of a state takes, as it passes between warps or blocks."""

PIECE = 16
"""The side of a triangular product. Every run is a multiple of it."""


class Tile(NamedTuple):
    """What a block holds at a time. Each thread has a `run` of neighbours in one of the `lines`.

    Thread t has part `t // lines` of line `t % lines`. All three numbers are powers of two.
    """

    threads: int
    lines: int
    run: int

    @property
    def parts(self) -> int:
        return self.threads // self.lines

    @property
    def span(self) -> int:
        """Its length along the lines."""
        return self.parts * self.run

    @property
    def warp_lines(self) -> int:
        return min(self.lines, WARP)

    @property
    def warp_parts(self) -> int:
        return WARP // self.warp_lines


class Access(NamedTuple):
    """How a warp moves its runs between an array and shared memory.

    A thread takes `lanes` neighbours at a time, in one instruction if it `is_vector`. The next
    thread takes those that follow, or if it `is_across`, those of the next line. If it
    `is_flipped`, the line runs backwards in memory, and so does each 16 bytes of a run.
    """

    lanes: int = 1
    is_vector: bool = False
    is_across: bool = False
    is_flipped: bool = False

    def flip(self, itemsize: int) -> int:
        """A value's place in its run is its number, with these bits inverted."""
        return VECTOR_BYTES // itemsize - 1 if self.is_flipped else 0


class Cuts(NamedTuple):
    """Where segments can start, counted from the start of a line's first tile.

    That is at multiples of `grain`, or nowhere if the line `is_whole`. Their `reach` tells if each
    stays within one thread or one warp. Fixed segments start where the count plus `phase` is a
    multiple of their size, and `pattern` has a bit at each multiple.
    """

    grain: int
    reach: Literal["thread", "warp", "block"]
    is_whole: bool
    phase: int = 0
    pattern: int = 0


class Walk(NamedTuple):
    """A strip is a tile's worth of lines. It has `tiles` that start a `step` apart, the first of
    them `lead` places before the lines do. A block takes one of its `chunks`, of `repeats` tiles.
    """

    strips: int
    tiles: int
    step: int
    lead: int
    chunks: int
    repeats: int | None  # None for one, which takes no loop


def state_bytes(problem: ScanProblem) -> int:
    """Of a line's node in the look-back. If the scan is checked, its last word is for that."""
    return (len(problem.operator.identity) + problem.is_checked) * STATE_BYTES


@dataclass(frozen=True)
class ScanConfig:
    """If blocks look back, the `state_buffer` has a counter, and `states` for each line.

    With a `flag_buffer` the carries are checked. A second launch of so many `repairers` follows.
    """

    architecture: Architecture
    problem: ScanProblem
    atom: TensorAtom | None
    tile: Tile
    loads: tuple[Access, ...]  # for each source
    stores: Access
    cuts: Cuts
    walk: Walk
    state_buffer: int | None
    states: int
    flag_buffer: int | None
    repairers: int | None = None

    @property
    def operator(self) -> Operator:
        return self.problem.operator

    @property
    def wide(self) -> Type:
        """The type of all that passes between threads."""
        return self.problem.wide

    @property
    def local(self) -> Type:
        """The type of the states within a run, which is too short to add up many roundings."""
        problem = self.problem
        is_narrow = all(view.itemsize <= 4 for view in problem.arrays)
        return F32 if problem.how.operator == "logcumsumexp" and is_narrow else problem.narrowest

    @property
    def state_bytes(self) -> int:
        return state_bytes(self.problem)

    @property
    def kept(self) -> int:
        """A run keeps one result in so many. Totals need only those where a segment can end."""
        return self.cuts.grain if self.problem.how.totals else 1

    # Shared memory has a row for each thread, the warps' totals, and a mailbox of two words. If the
    # carries are checked, the last result of each run follows.

    @property
    def source_offsets(self) -> list[int]:
        """The first lies just before the end of the results, which so never overtake it."""
        first, *others = (self.tile.run * view.itemsize for view in self.problem.sources)
        end = max(first, self.tile.run // self.kept * self.problem.target.itemsize)
        return [end - first, *(end for _ in others)]

    @property
    def row_bytes(self) -> int:
        return self.source_offsets[-1] + self.tile.run * self.problem.sources[-1].itemsize

    @property
    def pitch(self) -> int:
        """An odd number of vectors, so that threads read their rows without bank conflicts."""
        return (self.row_bytes // VECTOR_BYTES | 1) * VECTOR_BYTES

    @property
    def totals_offset(self) -> int:
        return self.tile.threads * self.pitch

    @property
    def total_bytes(self) -> int:
        return len(self.operator.identity) * STATE_BYTES

    @property
    def mailbox_offset(self) -> int:
        return self.totals_offset + self.tile.threads // self.tile.warp_parts * self.total_bytes

    @property
    def ends_offset(self) -> int:
        return self.mailbox_offset + VECTOR_BYTES

    @property
    def shared_bytes(self) -> int:
        return self.ends_offset + (self.flag_buffer is not None) * self.tile.threads * WORD
