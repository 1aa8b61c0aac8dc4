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
    """One vector multiply-add: `lanes` products of `dtype`, each added to its own sum.

    With a `depth` above 1, that many neighbouring lanes hold successive steps of K for one column.
    B is packed to match. This fills the vectors when there are only a few columns.
    """

    dtype: DType
    lanes: int
    depth: int = 1

    @classmethod
    def widest(cls, target: Target, dtype: DType, depth: int = 1) -> Atom:
        return cls(dtype, target.vector_bytes // dtype.itemsize, depth)

    @property
    def type(self) -> Type:
        return Type.of(self.dtype).vector(self.lanes)

    @property
    def columns(self) -> int:
        return self.lanes // self.depth

    def zero(self) -> Value:
        return ir.constant(0, self.type)

    def vector(self, matrix: Matrix, row: Int, column: Int, count: Int | None = None) -> Value:
        """Neighbours in a row, with zeros after the first `count`."""
        if self.depth > 1:
            return matrix.address(row, column).load(self.type)
        return matrix.load(row, column, self.lanes, count).to(self.type)

    def broadcast(self, matrix: Matrix, row: Int, column: Int, count: Int | None = None) -> Value:
        """`depth` neighbours in a row, repeated for every column."""
        steps = matrix.load(row, column, self.depth, count).to(self.type)
        if self.depth == 1:
            return steps.splat(self.lanes)
        return ir.shuffle(steps, steps, [lane % self.depth for lane in range(self.lanes)])

    def multiply_add(self, a: Value, b: Value, sums: Value) -> Value:
        return ir.multiply_add(a, b, sums)

    def totals(self, sums: list[Value]) -> list[Value]:
        """A row's sums with one lane for each column."""
        if self.depth == 1:
            return sums
        row = ir.join(sums)
        for _ in range(self.depth.bit_length() - 1):
            even, odd = (ir.shuffle(row, row, range(i, row.type.lanes, 2)) for i in (0, 1))
            row = even + odd
        return [row]
