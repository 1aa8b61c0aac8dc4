"""Takes a thread's sums through the epilogue, from registers straight to global memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from gemmsmith import ir
from gemmsmith.cuda import warps
from gemmsmith.cuda.blueprint import WARP_COLUMNS, Blueprint
from gemmsmith.graph.dtypes import DType, named
from gemmsmith.ir import AlignedPointer, Int, Pointer, Type, Value, Variable, when
from gemmsmith.kernel.epilogue import Downwards, Epilogue, Fragment
from gemmsmith.kernel.formats import format_of
from gemmsmith.kernel.matrices import Matrix
from gemmsmith.kernel.program import Sweep
from gemmsmith.kernel.reducers import REDUCERS
from gemmsmith.kernel.work import Group, Item

Source = Callable[[int, int, "Int | None"], Value]
"""Gives a plane's sums for one of the thread's rows and pairs, of which so many exist."""

_ALONG_A_ROW, _DOWN_A_COLUMN = (1, 2), (4, 8, 16)
"""The bits in which the numbers of the lanes that share one differ."""


@dataclass(frozen=True)
class _Paired(Matrix):
    """Every pair of neighbours is one aligned vector."""

    def address(self, row: Int, column: Int) -> Pointer:
        return AlignedPointer(super().address(row, column).address)


@dataclass(frozen=True, kw_only=True)
class _Held(Matrix):
    """A register that stands where the epilogue expects a buffer or a reduction's state."""

    held: Variable

    @classmethod
    def of(cls, dtype: DType, lanes: int, kind: str = "sum") -> _Held:
        """It starts as what changes no reduction of this kind."""
        format = format_of(dtype)
        type = format.carried
        lowest = -math.inf if type.is_float else -(type.kind == "i") << (type.bits - 1)
        highest = math.inf if type.is_float else lowest - 1
        neutral = {"sum": 0, "prod": 1, "max": lowest, "min": highest}[kind]
        held = Variable(ir.constant(neutral, type.vector(lanes)))
        return cls(ir.null(), format, 0, int(lanes > 1), held=held)

    def read(self, type: Type, row: Int, column: Int, count: Int | None = None) -> Value:
        return self.held.value

    def store(self, row: Int, column: Int, value: Value, count: Int | None = None) -> None:
        self.held.value = value


class Sink:
    """A warp reduces its own tile, which is one stretch of each row and of each column."""

    def __init__(
        self,
        plan: Blueprint,
        buffer: Callable[[Int], Pointer],
        item: Item,
        rows: list[Value],
        columns: list[Value],
    ) -> None:
        self.plan, self.buffer, self.item = plan, buffer, item
        self.rows, self.columns = rows, columns
        self.program, states = plan.problem.epilogue, plan.problem.column_states
        accumulated = (step.detail for step in self.program.instructions if step.op == "accumulate")
        self._kinds = {field: kind for kind, (field,) in accumulated}
        self._down = [
            [_Held.of(named(view.format.name), 2, self._kinds[i]) for i, view in enumerate(states)]
            for _ in columns
        ]

    def take(self, planes: Sequence[Source], group: Group) -> None:
        views = zip(self.plan.problem.views, self.plan.is_paired, strict=True)
        matrices = []
        for view, is_paired in views:
            matrix = view.matrix(self.buffer, self.item.batch, group.number)
            is_whole = is_paired and self.plan.has_even_columns
            matrices.append(_Paired(**vars(matrix)) if is_whole else matrix)
        for i, row in enumerate(self.rows):
            exists = (row >= group.rows.start) & (row < group.rows.stop)
            self._take_row(planes, i, exists, [matrix.at(row, 0) for matrix in matrices])

    def _take_row(
        self, planes: Sequence[Source], i: int, exists: Value, matrices: list[Matrix]
    ) -> None:
        program, stop = self.program, self.item.columns.stop
        kinds = {field: x.kind for x in program.reductions for field in x.fields}
        buffers = {
            number: _Held.of(buffer.dtype, 1 if buffer.kept else 2, kinds.get(number, "sum"))
            for number, buffer in enumerate(program.buffers, len(planes))
        }
        windows = [buffers[window.buffer] for window in program.windows]
        for j, column in enumerate(self.columns):
            count = None if self.plan.has_even_columns else ir.lesser(stop - column, 2)
            sums = cache(lambda plane, j=j, count=count: planes[plane](i, j, count))
            downwards = Downwards(self._down[j], self.rows[i], ir.as_value(False))
            with when(exists & (column < stop)):
                for part in program.along:
                    if isinstance(part, Sweep):
                        epilogue = Epilogue(part.instructions, [*matrices, *windows], downwards)
                        epilogue.finish(Fragment(column, 2, count, sums))
                        continue
                    ((source,), (field,)) = part.inputs, part.fields
                    pair = buffers[source].held.value if source in buffers else sums(source)
                    _absorb(part.kind, pair, count, buffers[field].held)
        if not kinds:
            return
        for field, kind in kinds.items():
            _combine(kind, buffers[field].held, _ALONG_A_ROW)
        first = self.columns[0]
        with when(exists & (first < stop) & (warps.quad_place()[1] == 0)):
            states = [matrix.at(0, first // WARP_COLUMNS) for matrix in matrices]
            for sweep in program.after:
                assert isinstance(sweep, Sweep)
                epilogue = Epilogue(sweep.instructions, [*states, *windows])
                epilogue.finish(Fragment(0, 1, None, [].__getitem__))

    def close(self) -> None:
        """Store the states of the reductions down the columns."""
        top, stop = self.rows[0], self.item.columns.stop
        is_writer = (warps.quad_place()[0] == 0) & (top < self.item.rows.stop)
        for field, view in enumerate(self.plan.problem.column_states):
            state = view.matrix(self.buffer, self.item.batch).at(top // WARP_COLUMNS, 0)
            for column, held in zip(self.columns, self._down, strict=True):
                _combine(self._kinds[field], held[field].held, _DOWN_A_COLUMN)
                with when(is_writer & (column < stop)):
                    state.store(0, column, held[field].held.value, ir.lesser(stop - column, 2))


def _absorb(kind: str, pair: Value, count: Int | None, state: Variable) -> None:
    reducer = REDUCERS[kind]
    for lane in (0, 1):
        (merged,) = reducer.merge([state.value], reducer.of_value(pair[lane], 0))
        state.value = ir.select(count is None or count > lane, merged, state.value)


def _combine(kind: str, state: Variable, distances: Sequence[int]) -> None:
    def merge(x: Value, y: Value) -> Value:
        return REDUCERS[kind].merge([x], [y])[0]

    lanes = range(state.type.lanes)
    state.value = ir.join([warps.combined(state.value[lane], merge, distances) for lane in lanes])
