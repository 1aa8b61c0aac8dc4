"""The code for the work on a row that goes block by block, as quantising does."""

from __future__ import annotations

from functools import partial, reduce

from gemmsmith import ir
from gemmsmith.ir import U8, U16, Int, Span, Value, blocks, branch, loop
from gemmsmith.kernel import operators
from gemmsmith.kernel.matrices import Matrix
from gemmsmith.kernel.reducers import Extreme, Piece

_LONGEST_UNROLLED = 256


def by_blocks(kind: str, block: int, piece: Piece, field: Matrix, size: Int) -> None:
    """Take a piece of a row into a `field` of `size` values."""
    if kind == "spread":
        _spread(block, piece, field, size)
    elif kind == "pairs":
        _pairs(piece, field)
    else:
        _extremes(Extreme(f"{kind}imum"), block, piece, field)


def _extremes(reducer: Extreme, block: int, piece: Piece, field: Matrix) -> None:
    columns = piece.columns
    with loop(columns.start // block, (columns.stop + (block - 1)) // block) as number:
        start = ir.greater(number * block, columns.start)
        span = Span(start, ir.lesser((number + 1) * block, columns.stop) - start)
        part = Piece(piece.values.at(0, start - columns.start), span, piece.lanes)
        is_unrolled = block <= _LONGEST_UNROLLED and span.size == block
        with branch(is_unrolled) as (whole, otherwise):
            with whole:
                field.store(0, number, _of_whole(reducer, min(block, _LONGEST_UNROLLED), part))
            with otherwise:
                is_first = start == number * block
                reducer.absorb(reducer.of_piece(part), [field], is_first, number, None)


def _of_whole(reducer: Extreme, block: int, piece: Piece) -> Value:
    """The last vector may overlap the one before, which does an extreme no harm."""
    combine = partial(operators.apply, reducer.op)
    lanes = min(piece.lanes, 1 << (block.bit_length() - 1))
    vectors = (piece.load(min(j, block - lanes), lanes) for j in range(0, block, lanes))
    return ir.fold(reduce(combine, vectors), combine)


def _spread(block: int, piece: Piece, field: Matrix, size: Int) -> None:
    """A block's last vector may run on into the next block, or past the field's end."""
    with loop(piece.columns.size) as number:
        vector, start = piece.load(number).splat(piece.lanes), number * block
        with loop(start, ir.lesser(start + block, size), step=piece.lanes) as column:
            field.store(0, column, vector)


def _pairs(piece: Piece, field: Matrix) -> None:
    """The piece starts at an even column."""
    wide, size = 4 * piece.lanes, piece.columns.size

    def move(position: Int, count: Int | None) -> None:
        codes = piece.load(position, wide)
        if count is not None:
            codes = ir.select(ir.first_lanes(count, wide), codes, 0)
        both = codes.view(U16)
        paired = ((both & 15) | ((both >> 4) & 0xF0)).to(U8)
        column = (piece.columns.start + position) >> 1
        field.store(0, column, paired, None if count is None else (count + 1) >> 1)

    with loop(size & -wide, step=wide) as position:
        move(position, None)
    with blocks(Span(size & -wide, size & (wide - 1)), wide) as edge:
        move(*edge)
