"""The states of a warp's reductions, along its rows and down its columns, and where they go."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.cuda.codegen import top_k
from gemmsmith.cuda.codegen.accessors import Access, Direct
from gemmsmith.cuda.codegen.fragments import Fragments, WarpTile
from gemmsmith.cuda.codegen.reducers import (
    PIECE,
    REDUCERS,
    Exchange,
    Line,
    Piece,
    Reducer,
    finish_all,
)
from gemmsmith.ir import I32, I64, Int, Pointer, Span, Value, gpu
from gemmsmith.kernel.formats import format_of
from gemmsmith.kernel.matrices import Matrix
from gemmsmith.kernel.problem import Problem
from gemmsmith.kernel.program import Reduction


@dataclass(frozen=True)
class Output:
    """One matrix of a problem's result, and how its epilogue reaches each view.

    `words` has each buffer's address.
    """

    problem: Problem
    accesses: Sequence[Access]
    words: Sequence[Value]
    batch: Sequence[Int]

    def buffer(self, number: Int) -> Pointer:
        assert isinstance(number, int)
        return gpu.in_global(self.words[number])

    def matrix(self, view: int, group: Int = 0) -> Matrix:
        return self.problem.views[view].matrix(self.buffer, self.batch, group)


class Split(NamedTuple):
    """A part of the rows that has a state of its own: its number, and its first column."""

    number: Int = 0
    start: Int = 0


class RowStates:
    """Those of some `reductions` of a thread's rows, for one split. It starts with `fragments`.

    If it `is_long`, a run of tiles goes into the same states.
    """

    def __init__(
        self,
        output: Output,
        tile: WarpTile,
        fragments: Fragments,
        reductions: Sequence[Reduction],
        split: Split,
        is_long: bool = False,
    ) -> None:
        self._tile, self._split, self.fragments = tile, split, fragments
        is_first = (fragments.left == split.start) & fragments.has_column(0)
        self.once = Fragments(
            fragments.rows,
            [exists & is_first for exists in fragments.has_row],
            ir.as_value(split.number),
            *(range(1), 1, ir.constant(1, I32)),
        )
        """One value for each row. The thread with the split's first column stores it."""
        columns = [column + lane for column in tile.column_offsets for lane in range(tile.lanes)]
        first, problem = (fragments.left - split.start).to(I32), output.problem
        dtypes = [problem.dtype] * problem.accumulators + [x[0] for x in problem.epilogue.buffers]
        self._states: dict[tuple[int, ...], list[Reducer | top_k.TopK]] = {}  # by their fields
        for reduction in reductions:
            type = format_of(dtypes[reduction.inputs[0]]).carried
            line = Line(type, split.start, first, columns[:PIECE], is_long)
            self._states[reduction.fields] = [
                self._state(output, reduction, line, i) for i in range(len(fragments.rows))
            ]

    def _state(
        self, output: Output, reduction: Reduction, line: Line, i: int
    ) -> Reducer | top_k.TopK:
        if reduction.kind not in top_k.KINDS:
            return REDUCERS[reduction.kind](line)

        def matrices() -> list[Matrix]:
            row, column = self.fragments.rows[i], self._split.number * reduction.size
            return [output.matrix(view).at(row, column) for view in reduction.targets]

        is_ours = self.fragments.left - self._tile.place[1].to(I64) == self._split.start
        exists = self.fragments.has_row[i] & is_ours & (line.origin < output.problem.columns)
        to = top_k.Destination(matrices, exists)
        return top_k.state(reduction.kind, line, self._tile, to, reduction.size)

    def absorb(
        self,
        reduction: Reduction,
        i: int,
        fragments: Fragments,
        values: dict[int, Value],
        wanted: Value | None,
    ) -> None:
        """A piece of row `i`: some neighbouring fragments, by their `j`."""
        places = [(j, lane) for j in values for lane in range(fragments.lanes)]
        start = (fragments.left - self._split.start).to(I32) + fragments.offsets[min(values)]
        exists = [fragments.has_column(*place) for place in places]
        piece = Piece([values[j][lane] for j, lane in places], exists, start, wanted)
        self._states[reduction.fields][i].absorb(piece)

    def finish(self, exchange: Exchange | None) -> dict[int, list[Value]]:
        """For each buffer that is a field, its value in each row. All of a row's threads get it."""
        found: dict[int, list[Value]] = {}
        for fields, states in self._states.items():
            for state in states:
                if isinstance(state, top_k.TopK):
                    state.store()
            if singles := [state for state in states if isinstance(state, Reducer)]:
                rows = finish_all(singles, self._tile.along_a_row, exchange)
                found |= {x: [row[n] for row in rows] for n, x in enumerate(fields)}
        return found


class ColumnStates:
    """The reductions down the columns, for a warp's split of the rows, which end at `stop`.

    If they are `carried`, several tiles go into them before `store`. Otherwise each column's state
    is stored as soon as it is complete, and takes no registers after that.
    """

    def __init__(
        self, output: Output, tile: WarpTile, split: Split, left: Int, stop: Int, is_carried: bool
    ) -> None:
        self._output, self._tile, self._split, self._left = output, tile, split, left
        self._stop, self._is_carried = stop, is_carried
        steps = [x for x in output.problem.epilogue.instructions if x.op == "accumulate"]
        self._states: dict[tuple[Sequence[int], int], list[Reducer]] = {}
        self._arrived: dict[tuple[Sequence[int], int], list[Value]] = {}
        self._accessors: dict[int, Direct] = {}
        for _, dtype, _, (kind, fields) in steps:
            line = Line(format_of(dtype).carried, split.start, tile.place[0], tile.row_offsets)
            for j in range(len(tile.column_offsets)):
                self._states[fields, j] = [REDUCERS[kind](line) for _ in range(tile.lanes)]

    def absorb(self, fields: Sequence[int], j: int, value: Value, fragments: Fragments) -> None:
        """A column's fragments come from the top, and are one piece."""
        arrived = self._arrived.setdefault((fields, j), [])
        arrived.append(value)
        if len(arrived) < len(fragments.rows):
            return
        del self._arrived[fields, j]
        assert fragments.top is not None
        start = (fragments.top - self._split.start).to(I32)
        for lane, state in enumerate(self._states[fields, j]):
            state.absorb(Piece([x[lane] for x in arrived], fragments.has_row, start))
        if not self._is_carried:
            self._store(fields, j)

    def store(self) -> None:
        for fields, j in list(self._states):
            self._store(fields, j)

    def _store(self, fields: Sequence[int], j: int) -> None:
        lanes = finish_all(self._states.pop((fields, j)), self._tile.down_a_column)
        for number, *values in zip(fields, *lanes, strict=True):
            self._accessor(number).write(0, j, ir.join(values))

    def _accessor(self, number: int) -> Direct:
        if number not in self._accessors:
            output, (split, top) = self._output, self._split
            own = Fragments.of(self._tile, (0, self._left), Span(0, 1), output.problem.columns)
            exists = own.has_row[0] & (top < self._stop)
            own = replace(own, rows=[ir.as_value(split)], has_row=[exists])
            matrix = output.problem.column_states[number].matrix(output.buffer, output.batch)
            self._accessors[number] = Direct(matrix, own, is_vector=False)
        return self._accessors[number]
