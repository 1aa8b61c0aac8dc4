"""The code for each reduction to a single value. `graph.states` declares their states.

A reducer makes a state from one value or from a piece of a row, and merges two states. Merging
works lane by lane, so it serves a row's pieces as scalars and a column's rows as vectors.
"""

from __future__ import annotations

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.ir import F64, Int, Span, Value, Variable, blocks, loop, select
from gemmsmith.ir.math import exp_nonpositive
from gemmsmith.kernel import operators
from gemmsmith.kernel.matrices import Matrix

State = Sequence[Value]
Combine = Callable[[Value, Value], Value]


def _same(x: Value) -> Value:
    return x


class Fold(NamedTuple):
    """Combines a `term` of every value. Combining with `neutral` must change nothing."""

    combine: Combine
    neutral: Value
    term: Callable[[Value], Value] = _same


@dataclass(frozen=True)
class Piece:
    """The values of some columns of a row, in scratch that may be read a vector past its end."""

    values: Matrix
    columns: Span
    lanes: int

    def load(self, position: Int, lanes: int = 1) -> Value:
        return self.values.load(0, position, lanes)

    def fold(self, *folds: Fold) -> list[Value]:
        """Run some folds in one pass. Four vectors at a time hide their latency."""
        wide, size = 4 * self.lanes, self.columns.size
        whole = size & -wide
        totals = [Variable(fold.neutral.splat(wide)) for fold in folds]
        with loop(whole, step=wide) as position:
            x = self.load(position, wide)
            for total, (combine, _, term) in zip(totals, folds, strict=True):
                total.value = combine(term(x), total.value)
        pairs = zip(totals, folds, strict=True)
        totals = [Variable(ir.fold(total.value, fold.combine, self.lanes)) for total, fold in pairs]
        with blocks(Span(whole, size - whole), self.lanes) as edge:
            x, exists = self.load(edge.start, self.lanes), ir.first_lanes(edge.size, self.lanes)
            for total, (combine, neutral, term) in zip(totals, folds, strict=True):
                total.value = combine(select(exists, term(x), neutral), total.value)
        return [
            ir.fold(total.value, fold.combine) for total, fold in zip(totals, folds, strict=True)
        ]

    def sum_of(self, term: Callable[[Value], Value] = _same) -> Fold:
        return Fold(operator.add, self.constant(0), term)

    def constant(self, number: int) -> Value:
        return ir.constant(number, self.load(0).type)


@contextmanager
def _each_nan(piece: Piece, total: Value) -> Iterator[Value]:
    """Run the body for the position of each NaN, last first.

    The quick comparisons ignore NaN, but it shows in the piece's `total`, which is cheap to keep.
    """
    with ir.rarely(total != total), loop(piece.columns.size) as step:
        position = piece.columns.size - 1 - step
        with ir.when(piece.load(position) != piece.load(position)):
            yield position


class Reducer(ABC):
    @abstractmethod
    def of_value(self, x: Value, index: Int) -> State: ...

    @abstractmethod
    def of_piece(self, piece: Piece) -> State: ...

    @abstractmethod
    def merge(self, earlier: State, later: State) -> State: ...

    def absorb(
        self,
        state: State,
        fields: Sequence[Matrix],
        is_first: Value,
        column: Int,
        count: Int | None,
    ) -> None:
        """Merge a state into the one that `fields` hold, or with `is_first` replace it."""
        lanes = max(value.type.lanes for value in state)
        earlier = [field.load(0, column, lanes, count) for field in fields]
        for field, alone, merged in zip(fields, state, self.merge(earlier, state), strict=True):
            field.store(0, column, select(is_first, alone, merged), count)


@dataclass(frozen=True)
class Total(Reducer):
    """A sum or a product. A piece is short, so only the running total needs float64."""

    op: str
    neutral: int

    def of_value(self, x: Value, index: Int) -> State:
        return [x.to(F64) if x.type.is_float else x]

    def of_piece(self, piece: Piece) -> State:
        (total,) = piece.fold(Fold(partial(operators.apply, self.op), piece.constant(self.neutral)))
        return self.of_value(total, 0)

    def merge(self, earlier: State, later: State) -> State:
        return [operators.apply(self.op, earlier[0], later[0])]


@dataclass(frozen=True)
class Extreme(Reducer):
    """The maximum or the minimum. NaN wins."""

    op: str

    def of_value(self, x: Value, index: Int) -> State:
        return [x]

    def of_piece(self, piece: Piece) -> State:
        first = piece.load(0)
        quick = Fold(ir.greater if self.op == "maximum" else ir.lesser, first)
        if not first.type.is_float:
            return piece.fold(quick)
        best, total = piece.fold(quick, piece.sum_of())
        result = Variable(best)
        with _each_nan(piece, total) as position:
            result.value = piece.load(position)
        return [result.value]

    def merge(self, earlier: State, later: State) -> State:
        return [operators.apply(self.op, earlier[0], later[0])]


