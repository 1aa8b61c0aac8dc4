"""The persistent tile scheduler. Of n clusters, each takes every nth tile."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.hopper.config import STAGE_DEPTH, HopperConfig, Pass
from gemmsmith.ir import I32, U32, U64, Int, Value, Variable

_STEP_BITS = STAGE_DEPTH.bit_length() - 1


class Tile(NamedTuple):
    """Its matrix, its first row, column and step of K, and how many this thread has had before."""

    batch: list[Value]
    row: Value
    column: Value
    k: Value
    round: Value
    slice_depth: Int | None

    def steps(self, product: Pass) -> Value:
        steps = ir.as_value(product.steps).to(I32)
        if self.slice_depth is None:
            return steps
        most = ir.as_value(self.slice_depth).to(I32) >> _STEP_BITS
        return ir.lesser(steps - (self.k >> _STEP_BITS), most)


class Scheduler:
    """`place` is this block's row and column in its cluster, whose ranks run down first."""

    def __init__(self, config: HopperConfig) -> None:
        self._config, size = config, config.tiling.cluster_size
        block, down = _unsigned(warps.block_number()), config.tiling.cluster[0]
        self._cluster, self._clusters = block // size, _unsigned(warps.block_count()) // size
        self.place = (block % size % down).view(I32), (block % size // down).view(I32)

    @contextmanager
    def tiles(self, first: Int = 0, every: int = 1) -> Iterator[Tile]:
        """Run the body for this block's tiles, or for `every` so many of them."""
        number = Variable(self._cluster + _unsigned(first) * self._clusters)
        round = Variable(ir.constant(0, I32))
        with ir.repeat() as leave_if:
            leave_if(number.value >= _unsigned(self._config.order.tiles))
            yield self._tile(number.value, round.value)
            number.value += every * self._clusters
            round.value += 1

    def _tile(self, number: Value, round: Value) -> Tile:
        """Within a band, tiles run down first, so that those in flight share operands in L2.

        Every other band runs backwards, and so starts with the columns that L2 still has.
        """
        order, tiling = self._config.order, self._config.tiling
        matrix, number = _divided(number, order.each)
        batch = [matrix] if len(self._config.problem.shape) > 2 else []
        for size in reversed(order.batch):
            batch[:1] = _divided(batch[0], size)
        band, number = _divided(number, order.band)
        heights = zip(order.height, order.last_height, strict=True)
        is_whole = band < _unsigned(order.whole_bands)
        column, row = _divided(number, [ir.select(is_whole, *map(_unsigned, x)) for x in heights])
        column = ir.select(band & 1 == 0, column, _unsigned(order.across) - 1 - column)
        row = band * _unsigned(order.height.value) + row
        row = row.view(I32) * tiling.cluster[0] + self.place[0]
        column = column.view(I32) * tiling.cluster[1] + self.place[1]
        k = _unsigned(0) if order.slice_depth is None else batch[0] * _unsigned(order.slice_depth)
        return Tile(
            batch, row * tiling.rows, column * tiling.columns, k.view(I32), round, order.slice_depth
        )


def _divided(number: Value, divisor: Sequence[Int]) -> tuple[Value, Value]:
    """`divmod`. A real division would hold up each tile's first load by hundreds of cycles."""
    value, multiplier, shift = map(_unsigned, divisor)
    quotient = (number.to(U64) * multiplier.to(U64) >> shift.to(U64)).to(U32)
    return quotient, number - quotient * value


def _unsigned(number: Int) -> Value:
    return ir.as_value(number).to(I32).view(U32)
