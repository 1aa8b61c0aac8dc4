"""A thread's state for a reduction of one row or column, in registers.

A state absorbs the thread's own values piece by piece, and meets those of other threads only at
the end. Pieces have a fixed length, and one that is all padding changes nothing, so the result's
bits do not depend on the width of a tile. `graph.states` declares the fields that it ends with.
"""

from __future__ import annotations

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.ir import F32, F64, I32, I64, Int, Type, Value, Variable, gpu, select
from gemmsmith.ir.math.floats import exact_sum
from gemmsmith.kernel import operators

PIECE = 16
"""The most values that a state absorbs at once."""

_GROUP = 8
"""`Position` keeps this many values. More would save few instructions, and cost registers."""
_NOWHERE = 2**31 - 1

Merge = Callable[[Value, Value], Value]
Exchange = Callable[[list[Value], Merge], list[Value]]
"""Merges each row's value with those of the other blocks that hold a part of the row."""

Finishing = Generator[tuple[Value, Merge], Value, list[Value]]
"""Yields a value and how to merge it, is sent the merged one, and at last returns the fields."""


class Line(NamedTuple):
    """A thread's part of a row or a column. Positions are 32-bit, and count from index `origin`.

    Its first value is at position `first`, and those of a piece at `offsets` from the piece's
    start. A line `is_long` if it goes on through several tiles.
    """

    type: Type
    origin: Int
    first: Value
    offsets: Sequence[int]
    is_long: bool = False


class Piece(NamedTuple):
    """Some values from position `start` on. `wanted` is the index that a "take" looks for."""

    values: Sequence[Value]
    exists: Sequence[Value | bool]
    start: Value
    wanted: Value | None = None

    def padded(self, padding: Value) -> list[Value]:
        return [select(*pair, padding) for pair in zip(self.exists, self.values, strict=True)]


class Reducer(ABC):
    @abstractmethod
    def absorb(self, piece: Piece) -> None: ...

    @abstractmethod
    def finish(self) -> Finishing: ...


def finish_all(
    states: Sequence[Reducer], distances: Sequence[int], exchange: Exchange | None = None
) -> list[list[Value]]:
    """The fields of like states, each merged over the lanes that differ in these bits.

    The states advance in step, so that one `exchange` serves them all.
    """
    pending = [state.finish() for state in states]
    asked, fields = [next(steps) for steps in pending], list[list[Value]]()
    while asked:
        merge = asked[0][1]
        merged = [warps.all_reduce(x, merge, distances) for x, _ in asked]
        merged, asked = exchange(merged, merge) if exchange else merged, []
        for steps, value in zip(pending, merged, strict=True):
            try:
                asked.append(steps.send(value))
            except StopIteration as stop:
                fields.append(stop.value)
    return fields


class Folded(Reducer):
    """A sum, a product, a maximum or a minimum. NaN wins."""

    def __init__(self, op: str, line: Line) -> None:
        self._op, self._type, self._merge = op, line.type, partial(combined, op)
        is_wide = line.is_long and line.type.is_float and op == "multiply"
        self._state = Variable(_identity(op, F64 if is_wide else line.type))
        self._sum = _Sum(line) if op == "add" and line.type.is_float else None

    def absorb(self, piece: Piece) -> None:
        value = tree(self._merge, piece.padded(_identity(self._op, self._type)))
        if self._sum:
            self._sum.add(value)
        else:
            self._state.value = self._merge(self._state.value, value.to(self._state.type))

    def finish(self) -> Finishing:
        value = yield (self._sum or self._state).value, self._merge
        is_total = self._type.is_float and self._op in ("add", "multiply")
        return [value.to(F64) if is_total else value]


