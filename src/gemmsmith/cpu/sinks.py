"""Hands finished sums to the epilogue, from registers or from scratch memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.cpu.atoms import Sums
from gemmsmith.ir import Int, Span, Value, blocks, loop, when
from gemmsmith.kernel.blockwise import by_blocks
from gemmsmith.kernel.epilogue import Downwards, Epilogue, Fragment
from gemmsmith.kernel.matrices import Matrix, is_fixed
from gemmsmith.kernel.prefixes import scan_row
from gemmsmith.kernel.program import SCANS, Program, Reduction, Sweep
from gemmsmith.kernel.reducers import REDUCERS, Piece
from gemmsmith.kernel.selections import Top, take

_LONGEST_PIECE = 2048
"""Reducers add up a piece in its own precision, so this bounds their rounding error."""


@dataclass(frozen=True)
class Sink:
    """An epilogue and the matrices that it reads and writes.

    With `from_registers`, whole tiles are finished as they come. Everything else waits in
    scratch for `drain`.
    """

    program: Program
    matrices: tuple[Matrix, ...]
    lanes: int
    vector_bytes: int
    from_registers: bool

    def at(self, row: Int, column: Int) -> Sink:
        return replace(self, matrices=tuple(matrix.at(row, column) for matrix in self.matrices))

    def prefetch(self, rows: int, column: Int, width: int) -> None:
        """Ask for what a tile's epilogue will touch, to arrive while the tile is multiplied."""
        first = [
            part for part in self.program.along if isinstance(part, Sweep) and part.width is None
        ]
        steps = (step for sweep in first for step in sweep.instructions)
        used = {step.detail for step in steps if step.op in ("load", "store")}
        for position, matrix in enumerate(self.matrices):
            if (
                position in used
                and matrix.has_contiguous_rows
                and not is_fixed(matrix.row_stride, 0)
            ):
                tile = matrix.at(0, column)
                for i in range(rows):
                    for j in range(width - 1, -1, -ir.CACHE_LINE // matrix.itemsize):
                        tile.address(i, j).prefetch()

    def take(self, sums: Sums, column: Int, plane: Matrix) -> None:
        """Run the first sweep on a whole tile's registers. Its only buffer is `plane`."""
        tile, sweep = self.at(0, column), self.program.along[0]
        assert isinstance(sweep, Sweep)
        for i, vectors in enumerate(sums):
            windows = [plane.at(i, column)] * len(self.program.windows)
            epilogue = Epilogue(sweep.instructions, [*tile.at(i, 0).matrices, *windows])
            together = len(vectors) & -len(vectors)  # only a power of two can be joined
            for j in range(0, len(vectors), together):
                row = ir.join(vectors[j : j + together])
                epilogue.finish(Fragment(j * self.lanes, row.type.lanes, None, [row].__getitem__))


class Stretch(NamedTuple):
    """The rows or columns that one state covers, and which of the axis's stretches this is."""

    span: Span
    number: Int


class Place(NamedTuple):
    """Where a strip's sums lie in the product. Only reductions need the stretches."""

    rows: Span
    columns: Span
    down: Stretch | None
    across: Stretch | None
    is_triangular: bool = False  # a sum below the diagonal stands for its mirror image too


@ir.subroutine
def drain(
    sink: Sink, buffers: Sequence[Matrix], states: Sequence[Matrix], place: Place, done: Int
) -> None:
    """Run the epilogue on a strip whose first `done` columns have had their first sweep.

    `sink` starts at the product's corner, and `buffers` at the strip's.
    """
    with loop(place.rows.size) as i:
        index = place.rows.start + i
        downwards = place.down and Downwards(
            [state.at(place.down.number, place.columns.start) for state in states],
            index,
            index == place.down.span.start,
        )
        own = [buffer.at(i, 0) for buffer in buffers]
        if not place.is_triangular:
            _Row(sink.at(index, 0), own, place, downwards).run(done)
        else:
            mirrored = replace(sink, matrices=tuple(matrix.T for matrix in sink.matrices))
            for half, stop in ((sink, index + 1), (mirrored, index)):
                start, size = place.columns
                columns = Span(start, ir.greater(ir.lesser(stop - start, size), 0))
                _Row(half.at(index, 0), own, place._replace(columns=columns), None).run(done)


@dataclass(frozen=True)
class _Row:
    """Generates the epilogue of one row of a strip."""

    sink: Sink
    buffers: Sequence[Matrix]
    place: Place
    downwards: Downwards | None

    def run(self, done: Int) -> None:
        program, columns, across = self.sink.program, self.place.columns, self.place.across
        begins = ir.as_value(across is None or columns.start == across.span.start)
        ends = ir.as_value(across is None or columns.stop == across.span.stop)
        for part in program.along:
            if isinstance(part, Reduction):
                self._reduce(part, begins, ends)
            elif part.width is None:
                self._sweep(part, columns.start, done)
            else:
                self._sweep(part, 0)
        if across is None:
            return
        with when(ends):
            for part in program.after:
                if isinstance(part, Sweep):
                    self._sweep(part, 0 if part.width is None else across.number * part.width)
                else:
                    self._reduce(part, ir.as_value(True), ir.as_value(True))

    def _sweep(self, sweep: Sweep, origin: Int, first: Int = 0) -> None:
        """Two vectors go at once, since a long epilogue is a chain that one cannot keep busy."""
        windows = [
            replace(self.buffers[buffer].at(0, start), column_stride=step * self._size(buffer))
            for buffer, start, step in self.sink.program.windows
        ]
        matrices = [*self.sink.at(0, origin).matrices, *windows]
        epilogue = Epilogue(sweep.instructions, matrices, self.downwards)

        def finish(column: Int, lanes: int, count: Int | None) -> None:
            def sums(plane: int) -> Value:
                return self.buffers[plane].load(0, column, lanes)

            epilogue.finish(Fragment(column, lanes, count, sums))

        if is_fixed(sweep.width, 1):
            finish(0, 1, None)
            return
        lanes, stop = self.sink.lanes, self.place.columns.size
        if sweep.width is not None:
            whole, stop = first, sweep.width
        else:
            whole = stop - ((stop - first) & (2 * lanes - 1))
            with loop(first, whole, step=2 * lanes) as column:
                finish(column, 2 * lanes, None)
        with blocks(Span(whole, stop - whole), lanes) as edge:
            finish(edge.start, lanes, edge.size)

    def _size(self, buffer: int) -> int:
        return self.buffers[buffer].itemsize

    def _reduce(self, reduction: Reduction, begins: Value, ends: Value) -> None:
        kind, width, size, inputs, fields, block = reduction
        values, *indices = (self.buffers[buffer] for buffer in inputs)
        state = [self.buffers[buffer] for buffer in fields]
        columns = self.place.columns if width is None else Span(0, width)
        # Lanes set the order of a sum, so they follow from its dtype and not from the tile's.
        piece = Piece(values, columns, self.sink.vector_bytes // max(values.itemsize, 4))
        if block:
            by_blocks(kind, block, piece, state[0], size)
        elif kind in SCANS:
            scan_row(values, state[0], size, "exclusive" in kind, "reverse" in kind)
        elif kind == "take":
            take(piece, indices[0], state[0], size)
        elif kind in REDUCERS:
            with blocks(columns, _LONGEST_PIECE) as part:
                piece = Piece(values.at(0, part.start - columns.start), part, piece.lanes)
                is_first = begins & (part.start == columns.start)
                REDUCERS[kind].absorb(REDUCERS[kind].of_piece(piece), state, is_first, 0, None)
        else:
            top = Top(kind == "largest", state[0], state[1], size)
            with when(begins):
                top.begin()
            top.absorb(piece)
            with when(ends):
                top.end()
