"""The element-wise work between a chain's products, on a consumer's registers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from gemmsmith import ir
from gemmsmith.cuda.codegen.accessors import Accessor
from gemmsmith.cuda.codegen.chains import functions, operands
from gemmsmith.cuda.codegen.chains.cells import Arrays, Cell
from gemmsmith.cuda.codegen.chains.config import ChainConfig
from gemmsmith.cuda.codegen.chains.matrices import WarpMatrix
from gemmsmith.cuda.codegen.chains.operands import ForEachKey, ForEachRow, InSlab
from gemmsmith.cuda.codegen.fragments import Fragments, WarpTile
from gemmsmith.cuda.codegen.hopper.config import WARP_ROWS
from gemmsmith.cuda.codegen.hopper.wgmma import Slab
from gemmsmith.ir import F32, I64, Span, Value, Variable
from gemmsmith.kernel.chains import Coordinate, Stage, Tile
from gemmsmith.kernel.formats import format_of
from gemmsmith.kernel.matrices import Matrix, is_fixed
from gemmsmith.kernel.views import View

_ALL = 256
"""Registers enough for every fragment of a step. The planner has left room for them."""


class Middle:
    """For one cell, and the warp whose rows start at `top`. Its results are in `tiles`."""

    def __init__(
        self, config: ChainConfig, arrays: Arrays, cell: Cell, top: Value, matrix: WarpMatrix | None
    ) -> None:
        self._config, self._arrays, self._cell, self._top = config, arrays, cell, top
        problem, zero = config.problem, ir.constant(0, F32)
        registers = range(config.tiling.keys // 2)
        self.tiles = [[Variable(zero) for _ in registers] for _ in range(problem.tiles)]
        self._constant: dict[int, Accessor] = {
            number: InSlab(self.tiles[operand.number])
            for number, operand in enumerate(problem.middle.operands)
            if isinstance(operand, Tile)
        }
        self._early: dict[int, Accessor] = {}
        self._matrix = matrix
        if config.matrix and matrix:
            self._constant[config.matrix.number] = matrix
            self._request = partial(matrix.request, arrays.plane(config.matrix.array), top)
            self._request(cell.first)
        for step in (*problem.middle.instructions, *problem.whole.instructions):
            if step.op == "load" and step.detail not in self._constant:
                self._hold_if_uniform(step.detail, format_of(step.dtype).carried)

    def prefetch(self, key: Value) -> None:
        """Start the loads that every step needs, so that they arrive during the first products."""
        self._early = self._started(self._config.problem.whole, key, self._constant)

    def run(self, key: Value, products: Sequence[Slab]) -> None:
        """Only the steps at the edge of a mask, or of the keys, pay for it."""
        problem, cell, stop = self._config.problem, self._cell, key + self._config.tiling.keys
        if self._matrix:
            self._matrix.wait()
        if problem.ranges is None:
            self._run(problem.whole, key, products, self._early)
        else:
            is_whole = (key >= cell.whole_first) & (stop <= cell.whole_stop)
            with ir.branch(is_whole) as (whole, masked):
                with whole:
                    self._run(problem.whole, key, products, self._early)
                with masked:
                    accessors = self._started(problem.middle, key, self._early)
                    self._run(problem.middle, key, products, accessors)
        if self._matrix:
            self._request(stop, stop < cell.stop)
        if not self._config.has_whole_tiles:
            with ir.rarely(stop.to(I64) > problem.keys):
                self._drop_keys_past_the_end(self._fragments(key))

    def _run(
        self, stage: Stage, key: Value, products: Sequence[Slab], accessors: dict[int, Accessor]
    ) -> None:
        operands.run(stage, accessors, self._fragments(key), products, functions.generate)

    def _drop_keys_past_the_end(self, fragments: Fragments) -> None:
        nothing = -math.inf if self._config.problem.is_online else 0
        for tile in self.tiles:
            for number, register in enumerate(tile):
                exists = fragments.has_column(number // 4, number & 1)
                register.value = ir.select(exists, register.value, nothing)

    def _hold_if_uniform(self, number: int, type: ir.Type) -> None:
        operand = self._config.problem.middle.operands[number]
        assert isinstance(operand, View | Coordinate)
        fragments = self._fragments(self._cell.first)
        accessor = operands.accessor(operand, None, self._arrays, fragments, 0)
        if accessor.has_uniform_rows:
            self._constant[number] = ForEachRow([accessor.read(type, i, 0) for i in range(2)])

    def _started(self, stage: Stage, key: Value, known: dict[int, Accessor]) -> dict[int, Accessor]:
        loaded = dict.fromkeys(step.detail for step in stage.instructions if step.op == "load")
        return known | {x: self._start(x, key) for x in loaded if x not in known}

    def _start(self, number: int, key: Value) -> Accessor:
        config, operand = self._config, self._config.problem.middle.operands[number]
        assert isinstance(operand, View | Coordinate)
        if isinstance(operand, View) and is_fixed(operand.row_stride, 0):
            matrix = self._arrays.matrix(operand)
            if type(matrix) is Matrix and matrix.is_plain:
                return ForEachKey(matrix, key, config.tiling.keys, config.problem.keys)
        reach = config.middle_reaches[number]
        accessor = operands.accessor(operand, reach, self._arrays, self._fragments(key), _ALL)
        accessor.prefetch()
        return accessor

    def _fragments(self, key: Value) -> Fragments:
        problem, tile = self._config.problem, WarpTile(WARP_ROWS, self._config.tiling.keys)
        corner = self._top.to(I64), key.to(I64)
        fragments = Fragments.of(tile, corner, Span(0, problem.rows), problem.keys)
        return replace(fragments, room=None) if self._config.has_whole_tiles else fragments
