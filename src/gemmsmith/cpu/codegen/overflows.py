"""Redoes the sums of bare codes that overflow where those of the scaled values would not."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.cpu.codegen.atoms import Accumulators
from gemmsmith.ir import Int, Span, Value, Variable
from gemmsmith.kernel.formats import FORMATS
from gemmsmith.kernel.matrices import Matrix


class Operands(NamedTuple):
    """With their scales, where they are stored, and the corner of a part of their product."""

    a: Matrix
    b: Matrix
    row: Int = 0
    k: Int = 0
    column: Int = 0

    def at(self, row: Int, k: Int, column: Int) -> Operands:
        return self._replace(row=self.row + row, k=self.k + k, column=self.column + column)


def mended(
    acc: Accumulators, operands: Operands, rows: Sequence[Int], depth: Int, count: Int | None
) -> Accumulators:
    """A tile's sums. Only those that are not finite change, so no other's bits depend on them."""
    type, vectors = acc[0][0].type, len(acc[0])
    width, format = vectors * type.lanes, FORMATS[f"float{type.bits}"]
    totals = [[Variable(vector) for vector in row] for row in acc]
    everything = reduce(operator.add, (reduce(operator.add, row) for row in acc))
    with ir.rarely(ir.any_lane(_is_lost(everything))):
        stride = width * format.itemsize
        tile = Matrix(ir.stack(len(acc) * stride), format, ir.as_value(stride), format.itemsize)
        places = [(i, j) for i in range(len(acc)) for j in range(vectors)]
        for i, j in places:
            tile.store(i, j * type.lanes, acc[i][j])
        columns = ir.as_value(width if count is None else count)
        _redo(operands, tile, type.lanes, ir.as_value(rows[-1] + 1), columns, depth)
        for i, j in places:
            totals[i][j].value = tile.load(i, j * type.lanes, type.lanes)
    return [[total.value for total in row] for row in totals]


@ir.subroutine
def _redo(
    operands: Operands, tile: Matrix, lanes: int, rows: Int, columns: Int, depth: Int
) -> None:
    (a, b, top, first, left), type = operands, tile.format.carried.vector(lanes)
    with ir.loop(rows) as i, ir.blocks(Span(0, columns), type.lanes) as part:
        old = tile.load(i, part.start, type.lanes)
        total, k = Variable(ir.constant(0, type)), Variable(first)
        with ir.repeat() as leave_if:  # a true NaN ends it early
            is_open = _is_lost(old) & (total.value == total.value)
            leave_if((k.value >= first + depth) | ~ir.any_lane(is_open))
            x = a.read(type.scalar, top + i, k.value).splat(type.lanes)
            y = b.read(type, k.value, left + part.start, part.size).splat(type.lanes)
            total.value = ir.multiply_add(x, y, total.value)
            k.value += 1
        tile.store(i, part.start, ir.select(_is_lost(old), total.value, old))


def _is_lost(x: Value) -> Value:
    return x - x != 0
