"""Takes a warp's accumulators through the epilogue, in registers. Every GPU kernel ends here."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest

from gemmsmith.cuda.codegen import quotients
from gemmsmith.cuda.codegen.accessors import Accessor, ByValue, Counted, Direct
from gemmsmith.cuda.codegen.fragments import Fragments, WarpTile
from gemmsmith.cuda.codegen.lookups import RowLookups
from gemmsmith.cuda.codegen.reducers import PIECE, Exchange
from gemmsmith.cuda.codegen.states import ColumnStates, Output, RowStates, Split
from gemmsmith.ir import Int, Type, Value
from gemmsmith.kernel import operators
from gemmsmith.kernel.epilogue import Epilogue, Fragment
from gemmsmith.kernel.matrices import Matrix
from gemmsmith.kernel.program import Reduction, Sweep
from gemmsmith.kernel.rulers import Ruler

Source = Callable[[int, int], Value]
"""Gives one plane's accumulators for a thread's fragment (i, j)."""


@dataclass
class Sink:
    """The epilogue of the rows of one `group` in a warp's tile.

    A stage of the program is one pass over the fragments, which its reductions take as they come.
    Loads run ahead in `spare_registers`. `staged` has the accessors that use shared memory.

    The tile holds whole rows, or with an `exchange` its cluster does, unless it is one of a `run`.
    Then it only adds to the run's states, and `finish_run` does the rest of the program.
    """

    output: Output
    tile: WarpTile
    fragments: Fragments
    columns: ColumnStates | None
    spare_registers: int
    group: Int = 0
    staged: Mapping[int, Accessor] = field(default_factory=dict)
    exchange: Exchange | None = None
    run: RowStates | None = None

    def __post_init__(self) -> None:
        program = self.output.problem.epilogue
        self._stages = [*_stages(program.along), *_stages(program.after)]
        self._buffers: dict[int, InRegisters] = {}
        self._accessors: dict[int, dict[int, Accessor]] = {}  # by the identity of their sweep

    def prefetch(self) -> None:
        """Start the first loads, so that they arrive during the main loop."""
        self._prefetch(self._stages[0][0])

    def _prefetch(self, sweeps: Sequence[Sweep]) -> None:
        for sweep in sweeps:
            for number in sweep.views("load") if sweep.width is None else ():
                self._accessor(sweep, number, self.fragments).prefetch()

    def take(self, planes: Sequence[Source]) -> None:
        if self.run:
            self._sweep(*self._stages[0], planes, self.run)
            return
        for (sweeps, reductions), later in zip_longest(self._stages, self._stages[1:]):
            states = RowStates(self.output, self.tile, self.fragments, reductions, Split())
            self._sweep(sweeps, reductions, planes, states)
            if later:  # their loads arrive while the rows are merged
                self.fragments = self.fragments.opaque_copy()
                self._prefetch(later[0])
            self._finish(states)

    def _sweep(
        self,
        sweeps: Sequence[Sweep],
        reductions: Sequence[Reduction],
        planes: Sequence[Source],
        states: RowStates,
    ) -> None:
        fragments, rows = self.fragments, range(len(self.fragments.rows))
        for sweep in sweeps:
            for i in rows if sweep.width is not None else ():
                self._epilogue(sweep, states.once, i).finish(Fragment(0, 1, None, [].__getitem__))
        wide = [sweep for sweep in sweeps if sweep.width is None]
        epilogues = [[self._epilogue(sweep, fragments, i) for sweep in wide] for i in rows]
        columns, each = range(len(fragments.offsets)), PIECE // fragments.lanes
        for first in columns[::each] if wide or reductions else ():
            piece = columns[first : first + each]
            for j in piece:
                for i in rows:
                    acc = partial(_accumulators, planes, i, j)
                    for epilogue in epilogues[i]:
                        epilogue.finish(Fragment(j, fragments.lanes, None, acc))
            for reduction in reductions:
                source, *indices = reduction.inputs
                for i in rows:
                    values = {
                        j: planes[source](i, j)
                        if source < len(planes)
                        else self._buffers[source][i, j]
                        for j in piece
                    }
                    wanted = self._buffers[indices[0]][i, 0] if indices else None
                    states.absorb(reduction, i, fragments, values, wanted)

    def _finish(self, states: RowStates) -> None:
        for buffer, values in states.finish(self.exchange).items():
            self._buffers[buffer] = InRegisters(is_uniform=True)
            self._buffers[buffer].update({(i, 0): value for i, value in enumerate(values)})

    def _epilogue(self, sweep: Sweep, fragments: Fragments, i: int) -> Epilogue:
        used = sweep.views("load", "total", "store")
        rows = {number: Row(self._accessor(sweep, number, fragments), i) for number in used}
        output, views = self.output, self.output.problem.views
        columns = _ColumnReducer(self.columns, fragments) if self.columns else None
        lookups = RowLookups(self._array, lambda x: output.words[views[x].buffer], fragments, i)
        operate = quotients.generate if output.problem.accumulators else operators.generate
        return Epilogue(sweep.instructions, rows, columns, lookups, operate)

    def _array(self, number: int) -> Matrix | ByValue:
        output, view = self.output, self.output.problem.views[number]
        if output.accesses[number] == "by value":
            return ByValue(view.format, output.words[view.buffer])
        return output.matrix(number, self.group)

    def _accessor(self, sweep: Sweep, number: int, fragments: Fragments) -> Accessor:
        problem, accessors = self.output.problem, self._accessors.setdefault(id(sweep), {})
        if number >= len(problem.views):
            buffer = problem.epilogue.windows[number - len(problem.views)].buffer
            return self._buffers.setdefault(buffer, InRegisters())
        if number not in accessors:
            accessors[number] = self.staged.get(number) or self._direct(sweep, number, fragments)
        return accessors[number]

    def _direct(self, sweep: Sweep, number: int, fragments: Fragments) -> Accessor:
        if isinstance(array := self._array(number), ByValue):
            return array
        if isinstance(array, Ruler):
            return Counted(array, fragments)
        accesses = self.output.accesses
        loads = [x for x in sweep.views("load") if x < len(accesses)]
        sharing = max(sum(accesses[x] in ("scalars", "vectors") for x in loads), 1)
        is_vector = accesses[number] == "vectors"
        return Direct(array, fragments, is_vector, self.spare_registers // sharing)

    def finish_run(self) -> None:
        """After the run's last tile: what the program does once for each row."""
        assert self.run is not None
        self._finish(self.run)
        for sweeps, _ in self._stages:
            self._sweep([x for x in sweeps if x.width is not None], (), (), self.run)


