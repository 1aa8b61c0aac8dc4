"""Copies a block of an operand into the layout and dtype that tiles read fastest."""

from __future__ import annotations

from dataclasses import replace

from gemmsmith import ir
from gemmsmith.cpu.atoms import Atom
from gemmsmith.ir import Int, Span, blocks, loop
from gemmsmith.kernel.views import Matrix

_ROWS_AHEAD = 8


@ir.subroutine
def pack(atom: Atom, source: Matrix, target: Matrix, rows: Int, columns: Int) -> None:
    """Copy `source` to `target`, whose rows are contiguous and padded to whole vectors."""
    if atom.depth > 1 and target.panel_width:
        _interleave(atom, source, target, rows, columns)
        return
    atom = replace(atom, depth=1)  # only B is folded
    if source.has_dense_rows:
        _copy_rows(atom, source, target, rows, columns)
        return
    transposed: Int = 0
    if not source.panel_width and source.T.has_dense_rows:
        side = 16 // atom.dtype.itemsize
        transposed = rows & -side
        _transpose(atom, source, target, transposed, columns, side)
    with blocks(Span(0, columns), atom.lanes) as vector:
        with loop(transposed, rows) as row:
            elements = [
                source.load(row, column).to(atom.type) for column in _clamped(vector, atom.lanes)
            ]
            target.store(row, vector.start, ir.join(elements))


def _copy_rows(atom: Atom, source: Matrix, target: Matrix, rows: Int, columns: Int) -> None:
    """Row by row, which is the order in which memory delivers the source fastest."""
    step = target.panel_width if target.panel_width and not source.panel_width else atom.lanes
    whole = columns - columns % step
    with loop(rows) as row:
        read, write = source.at(row, 0), target.at(row, 0)
        with loop(whole, step=step) as column:
            here, there = read.at(0, column), write.at(0, column)
            for j in range(0, step, ir.CACHE_LINE // source.dtype.itemsize):
                here.address(_ROWS_AHEAD, j).prefetch()
            for j in range(0, step, atom.lanes):
                there.store(0, j, atom.vector(here, 0, j))
        with blocks(Span(whole, columns - whole), atom.lanes) as vector:
            write.store(0, vector.start, atom.vector(read, 0, vector.start, vector.size))


def _transpose(
    atom: Atom, source: Matrix, target: Matrix, rows: Int, columns: Int, side: int
) -> None:
    """From contiguous columns, `side` rows at a time."""
    piece = replace(atom, lanes=side)
    with blocks(Span(0, columns), atom.lanes) as vector:
        lines = [source.T.at(column, 0) for column in _clamped(vector, atom.lanes)]
        write = target.at(0, vector.start)
        with loop(rows, step=side) as row:
            pieces = [piece.vector(line, 0, row) for line in lines]
            squares = [ir.join(pieces[i::side]) for i in range(side)]
            for i, transposed in enumerate(ir.transpose_squares(squares)):
                write.at(row, 0).store(i, 0, transposed)


def _interleave(atom: Atom, source: Matrix, target: Matrix, rows: Int, columns: Int) -> None:
    """Keep `atom.depth` rows of each column together, with zeros for the rows past the end."""
    whole = rows & -atom.depth
    with blocks(Span(0, columns), atom.columns) as vector:
        lines = [source.T.at(column, 0) for column in _clamped(vector, atom.columns)]

        def move(row: Int, count: Int | None) -> None:
            pieces = [line.load(0, row, atom.depth, count).to(atom.type) for line in lines]
            if pieces[0].type.lanes == 1:  # each column is one repeated value
                live = ir.first_lanes(atom.depth if count is None else count, atom.depth)
                pieces = [ir.select(live, piece, 0) for piece in pieces]
            target.address(row, vector.start).store(ir.join(pieces))

        with loop(whole, step=atom.depth) as row:
            move(row, None)
        with ir.when(whole < rows):
            move(whole, rows - whole)


def _clamped(vector: Span, lanes: int) -> list[Int]:
    """The column for each lane. Lanes past the edge repeat the last column."""
    last = vector.size - 1
    return [vector.start + ir.lesser(last, lane) for lane in range(lanes)]
