"""Hands finished accumulators to the epilogue, from registers or from scratch memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.cpu.codegen import staging, sweeps
from gemmsmith.cpu.codegen.prefixes import scan_row
from gemmsmith.cpu.codegen.sweeps import RowSweep
from gemmsmith.ir import Int, Span, Value, blocks, loop, when
from gemmsmith.kernel.blockwise import by_blocks
from gemmsmith.kernel.epilogue import Epilogue, Fragment
from gemmsmith.kernel.matrices import Matrix, is_fixed
from gemmsmith.kernel.program import SCANS, Program, Reduction, Sweep
from gemmsmith.kernel.reducers import REDUCERS, Piece, Reducer
from gemmsmith.kernel.rulers import Ruler
from gemmsmith.kernel.selections import Top, scatter, take

_LONGEST_PIECE = 2048
"""Reducers add up a piece in its own precision, so this bounds their rounding error."""


@dataclass(frozen=True)
class Sink:
    """An epilogue and the matrices that it reads and writes.

    With `from_registers`, tiles of the full width are finished as they come. Everything else
    waits in scratch for `drain`.
    """

    program: Program
    matrices: tuple[Matrix, ...]
    lanes: int
    vector_bytes: int
    from_registers: bool

    def at(self, row: Int, column: Int) -> Sink:
        return replace(self, matrices=tuple(matrix.at(row, column) for matrix in self.matrices))

    def prefetch(self, rows: int, column: Int, width: int) -> None:
        """Prefetch what a tile's epilogue will touch, to arrive while the tile is multiplied."""
        first = [
            part for part in self.program.along if isinstance(part, Sweep) and part.width is None
        ]
        steps = (step for sweep in first for step in sweep.instructions)
        used = {step.detail for step in steps if step.op in ("load", "store")}
        for position, matrix in enumerate(self.matrices):
            if (
                position in used
                and matrix.has_contiguous_rows
                and not (is_fixed(matrix.row_stride, 0) or isinstance(matrix, Ruler))
            ):
                tile = matrix.at(0, column)
                for i in range(rows):
                    for j in range(width - 1, -1, -ir.CACHE_LINE // matrix.itemsize):
                        tile.address(i, j).prefetch()

    def take(self, vectors: Sequence[Value], row: int, column: Int, plane: Matrix) -> None:
        """Run the first sweep on a row of a tile's registers. Its only buffer is `plane`."""
        sweep = self.program.along[0]
        assert isinstance(sweep, Sweep)
        windows = [plane.at(row, column)] * len(self.program.windows)
        epilogue = Epilogue(sweep.instructions, [*self.at(0, column).at(row, 0).matrices, *windows])
        together = len(vectors) & -len(vectors)  # only a power of two can be joined
        for j in range(0, len(vectors), together):
            acc = ir.join(vectors[j : j + together])
            epilogue.finish(Fragment(j * self.lanes, acc.type.lanes, None, [acc].__getitem__))


class Split(NamedTuple):
    """The rows or columns that one state covers, and which of the axis's splits this is."""

    span: Span
    number: Int


class Place(NamedTuple):
    """Where a strip lies in the product. Only reductions need the splits."""

    rows: Span
    columns: Span
    down: Split | None
    across: Split | None
    is_triangular: bool = False  # an element below the diagonal stands for its mirror image too


@ir.subroutine
def drain(
    sink: Sink, buffers: Sequence[Matrix], states: Sequence[Matrix], place: Place, done: Int
) -> None:
    """Run the epilogue on a strip whose first `done` columns have had their first sweep.

    `sink` starts at the product's corner, and `buffers` at the strip's.
    """

    strip = _Strip(sink, buffers, states, place)
    if not (sink.program.reductions or place.is_triangular):
        for sweep in sink.program.along:
            assert isinstance(sweep, Sweep)
            _StripSweep(strip, sweep).run(done)
        return
    with loop(place.rows.size) as i:
        if not place.is_triangular:
            strip.row(i).run(done)
        else:
            index, (start, size) = place.rows.start + i, place.columns
            mirrored = replace(sink, matrices=tuple(matrix.T for matrix in sink.matrices))
            for half, stop in ((sink, index + 1), (mirrored, index)):
                columns = Span(start, ir.greater(ir.lesser(stop - start, size), 0))
                part = place._replace(columns=columns)
                replace(strip.row(i), sink=half.at(index, 0), place=part).run(done)


class _Strip(NamedTuple):
    sink: Sink
    buffers: Sequence[Matrix]
    states: Sequence[Matrix]
    place: Place

    def row(self, i: Int) -> _Row:
        sink, buffers, states, place = self
        index = place.rows.start + i
        column_reducer = place.down and _ColumnReducer(
            [state.at(place.down.number, place.columns.start) for state in states],
            index,
            ir.as_value(index == place.down.span.start),
        )
        return _Row(
            sink.at(index, 0), [buffer.at(i, 0) for buffer in buffers], place, column_reducer
        )


class _StripSweep(NamedTuple):
    """One sweep over rows with no reduction along them, which can share the loop over columns."""

    strip: _Strip
    sweep: Sweep

    @contextmanager
    def each(self) -> Iterator[RowSweep]:
        with loop(self.strip.place.rows.size) as i:
            yield self.strip.row(i).bound(self.sweep, self.strip.place.columns.start)

    def run(self, first: Int) -> None:
        assert self.sweep.width is None
        sink = self.strip.sink
        if any(map(staging.is_transposed, sink.matrices)):
            edge = self._by_columns(first)
        else:
            edge = sweeps.by_rows(self, sink.lanes, first, self.strip.place.columns.size)
        # Only a cheap epilogue is worth a copy for each size of vector.
        halves = sink.from_registers and sink.lanes <= 8 and not ir.machine_has("masked stores")
        (sweeps.by_halves if halves else sweeps.masked)(self, sink.lanes, edge)

    def _by_columns(self, first: Int) -> Span:
        """`sweeps.by_rows`, for a transposed matrix, whose rows share their cache lines."""
        strip, (sink, _, _, (rows, columns, *_)) = self.strip, self.strip
        whole = columns.size - ((columns.size - first) & (sink.lanes - 1))
        with loop(first, whole, step=sink.lanes) as column, blocks(rows, staging.TALLEST) as some:
            corner = some, columns.start + column
            with staging.staged(self.sweep, sink.matrices, *corner, sink.lanes) as matrices:
                staged = strip._replace(sink=replace(sink, matrices=matrices))
                with loop(some.start - rows.start, some.stop - rows.start) as i:
                    staged.row(i).bound(self.sweep, columns.start).finish(column, sink.lanes)
        return Span(whole, columns.size - whole)


class _ColumnReducer(NamedTuple):
    """For reductions down the columns: their states, this row's index, and if it is their first."""

    states: Sequence[Matrix]
    row: Int
    is_first: Value

    def absorb(self, kind: str, fields: Sequence[int], value: Value, fragment: Fragment) -> None:
        reducer, kept = REDUCERS[kind], [self.states[field] for field in fields]
        state = reducer.of_value(value, self.row)
        reducer.absorb(state, kept, self.is_first, fragment.column, fragment.count)


@dataclass(frozen=True)
class _Row:
    """Generates the epilogue of one row of a strip."""

    sink: Sink
    buffers: Sequence[Matrix]
    place: Place
    column_reducer: _ColumnReducer | None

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

    def bound(self, sweep: Sweep, origin: Int) -> RowSweep:
        """The sweep, with its matrices starting at this row and at column `origin`."""
        windows = [
            replace(self.buffers[buffer].at(0, start), column_stride=step * self._size(buffer))
            for buffer, start, step in self.sink.program.windows
        ]
        matrices = [*self.sink.at(0, origin).matrices, *windows]
        return RowSweep(Epilogue(sweep.instructions, matrices, self.column_reducer), self.buffers)

    def _sweep(self, sweep: Sweep, origin: Int, first: Int = 0) -> None:
        row, lanes = self.bound(sweep, origin), self.sink.lanes
        if sweep.width is None:
            sweeps.masked(row, lanes, sweeps.by_rows(row, lanes, first, self.place.columns.size))
        elif is_fixed(sweep.width, 1):
            row.finish(0, 1)
        else:
            sweeps.masked(row, lanes, Span(0, sweep.width))

    def _size(self, buffer: int) -> int:
        return self.buffers[buffer].itemsize

    def _reduce(self, reduction: Reduction, begins: Value, ends: Value) -> None:
        kind, width, size, inputs, fields, block, _ = reduction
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
        elif kind == "scatter":
            scatter(piece, indices[0], state[0], size, begins)
        elif kind in REDUCERS:
            with blocks(columns, _LONGEST_PIECE) as part:
                piece = Piece(values.at(0, part.start - columns.start), part, piece.lanes)
                _absorb(REDUCERS[kind], piece, state, begins & (part.start == columns.start))
        else:
            top = Top(kind == "largest", state[0], state[1], size)
            with when(begins):
                top.begin()
            top.absorb(piece)
            with when(ends):
                top.end()


def _absorb(reducer: Reducer, piece: Piece, state: Sequence[Matrix], is_first: Value) -> None:
    """A first piece is not merged, which could branch on whatever another row has left there."""
    own = reducer.of_piece(piece)
    with ir.branch(is_first) as (first, later):
        with first:
            for field, value in zip(state, own, strict=True):
                field.store(0, 0, value)
        with later:
            reducer.absorb(own, state, ir.as_value(False), 0, None)
