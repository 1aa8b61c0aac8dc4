"""The scan as matrix products, after Dakkak et al., "Accelerating Reduction and Scan Using Tensor
Core Units" (ICS 2019).

256 values are a 16 x 16 tile A. With U upper triangular ones, L strictly lower triangular ones and
J all ones, A U scans each row, and A U + (L A) J scans the tile. A total is a product with ones.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gemmsmith import ir
from gemmsmith.cpu.codegen import prefixes
from gemmsmith.cpu.codegen.atoms import Atom
from gemmsmith.cpu.codegen.tiles import OuterTiling
from gemmsmith.cpu.scans.scanners import Shifts, States
from gemmsmith.ir import Int, Span, Value, Variable, blocks, branch, loop
from gemmsmith.kernel.formats import format_of
from gemmsmith.kernel.matrices import Matrix
from gemmsmith.kernel.scans import store_sums

SIDE = prefixes.LANES


class Tiles:
    """The constant matrices, and room for the others."""

    def __init__(self, atom: Atom, exclusive: bool) -> None:
        type, format = atom.type.scalar, format_of(atom.dtype)
        size, columns = type.itemsize, ir.lane_numbers(SIDE, ir.I64)
        self.values, self.earlier, self.result, self.upper, self.lower, self.ones = (
            Matrix(ir.stack(SIDE * SIDE * size), format, SIDE * size, size, panel_width=SIDE)
            for _ in range(6)
        )
        with loop(SIDE) as i:
            self.upper.store(i, 0, (columns >= i + int(exclusive)).to(type))
            self.lower.store(i, 0, (columns < i).to(type))
            self.ones.store(i, 0, ir.constant(1, type.vector(SIDE)))
            self.values.store(i, 0, ir.constant(0, type.vector(SIDE)))


@dataclass(frozen=True)
class Triangles(Shifts):
    """A tile with a NaN or an infinity is left to `Shifts`, since 0 times either is NaN."""

    atom: Atom
    tiles: Tiles

    def add(self, span: Span, states: States) -> None:
        columns = Variable(ir.constant(0, self.type.vector(SIDE)))
        with blocks(span, SIDE * SIDE) as part:
            rows, _ = self._fill(part)
            columns.value += self._product(self.tiles.ones, self.tiles.values, 0, 1, rows)[0]
        self.tiles.earlier.store(0, 0, columns.value)
        total = self._product(self.tiles.earlier, self.tiles.ones, 0, 1)[0][0]
        states.set(self.operator.step(states.get(), total))

    def scan(self, span: Span, states: States) -> None:
        with blocks(span, SIDE * SIDE) as part:
            (rows, total), (carry,) = self._fill(part), states.get()
            with branch(_is_finite(total)) as (finite, otherwise):
                with finite, loop(rows, step=self._height) as first:
                    self._scan_rows(part, first, rows, carry)
                with otherwise:
                    Shifts.scan(self, part, states)
            states.set((carry + total,))

    def _scan_rows(self, part: Span, first: Int, rows: Int, carry: Value) -> None:
        height, depth = self._height, ir.lesser(first + self._height, rows)
        for i, row in enumerate(
            self._product(self.tiles.lower, self.tiles.values, first, height, depth)
        ):
            self.tiles.earlier.store(i, 0, row)
        before = self._product(self.tiles.earlier, self.tiles.ones, 0, height)
        within = self._product(self.tiles.values, self.tiles.upper, first, height)
        for i, (x, y) in enumerate(zip(before, within, strict=True)):
            self.tiles.result.store(i, 0, carry + x + y)
        start = part.start + first * SIDE
        size = ir.lesser(part.stop - start, height * SIDE)

        def move(offset: Int, count: Int | None) -> None:
            row = self.tiles.result.load(offset // SIDE, 0, SIDE)
            store_sums(self.target, start + offset, row, count)

        prefixes.by_vectors(size, move)

    def scan_short(self, start: Int, size: int) -> None:
        """Each segment is a row, so A U is all that it takes."""
        with branch(_is_finite(self._fill_short(start, size))) as (finite, otherwise):
            with finite, self._each_row(self.tiles.upper, size) as (first, rows):
                for i, row in enumerate(rows):
                    position = start + (first + i) * size
                    store_sums(self.target, position, row, size if size < SIDE else None)
            with otherwise:
                Shifts.scan_short(self, start, size)

    def add_short(self, start: Int, size: int, segment: Int) -> None:
        self._fill_short(start, size)
        with self._each_row(self.tiles.ones, size) as (first, rows):
            store_sums(self.target, segment + first, ir.join([row[0] for row in rows]))

    @contextmanager
    def _each_row(self, b: Matrix, depth: int) -> Iterator[tuple[Int, list[Value]]]:
        with loop(SIDE, step=self._height) as first:
            yield first, self._product(self.tiles.values, b, first, self._height, depth)

    def _fill(self, part: Span) -> tuple[Int, Value]:
        """Lay values out in the tile, masking the last row. Gives their rows and their total."""
        total = Variable(ir.constant(0, self.type.vector(SIDE)))

        def move(offset: Int, count: Int | None) -> None:
            values = self._load(part.start + offset, count)
            self.tiles.values.store(offset // SIDE, 0, values)
            total.value += values

        prefixes.by_vectors(part.size, move)
        return (part.size + (SIDE - 1)) // SIDE, ir.fold(total.value, operator.add)

    def _fill_short(self, start: Int, size: int) -> Value:
        total = Variable(ir.constant(0, self.type.vector(SIDE)))
        with loop(SIDE) as row:
            values = self._load(start + row * size, size if size < SIDE else None)
            self.tiles.values.store(row, 0, values)
            total.value += values
        return ir.fold(total.value, operator.add)

    def _product(
        self, a: Matrix, b: Matrix, first: Int, rows: int, depth: Int = SIDE
    ) -> list[Value]:
        tiling = OuterTiling(self.atom, (rows,), (SIDE,))
        strip = [a.at(first + i, 0) for i in range(rows)]
        return [ir.join(row) for row in tiling.multiply(strip, b, None, None, SIDE, depth, None)]

    @property
    def _height(self) -> int:
        """As many rows as make eight vectors of sums."""
        return max(8 * self.atom.lanes // SIDE, 1)


def _is_finite(total: Value) -> Value | bool:
    return total - total == 0 if total.type.is_float else True
