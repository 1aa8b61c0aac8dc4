"""The orders in which an epilogue visits the fragments of some rows."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

from gemmsmith.ir import Int, Span, blocks, loop, when

Finish = Callable[[Int, int, "Int | None"], None]
"""Runs the epilogue on a row's fragment: its column, its lanes, and how many of them exist."""

EachRow = Callable[[], AbstractContextManager[Finish]]


def by_rows(each_row: EachRow, lanes: int, first: Int, stop: Int) -> Span:
    """Visit most of these columns, and give the edge that is left.

    Two vectors go at once, since a long epilogue is a chain that one cannot keep busy.
    """
    whole = stop - ((stop - first) & (2 * lanes - 1))
    with when(first < whole), each_row() as finish, loop(first, whole, step=2 * lanes) as column:
        finish(column, 2 * lanes, None)
    return Span(whole, stop - whole)


def by_columns(each_row: EachRow, lanes: int, first: Int, stop: Int) -> Span:
    """`by_rows`, for a transposed matrix, whose rows share their cache lines."""
    whole = stop - ((stop - first) & (lanes - 1))
    with loop(first, whole, step=lanes) as column, each_row() as finish:
        finish(column, lanes, None)
    return Span(whole, stop - whole)


def masked(each_row: EachRow, lanes: int, edge: Span) -> None:
    with blocks(edge, lanes) as vector, each_row() as finish:
        finish(vector.start, lanes, vector.size)


def by_halves(each_row: EachRow, lanes: int, edge: Span) -> None:
    """Visit an edge of under two vectors without masks, in a vector for each bit of its size."""
    for size in (lanes >> i for i in range(lanes.bit_length())):
        left = edge.size & (2 * size - 1)
        with when(left >= size), each_row() as finish:
            finish(edge.stop - left, size, None)
