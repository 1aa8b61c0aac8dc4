"""Finishes a product of codes whose sums may overflow where those of the scaled values would not.

The scales that do not change along K are applied. A sum that is then not finite is computed again
from the operands in memory. That is slow, and changes no other sum's bits.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.fragments import Fragments
from gemmsmith.cuda.codegen.reducers import tree
from gemmsmith.ir import F32, F64, I32, I64, Span, Value, Variable
from gemmsmith.kernel.matrices import Matrix

Sums = Sequence[Sequence[Sequence[Variable]]]
"""A thread's accumulators, by the row and the column of their fragment, and then by lane."""


def scale(sums: Sums, fragments: Fragments, scales: Matrix) -> None:
    """`scales` has a value for each row or for each column."""
    for row, own in zip(fragments.rows, sums, strict=True):
        line = scales.at(row, fragments.left)
        for j, lanes in enumerate(own):
            for lane, total in enumerate(lanes):
                total.value *= line.read(F32, 0, fragments.nearest(j, lane))


def mend(sums: Sums, fragments: Fragments, a: Matrix, b: Matrix, depth: Span) -> None:
    """`a` and `b` have all their scales. Their product over `depth` is what the sums stand for."""
    totals = [total for row in sums for lanes in row for total in lanes]
    everything = tree(operator.add, [total.value for total in totals])
    with ir.rarely(warps.any_lane(_is_lost(everything))):
        with ir.loop(ir.constant(len(totals), I32)) as number:
            found = Variable(_picked([total.value for total in totals], number))
            i, place = number // (len(totals) // len(sums)), number % (len(totals) // len(sums))
            offset = place // fragments.lanes * fragments.offsets.step + place % fragments.lanes
            exists = _picked(fragments.has_row, i) & (
                fragments.room is None or offset < fragments.room
            )
            with ir.when(exists & _is_lost(found.value)):
                row, column = _picked(fragments.rows, i), fragments.left + offset.to(I64)
                found.value = _dot(a.at(row, 0), b.at(0, column), depth)
            for each, total in enumerate(totals):
                total.value = ir.select(number == each, found.value, total.value)
        warps.sync_warp()


def _dot(row: Matrix, column: Matrix, depth: Span) -> Value:
    """In float64, so that a long sum keeps its accuracy. A NaN ends it."""
    total, k = Variable(ir.constant(0, F64)), Variable(ir.as_value(depth.start).to(I64))
    with ir.repeat() as leave_if:
        leave_if((k.value >= ir.as_value(depth.stop).to(I64)) | (total.value != total.value))
        x, y = row.read(F32, 0, k.value), column.read(F32, k.value, 0)
        total.value = ir.multiply_add(x.to(F64), y.to(F64), total.value)
        k.value += 1
    return total.value.to(F32)


def _picked(values: Sequence[Value], number: Value) -> Value:
    found = values[0]
    for each, value in enumerate(values[1:], 1):
        found = ir.select(number == each, value, found)
    return found


def _is_lost(x: Value) -> Value:
    return ~(ir.absolute(x) < math.inf)
