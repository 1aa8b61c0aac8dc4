"""What a thread carries along its two rows: the totals of their weights, and a softmax's peaks."""

from __future__ import annotations

import math
import operator
from functools import partial

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.chains.functions import LOG2_E, QUICK, exp2
from gemmsmith.cuda.codegen.hopper.wgmma import Slab
from gemmsmith.cuda.codegen.reducers import combined, tree
from gemmsmith.ir import F32, U32, Value, Variable, select
from gemmsmith.kernel.chains import ChainProblem

_ROWS = range(2)
_QUAD = (1, 2)
"""The bits in which the numbers of the lanes that share a row differ."""

_HEADROOM = 4
"""A weight may reach two to this power before its row takes a new base."""

_HUGE = 1024
"""The largest exponent that is subtracted after its rounding, which then changes it by 6e-5."""

_greater = partial(combined, "maximum")


class Totals:
    """Each lane adds up its own keys, and meets the others only at the end."""

    def __init__(self, problem: ChainProblem) -> None:
        self._totals = _for_each_row(0) if problem.needs_total else []

    def absorb(self, tile: Slab) -> None:
        for i, total in enumerate(self._totals):
            total.value += tree(operator.add, [x.value for x in _row(tile, i)])

    def rescale(self, sums: Slab) -> None:
        """Bring the sums of the earlier steps to the scale of the latest."""

    def finish(self, sums: Slab) -> dict[str, list[Value]]:
        """Each statistic's value in each row."""
        return {"total": [warps.all_reduce(x.value, operator.add, _QUAD) for x in self._totals]}


class Softmax(Totals):
    """Turns scores into weights, in place: a multiply-add and a power of two for each.

    Weights are relative to a base, which follows the row's peak only when that is well above it.
    So most steps exchange nothing between lanes, and leave the sums as they are.
    """

    def __init__(self, problem: ChainProblem) -> None:
        super().__init__(problem)
        self._rate = ir.as_value(problem.scale).to(U32).view(F32) * LOG2_E
        self._peaks, self._bases, self._limits = (_for_each_row(-math.inf) for _ in range(3))
        self._offsets, self._factors = _for_each_row(0), _for_each_row(1)

    def absorb(self, tile: Slab) -> None:
        for i, peak in enumerate(self._peaks):
            peak.value = tree(_greater, [peak.value, *(x.value for x in _row(tile, i))])
        upper, lower = (self._peaks[i].value <= self._limits[i].value for i in _ROWS)
        self._has_moved = warps.any_lane(~(upper & lower))
        with ir.rarely(self._has_moved):
            self._follow_peaks(tile)
        for i, offset in enumerate(self._offsets):
            for score in _row(tile, i):
                score.value = exp2(ir.fused_multiply_add(score.value, self._rate, offset.value))
        super().absorb(tile)

    def rescale(self, sums: Slab) -> None:
        with ir.rarely(self._has_moved):
            self._scale(sums)

    def finish(self, sums: Slab) -> dict[str, list[Value]]:
        peaks = [warps.all_reduce(peak.value, _greater, _QUAD) for peak in self._peaks]
        for i in _ROWS:
            self._move_base(i, peaks[i])
        self._scale(sums)
        return super().finish(sums) | {"peak": peaks}

    def _follow_peaks(self, tile: Slab) -> None:
        """A huge base is subtracted from the scores themselves. A NaN limit has that repeated."""
        room, huge_bases = QUICK["reciprocal"](self._rate) * _HEADROOM, []
        for i in _ROWS:
            peak, base = warps.all_reduce(self._peaks[i].value, _greater, _QUAD), self._bases[i]
            finite = self._move_base(i, select(peak <= base.value + room, base.value, peak))
            is_huge = ir.absolute(finite * self._rate) > _HUGE
            self._offsets[i].value = select(is_huge, 0, finite * -self._rate)
            self._limits[i].value = select(is_huge, math.nan, base.value + room)
            huge_bases.append(select(is_huge, finite, 0))
        with ir.rarely(warps.any_lane((huge_bases[0] != 0) | (huge_bases[1] != 0))):
            for i in _ROWS:
                for score in _row(tile, i):
                    score.value -= huge_bases[i]

    def _move_base(self, i: int, base: Value) -> Value:
        """Gives the base, or zero while all the row's keys have been masked."""
        finite = select(base == -math.inf, 0, base)
        self._factors[i].value = exp2((self._bases[i].value - finite) * self._rate)
        self._bases[i].value = base
        if self._totals:
            self._totals[i].value *= self._factors[i].value
        return finite

    def _scale(self, sums: Slab) -> None:
        for i, factor in enumerate(self._factors):
            for register in _row(sums, i):
                register.value *= factor.value


def _for_each_row(value: float) -> list[Variable]:
    return [Variable(ir.constant(value, F32)) for _ in _ROWS]


def _row(slab: Slab, i: int) -> Slab:
    return [register for number, register in enumerate(slab) if number >> 1 & 1 == i]