def begin_run(
    output: Output, tile: WarpTile, fragments: Fragments, split: Split, is_long: bool
) -> RowStates:
    """The states for a run of tiles along the rows, of which the first has these `fragments`."""
    return RowStates(output, tile, fragments, output.problem.epilogue.reductions, split, is_long)


class InRegisters(dict[tuple[int, int], Value], Accessor):
    """One of the program's buffers: a value for each fragment, or one for each row."""

    def __init__(self, is_uniform: bool = False) -> None:
        self.has_uniform_rows = is_uniform

    def read(self, type: Type, i: int, j: int) -> Value:
        return self[i, j]

    def write(self, i: int, j: int, value: Value, plane: int = 0) -> None:
        self[i, j] = value


@dataclass(frozen=True)
class Row:
    """An accessor as `Epilogue` sees it from row `i`. Its columns are the fragments' `j`."""

    accessor: Accessor
    i: int

    @property
    def has_uniform_rows(self) -> bool:
        return self.accessor.has_uniform_rows

    def read(self, type: Type, row: Int, column: Int, count: Int | None = None) -> Value:
        return self.accessor.read(type, self.i, _known(column))

    def total(self, slices: Int, stride: Int, column: Int, lanes: int, count: Int | None) -> Value:
        return self.accessor.total(slices, stride, self.i, _known(column))

    def store(self, row: Int, column: Int, value: Value, count: Int | None = None) -> None:
        self.accessor.write(self.i, _known(column), value)

    def store_pairs(self, column: Int, real: Value, imag: Value, count: Int | None) -> None:
        for plane, value in enumerate((real, imag)):
            self.accessor.write(self.i, _known(column), value, plane)


@dataclass(frozen=True)
class _ColumnReducer:
    states: ColumnStates
    fragments: Fragments

    def absorb(self, kind: str, fields: Sequence[int], value: Value, fragment: Fragment) -> None:
        self.states.absorb(fields, _known(fragment.column), value, self.fragments)


def _stages(parts: Sequence[Sweep | Reduction]) -> Iterator[tuple[list[Sweep], list[Reduction]]]:
    """Each is some sweeps, and the reductions that follow them."""
    sweeps: list[Sweep] = []
    reductions: list[Reduction] = []
    for part in parts:
        if isinstance(part, Reduction):
            reductions.append(part)
            continue
        if reductions:
            yield sweeps, reductions
            sweeps, reductions = [], []
        sweeps.append(part)
    if parts:
        yield sweeps, reductions


def _accumulators(planes: Sequence[Source], i: int, j: int, plane: int) -> Value:
    return planes[plane](i, j)


def _known(column: Int) -> int:
    assert isinstance(column, int)
    return column
