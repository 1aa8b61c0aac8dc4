"""The orders in which an epilogue visits the fragments of some rows."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

from gemmsmith.ir import Int, Span, Value, blocks, loop, when
from gemmsmith.kernel.epilogue import Epilogue, Fragment
from gemmsmith.kernel.matrices import Matrix


class Rows(Protocol):
    def each(self) -> AbstractContextManager[RowSweep]:
        """Run the body for each row."""


class RowSweep(NamedTuple):
    """One sweep of the epilogue over one row, whose accumulators start the `buffers`."""

    epilogue: Epilogue
    buffers: Sequence[Matrix]

    def each(self) -> AbstractContextManager[RowSweep]:
        return nullcontext(self)

    def finish(self, column: Int, lanes: int, count: Int | None = None) -> None:
        """Run it on the fragment at this column. With a `count`, only so many lanes exist."""

        def accumulator(plane: int) -> Value:
            return self.buffers[plane].load(0, column, lanes)

        self.epilogue.finish(Fragment(column, lanes, count, accumulator))


def by_rows(rows: Rows, lanes: int, first: Int, stop: Int) -> Span:
    """Visit most of these columns, and give the edge that is left.

    Two vectors go at once, since a long epilogue is a chain that one cannot keep busy.
    """
    whole = stop - ((stop - first) & (2 * lanes - 1))
    with when(first < whole), rows.each() as row, loop(first, whole, step=2 * lanes) as column:
        row.finish(column, 2 * lanes)
    return Span(whole, stop - whole)


def masked(rows: Rows, lanes: int, edge: Span) -> None:
    with blocks(edge, lanes) as vector, rows.each() as row:
        row.finish(vector.start, lanes, vector.size)


def by_halves(rows: Rows, lanes: int, edge: Span) -> None:
    """Visit an edge of under two vectors without masks, in a vector for each bit of its size."""
    for size in (lanes >> i for i in range(lanes.bit_length())):
        left = edge.size & (2 * size - 1)
        with when(left >= size), rows.each() as row:
            row.finish(edge.stop - left, size)