class Position(Reducer):
    """The first place of the maximum or the minimum.

    It keeps the group of values that held the best, and searches only that one, at the end. So a
    value costs one comparison and one move.
    """

    def __init__(self, op: str, line: Line) -> None:
        self._op, self._line, self._identity = op, line, _identity(op, line.type)
        self._best, self._start = Variable(self._identity), Variable(line.first)
        self._size = min(len(line.offsets), _GROUP)
        self._kept = [Variable(self._identity) for _ in range(self._size - 1)]  # not the last

    def absorb(self, piece: Piece) -> None:
        values = piece.padded(self._identity)
        for first in range(0, len(values), self._size):
            group, old = values[first : first + self._size], self._best.value
            new = tree(partial(combined, self._op), group)
            wins = ~(old >= new if self._op == "maximum" else old <= new) & (old == old)
            self._best.value = select(wins, new, old)
            start = piece.start + self._line.offsets[first]
            self._start.value = select(wins, start, self._start.value)
            for kept, value in zip(self._kept, group, strict=False):
                kept.value = select(wins, value, kept.value)

    def finish(self) -> Finishing:
        own, offsets = self._best.value, self._line.offsets
        offset = ir.constant(offsets[self._size - 1], I32)
        for kept, earlier in reversed(list(zip(self._kept, offsets, strict=False))):
            offset = select(_is_best(kept.value, own), earlier, offset)
        best = yield own, partial(combined, self._op)
        position = yield (
            select(_is_best(own, best), self._start.value + offset, _NOWHERE),
            ir.lesser,
        )
        return [best, position.to(I64) + self._line.origin]


class LogSumExp(Reducer):
    """The peak so far, and the sum of `exp(x - peak)`, which is rescaled once for each piece."""

    def __init__(self, line: Line) -> None:
        self._lowest = _identity("maximum", line.type)
        self._peak, self._sum = Variable(self._lowest), _Sum(line)

    def absorb(self, piece: Piece) -> None:
        values = piece.padded(self._lowest)
        shift = self._raise_to(tree(partial(combined, "maximum"), [*values, self._peak.value]))
        self._sum.add(tree(operator.add, [_exp(x - shift) for x in values]))

    def finish(self) -> Finishing:
        peak = yield self._peak.value, partial(combined, "maximum")
        self._raise_to(peak)
        total = yield self._sum.value, operator.add
        return [peak, select(ir.absolute(peak) < math.inf, total, 1).to(F64)]

    def _raise_to(self, peak: Value) -> Value:
        """Gives what to subtract from values. That is never -inf, which would make NaN of -inf."""
        shift = ir.greater(peak, float(np.finfo(f"f{peak.type.itemsize}").min))
        self._sum.scale(_exp(self._peak.value - shift))
        self._peak.value = peak
        return shift


class Moments(Reducer):
    """The count, and the sums of the deviations from a centre and of their squares.

    The centre follows the mean, so that a large offset cancels nothing.
    """

    def __init__(self, line: Line) -> None:
        self._zero, self._squares = ir.constant(0, line.type), _Sum(line)
        self._count, self._centre, self._deviations = (Variable(self._zero) for _ in range(3))

    def absorb(self, piece: Piece) -> None:
        count = tree(operator.add, [select(x, self._zero + 1, self._zero) for x in piece.exists])
        centre, total = self._centre.value, tree(operator.add, piece.padded(self._zero))
        share = _reciprocal(ir.greater(self._count.value + count, 1))
        centre = self._move_to(centre + (total - count * centre) * share)
        deviations = piece._replace(values=[x - centre for x in piece.values]).padded(self._zero)
        squares = self._zero
        for x in deviations:
            squares = ir.multiply_add(x, x, squares)
        self._squares.add(squares)
        self._deviations.value += tree(operator.add, deviations)
        self._count.value += count

    def finish(self) -> Finishing:
        count, total = yield from _totals(self._count.value, self._count.value * self._centre.value)
        centre = self._move_to(total * _reciprocal(count))
        deviations, squares = yield from _totals(self._deviations.value, self._squares.value)
        missed = deviations / count
        squares = operators.apply("relu", squares - deviations * missed)
        return [count.to(F64), centre.to(F64) + missed.to(F64), squares.to(F64)]

    def _move_to(self, centre: Value) -> Value:
        step, deviations = centre - self._centre.value, self._deviations.value
        moved = deviations - self._count.value * step
        self._squares.add(-step * (deviations + moved))
        self._centre.value, self._deviations.value = centre, moved
        return centre


