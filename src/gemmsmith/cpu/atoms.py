"""The multiply-add that tiles are built from."""

from __future__ import annotations

from dataclasses import dataclass

from gemmsmith import ir
from gemmsmith.cpu.targets import Target
from gemmsmith.graph.dtypes import DType
from gemmsmith.ir import Int, Type, Value
from gemmsmith.kernel.views import Matrix


@dataclass(frozen=True)
class Atom:
    """One vector multiply-add: `lanes` products of `dtype`, each added to its own sum."""

    dtype: DType
    lanes: int

    @classmethod
    def widest(cls, target: Target, dtype: DType) -> Atom:
        return cls(dtype, target.vector_bytes // dtype.itemsize)

    @property
    def type(self) -> Type:
        return Type.of(self.dtype).vector(self.lanes)

    def zero(self) -> Value:
        return ir.constant(0, self.type)

    def vector(self, matrix: Matrix, row: Int, column: Int, count: Int | None = None) -> Value:
        """Neighbours in a row, with zeros after the first `count`."""
        return matrix.load(row, column, self.lanes, count).to(self.type)

    def broadcast(self, matrix: Matrix, row: Int, column: Int) -> Value:
        """One element in every lane."""
        return matrix.load(row, column).to(self.type).splat(self.lanes)

    def multiply_add(self, a: Value, b: Value, sums: Value) -> Value:
        return ir.multiply_add(a, b, sums)
