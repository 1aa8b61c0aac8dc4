"""Copies a block of an operand into the layout and format that tiles read fastest."""

from __future__ import annotations

from gemmsmith import ir
from gemmsmith.cpu.codegen.atoms import Atom, words
from gemmsmith.cpu.codegen.unfolding import unfold, unfold_panels
from gemmsmith.ir import Int, Span, blocks, loop
from gemmsmith.kernel.formats import FORMATS
from gemmsmith.kernel.matrices import Matrix
from gemmsmith.kernel.patches import Patches

_ROWS_AHEAD = 8
_LEAST_STEP = 32  # elements in an iteration of a copying loop
_SHORT_RUN = 16  # cache lines
_NEAR = 4 * ir.CACHE_LINE
_RUN_BYTES = 1024
"""How much of each column is converted at once, on its way to being transposed."""


@ir.subroutine
def pack(atom: Atom, source: Matrix, target: Matrix, rows: Int, columns: Int) -> None:
    """Copy `source` to `target`, whose rows are contiguous and padded to whole vectors."""
    if isinstance(source, Patches):
        _pack_patches(atom, source, target, rows, columns)
        return
    lanes = atom.lanes
    by_columns = not (source.has_dense_rows or source.panel_width) and source.T.has_dense_rows
    converts = source.format is not target.format or not source.is_plain
    if atom.splits_lanes and target.panel_width:
        _interleave(atom, source, target, rows, columns)
    elif by_columns and (target.is_folded or (converts and target.itemsize >= 4)):
        _convert_and_transpose(lanes, source, target, rows, columns)
    elif target.is_folded:
        _fold_rows(lanes, source, target, rows, columns)
    elif source.has_dense_rows:
        _copy_rows(lanes if target.panel_width else atom.length, source, target, rows, columns)
    else:
        _transpose(lanes, source, target, rows, columns)


@ir.subroutine
def pack_strip(atom: Atom, source: Matrix, target: Matrix, rows: Int, columns: Int) -> None:
    """`pack`, for a few contiguous rows. Prefetches as many again, for the next strip."""
    _copy_rows(atom.length, source, target, rows, columns, rows)


def _pack_patches(atom: Atom, source: Patches, target: Matrix, rows: Int, columns: Int) -> None:
    """Straight into plain rows or panels. Any other layout is packed from a small tile."""
    is_transposed, size = source.windows.is_transposed, target.itemsize
    lanes = atom.length if source.windows.channels_last else atom.lanes
    if not (is_transposed or target.is_folded or (atom.splits_lanes and target.panel_width)):
        unfold_panels(lanes, source, target, rows, columns)
        return
    height, width = 128, target.panel_width or 64
    lines, length = (width, height) if is_transposed else (height, width)
    stride = length * size + 2 * ir.CACHE_LINE
    tile = Matrix(ir.stack(lines * stride), target.format, stride, size)
    with blocks(Span(0, columns), width) as across, blocks(Span(0, rows), height) as down:
        corner, sizes = (down.start, across.start), (down.size, across.size)
        if is_transposed:
            unfold(lanes, source.at(*corner).T, tile, *sizes[::-1])
        else:
            unfold(lanes, source.at(*corner), tile, *sizes)
        pack(atom, tile.T if is_transposed else tile, target.at(*corner), *sizes)


def _copy_rows(
    lanes: int, source: Matrix, target: Matrix, rows: Int, columns: Int, ahead: Int = _ROWS_AHEAD
) -> None:
    """Row by row, which is the order in which memory delivers the source fastest."""
    step = lanes if source.panel_width else target.panel_width or max(lanes, _LEAST_STEP)
    whole = columns - columns % step

    def move(row: Int, column: Int, j: int, count: Int | None = None) -> None:
        bits = source.at(0, column).recoded(target.format, row, j, lanes, count)
        target.at(row, column).address(0, j).store(bits)

    with loop(rows) as row:
        with loop(whole, step=step) as column:
            _prefetch(source.at(0, column), row + ahead, step)
            for j in range(0, step, lanes):
                move(row, column, j)
        if step > lanes:
            with loop(whole, columns & -lanes, step=lanes) as column:
                move(row, column, 0)
        with ir.when(columns & (lanes - 1) != 0):
            move(row, columns & -lanes, 0, columns & (lanes - 1))