class Taken(Reducer):
    """The value at one index. The threads that do not have it keep zero bits."""

    def __init__(self, line: Line) -> None:
        self._line, self._value = line, Variable(ir.constant(0, line.type))

    def absorb(self, piece: Piece) -> None:
        assert piece.wanted is not None
        position = ir.lesser(ir.greater(piece.wanted - self._line.origin, -1), _NOWHERE)
        wanted = position.to(I32) - piece.start
        for value, offset in zip(piece.values, self._line.offsets, strict=False):
            self._value.value = select(wanted == offset, value, self._value.value)

    def finish(self) -> Finishing:
        bits = yield self._value.value.view(self._line.type.unsigned), operator.or_
        return [bits.view(self._line.type)]


REDUCERS: dict[str, Callable[[Line], Reducer]] = {
    "sum": partial(Folded, "add"),
    "prod": partial(Folded, "multiply"),
    "max": partial(Folded, "maximum"),
    "min": partial(Folded, "minimum"),
    "argmax": partial(Position, "maximum"),
    "argmin": partial(Position, "minimum"),
    "logsumexp": LogSumExp,
    "moments": Moments,
    "take": Taken,
}


class _Sum:
    """Along a long line, it also adds up what rounding loses. float64 would be slower."""

    def __init__(self, line: Line) -> None:
        self._total = Variable(ir.constant(0, line.type))
        self._lost = Variable(ir.constant(0, line.type)) if line.is_long else None

    @property
    def value(self) -> Value:
        total = self._total.value
        if self._lost is None:
            return total
        return select(ir.absolute(self._lost.value) < math.inf, total + self._lost.value, total)

    def add(self, x: Value) -> None:
        if self._lost is None:
            self._total.value += x
            return
        self._total.value, lost = exact_sum(self._total.value, x)
        self._lost.value += lost

    def scale(self, factor: Value) -> None:
        for part in (self._total, self._lost) if self._lost else (self._total,):
            part.value *= factor


def combined(op: str, x: Value, y: Value) -> Value:
    if x.type == F32 and op in ("maximum", "minimum"):
        return gpu.pure(f"{op[:3]}.NaN.f32", "$, $, $", F32, x, y)
    return operators.apply(op, x, y)


def tree(merge: Merge, values: Sequence[Value]) -> Value:
    """Merge in pairs, so that few instructions wait for each other."""
    half = (len(values) + 1) // 2
    return (
        merge(tree(merge, values[:half]), tree(merge, values[half:])) if values[1:] else values[0]
    )


def _totals(x: Value, y: Value) -> Generator[tuple[Value, Merge], Value, tuple[Value, Value]]:
    """Two sums over all threads, in one exchange if they fit it."""
    if x.type.bits > 32:
        return (yield x, operator.add), (yield y, operator.add)
    both = yield ir.join([x, y]).view(I64), lambda a, b: (a.view(F32) + b.view(F32)).view(I64)
    return both.view(F32)[0], both.view(F32)[1]


def _is_best(x: Value, best: Value) -> Value:
    return (x == best) | (x != x)


def _exp(x: Value) -> Value:
    """For x <= 0. Rounding the exponent matters only in terms that are too small to count."""
    if x.type != F32:
        return ir.math.exp_nonpositive(x)
    return gpu.pure("ex2.approx.ftz.f32", "$, $", F32, x * (1 / math.log(2)))


def _reciprocal(x: Value) -> Value:
    return gpu.pure("rcp.approx.ftz.f32", "$, $", F32, x) if x.type == F32 else 1 / x


def _identity(op: str, type: Type) -> Value:
    lowest = -math.inf if type.is_float else -(type.kind == "i") << (type.bits - 1)
    highest = math.inf if type.is_float else lowest - 1
    return ir.constant({"add": 0, "multiply": 1, "maximum": lowest, "minimum": highest}[op], type)
