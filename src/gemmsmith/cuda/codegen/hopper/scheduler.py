"""The persistent tile scheduler. Of n clusters, each takes every nth tile."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.hopper.config import HopperConfig, Pass
from gemmsmith.ir import I32, I64, U32, U64, Int, Pointer, Value, Variable, gpu


class Span(NamedTuple):
    start: Value
    stop: Value


class Tile(NamedTuple):
    """Its matrix, its first row, column and step of K, and how many this thread has had before.

    Where a ragged `group` cuts K, the last stage ends with it, so `k` may lie before it. A tile
    that `is_padding` lies past the last group, or has none of K, so its product is zero. Along the
    rows, it is in the `run` of this number.
    """

    batch: list[Value]
    row: Value
    column: Value
    k: Value
    round: Value
    most_depth: Int | None = None  # of its slice or its group, if K is cut
    group: Span | None = None
    is_padding: Value | None = None
    run: Value | None = None

    def steps(self, product: Pass) -> Value:
        steps, bits = ir.as_value(product.steps).to(I32), product.atom.depth.bit_length() - 1
        if self.most_depth is not None:
            most = ir.as_value(self.most_depth).to(I32)
            if self.group is None:
                return ir.lesser(steps - (self.k >> bits), most >> bits)
            steps = most >> bits
        return steps if self.is_padding is None else ir.select(self.is_padding, 1, steps)

    def bounds(self, config: HopperConfig) -> tuple[Int, Int]:
        """Where the rows and the columns that it may write end."""
        rows, columns = config.problem.shape[-2:]
        if self.group is None or config.order.ragged == "depth":
            return rows, columns
        stop = self.group.stop.to(I64)
        return (stop, columns) if config.order.ragged == "rows" else (rows, stop)


class Scheduler:
    """`place` is this block's row and column in its cluster, whose ranks run down first."""

    def __init__(self, config: HopperConfig, words: Sequence[Value], only: Value | None) -> None:
        self._config, self._words, size = config, words, config.tiling.cluster_size
        block, down = _unsigned(warps.block_number()), config.tiling.cluster[0]
        self._cluster, self._clusters = block // size, _unsigned(warps.block_count()) // size
        if only is not None:
            self._cluster, self._clusters = _unsigned(only), _unsigned(config.order.tiles)
        self.place = (block % size % down).view(I32), (block % size // down).view(I32)

    @contextmanager
    def tiles(self, first: Int = 0, every: int = 1) -> Iterator[Tile]:
        """Run the body for this block's tiles, or for `every` so many of them."""
        number = Variable(self._cluster + _unsigned(first) * self._clusters)
        round = Variable(ir.constant(0, I32))
        is_ragged = self._config.order.ragged in ("rows", "columns")
        groups = _Groups(self._config, self._words) if is_ragged else None
        with ir.repeat() as leave_if:
            if groups:
                leave_if(~groups.find(number.value))
                yield groups.tile(number.value, round.value, self.place)
            else:
                leave_if(number.value >= _unsigned(self._config.order.tiles))
                yield self._tile(number.value, round.value)
            number.value += every * self._clusters
            round.value += 1

    @contextmanager
    def run_from(self, first: Tile, round: Variable) -> Iterator[Tile]:
        """Run the body for each tile of the run that `tiles` gave. `round` counts them all."""
        if self._config.order.run_columns is None:
            yield first
            return
        left = ir.as_value(self._config.problem.columns).to(I32) - first.column
        stop, column = first.column + ir.lesser(left, _width(self._config)), Variable(first.column)
        with ir.repeat() as leave_if:
            yield first._replace(column=column.value, round=round.value)
            round.value += 1
            column.value += self._config.tiling.columns
            leave_if(column.value >= stop)

    @contextmanager
    def every_tile(self) -> Iterator[Tile]:
        """Run the body for each of this block's tiles, those within runs too."""
        round = Variable(ir.constant(0, I32))
        with self.tiles() as first, self.run_from(first, round) as tile:
            yield tile

    def _tile(self, number: Value, round: Value) -> Tile:
        """Within a band, tiles run down first, so that those in flight share operands in L2.

        Every other band runs backwards, and so starts with the columns that L2 still has.
        """
        order, tiling = self._config.order, self._config.tiling
        matrix, number = divided(number, order.each)
        batch = [matrix] if len(self._config.problem.shape) > 2 else []
        for size in reversed(order.batch):
            batch[:1] = divided(batch[0], size)
        band, number = divided(number, order.band)
        heights = zip(order.height, order.last_height, strict=True)
        is_whole = band < _unsigned(order.whole_bands)
        column, row = divided(number, [ir.select(is_whole, *map(_unsigned, x)) for x in heights])
        column = ir.select(band & 1 == 0, column, _unsigned(order.across) - 1 - column)
        row = band * _unsigned(order.height.value) + row
        row = (row.view(I32) * tiling.cluster[0] + self.place[0]) * tiling.rows
        run = column.view(I32) * tiling.cluster[1] + self.place[1]
        column = run * _width(self._config)
        if order.ragged == "depth":
            group, depth = batch[0].view(I32), self._config.problem.terms[0].depth
            before = _end(self._config, self._words, ir.greater(group - 1, 0), 0, depth)
            start = ir.select(group == 0, 0, before)
            stop = _end(self._config, self._words, group, start, depth)
            stage, span = self._config.passes[0].atom.depth, Span(start, stop)
            most = (stop - start + (stage - 1)) & -stage
            return Tile(batch, row, column, stop - most, round, most, span, start == stop, run)
        k = _unsigned(0) if order.slice_depth is None else batch[0] * _unsigned(order.slice_depth)
        return Tile(batch, row, column, k.view(I32), round, order.slice_depth, run=run)


class _Groups:
    """A thread's place among ragged groups. Its tiles come in order, so it only moves forwards.

    What lies past the last end is one more group.
    """

    def __init__(self, config: HopperConfig, words: Sequence[Value]) -> None:
        assert config.problem.cut is not None
        self._config, self._words = config, words
        self._axis = axis = int(config.order.ragged == "columns")
        self._height = (config.tiling.rows, config.tiling.columns)[axis] * config.tiling.cluster[
            axis
        ]
        self._count = ir.as_value(config.problem.cut.groups).to(I32)
        self._number = Variable(ir.constant(-1, I32))
        self._start, self._stop = (Variable(ir.constant(0, I32)) for _ in range(2))
        self._first_tile, self._stop_tile = (Variable(_unsigned(0)) for _ in range(2))

    def find(self, tile: Value) -> Value:
        """Move to the group that has the tile of this number. False if there is none."""
        config, length = self._config, self._config.problem.shape[self._axis - 2]
        with ir.repeat() as leave_if:
            leave_if((tile < self._stop_tile.value) | (self._number.value == self._count))
            self._number.value += 1
            self._start.value, self._first_tile.value = self._stop.value, self._stop_tile.value
            end = _end(config, self._words, self._nearest, self._start.value, length)
            self._stop.value = ir.select(self._is_padding, ir.as_value(length).to(I32), end)
            self._stop_tile.value += self._down * _unsigned(config.order.across)
        return tile < self._stop_tile.value

    def tile(self, number: Value, round: Value, place: tuple[Value, Value]) -> Tile:
        """A group's tiles run in bands, like a matrix's."""
        order, cluster, axis = self._config.order, self._config.tiling.cluster, self._axis
        band, number = divided(number - self._first_tile.value, order.band)
        top = band * _unsigned(order.height.value)
        height = ir.lesser(self._down - top, _unsigned(order.height.value))
        steps = [top + number % height, number // height][:: 1 - 2 * axis]
        sizes = self._config.tiling.rows, _width(self._config)
        corner = [
            (step.view(I32) * blocks + own) * size
            for step, blocks, own, size in zip(steps, cluster, place, sizes, strict=True)
        ]
        corner[axis] += self._start.value
        zero, run = ir.constant(0, I32), steps[1].view(I32)
        span = Span(self._start.value, self._stop.value)
        return Tile(
            [self._nearest], corner[0], corner[1], zero, round, None, span, self._is_padding, run
        )

    @property
    def _is_padding(self) -> Value:
        return self._number.value == self._count

    @property
    def _nearest(self) -> Value:
        return ir.lesser(self._number.value, self._count - 1)

    @property
    def _down(self) -> Value:
        return (
            _unsigned(self._stop.value - self._start.value) + (self._height - 1)
        ) // self._height


def _width(config: HopperConfig) -> Int:
    """Of a run, or else of a tile."""
    run = config.order.run_columns
    return config.tiling.columns if run is None else ir.as_value(run).to(I32)


def buffer(words: Sequence[Value], number: Int) -> Pointer:
    assert isinstance(number, int)
    return gpu.in_global(words[number])


def _end(
    config: HopperConfig, words: Sequence[Value], group: Value, least: Int, most: Int
) -> Value:
    """A group's end. No host has checked it, so it is held within these bounds."""
    assert config.problem.cut is not None
    ends = config.problem.cut.ends.matrix(partial(buffer, words), ())
    end = ends.load(0, group.to(I64)).to(I64)
    return ir.lesser(ir.greater(end, ir.as_value(least).to(I64)), most).to(I32)


def divided(number: Value, divisor: Sequence[Int]) -> tuple[Value, Value]:
    """`divmod`. A real division would hold up each tile's first load by hundreds of cycles."""
    value, multiplier, shift = map(_unsigned, divisor)
    quotient = (number.to(U64) * multiplier.to(U64) >> shift.to(U64)).to(U32)
    return quotient, number - quotient * value


def _unsigned(number: Int) -> Value:
    return ir.as_value(number).to(I32).view(U32)
