"""The operators of scans in generated code, for either back end and any count of lanes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from gemmsmith import ir
from gemmsmith.ir import Type, Value, Variable
from gemmsmith.kernel.formats import Format

State: TypeAlias = tuple[Value, ...]
"""What an operator knows of some neighbouring values."""

_NOISE = 2.0**-1054
"""A decaying product sticks at one of the least subnormals, where a predicted one is 0."""


@dataclass(frozen=True)
class Operator:
    """A monoid. `combine` takes the earlier state first. It need not commute, or have an inverse.

    Grouping the values otherwise than the sequential loop does may change more than the rounding,
    as when a part's product overflows and the loop's never does. Such an operator has a
    `tolerance`. Kernels then run the loop over each part from its predicted carry, and check that
    it ends on the next part's. Where it does not, they go by the loop alone.
    """

    identity: tuple[float, ...]
    padding: tuple[float, ...]  # for each source, a value that changes nothing

    tolerance: ClassVar[float] = 0

    def combine(self, earlier: State, later: State) -> State:
        raise NotImplementedError

    def lift(self, *values: Value) -> State:
        """The state of one element, from its value in each source."""
        return values

    def result(self, state: State) -> Value:
        return state[0]

    def step(self, state: State, *values: Value) -> State:
        return self.combine(state, self.lift(*values))

    def merge(self, earlier: Value, later: Value) -> Value:
        """`combine`, where a state is one word."""
        return self.combine((earlier,), (later,))[0]

    def empty(self, type: Type) -> State:
        return tuple(ir.constant(number, type) for number in self.identity)

    def start(self, type: Type, initial: Value | None) -> State:
        """The state before a segment."""
        first, *others = self.empty(type)
        return first if initial is None else initial.to(type).splat(type.lanes), *others

    def is_near(self, predicted: Value, found: Value) -> Value:
        """A quick part of `agrees`, for finite results."""
        room = ir.multiply_add(ir.absolute(found), self.tolerance, _NOISE)
        return ir.absolute(predicted - found) < room

    def agrees(self, predicted: Value, found: Value) -> Value:
        """Whether two float64 results differ only by rounding."""
        room = ir.multiply_add(ir.absolute(found), self.tolerance, _NOISE)
        is_near = (ir.absolute(predicted - found) <= room) & (room < math.inf)
        return is_near | (predicted == found) | ((predicted != predicted) & (found != found))


class Sum(Operator):
    def combine(self, earlier: State, later: State) -> State:
        return (earlier[0] + later[0],)


SUM = Sum((0,), (0,))


class Product(Operator):
    tolerance = 2.0**-36

    def combine(self, earlier: State, later: State) -> State:
        return (earlier[0] * later[0],)


class Maximum(Operator):
    def combine(self, earlier: State, later: State) -> State:
        return (_or_nan(later[0], ir.greater(later[0], earlier[0])),)


class Minimum(Operator):
    def combine(self, earlier: State, later: State) -> State:
        return (_or_nan(later[0], ir.lesser(later[0], earlier[0])),)


class LogSumExp(Operator):
    """The state is the peak, and the sum of `exp(x - peak)` over all the other values."""

    def lift(self, *values: Value) -> State:
        return values[0], ir.constant(0, values[0].type)

    def combine(self, earlier: State, later: State) -> State:
        (old, old_rest), (new, new_rest) = earlier, later
        rises = new > old
        kept, scaled = ir.select(rises, new_rest, old_rest), ir.select(rises, old_rest, new_rest)
        rest = ir.multiply_add(scaled + 1, self.share(old, new), kept)
        return ir.select(rises, new, old), rest

    @staticmethod
    def share(old: Value, new: Value) -> Value:
        """The exponential of the lesser peak, divided by that of the greater."""
        gap = ir.select(new == old, 0, -ir.absolute(new - old))  # equal infinities have none
        return ir.math.exp_nonpositive(gap)

    def result(self, state: State) -> Value:
        return state[0] + ir.math.log1p(state[1])


class Affine(Operator):
    """The state is the map `h -> a * h + b`, as `(b, a)`."""

    tolerance = 2.0**-20
    """Loose, since a sum that is near zero by chance has few digits."""

    def lift(self, *values: Value) -> State:
        return values[::-1]

    def combine(self, earlier: State, later: State) -> State:
        return ir.multiply_add(later[1], earlier[0], later[0]), later[1] * earlier[1]


class Running:
    """A state that loops may replace."""

    def __init__(self, initial: State) -> None:
        self._words = [Variable(word) for word in initial]

    @property
    def state(self) -> State:
        return tuple(word.value for word in self._words)

    @state.setter
    def state(self, new: State) -> None:
        for word, value in zip(self._words, new, strict=True):
            word.value = value


def operator_for(name: str, values: Format) -> Operator:
    whole = values.whole
    least, most = (whole[0], whole[-1]) if whole else (-math.inf, math.inf)
    return {
        "cumsum": SUM,
        "cumprod": Product((1,), (1,)),
        "cummax": Maximum((least,), (least,)),
        "cummin": Minimum((most,), (most,)),
        "logcumsumexp": LogSumExp((-math.inf, 0), (-math.inf,)),
        "linear_scan": Affine((0, 1), (1, 0)),
    }[name]


def chosen(condition: Value | bool, x: State, y: State) -> State:
    return tuple(ir.select(condition, *pair) for pair in zip(x, y, strict=True))


def _or_nan(later: Value, extreme: Value) -> Value:
    """`greater` and `lesser` keep an earlier NaN. A loop need not wait for this test."""
    return ir.select(later != later, later, ir.fenced(extreme)) if later.type.is_float else extreme
