"""Multiplies a strip, which is a row of tiles, from left to right."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.cpu.codegen.atoms import Accumulators
from gemmsmith.cpu.codegen.config import Side
from gemmsmith.cpu.codegen.indirection import Pieces
from gemmsmith.cpu.codegen.prefetching import NextBlock, Stream
from gemmsmith.cpu.codegen.scaling import Scaler, Scaling
from gemmsmith.cpu.codegen.sinks import Sink
from gemmsmith.cpu.codegen.tiles import Tiling
from gemmsmith.ir import Int, Span, Value, blocks, branch, loop, when
from gemmsmith.kernel.matrices import Matrix
from gemmsmith.kernel.patches import Patches


class Strip(NamedTuple):
    """`a @ b` goes into `acc`, or is added to it if `resumed`. All three start at its corner."""

    a: Matrix
    b: Matrix
    acc: Matrix
    next_block: NextBlock | None
    scaling: Scaling | None
    rows: Int
    columns: Int
    depth: Int
    resumed: Value
    streamed: Side | None
    factor: Value | None = None  # of the product


@contextmanager
def strips(tiling: Tiling, rows: Int, tall: Int) -> Iterator[Span]:
    """Run the body for each strip. Those after the first `tall` rows are short."""
    if len(tiling.heights) == 1 or (isinstance(rows, int) and rows <= tiling.height):
        with blocks(Span(0, rows), tiling.height) as strip:
            yield strip
        return
    start = ir.Variable(0)
    with ir.repeat() as leave_if:
        first = start.value
        leave_if(first >= rows)
        size = ir.lesser(rows - first, ir.select(first < tall, *tiling.heights[:2]))
        start.value = first + size
        yield Span(first, size)


def tall_rows(tiling: Tiling, rows: Int) -> Int:
    """How many of these rows are in tall strips. The last two share theirs if one is tiny."""
    if len(tiling.heights) == 1:
        return rows
    tall, short, *_ = tiling.heights
    rest = rows % tall
    is_shared = ir.as_value(rows > tall) & (rest > 0) & (rest <= tiling.most_shared)
    return rows - ir.select(rest > short, 0, rest) - ir.select(is_shared, tall, 0)


def multiply_strip(tiling: Tiling, strip: Strip, sink: Sink, is_last: Value) -> None:
    """Run the shortest compiled height that covers the strip."""
    for height, lower in zip(tiling.heights, (*tiling.heights[1:], 0), strict=True):
        with when((strip.rows > lower) & (strip.rows <= height)):
            _multiply(tiling, height, lower, strip, sink, is_last)


@ir.subroutine
def _multiply(
    tiling: Tiling, height: int, lower: int, strip: Strip, sink: Sink, is_last: Value
) -> None:
    # Rows that the strip may lack repeat its last row. Their results land in padding.
    rows = [i if i <= lower else ir.lesser(strip.rows - 1, i) for i in range(height)]
    tiles = _Tiles(tiling, strip, rows)
    *wide, narrowest = tiling.widths
    done: Int = 0
    for width in wide:
        reach = strip.columns
        if strip.b.panel_width >= width and strip.scaling is None:
            reach += narrowest - 1  # its padding lets a wide tile take a wide remainder
        stop = reach - (reach - done) % width
        with loop(done, stop, step=width) as column:
            if width == tiling.width:
                _main_tile(tiles, lower, column, sink, is_last)
            else:
                _store(tiles.multiply(column, width), strip, column)
        done = stop
    with blocks(Span(done, strip.columns - done), narrowest) as edge:
        _store(tiles.multiply(edge.start, narrowest, edge.size), strip, edge.start)


class _Tiles:
    """Generates the tiles of a strip, which have these of its rows."""

    def __init__(self, tiling: Tiling, strip: Strip, rows: list[Int]) -> None:
        self.tiling, self.strip = tiling, strip
        self.a = [strip.a.at(row, 0) for row in rows]
        self.scaler = strip.scaling and Scaler(
            strip.scaling, tiling.atom, self.a, rows, strip.depth
        )
        self.pieces = Pieces(strip.a, rows, strip.depth) if isinstance(strip.a, Patches) else None
        self.stream = None
        if strip.streamed == "a":
            across = (ir.greater(strip.columns, 1) - 1) // tiling.width + 1
            self.stream = Stream(strip.a, len(rows), across)
        elif strip.streamed == "b":
            self.stream = Stream(strip.b.T, tiling.width, 1)

    def multiply(self, column: Int, width: int, count: Int | None = None) -> Accumulators:
        """One tile's accumulators over this segment of K, plus those of the segments before it."""
        strip, type = self.strip, self.strip.acc.format.carried
        multiply = partial(self._over, column, width, count)
        if self.scaler is None:
            segment = [[x.to(type) for x in row] for row in multiply(Span(0, strip.depth))]
        else:
            zeros = [ir.constant(0, type.vector(lanes)) for lanes in self.tiling.vectors(width)]
            segment = self.scaler.scaled(multiply, [zeros] * len(self.a), column, count)
        if strip.factor is not None:
            segment = [[x * strip.factor for x in row] for row in segment]
        totals = [[ir.Variable(vector) for vector in row] for row in segment]
        with when(strip.resumed):
            kept = strip.acc.at(0, column)
            for i, row in enumerate(totals):
                for j, total in enumerate(row):
                    total.value += kept.load(i, j * total.type.lanes, total.type.lanes)
        return [[total.value for total in row] for row in totals]

    def _over(self, column: Int, width: int, count: Int | None, span: Span) -> Accumulators:
        a, b = [row.at(0, span.start) for row in self.a], self.strip.b.at(span.start, column)
        if b.zeros is not None:  # they hold for the whole of a period
            b = replace(b, zeros=b.zeros.repeated_row(0))
        next_block = self.strip.next_block and self.strip.next_block.at(span.start, column)
        return self.tiling.multiply(
            self.pieces or a, b, next_block, self.stream, width, span.size, count
        )


def _main_tile(tiles: _Tiles, lower: int, column: Value, sink: Sink, is_last: Value) -> None:
    strip, height, width = tiles.strip, len(tiles.a), tiles.tiling.width
    with when(is_last):
        sink.prefetch(height, column, width)
    with when(strip.resumed):  # a tall block's accumulators have left L2 since the last segment
        for i, j in product(range(height), range(0, width, ir.CACHE_LINE // strip.acc.itemsize)):
            strip.acc.at(0, column).address(i, j).prefetch(level=2)
    acc = tiles.multiply(column, width)
    if not sink.from_registers:
        _store(acc, strip, column)
        return
    with branch(is_last & (column + width <= strip.columns)) as (finished, unfinished):
        with finished:
            for i, row in enumerate(acc):
                with when(i <= lower or i < strip.rows):
                    sink.take(row, i, column, strip.acc)
        with unfinished:
            _store(acc, strip, column)


def _store(acc: Accumulators, strip: Strip, column: Int) -> None:
    kept = strip.acc.at(0, column)
    for i, row in enumerate(acc):
        for j, vector in enumerate(row):
            kept.store(i, j * vector.type.lanes, vector)
