"""Software prefetching, which tiles interleave with their multiply-adds."""

from __future__ import annotations

from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.ir import Int, Pointer, Value, Variable
from gemmsmith.kernel.matrices import Matrix

UNROLL = 4
"""Steps of K in an iteration of a full outer tile's loop. Each prefetches a row of `NextBlock`."""

_BYTES_ALONG = 256
_BYTES_DOWN = 2048
_STREAM_LEAD = 1024


class NextBlock(NamedTuple):
    """Part of the next `block` of B, `1 / UNROLL` of a segment deep, to fetch if it `is_due`."""

    block: Matrix
    is_due: Value

    def at(self, k: Int, column: Int) -> NextBlock:
        return NextBlock(self.block.at(k // UNROLL, column), self.is_due)

    def prefetch(self, k: Value, steps: int, width: int) -> None:
        """The share of these steps. If the columns are contiguous, they take turns."""
        block, per_line = self.block, _per_line(self.block)
        first, rows = k >> (UNROLL.bit_length() - 1), steps // UNROLL
        if block.panel_width:
            for offset in range(0, rows * width * block.format.bits // 8, ir.CACHE_LINE):
                (block.address(first, 0) + offset).prefetch(level=2)
            return
        for row in (first + i for i in range(rows)):
            turn = 0 if block.has_contiguous_rows else row & (min(per_line, width) - 1)
            for j in range(0, width, per_line):
                block.address(row - turn, turn + j).prefetch(level=2)


class NextColumns(NextBlock):
    """The next block of a dot tile, which fetches it at the pace at which it reads its own."""

    def at(self, k: Int, column: Int) -> NextColumns:
        return NextColumns(self.block.at(k, column), self.is_due)

    def prefetch(self, k: Value, steps: int, width: int) -> None:
        for j in range(width):
            self.block.address(k, j).prefetch()


class Stream:
    """Fetches the `count` rows of a matrix after its first `count`, while some `tiles` use those.

    The rows are short and adjacent. The hardware prefetcher loses track of several that share a
    page, but follows when they are requested in memory order.
    """

    def __init__(self, matrix: Matrix, count: int, tiles: Int) -> None:
        self._cursor = Variable((matrix.address(count, 0) + _STREAM_LEAD).address)
        self._step_bits = count * matrix.format.bits
        self._share = (self._step_bits - 1) // tiles + 1

    def prefetch(self, steps: int) -> None:
        """One tile's share, for so many steps of K."""
        at = Pointer(self._cursor.value)
        for offset in range(0, -(-steps * self._step_bits // 8), ir.CACHE_LINE):
            (at + offset).prefetch(level=2)
        self._cursor.value = (at + ((steps * self._share + 7) >> 3)).address


def prefetch_along(b: Matrix, rows: int, width: int) -> None:
    """Further along the rows of an unpacked B. The hardware prefetcher cannot follow so many."""
    for i in range(rows):
        for j in range(0, width, _per_line(b)):
            (b.address(i, j) + _BYTES_ALONG).prefetch()


def prefetch_down(b: Matrix, rows: int, width: int) -> None:
    """Further down the panels of a packed B, for a tile that takes so many rows at a time.

    Decoding fills the core's window, so its own loads have too few lines on their way.
    """
    for column in range(0, width, b.panel_width):
        for offset in range(0, rows * b.panel_width * b.format.bits // 8, ir.CACHE_LINE):
            (b.address(0, column) + (_BYTES_DOWN + offset)).prefetch()


def _per_line(matrix: Matrix) -> int:
    return 8 * ir.CACHE_LINE // matrix.format.bits
