"""Arrays that are read through an array of indices, as `x[index]` is, with no copy."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from gemmsmith import ir
from gemmsmith.ir import I64, Int, Pointer, Value
from gemmsmith.kernel.matrices import Matrix, is_fixed, times


class Lookup(NamedTuple):
    """An index chooses among `length` places, `step` bytes apart.

    The indices lie from byte `first` to byte `last` of their buffer.
    """

    step: int
    length: int
    first: int
    last: int


@dataclass(frozen=True, kw_only=True)
class Indexed(Matrix):
    """An element is where `plain` has it, moved by its index. `origin` is that of the first.

    So a row's index is read once, when `at` moves to it. Along an axis on which the index changes,
    the stride is only there to show that the elements are neither equal nor adjacent.

    No index leads outside the array, and none is read from outside its own.
    """

    plain: Matrix
    indices: Matrix
    lookup: Lookup
    buffer: Pointer  # of the indices

    @classmethod
    def of(cls, plain: Matrix, indices: Matrix, lookup: Lookup, buffer: Pointer) -> Indexed:
        pairs = (plain.row_stride, indices.row_stride), (plain.column_stride, indices.column_stride)
        strides = (own if is_fixed(step, 0) else ir.as_value(lookup.step) for own, step in pairs)
        parts = {"plain": plain, "indices": indices, "lookup": lookup, "buffer": buffer}
        unmoved = cls(plain.origin, plain.format, *strides, **parts)  # type: ignore[arg-type]
        return replace(unmoved, origin=plain.origin + unmoved._distance(0, 0))

    @property
    def T(self) -> Self:
        return replace(super().T, plain=self.plain.T, indices=self.indices.T)

    def address(self, row: Int, column: Int) -> Pointer:
        moves = (row, self.indices.row_stride), (column, self.indices.column_stride)
        if all(is_fixed(place, 0) or is_fixed(step, 0) for place, step in moves):
            plain = self.plain
            return self.origin + times(row, plain.row_stride) + times(column, plain.column_stride)
        return self.plain.address(row, column) + self._distance(row, column)

    def _moved(self, row: Int, column: Int) -> Self:
        plain, indices = self.plain.at(row, column), self.indices.at(row, column)
        return replace(self, origin=self.address(row, column), plain=plain, indices=indices)

    def _distance(self, row: Int, column: Int) -> Value:
        step, length, first, last = self.lookup
        place = ir.lesser(ir.greater(self.indices.address(row, column) - self.buffer, first), last)
        index = (self.buffer + place).load(self.indices.format.stored).to(I64)
        forwards = ir.select(index < 0, index + length, index)
        return ir.lesser(ir.greater(forwards, 0), length - 1) * step

    def _bits(self, row: Int, column: Int, lanes: int, count: Int | None) -> Value:
        if is_fixed(self.indices.column_stride, 0):
            return super()._bits(row, column, lanes, count)
        stored = self.format.stored
        bits = ir.join([self.address(row, column + lane).load(stored) for lane in range(lanes)])
        if count is None or lanes == 1:
            return bits
        return ir.select(ir.first_lanes(count, lanes), bits, 0)
