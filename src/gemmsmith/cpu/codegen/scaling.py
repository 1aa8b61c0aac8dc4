"""Scales and zero points, applied to a tile's accumulators and not to its operands.

K goes by in periods, within which no scale changes. Tiles multiply a period's bare codes, and
the results are then scaled and added up. An integer atom's offset and B's zero points add a
multiple of each row of A to them, so those rows' totals are all that it takes to remove that.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.cpu.codegen.atoms import Accumulators, Atom, WordAtom
from gemmsmith.cpu.codegen.overflows import Operands, mended
from gemmsmith.ir import I32, Int, Span, Type, Value, Variable, loop
from gemmsmith.kernel.formats import FORMATS
from gemmsmith.kernel.matrices import Matrix, is_fixed
from gemmsmith.kernel.problem import Problem, Term

UNIT = 16
"""Periods and long segments are multiples of this many steps, so none starts inside a word."""

_ENDLESS = 1 << 40
_COLUMNS_AHEAD = 128


def period_of(*terms: Term) -> int:
    """The steps of K over which no scale changes, or 0 if none ever does."""
    varying = (part for a, b, _ in terms for view in (a.T, b) for part in view.parts[1:])
    return math.gcd(*(part.block[0] for part in varying if not is_fixed(part.row_stride, 0)))


def scales_accumulators(problem: Problem) -> bool:
    """False if packing must apply the scales, as when blocks are tiny or groups start anywhere."""
    if problem.scales_operands:
        return False
    is_cut = problem.cut is not None and problem.cut.axis == "depth"
    periods = map(period_of, problem.terms)
    return all(period == 0 or (period % UNIT == 0 and not is_cut) for period in periods)


class Scaling(NamedTuple):
    """What is yet to be applied to a strip's accumulators. The strip begins at `start` along K."""

    period: int
    start: Int
    a: Matrix | None
    b: Matrix | None
    zeros: Matrix | None
    offset: int
    operands: Operands | None  # if either has scales

    def at(self, row: Int, k: Int, column: Int) -> Scaling:
        b, zeros = (part and part.at(k, column) for part in (self.b, self.zeros))
        a, operands = (
            self.a and self.a.at(row, k),
            self.operands and self.operands.at(row, k, column),
        )
        return self._replace(start=self.start + k, a=a, b=b, zeros=zeros, operands=operands)

    @property
    def needs_row_totals(self) -> bool:
        return bool(self.offset or self.zeros)


def split_off_scales(
    atom: Atom, period: int, a: Matrix, b: Matrix
) -> tuple[Matrix, Matrix, Scaling | None]:
    """The operands as bare codes, and the scaling that is left for their accumulators."""
    offset = atom.offset if isinstance(atom, WordAtom) else 0
    zeros = b.zeros if isinstance(atom, WordAtom) and not atom.type.is_float else None
    operands = Operands(a, b) if a.scales or b.scales else None
    if not (operands or offset):
        return a, b, None
    scaling = Scaling(period, 0, a.scales, b.scales, zeros, offset, operands)
    return (
        replace(a, scales=None),
        replace(b, scales=None, zeros=None if zeros else b.zeros),
        scaling,
    )


class Scaler:
    """Generates the scaling of one strip's tiles. `rows` has the number of each of their rows."""

    def __init__(
        self, scaling: Scaling, atom: Atom, a: Sequence[Matrix], rows: Sequence[Int], depth: Int
    ) -> None:
        self.scaling, self.rows, self.depth = scaling, rows, depth
        if scaling.needs_row_totals:
            assert isinstance(atom, WordAtom)
            periods = depth // scaling.period + 2 if scaling.period else 1
            size = I32.itemsize * len(a)
            self._totals = Matrix(ir.stack(periods * size), FORMATS["int32"], size, I32.itemsize)
            with self._periods() as (number, span):
                for i, row in enumerate(a):
                    self._totals.store(number, i, atom.row_total(row.at(0, span.start), span.size))

    @contextmanager
    def _periods(self) -> Iterator[tuple[Value, Span]]:
        period = self.scaling.period or _ENDLESS
        behind = self.scaling.start % period if self.scaling.period else 0
        number = Variable(0)
        with loop(ir.select(self.depth > 0, -behind, 0), self.depth, step=period) as k:
            start = ir.greater(k, 0)
            yield number.value, Span(start, ir.lesser(k + period, self.depth) - start)
            number.value += 1

    def scaled(
        self,
        multiply: Callable[[Span], Accumulators],
        zero: Accumulators,
        column: Int,
        count: Int | None,
    ) -> Accumulators:
        """A tile's scaled accumulators, shaped like `zero`. `multiply` gives the unscaled ones."""
        totals = [[Variable(vector) for vector in row] for row in zero]
        with self._periods() as (number, span):
            bare, here = multiply(span), self.scaling.at(0, span.start, column)
            type = zero[0][0].type
            if here.needs_row_totals:
                bare = self._corrected(bare, here, number, count)
            down = [here.a.read(type.scalar, row, 0) if here.a else None for row in self.rows]
            across = [_of_columns(here.b, type, j, count) for j in range(len(zero[0]))]
            for row, vectors, of_row in zip(totals, bare, down, strict=True):
                for total, vector, of_columns in zip(row, vectors, across, strict=True):
                    total.value = _plus_scaled(total.value, vector.to(type), of_row, of_columns)
        acc = [[total.value for total in row] for row in totals]
        if (operands := self.scaling.operands) is None:
            return acc
        return mended(acc, operands.at(0, 0, column), self.rows, self.depth, count)

    def _corrected(
        self, acc: Accumulators, here: Scaling, number: Int, count: Int | None
    ) -> Accumulators:
        type, vectors = acc[0][0].type, len(acc[0])
        zeros = (_of_columns(here.zeros, type, j, count) for j in range(vectors))
        excess = [here.offset if zero is None else zero + here.offset for zero in zeros]
        totals = (self._totals.load(number, i) for i in range(len(acc)))
        return [
            [vector - total * each for vector, each in zip(row, excess, strict=True)]
            for row, total in zip(acc, totals, strict=True)
        ]


def _of_columns(matrix: Matrix | None, type: Type, j: int, count: Int | None) -> Value | None:
    """The first row's values for a tile's `j`th vector. The next tile's are prefetched."""
    if matrix is None:
        return None
    matrix.address(0, j * type.lanes + _COLUMNS_AHEAD).prefetch(level=2)
    return matrix.read(type, 0, j * type.lanes, count)


def _plus_scaled(total: Value, acc: Value, a: Value | None, b: Value | None) -> Value:
    """Two small scales are not multiplied together, which could underflow."""
    if a is not None and b is not None:
        return ir.multiply_add(acc * a, b, total)
    scale = b if a is None else a
    return total + acc if scale is None else ir.multiply_add(acc, scale, total)
