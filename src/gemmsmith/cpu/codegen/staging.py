"""Moves an epilogue's transposed matrices through tiles on the stack, a square at a time.

The epilogue then loads and stores whole vectors, where it would otherwise take lane after lane.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from gemmsmith import ir
from gemmsmith.ir import Int, Span, Value, branch, loop
from gemmsmith.kernel.matrices import Matrix
from gemmsmith.kernel.program import Sweep

TALLEST = 16
_SIDE = 4
_BYTES_AHEAD = 2 * ir.CACHE_LINE


def is_transposed(matrix: Matrix) -> bool:
    return matrix.T.has_contiguous_rows and not (matrix.has_dense_rows or matrix.has_uniform_rows)


@contextmanager
def staged(
    sweep: Sweep, matrices: Sequence[Matrix], rows: Span, column: Int, lanes: int
) -> Iterator[tuple[Matrix, ...]]:
    """Matrices that stand in for these, for up to `TALLEST` rows and one vector of columns."""
    # A store of two values also writes the imaginary parts beside its view.
    stored = {x.detail for x in sweep.instructions if x.op == "store" and len(x.inputs) == 1}
    loaded = set(sweep.views("load"))
    tiles = {
        number: Matrix(
            ir.stack(TALLEST * lanes * x.itemsize), x.format, lanes * x.itemsize, x.itemsize
        )
        for number, x in enumerate(matrices)
        if number in loaded | stored and type(x) is Matrix and x.is_plain and is_transposed(x)
    }
    for number in tiles:  # each column is a stream of its own, and too many for the hardware
        ahead = matrices[number].at(rows.start, column).origin + _BYTES_AHEAD
        for lane in range(lanes):
            (ahead + lane * matrices[number].column_stride).prefetch(level=2)
    for number in loaded & tiles.keys():
        _load(matrices[number].at(rows.start, column), tiles[number], rows.size, lanes)
    moved = {
        number: replace(x, origin=x.address(-rows.start, -column)) for number, x in tiles.items()
    }
    yield tuple(moved.get(number, matrix) for number, matrix in enumerate(matrices))
    for number in stored & tiles.keys():
        _store(tiles[number], matrices[number].at(rows.start, column), rows.size, lanes)


def _load(source: Matrix, tile: Matrix, rows: Int, lanes: int) -> None:
    type, side = source.format.stored, min(_SIDE, lanes)

    def squares(row: Value) -> None:
        pieces = [source.address(row, lane).load(type.vector(side)) for lane in range(lanes)]
        for i, vector in enumerate(
            ir.transpose_squares([ir.join(pieces[i::side]) for i in range(side)])
        ):
            tile.address(row + i, 0).store(vector)

    def by_lanes(row: Value) -> None:
        tile.address(row, 0).store(source.recoded(source.format, row, 0, lanes))

    _each_part(rows, side, squares, by_lanes)


def _store(tile: Matrix, target: Matrix, rows: Int, lanes: int) -> None:
    type, side = target.format.stored, min(_SIDE, lanes)

    def squares(row: Value) -> None:
        vectors = [tile.address(row + i, 0).load(type.vector(lanes)) for i in range(side)]
        turned = ir.transpose_squares(vectors)
        for lane in range(lanes):
            target.address(row, lane).store(ir.part(turned[lane % side], lane & -side, side))

    def by_lanes(row: Value) -> None:
        vector = tile.address(row, 0).load(type.vector(lanes))
        target.address(row, 0).scatter(vector, target.column_stride)

    _each_part(rows, side, squares, by_lanes)


def _each_part(
    rows: Int, side: int, squares: Callable[[Value], None], by_lanes: Callable[[Value], None]
) -> None:
    """The last squares overlap those before. Rows too few for any go one by one."""
    with branch(rows >= side) as (enough, too_few):
        with enough, loop(rows, step=side) as row:
            squares(ir.lesser(row, rows - side))
        with too_few, loop(rows) as row:
            by_lanes(row)