@dataclass(frozen=True)
class Position(Reducer):
    """The first place of the maximum or the minimum."""

    op: str

    def of_value(self, x: Value, index: Int) -> State:
        return [x, ir.as_value(index)]

    def of_piece(self, piece: Piece) -> State:
        """Each lane notes the group that held its best value, so only one group is searched."""
        better = ir.greater if self.op == "maximum" else ir.lesser
        lanes, size, first = piece.lanes, piece.columns.size, piece.load(0)
        wide = min(4 * lanes, 64)
        bests, total = Variable(first.splat(lanes)), Variable(piece.constant(0).splat(lanes))
        groups = Variable(ir.constant(0, ir.I32.vector(lanes)))

        def note(x: Value, start: Int, summand: Value) -> None:
            wins = x > bests.value if self.op == "maximum" else x < bests.value
            groups.value = select(wins, ir.as_value(start).to(ir.I32), groups.value)
            bests.value = better(x, bests.value)
            total.value += summand

        whole = size & -wide
        with loop(whole, step=wide) as start:
            x = piece.load(start, wide)
            note(ir.fold(x, better, lanes), start, ir.fold(x, operator.add, lanes))
        with blocks(Span(whole, size - whole), lanes) as edge:
            x = select(ir.first_lanes(edge.size, lanes), piece.load(edge.start, lanes), first)
            note(x, edge.start, x)

        best = ir.fold(bests.value, better)
        group = ir.fold(
            select(bests.value != best, ir.as_value(size - 1).to(ir.I32), groups.value), ir.lesser
        ).to(ir.I64)
        position = Variable(group + ir.first_lane(piece.load(group, wide) == best))
        with _each_nan(piece, ir.fold(total.value, operator.add)) as at:
            position.value = at
        return [piece.load(position.value), piece.columns.start + position.value]

    def merge(self, earlier: State, later: State) -> State:
        old, new = earlier[0], later[0]
        holds = (old >= new if self.op == "maximum" else old <= new) | (old != old)
        return [select(holds, x, y) for x, y in zip(earlier, later, strict=True)]


class LogSumExp(Reducer):
    """Beside a peak that is not finite, the sum is 1, so that the peak is the answer."""

    def of_value(self, x: Value, index: Int) -> State:
        return [x, ir.constant(1, F64)]

    def of_piece(self, piece: Piece) -> State:
        (peak,) = Extreme("maximum").of_piece(piece)
        (total,) = piece.fold(piece.sum_of(lambda x: exp_nonpositive(x - peak)))
        return self._state(peak, total.to(F64))

    def merge(self, earlier: State, later: State) -> State:
        (old, old_total), (new, new_total) = earlier, later
        scale = exp_nonpositive(-ir.absolute(old - new)).to(F64)
        higher = select(old >= new, old_total, new_total)
        lower = select(old >= new, new_total, old_total)
        return self._state(operators.apply("maximum", old, new), higher + lower * scale)

    def _state(self, peak: Value, total: Value) -> State:
        return [peak, select(ir.absolute(peak) < math.inf, total, 1)]


class Moments(Reducer):
    """Deviations are taken from a nearby mean, so that a large offset cancels nothing."""

    def of_value(self, x: Value, index: Int) -> State:
        return [ir.constant(1, F64), x.to(F64), (x - x).to(F64)]

    def of_piece(self, piece: Piece) -> State:
        count = ir.as_value(piece.columns.size).to(F64)
        (total,) = piece.fold(piece.sum_of())
        guess = (total.to(F64) / count).to(total.type)
        sums = piece.fold(
            piece.sum_of(lambda x: x - guess), piece.sum_of(lambda x: (x - guess) * (x - guess))
        )
        missed, squares = (value.to(F64) for value in sums)
        squares = operators.apply("relu", squares - missed * missed / count)
        return [count, guess.to(F64) + missed / count, squares]

    def merge(self, earlier: State, later: State) -> State:
        (m, old_mean, old_squares), (n, new_mean, new_squares) = earlier, later
        gap, share = new_mean - old_mean, n / (m + n)
        return [m + n, old_mean + gap * share, old_squares + new_squares + gap * gap * m * share]


REDUCERS: dict[str, Reducer] = {
    "sum": Total("add", 0),
    "prod": Total("multiply", 1),
    "max": Extreme("maximum"),
    "min": Extreme("minimum"),
    "argmax": Position("maximum"),
    "argmin": Position("minimum"),
    "logsumexp": LogSumExp(),
    "moments": Moments(),
}
