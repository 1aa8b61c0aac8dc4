"""The work map: which part of the problem each numbered cell stands for."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.ir import Int, Span, Value
from gemmsmith.kernel.matrices import Matrix, coordinates, is_fixed
from gemmsmith.kernel.problem import Problem

_ALL_OF_K = 1 << 62


class Item(NamedTuple):
    """A rectangle of one matrix's output. The thread or block that owns it runs all of K."""

    batch: tuple[Int, ...]
    rows: Span
    columns: Span


class Group(NamedTuple):
    """A ragged group: its number, its rows among those asked for, and its part of K."""

    number: Int
    rows: Span
    depth: Span | None


@contextmanager
def groups(problem: Problem, ends: Matrix | None, item: Item, rows: Span) -> Iterator[Group]:
    """Run the body for each group that has any of these rows."""
    if (cut := problem.cut) is None or ends is None:
        yield Group(0, rows, None)
        return
    if cut.axis == "depth":
        start, stop = group_bounds(ends, item.batch[0])
        yield Group(0, rows, Span(start, stop - start))
        return
    with groups_of_rows(problem, ends, rows) as group:
        yield group


@contextmanager
def groups_of_rows(problem: Problem, ends: Matrix, rows: Span) -> Iterator[Group]:
    """Rows past the last end form one more group, with the last one's number and none of K."""
    assert problem.cut is not None
    count = problem.cut.groups
    with ir.loop(count + 1) as place:
        number, is_padding = ir.lesser(place, count - 1), place == count
        start, stop = group_bounds(ends, number)
        start = ir.greater(ir.select(is_padding, stop, start), rows.start)
        stop = ir.select(is_padding, rows.stop, ir.lesser(stop, rows.stop))
        with ir.when(start < stop):
            depth = None if problem.adopts_groups else Span(0, ir.select(is_padding, 0, _ALL_OF_K))
            yield Group(number, Span(start, stop - start), depth)


def group_bounds(ends: Matrix, number: Int) -> tuple[Value, Value]:
    before = ends.load(0, ir.greater(number - 1, 0)).to(ir.I64)
    return ir.select(number == 0, 0, before), ends.load(0, number).to(ir.I64)


@dataclass(frozen=True)
class Grid:
    """Cuts each matrix of a batch into `down` by `across` cells, numbered along the rows."""

    shape: tuple[int, ...]
    cell_rows: int
    cell_columns: int
    down: int
    across: int

    @classmethod
    def over(cls, shape: tuple[int, ...], cell_rows: int, cell_columns: int) -> Grid:
        down, across = -(-shape[-2] // cell_rows), -(-shape[-1] // cell_columns)
        return cls(shape, cell_rows, cell_columns, down, across)

    @property
    def cells(self) -> int:
        return math.prod(self.shape[:-2]) * self.down * self.across

    def item(self, cell: Value) -> Item:
        *batch, rows, columns = self.shape
        *matrix, i, j = coordinates(cell, (*batch, self.down, self.across))
        spans = _span(i, 1, self.cell_rows, rows), _span(j, 1, self.cell_columns, columns)
        return Item(tuple(matrix), *spans)

    @contextmanager
    def items(self, first: Value, stop: Value) -> Iterator[Item]:
        """Run the body over a range of cells, with neighbours joined into large rectangles."""
        *batch, rows, columns = self.shape
        if is_fixed(self.down, 1) and is_fixed(self.across, 1):
            with ir.loop(first, stop) as cell:
                yield Item(tuple(coordinates(cell, tuple(batch))), Span(0, rows), Span(0, columns))
            return
        cursor = ir.Variable(first)
        with ir.repeat() as leave_if:
            left = stop - cursor.value
            leave_if(left <= 0)
            *matrix, i, j = coordinates(cursor.value, (*batch, self.down, self.across))
            across = ir.lesser(left, self.across - j)
            whole_rows = ir.lesser(left // self.across, self.down - i)
            down = ir.select(across == self.across, whole_rows, 1)
            cursor.value += down * across
            yield Item(
                tuple(matrix),
                _span(i, down, self.cell_rows, rows),
                _span(j, across, self.cell_columns, columns),
            )


def _span(first: Value, cells: Int, cell_size: Int, total: Int) -> Span:
    start = first * cell_size
    return Span(start, ir.lesser(cells * cell_size, total - start))
