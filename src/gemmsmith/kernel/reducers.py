"""The code for each reduction to a single value. `graph.states` lists the fields of their states.

A reducer makes a state from one value or from a piece of a row, and merges two states. Merging
works lane by lane, so it serves a row's pieces as scalars and a column's rows as vectors.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from gemmsmith import ir
from gemmsmith.ir import F64, Int, Span, Value, Variable, blocks, loop, select
from gemmsmith.ir.math import exp_nonpositive
from gemmsmith.kernel import operators
from gemmsmith.kernel.views import Matrix

State = Sequence[Value]
Combine = Callable[[Value, Value], Value]

_add = partial(operators.apply, "add")


@dataclass(frozen=True)
class Piece:
    """The values of some columns of a row, in scratch that may be read a vector past its end."""

    values: Matrix
    columns: Span
    lanes: int

    def load(self, position: Int, lanes: int = 1) -> Value:
        return self.values.load(0, position, lanes)

    def fold(
        self, combine: Combine, neutral: Value, terms: Callable[[Value], State] = lambda x: [x]
    ) -> list[Value]:
        """Combine each of the `terms` of every value. Four vectors at a time hide the latency."""
        wide, size = 4 * self.lanes, self.columns.size
        whole = size & -wide
        count = len(terms(neutral))
        totals = [Variable(neutral.splat(wide)) for _ in range(count)]
        with loop(whole, step=wide) as position:
            for total, term in zip(totals, terms(self.load(position, wide)), strict=True):
                total.value = combine(total.value, term)
        totals = [Variable(ir.fold(total.value, combine, self.lanes)) for total in totals]
        with blocks(Span(whole, size - whole), self.lanes) as edge:
            exists = ir.first_lanes(edge.size, self.lanes)
            for total, term in zip(totals, terms(self.load(edge.start, self.lanes)), strict=True):
                total.value = combine(total.value, select(exists, term, neutral))
        return [ir.fold(total.value, combine) for total in totals]

    def constant(self, number: int) -> Value:
        return ir.constant(number, self.load(0).type)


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
        (total,) = piece.fold(partial(operators.apply, self.op), piece.constant(self.neutral))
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
        return piece.fold(partial(operators.apply, self.op), piece.load(0))

    def merge(self, earlier: State, later: State) -> State:
        return [operators.apply(self.op, earlier[0], later[0])]


@dataclass(frozen=True)
class Position(Reducer):
    """The first place of the maximum or the minimum."""

    op: str

    def of_value(self, x: Value, index: Int) -> State:
        return [x, ir.as_value(index)]

    def of_piece(self, piece: Piece) -> State:
        (best,) = Extreme(self.op).of_piece(piece)
        position, hits = Variable(0), Variable(ir.constant(0, ir.BOOL.vector(piece.lanes)))
        with ir.repeat() as leave_if:
            x = piece.load(position.value, piece.lanes)
            hits.value = (x == best) | (x != x)
            leave_if(ir.any_lane(hits.value))
            position.value += piece.lanes
        return [best, piece.columns.start + position.value + ir.first_lane(hits.value)]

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
        (total,) = piece.fold(_add, piece.constant(0), lambda x: [exp_nonpositive(x - peak)])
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
        count, zero = ir.as_value(piece.columns.size).to(F64), piece.constant(0)
        (total,) = piece.fold(_add, zero)
        guess = (total.to(F64) / count).to(zero.type)
        sums = piece.fold(_add, zero, lambda x: [x - guess, (x - guess) * (x - guess)])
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
