"""The instructions that read an array at computed places. No index can lead outside it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from gemmsmith import ir
from gemmsmith.cuda.codegen.accessors import ByValue
from gemmsmith.cuda.codegen.fragments import Fragments
from gemmsmith.ir import I64, U64, Int, Type, Value
from gemmsmith.kernel.epilogue import Fragment
from gemmsmith.kernel.formats import format_of
from gemmsmith.kernel.matrices import Matrix
from gemmsmith.kernel.program import Instruction


@dataclass(frozen=True)
class RowLookups:
    """For a thread's row `i`. `array` gives a view's matrix, and `start` its buffer's address."""

    array: Callable[[int], Matrix | ByValue]
    start: Callable[[int], Value]
    fragments: Fragments
    i: int

    def generate(self, step: Instruction, args: Sequence[Value], fragment: Fragment) -> Value:
        j, type = fragment.column, format_of(step.dtype).carried
        assert isinstance(j, int)
        lanes = range(fragment.lanes)
        columns = [self.fragments.left + self.fragments.nearest(j, lane) for lane in lanes]
        if step.op == "scatter":
            return self._scatter(type, columns, *step.detail)
        view, stride, length = step.detail
        last = ir.as_value(length - 1).view(U64)
        places = (ir.lesser(args[0][lane].view(U64), last).view(I64) * stride for lane in lanes)
        return ir.join([self._read(view, type, *x) for x in zip(columns, places, strict=True)])

    def _positions(self, ruler: int, columns: Sequence[Value]) -> Value:
        matrix, row = self.array(ruler), self.fragments.rows[self.i]
        assert isinstance(matrix, Matrix)
        return ir.join([matrix.address(row, x) - ir.null() - self.start(ruler) for x in columns])

    def _scatter(
        self,
        type: Type,
        columns: Sequence[Value],
        values: tuple[int, Int],
        indices: tuple[int, Int],
        ruler: int,
        count: Int,
    ) -> Value:
        """Each element adds up, in order, the values whose index is its own."""
        own = self._positions(ruler, columns)

        def read(array: tuple[int, Int], type: Type, place: Value) -> Value:
            view, stride = array
            return ir.join([self._read(view, type, x, place * stride) for x in columns])

        total = ir.Variable(ir.constant(0, type.vector(len(columns))))
        with ir.loop(count) as place:
            is_own = read(indices, I64, place) == own
            with ir.rarely(ir.any_lane(is_own)):
                value = read(values, type, place)
                total.value = ir.select(is_own, total.value + value, total.value)
        return total.value

    def _read(self, view: int, type: Type, column: Value, offset: Int) -> Value:
        if isinstance(array := self.array(view), ByValue):
            return array.read(type, 0, 0)
        moved = replace(array, origin=array.origin + offset)
        return moved.read(type, self.fragments.rows[self.i], column)
