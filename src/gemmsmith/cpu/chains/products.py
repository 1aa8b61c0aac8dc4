"""A chain's small products, from the same tiles as the main loop's."""

from __future__ import annotations

from gemmsmith import ir
from gemmsmith.cpu.codegen.atoms import Atom
from gemmsmith.cpu.codegen.tiles import DotTiling, OuterTiling, Tiling
from gemmsmith.cpu.plan.tile_sizes import TALLEST
from gemmsmith.ir import Int, Span, blocks, loop, when
from gemmsmith.kernel.matrices import Matrix

_SHORT = 4


def multiply_outer(
    atom: Atom,
    registers: int,
    a: Matrix,
    b: Matrix,
    out: Matrix,
    rows: Int,
    columns: int,
    depth: Int,
    factors: Matrix | int = 0,
) -> None:
    """`out = out * factors + a @ b`, where a number is 0 or 1. It may write three rows more."""

    def strips(first: Int, stop: Int, height: int) -> None:
        widest = min((registers - 1) // (height + 1), 8) * atom.lanes
        for column in range(0, columns, widest):
            count = min(columns - column, widest)
            width = -(-count // atom.lanes) * atom.lanes
            scaled = factors.at(first, column) if isinstance(factors, Matrix) else factors
            _strips(
                OuterTiling(atom, (height,), (width,)),
                *(a.at(first, 0), b.at(0, column), out.at(first, column), scaled),
                *(stop - first, depth, None if count == width else count),
            )

    if isinstance(rows, int):
        rest = rows % TALLEST
        if rows > rest:
            strips(0, rows - rest, TALLEST)
        if rest:
            strips(rows - rest, rows, rest)
        return
    tall = (rows + (TALLEST - _SHORT - 1)) // TALLEST * TALLEST
    strips(0, ir.lesser(tall, rows), TALLEST)
    with when(tall < rows):
        strips(tall, rows, _SHORT)


def multiply_dots(
    atom: Atom,
    registers: int,
    a: Matrix,
    b: Matrix,
    out: Matrix,
    rows: int,
    columns: Int,
    depth: int,
) -> None:
    """`out = a @ b`, for a few rows and a `b` with contiguous columns."""
    tallest = registers // 8
    with blocks(Span(0, columns), 4) as part:
        for first in range(0, rows, tallest):
            height = min(rows - first, tallest)
            tiling = DotTiling(atom, (height,), (4,))
            operands = a.at(first, 0), b.at(0, part.start), out.at(first, part.start)
            _tile(tiling, *operands, 0, height, depth, part.size)


@ir.subroutine
def _strips(
    tiling: Tiling,
    a: Matrix,
    b: Matrix,
    out: Matrix,
    factors: Matrix | int,
    rows: Int,
    depth: Int,
    count: int | None,
) -> None:
    with loop(rows, step=tiling.height) as row:
        scaled = factors.at(row, 0) if isinstance(factors, Matrix) else factors
        left = tiling.height if isinstance(rows, int) else rows - row
        _tile(tiling, a.at(row, 0), b, out.at(row, 0), scaled, left, depth, count)


def _tile(
    tiling: Tiling,
    a: Matrix,
    b: Matrix,
    out: Matrix,
    factors: Matrix | int,
    rows: Int,
    depth: Int,
    count: Int | None,
) -> None:
    """Rows that the tile lacks repeat its last."""
    lines = [a.at(ir.lesser(rows - 1, i), 0) for i in range(tiling.height)]
    for i, vectors in enumerate(tiling.multiply(lines, b, None, None, tiling.width, depth, count)):
        for number, value in enumerate(vectors):
            lanes = value.type.lanes
            if isinstance(factors, Matrix):
                before = out.load(i, number * lanes, lanes)
                value = ir.multiply_add(before, factors.load(i, number * lanes, lanes), value)
            elif factors:
                value += out.load(i, number * lanes, lanes)
            out.store(i, number * lanes, value)
