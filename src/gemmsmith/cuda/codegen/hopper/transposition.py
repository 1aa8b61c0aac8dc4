"""Cores for many rows by a weight that has to be decoded, or for reductions along its columns.

Only A can come from registers, so the tensor cores compute a square tile's transpose. That goes
through shared memory, and reaches the epilogue as any other product would.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.hopper.accumulators import Accumulator, Errands, accumulator_for
from gemmsmith.cuda.codegen.hopper.config import WARPGROUP, HopperConfig
from gemmsmith.cuda.codegen.hopper.cores import Planes, WgmmaCores
from gemmsmith.cuda.codegen.hopper.scales import TileScales
from gemmsmith.cuda.codegen.hopper.scheduler import Scheduler, Tile
from gemmsmith.cuda.codegen.sinks import Source
from gemmsmith.ir import F32, AlignedPointer, Value, gpu

_FRAGMENT = 8
"""The rows and the columns that a warp's fragment covers."""


class TransposingCores(WgmmaCores):
    def __init__(
        self, config: HopperConfig, words: Sequence[Value], shared: Value, scheduler: Scheduler
    ) -> None:
        super().__init__(config, words, shared, scheduler)
        self._sums, self._size = shared + config.shared.sums_at, config.tiling.rows
        order = config.order._replace(ragged=config.order.ragged and "columns")
        self._mirror = replace(config, problem=config.problem.transposed(), order=order)

    def product(self, tile: Tile, first_row: Value, errands: Errands) -> Planes:
        """The last product stays in shared memory. One before it makes room by moving out."""
        top, mirrored = first_row - tile.row, tile._replace(row=tile.column, column=tile.row)
        planes: list[Source] = []
        for product in (x.swapped() for x in self._config.passes):
            given = self._mirror, product, self._words, mirrored, mirrored.row + top
            accumulator = accumulator_for(product, 1, self._top, partial(TileScales, *given))
            accumulator.run(self.pipeline, partial(tile.steps, product), lambda: None)
            planes[-1:] = map(self._in_registers, planes[-1:])
            self._meet()
            self._store(accumulator, top)
            self._meet()
            planes.append(partial(self._fragment, top))
        return lambda _: planes

    def _store(self, accumulator: Accumulator, top: Value) -> None:
        quad, lane = warps.quad_place()
        for j in range(self._size // _FRAGMENT):
            for i in (0, 1):
                pair = accumulator.fragment(0, 0, i, j)
                for own in (0, 1):
                    column = top + _FRAGMENT * i + quad
                    self._at(2 * lane + own, column, _FRAGMENT * j * self._size).store(pair[own])

    def _fragment(self, top: Value, i: int, j: int) -> Value:
        (quad, lane), (far, near) = warps.quad_place(), divmod(_FRAGMENT * j, warps.WARP)
        further = _FRAGMENT * i * self._size + far * warps.WARP
        return self._at(top + quad, 2 * lane + near, further).load(F32.vector(2))

    def _in_registers(self, source: Source) -> Source:
        loaded = [[source(i, j) for j in range(self._size // _FRAGMENT)] for i in (0, 1)]
        return lambda i, j: loaded[i][j]

    def _at(self, row: Value, column: Value, further: int) -> AlignedPointer:
        """Four neighbouring rows, or every other one of eight, have a column in different banks."""
        swizzle = ((row ^ (row >> 2 & 1)) & 3) * _FRAGMENT
        element = row * self._size + (column ^ swizzle)
        address = self._sums + element * F32.itemsize + further * F32.itemsize
        return AlignedPointer(gpu.in_shared(address).address)

    def _meet(self) -> None:
        gpu.instruction("bar.sync", f"1, {self._config.tiling.consumers * WARPGROUP}")
