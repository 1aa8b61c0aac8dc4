"""The tile scheduler. Each cluster stays on its multiprocessors, and takes every so many tiles."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.hopper.config import HopperConfig
from gemmsmith.ir import I32, U32, Int, Value, Variable
from gemmsmith.kernel.work import coordinates


class Tile(NamedTuple):
    """Its matrix, its first row, column and step of K, and how many this thread has had before."""

    batch: list[Value]
    row: Value
    column: Value
    k: Value
    round: Value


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
            leave_if(number.value >= _unsigned(self._config.walk.tiles))
            yield self._tile(number.value, round.value)
            number.value += every * self._clusters
            round.value += 1

    def _tile(self, number: Value, round: Value) -> Tile:
        """Within a band they run down first, so that those in flight share operands in L2."""
        walk, tiling = self._config.walk, self._config.tiling
        down, across, band = map(_unsigned, (walk.down, walk.across, walk.band))
        sizes = map(_unsigned, self._config.problem.shape[:-2])
        *batch, number = coordinates(number, (*sizes, down * across))
        top = number // (band * across) * band
        within, height = number - top * across, ir.lesser(down - top, band)
        row = (top + within % height).view(I32) * tiling.cluster[0] + self.place[0]
        column = (within // height).view(I32) * tiling.cluster[1] + self.place[1]
        k = _unsigned(0) if walk.slice_depth is None else batch[0] * _unsigned(walk.slice_depth)
        return Tile(batch, row * tiling.rows, column * tiling.columns, k.view(I32), round)


def _unsigned(number: Int) -> Value:
    """32 bits divide several times faster than 64."""
    return ir.as_value(number).to(I32).view(U32)
