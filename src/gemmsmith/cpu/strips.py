"""Multiplies a strip, which is one tile high, from left to right."""

from __future__ import annotations

from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.cpu.sinks import Sink
from gemmsmith.cpu.tiles import Sums, Tiling
from gemmsmith.ir import Int, Span, Value, branch, loop, when
from gemmsmith.kernel.views import Matrix


class Strip(NamedTuple):
    """`a @ b` goes into `sums`, or is added to them if `resumed`. All three start at its corner."""

    a: Matrix
    b: Matrix
    sums: Matrix
    rows: Int
    columns: Int
    depth: Int
    resumed: Value


def multiply_strip(tiling: Tiling, strip: Strip, sink: Sink, is_last: Value) -> None:
    """Run the shortest compiled height that covers the strip."""
    for height, lower in zip(tiling.heights, (*tiling.heights[1:], 0), strict=True):
        with when((strip.rows > lower) & (strip.rows <= height)):
            if height == tiling.height:
                _multiply(tiling, height, lower, strip, sink, is_last)
            else:
                _multiply(tiling, height, lower, strip, None, None)


@ir.subroutine
def _multiply(
    tiling: Tiling, height: int, lower: int, strip: Strip, sink: Sink | None, is_last: Value | None
) -> None:
    # Rows that the strip may lack repeat its last row. Their sums land in padding.
    a = [strip.a.at(i if i <= lower else ir.lesser(strip.rows - 1, i), 0) for i in range(height)]
    done: Int = 0
    for width in tiling.widths[:-1]:
        stop = strip.columns - (strip.columns - done) % width
        with loop(done, stop, step=width) as column:
            is_main = sink is not None and width == tiling.width
            if is_main:
                with when(is_last):
                    sink.prefetch(height, column, width)
            sums = _tile(tiling, strip, a, column, width, None)
            if is_main and sink.from_registers:
                with branch(is_last & (strip.rows == height)) as (finished, unfinished):
                    with finished:
                        sink.take(sums, column)
                    with unfinished:
                        _keep(sums, strip.sums.at(0, column))
            else:
                _keep(sums, strip.sums.at(0, column))
        done = stop
    with ir.blocks(Span(done, strip.columns - done), tiling.widths[-1]) as edge:
        sums = _tile(tiling, strip, a, edge.start, tiling.widths[-1], edge.size)
        _keep(sums, strip.sums.at(0, edge.start))


def _tile(
    tiling: Tiling, strip: Strip, a: list[Matrix], column: Int, width: int, count: Int | None
) -> Sums:
    """One tile's sums over this segment of K, plus those of the segments before it."""
    kept = strip.sums.at(0, column)
    ahead = strip.a.at(len(a) + column // width % len(a), 0)

    def prefetch(k: Value) -> None:
        ahead.address(0, k).prefetch()

    segment = tiling.multiply(a, strip.b.at(0, column), width, strip.depth, count, prefetch)
    totals = [[ir.Variable(vector) for vector in row] for row in segment]
    with when(strip.resumed):
        for i, row in enumerate(totals):
            for j, total in enumerate(row):
                total.value += kept.load(i, j * total.type.lanes, total.type.lanes)
    return [[total.value for total in row] for row in totals]


def _keep(sums: Sums, kept: Matrix) -> None:
    for i, row in enumerate(sums):
        for j, vector in enumerate(row):
            kept.store(i, j * vector.type.lanes, vector)
