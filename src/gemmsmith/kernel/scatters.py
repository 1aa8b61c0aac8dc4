"""What the kernels that sort indices and add at them have to compute, on any back end.

A scatter is a gather: once the indices are sorted, each row of the result adds up its own terms.
That needs no atomic additions, and keeps the terms in their order.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from gemmsmith import ir
from gemmsmith.ir import I64, U64, Int, Value
from gemmsmith.kernel.matrices import Matrix
from gemmsmith.kernel.parameters import Runtime
from gemmsmith.kernel.views import View


@dataclass(frozen=True)
class SortProblem:
    """`graph.sorting.Sorting`, for `count` keys. Each view is one row."""

    count: int
    bins: int
    wraps: bool
    keys: View
    order: View
    bounds: View

    @property
    def headline(self) -> str:
        return f"sort of {self.count} keys into {self.bins} bins"

    @property
    def all_views(self) -> list[View]:
        return [self.keys, self.order, self.bounds]

    def with_views(self, change: Callable[[View], View]) -> SortProblem:
        return SortProblem(self.count, self.bins, self.wraps, *map(change, self.all_views))

    def for_any_size(self) -> SortProblem:
        sized = replace(self, count=Runtime(self.count), bins=Runtime(self.bins))
        return sized.with_views(View.generalised)

    def bin_of(self, key: Value) -> Value:
        """`bins` for a key that is in none."""
        key = key.to(I64)
        key = ir.select(key < 0, key + self.bins, key) if self.wraps else key
        return ir.lesser(key.view(U64), ir.as_value(self.bins).view(U64)).view(I64)


@dataclass(frozen=True)
class ScatterProblem:
    """In each matrix of a batch, row r of `target` is that of `base` plus some rows of `terms`.

    Their numbers are in `order`, from `bounds` r to r + 1. There are `count` rows of terms.
    """

    shape: tuple[int, int, int]
    count: int
    terms: View
    base: View
    target: View
    order: View
    bounds: View

    @property
    def headline(self) -> str:
        matrices, rows, columns = self.shape
        batch = f"{matrices} of " * (matrices > 1)
        return f"scatter, {batch}{self.count} x {columns} into {rows} rows"

    @property
    def all_views(self) -> list[View]:
        return [self.terms, self.base, self.target, self.order, self.bounds]

    def with_views(self, change: Callable[[View], View]) -> ScatterProblem:
        return ScatterProblem(self.shape, self.count, *map(change, self.all_views))

    def for_any_size(self) -> ScatterProblem:
        matrices, rows, columns = map(Runtime, self.shape)
        sized = replace(self, shape=(matrices, rows, columns), count=Runtime(self.count))
        return sized.with_views(View.generalised)


IndexProblem = SortProblem | ScatterProblem


@dataclass(frozen=True)
class Scatter:
    """One matrix of a `ScatterProblem`, in generated code."""

    terms: Matrix
    base: Matrix
    target: Matrix
    order: Matrix
    bounds: Matrix

    def add_up(self, row: Int, column: Int, lanes: int, count: Int | None, ahead: int = 1) -> None:
        """One vector of the target. Its terms are loaded so many `ahead` at a time."""
        type = self.target.format.carried.vector(lanes)
        start, stop = self.bounds.load(0, row), self.bounds.load(0, row + 1)
        total = ir.Variable(self.base.read(type, row, column, count).splat(lanes))
        with ir.loop(start, stop, step=ahead) as first:
            places = [first, *(ir.lesser(first + i, stop - 1) for i in range(1, ahead))]
            sources = [self.order.load(0, place) for place in places]
            terms = [self.terms.read(type, source, column, count) for source in sources]
            total.value += terms[0]
            for i in range(1, ahead):
                total.value = ir.select(first + i < stop, total.value + terms[i], total.value)
        self.target.store(row, column, total.value, count)
