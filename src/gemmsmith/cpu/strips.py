"""Multiplies a strip, which is one tile high, from left to right."""

from __future__ import annotations

from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.cpu.sinks import Sink
from gemmsmith.cpu.tiles import Ahead, Sums, Tiling
from gemmsmith.ir import Int, Span, Value, blocks, branch, loop, when
from gemmsmith.kernel.views import Matrix


class Strip(NamedTuple):
    """`a @ b` goes into `sums`, or is added to them if `resumed`. All three start at its corner."""

    a: Matrix
    b: Matrix
    sums: Matrix
    ahead: Ahead | None
    rows: Int
    columns: Int
    depth: Int
    resumed: Value


def multiply_strip(tiling: Tiling, strip: Strip, sink: Sink, is_last: Value) -> None:
    """Run the shortest compiled height that covers the strip."""
    for height, lower in zip(tiling.heights, (*tiling.heights[1:], 0), strict=True):
        with when((strip.rows > lower) & (strip.rows <= height)):
            ending = (sink, is_last) if height == tiling.height else None
            _multiply(tiling, height, lower, strip, ending)


@ir.subroutine
def _multiply(
    tiling: Tiling, height: int, lower: int, strip: Strip, ending: tuple[Sink, Value] | None
) -> None:
    # Rows that the strip may lack repeat its last row. Their sums land in padding.
    a = [strip.a.at(i if i <= lower else ir.lesser(strip.rows - 1, i), 0) for i in range(height)]
    *wide, narrowest = tiling.widths
    done: Int = 0
    for width in wide:
        reach = strip.columns
        if strip.b.panel_width == width:  # its padding lets a wide tile take a wide remainder
            reach += narrowest - 1
        stop = reach - (reach - done) % width
        with loop(done, stop, step=width) as column:
            if ending and width == tiling.width:
                _main_tile(tiling, strip, a, column, *ending)
            else:
                _keep(_tile(tiling, strip, a, column, width), strip, column)
        done = stop
    with blocks(Span(done, strip.columns - done), narrowest) as edge:
        _keep(_tile(tiling, strip, a, edge.start, narrowest, edge.size), strip, edge.start)


def _main_tile(
    tiling: Tiling, strip: Strip, a: list[Matrix], column: Value, sink: Sink, is_last: Value
) -> None:
    with when(is_last):
        sink.prefetch(len(a), column, tiling.width)
    sums = _tile(tiling, strip, a, column, tiling.width)
    if not sink.from_registers:
        _keep(sums, strip, column)
        return
    is_whole = (column + tiling.width <= strip.columns) & (strip.rows == len(a))
    with branch(is_last & is_whole) as (finished, unfinished):
        with finished:
            sink.take(sums, column, strip.sums)
        with unfinished:
            _keep(sums, strip, column)


def _tile(
    tiling: Tiling, strip: Strip, a: list[Matrix], column: Int, width: int, count: Int | None = None
) -> Sums:
    """One tile's sums over this segment of K, plus those of the segments before it."""
    ahead = strip.ahead and strip.ahead.at(column)
    segment = tiling.multiply(a, strip.b.at(0, column), ahead, width, strip.depth, count)
    totals = [[ir.Variable(vector) for vector in row] for row in segment]
    with when(strip.resumed):
        kept = strip.sums.at(0, column)
        for i, row in enumerate(totals):
            for j, total in enumerate(row):
                total.value += kept.load(i, j * total.type.lanes, total.type.lanes)
    return [[total.value for total in row] for row in totals]


def _keep(sums: Sums, strip: Strip, column: Int) -> None:
    kept = strip.sums.at(0, column)
    for i, row in enumerate(sums):
        for j, vector in enumerate(row):
            kept.store(i, j * vector.type.lanes, vector)