def _fold_rows(lanes: int, source: Matrix, target: Matrix, rows: Int, columns: Int) -> None:
    """Gather each column's next few rows into a word, with zeros for the rows past the end."""
    fold, width = target.format.fold, target.panel_width
    whole_rows, whole = rows & -fold, columns - columns % width

    def move(row: Int, column: Int, j: int, count: Int | None, live: Int | None = None) -> None:
        folded = words(source.at(0, column), target.format, row, j, lanes, count, live)
        target.at(row, column).address(0, j).store(folded)

    with loop(whole_rows, step=fold) as row:
        with loop(whole, step=width) as column:
            for i in range(fold):
                _prefetch(source.at(0, column), row + (i + _ROWS_AHEAD), width)
            for j in range(0, width, lanes):
                move(row, column, j, None)
        with blocks(Span(whole, columns - whole), lanes) as vector:
            move(row, vector.start, 0, vector.size)
    with ir.when(whole_rows < rows), blocks(Span(0, columns), lanes) as vector:
        move(whole_rows, vector.start, 0, vector.size, rows - whole_rows)


def _prefetch(source: Matrix, row: Int, columns: int) -> None:
    for j in range(0, columns, 8 * ir.CACHE_LINE // source.format.bits):
        source.address(row, j).prefetch()


def _transpose(lanes: int, source: Matrix, target: Matrix, rows: Int, columns: Int) -> None:
    """From contiguous columns, a few rows at a time. Anything else goes element by element."""
    side = min(16 // target.itemsize, lanes)
    has_squares = source.T.has_dense_rows and rows >= side

    def square(lines: list[Matrix], write: Matrix, row: Int) -> None:
        pieces = [line.recoded(target.format, 0, row, side) for line in lines]
        squares = [ir.join(pieces[i::side]) for i in range(side)]
        for i, transposed in enumerate(ir.transpose_squares(squares)):
            write.at(row, 0).address(i, 0).store(transposed)

    with blocks(Span(0, columns), lanes) as vector:
        lines = [source.T.at(column, 0) for column in _clamped(vector, lanes)]
        write = target.at(0, vector.start)
        if has_squares is not False:
            with ir.when(has_squares):
                _prefetch_short_runs(source.T.at(vector.start + 2 * lanes, 0), lanes, rows)
                with loop(rows & -side, step=side) as row:
                    square(lines, write, row)
                with ir.when(rows & (side - 1) != 0):  # this overlaps the square before
                    square(lines, write, rows - side)
        with ir.when(~ir.as_value(has_squares)), loop(rows) as row:
            elements = [line.recoded(target.format, 0, row, 1) for line in lines]
            write.address(row, 0).store(ir.join(elements))


def _prefetch_short_runs(source: Matrix, rows: int, columns: Int) -> None:
    """Runs that lie far apart end before the hardware prefetcher has noticed them."""
    per_line = 8 * ir.CACHE_LINE // source.format.bits
    is_far = ir.greater(source.row_stride, -source.row_stride) > _NEAR
    is_short = ir.as_value(columns <= _SHORT_RUN * per_line)
    with ir.when(is_short & is_far), loop(columns + per_line, step=per_line) as j:
        for i in range(rows):
            source.address(i, j).prefetch()


def _convert_and_transpose(
    lanes: int, source: Matrix, target: Matrix, rows: Int, columns: Int
) -> None:
    """Whole vectors are converted along the columns into a small tile, which is then transposed."""
    fold = target.format.fold if target.is_folded else 1
    moved = FORMATS["uint32"] if target.is_folded else target.format
    stride = _RUN_BYTES + ir.CACHE_LINE
    tile = Matrix(ir.stack(lanes * stride), target.format, stride, target.itemsize)
    transposed = Matrix(tile.origin, moved, moved.itemsize, stride)
    with blocks(Span(0, columns), lanes) as vector:
        with blocks(Span(0, rows), _RUN_BYTES // target.itemsize) as run:
            corner = run.start, vector.start
            _copy_rows(lanes * fold, source.at(*corner).T, tile, vector.size, run.size)
            write = Matrix(target.address(*corner), moved, target.row_stride * fold, moved.itemsize)
            _transpose(lanes, transposed, write, (run.size + (fold - 1)) // fold, lanes)


def _interleave(atom: Atom, source: Matrix, target: Matrix, rows: Int, columns: Int) -> None:
    """Keep `atom.depth` rows of each column together, with zeros for the rows past the end."""
    whole = rows & -atom.depth
    with blocks(Span(0, columns), atom.columns) as vector:
        lines = [source.T.at(column, 0) for column in _clamped(vector, atom.columns)]

        def move(row: Int, count: Int | None) -> None:
            pieces = [line.recoded(target.format, 0, row, atom.depth, count) for line in lines]
            target.address(row, vector.start).store(ir.join(pieces))

        with loop(whole, step=atom.depth) as row:
            move(row, None)
        with ir.when(whole < rows):
            move(whole, rows - whole)


def _clamped(vector: Span, lanes: int) -> list[Int]:
    """The column for each lane. Lanes past the edge repeat the last column."""
    last = vector.size - 1
    return [vector.start + ir.lesser(last, lane) for lane in range(lanes)]
