"""How a warp's tile is distributed among its threads, and where a thread's part lies."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.warps import WARP
from gemmsmith.ir import I32, I64, Int, Span, Value

_FAR = 1 << 30


class WarpTile(NamedTuple):
    """A fragment is `lanes` neighbours in a row, and `across` threads hold neighbouring ones.

    The defaults are the layout of a tensor core's accumulator.
    """

    rows: int
    columns: int
    lanes: int = 2
    across: int = 4

    @property
    def row_offsets(self) -> range:
        return range(0, self.rows, WARP // self.across)

    @property
    def column_offsets(self) -> range:
        return range(0, self.columns, self.across * self.lanes)

    @property
    def along_a_row(self) -> list[int]:
        """The bits in which the numbers of the lanes that share a row differ."""
        return [bit for bit in (1, 2, 4, 8, 16) if bit < self.across]

    @property
    def down_a_column(self) -> list[int]:
        return [bit for bit in (1, 2, 4, 8, 16) if bit >= self.across]

    @property
    def place(self) -> tuple[Value, Value]:
        """The row and the column of this thread's first fragment."""
        lane = warps.lane_number()
        return lane >> len(self.along_a_row), (lane & (self.across - 1)) * self.lanes


@dataclass(frozen=True)
class Fragments:
    """A thread's fragments. Number (i, j) starts in `rows[i]`, at column `left + offsets[j]`.

    Those beyond the result's edges are computed like the others, so that no branch is needed. They
    read the nearest values that exist, and are never stored.
    """

    rows: list[Value]
    has_row: list[Value]
    left: Value
    offsets: range
    lanes: int
    room: Value | None  # how many columns exist from `left` on, unless all do
    top: Value | None = None  # the first row, even if that does not exist

    @classmethod
    def of(cls, tile: WarpTile, corner: tuple[Int, Int], rows: Span, columns: Int) -> Fragments:
        """For a warp's tile at this corner, in a result with these rows and so many columns."""
        top, left = (x.to(I64) + start for x, start in zip(tile.place, corner, strict=True))
        own = [top + offset for offset in tile.row_offsets]
        nearest = [ir.lesser(ir.greater(row, rows.start), rows.stop - 1) for row in own]
        has_row = [row == near for row, near in zip(own, nearest, strict=True)]
        room = ir.lesser(columns - left, _FAR).to(I32)
        return cls(nearest, has_row, left, tile.column_offsets, tile.lanes, room, top)

    def opaque_copy(self) -> Fragments:
        return self if self.room is None else replace(self, room=warps.opaque_copy(self.room))

    def has_column(self, j: int, lane: int = 0) -> Value | bool:
        return self.room is None or self.room > self.offsets[j] + lane

    def nearest(self, j: int, lane: int = 0, lanes: int = 1) -> Int:
        """From `left`, the nearest offset at which so many lanes can be read."""
        offset = self.offsets[j] + lane
        return offset if self.room is None else ir.lesser(self.room - lanes, offset).to(I64)
