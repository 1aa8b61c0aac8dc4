"""What a thread carries along its two rows: the totals of their weights, and a softmax's peaks."""

from __future__ import annotations

import math
import operator
from functools import partial

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.chains.functions import LOG2_E, exp2
from gemmsmith.cuda.codegen.hopper.wgmma import Slab
from gemmsmith.cuda.codegen.reducers import combined, tree
from gemmsmith.ir import F32, U32, Value, Variable
from gemmsmith.kernel.chains import ChainProblem

_ROWS = range(2)
_QUAD = (1, 2)
"""The bits in which the numbers of the lanes that share a row differ."""

_HUGE = 1024
"""The largest exponent that is subtracted after its rounding, which then changes it by 6e-5."""


class Totals:
    """Each lane adds up its own keys, and meets the others only at the end."""

    def __init__(self, problem: ChainProblem) -> None:
        self._totals = [Variable(ir.constant(0, F32)) for _ in _ROWS if problem.needs_total]

    def absorb(self, tile: Slab) -> None:
        for i, total in enumerate(self._totals):
            total.value += tree(operator.add, [x.value for x in _row(tile, i)])

    def rescale(self, sums: Slab) -> None:
        """Bring the sums of the earlier steps to the scale of the latest."""

    def statistics(self) -> dict[str, list[Value]]:
        return {"total": [warps.all_reduce(x.value, operator.add, _QUAD) for x in self._totals]}


class Softmax(Totals):
    """Turns scores into weights, in place: a multiply-add and a power of two for each."""

    def __init__(self, problem: ChainProblem) -> None:
        super().__init__(problem)
        self._rate = ir.as_value(problem.scale).to(U32).view(F32) * LOG2_E
        self._peaks = [Variable(ir.constant(-math.inf, F32)) for _ in _ROWS]
        self._factors: list[Value] = []

    def absorb(self, tile: Slab) -> None:
        bases, self._factors, greater = [], [], partial(combined, "maximum")
        for i, peak in enumerate(self._peaks):
            before = peak.value
            own = tree(greater, [before, *(x.value for x in _row(tile, i))])
            peak.value = warps.all_reduce(own, greater, _QUAD)
            bases.append(ir.select(peak.value == -math.inf, 0, peak.value))
            self._factors.append(exp2((before - bases[i]) * self._rate))
        are_huge = [ir.absolute(base * self._rate) > _HUGE for base in bases]
        with ir.rarely(warps.any_lane(are_huge[0] | are_huge[1])):
            for i in _ROWS:
                for score in _row(tile, i):
                    score.value -= ir.select(are_huge[i], bases[i], 0)
        for i in _ROWS:
            offset = ir.select(are_huge[i], 0, bases[i] * -self._rate)
            for score in _row(tile, i):
                score.value = exp2(ir.fused_multiply_add(score.value, self._rate, offset))
        for total, factor in zip(self._totals, self._factors, strict=False):
            total.value *= factor
        super().absorb(tile)

    def rescale(self, sums: Slab) -> None:
        for i, factor in enumerate(self._factors):
            for register in _row(sums, i):
                register.value *= factor

    def statistics(self) -> dict[str, list[Value]]:
        return super().statistics() | {"peak": [peak.value for peak in self._peaks]}


def _row(slab: Slab, i: int) -> Slab:
    return [register for number, register in enumerate(slab) if number >> 1 & 1 == i]
