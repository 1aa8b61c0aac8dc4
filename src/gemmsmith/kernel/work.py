"""The work map: which part of the problem each numbered cell stands for."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.ir import Int, Span, Value


class Item(NamedTuple):
    """A rectangle of one group's output. Whoever has it runs all of K for it."""

    group: tuple[Int, ...]
    rows: Span
    columns: Span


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

    @contextmanager
    def items(self, first: Value, stop: Value) -> Iterator[Item]:
        """Run the body over a range of cells, with neighbours joined into large rectangles."""
        *batch, rows, columns = self.shape
        cursor = ir.Variable(first)
        with ir.repeat() as leave_if:
            left = stop - cursor.value
            leave_if(left <= 0)
            *group, i, j = _coordinates(cursor.value, (*batch, self.down, self.across))
            across = ir.lesser(left, self.across - j)
            whole_rows = ir.lesser(left // self.across, self.down - i)
            down = ir.select(across == self.across, whole_rows, 1)
            cursor.value += down * across
            yield Item(
                tuple(group),
                _span(i, down, self.cell_rows, rows),
                _span(j, across, self.cell_columns, columns),
            )


def _coordinates(number: Value, sizes: tuple[Int, ...]) -> list[Value]:
    coordinates = []
    for size in reversed(sizes[1:]):
        coordinates.append(number % size)
        number //= size
    return [number, *reversed(coordinates)]


def _span(first: Value, cells: Value, cell_size: Int, total: Int) -> Span:
    start = first * cell_size
    return Span(start, ir.lesser(cells * cell_size, total - start))
