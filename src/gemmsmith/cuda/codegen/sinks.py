"""Takes a warp's accumulators through the epilogue, in registers. Every GPU kernel ends here."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import zip_longest

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.accessors import Access, Accessor, ByValue, Direct
from gemmsmith.cuda.codegen.fragments import Fragments, WarpTile
from gemmsmith.ir import I32, I64, Int, Pointer, Span, Type, Value, Variable, gpu
from gemmsmith.kernel import operators
from gemmsmith.kernel.epilogue import Epilogue, Fragment
from gemmsmith.kernel.formats import format_of
from gemmsmith.kernel.problem import Problem
from gemmsmith.kernel.program import Reduction, Sweep
from gemmsmith.kernel.reducers import REDUCERS

Source = Callable[[int, int], Value]
"""Gives one plane's accumulators for a thread's fragment (i, j)."""

Merge = Callable[[Value, Value], Value]
Exchange = Callable[[list[Value], Merge], list[Value]]
"""Merges each row's value with those of the other blocks that hold a part of the row."""

_MERGES = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
REDUCTIONS = tuple(_MERGES)


@dataclass(frozen=True)
class Output:
    """One matrix of a problem's result, and how its epilogue reaches each view.

    `words` has each buffer's address. Rows are reduced in splits of `split_columns`, or whole.
    """

    problem: Problem
    accesses: Sequence[Access]
    split_columns: int | None
    words: Sequence[Value]
    batch: Sequence[Int]

    def buffer(self, number: Int) -> Pointer:
        assert isinstance(number, int)
        return gpu.in_global(self.words[number])


class ColumnStates:
    """The reductions down the columns of a warp's tile. The tile is one split of each."""

    def __init__(self, output: Output, tile: WarpTile) -> None:
        self._output, self._tile = output, tile
        steps = (x for x in output.problem.epilogue.instructions if x.op == "accumulate")
        self._kinds, self._states = {}, {}
        for _, dtype, _, (kind, (number,)) in steps:
            identity = _identity(kind, format_of(dtype).carried.vector(tile.lanes))
            self._kinds[number] = kind
            self._states[number] = [Variable(identity) for _ in tile.column_offsets]

    def absorb(self, number: int, j: int, value: Value, exists: Value) -> None:
        state = self._states[number][j]
        merged = _merge(self._kinds[number], state.value, value)
        state.value = ir.select(exists, merged, state.value)

    def store(self, split: Value, exists: Value, left: Int) -> None:
        """Store them as the states of this split of the rows, if it `exists`."""
        output, tile = self._output, self._tile
        own = Fragments.of(tile, (0, left), Span(0, 1), output.problem.columns)
        own = replace(own, rows=[split], has_row=[own.has_row[0] & exists])
        for number, view in enumerate(output.problem.column_states):
            kind = self._kinds[number]
            accessor = Direct(view.matrix(output.buffer, output.batch), own, is_vector=False)
            for j, state in enumerate(self._states[number]):
                lanes = (state.value[lane] for lane in range(tile.lanes))
                merged = [
                    warps.all_reduce(x, partial(_merge, kind), tile.down_a_column) for x in lanes
                ]
                accessor.write(0, j, REDUCERS[kind].of_value(ir.join(merged), 0)[0])


@dataclass
class Sink:
    """The epilogue of the rows of one `group` in a warp's tile.

    A stage of the program is one pass over the fragments, which its reductions take as they come.
    Loads run ahead in `spare_registers`. `staged` has the accessors that use shared memory.
    """

    output: Output
    tile: WarpTile
    fragments: Fragments
    columns: ColumnStates
    spare_registers: int
    group: Int = 0
    staged: Mapping[int, Accessor] = field(default_factory=dict)
    exchange: Exchange | None = None

    def __post_init__(self) -> None:
        program = self.output.problem.epilogue
        self._stages = [*_stages(program.along), *_stages(program.after)]
        self._buffers: dict[int, _Registers] = {}
        self._accessors: dict[int, dict[int, Accessor]] = {}  # by the identity of their sweep

    def prefetch(self) -> None:
        """Start the first loads, so that they arrive during the main loop."""
        self._prefetch(self._stages[0][0])

    def _prefetch(self, sweeps: Sequence[Sweep]) -> None:
        for sweep in sweeps:
            for number in sweep.views("load") if sweep.width is None else ():
                self._accessor(sweep, number, self.fragments).prefetch()

    def take(self, planes: Sequence[Source]) -> None:
        offsets, split_columns = self.fragments.offsets, self.output.split_columns
        each = len(offsets) if split_columns is None else max(split_columns // offsets.step, 1)
        for first in range(0, len(offsets), each):
            columns = range(len(offsets))[first : first + each]
            for (sweeps, reductions), later in zip_longest(self._stages, self._stages[1:]):
                totals = self._run(sweeps, reductions, planes, columns)
                if later and split_columns is None:  # their loads arrive while the rows are merged
                    self.fragments = self.fragments.opaque_copy()
                    self._prefetch(later[0])
                for reduction, own in zip(reductions, totals, strict=True):
                    self._finish(reduction, own)

    def _run(
        self,
        sweeps: Sequence[Sweep],
        reductions: Sequence[Reduction],
        planes: Sequence[Source],
        columns: range,
    ) -> list[list[Value]]:
        """Gives each reduction's total of this thread's fragments, for each of its rows."""
        fragments, rows = self.fragments, range(len(self.fragments.rows))
        for sweep in sweeps:
            if sweep.width is not None:
                once = self._once_for_each_row(columns.start)
                for i in rows:
                    self._epilogue(sweep, once, i).finish(Fragment(0, 1, None, [].__getitem__))
        wide = [sweep for sweep in sweeps if sweep.width is None]
        epilogues = [[self._epilogue(sweep, fragments, i) for sweep in wide] for i in rows]
        totals: dict[tuple[Reduction, int], Value] = {}
        for j in columns if wide or reductions else ():
            for i in rows:
                acc = partial(_accumulators, planes, i, j)
                for epilogue in epilogues[i]:
                    epilogue.finish(Fragment(j, fragments.lanes, None, acc))
                for reduction in reductions:
                    (source,), kind = reduction.inputs, reduction.kind
                    value = acc(source) if source < len(planes) else self._buffers[source][i, j]
                    value = self._existing(value, j, kind)
                    earlier = totals.get((reduction, i))
                    totals[reduction, i] = (
                        value if earlier is None else _merge(kind, earlier, value)
                    )
        return [[totals[reduction, i] for i in rows] for reduction in reductions]

    def _existing(self, value: Value, j: int, kind: str) -> Value:
        lanes, identity = range(self.fragments.lanes), _identity(kind, value.type.scalar)
        return ir.join(
            [ir.select(self.fragments.has_column(j, x), value[x], identity) for x in lanes]
        )

    def _finish(self, reduction: Reduction, totals: list[Value]) -> None:
        """Every thread that has a part of a row gets its state."""
        merge = partial(_merge, reduction.kind)
        own = (reduce(merge, (x[lane] for lane in range(x.type.lanes))) for x in totals)
        merged = [warps.all_reduce(x, merge, self.tile.along_a_row) for x in own]
        state = self._buffers[reduction.fields[0]] = _Registers(is_uniform=True)
        for i, value in enumerate(self.exchange(merged, merge) if self.exchange else merged):
            (state[i, 0],) = REDUCERS[reduction.kind].of_value(value, 0)

    def _once_for_each_row(self, j: int) -> Fragments:
        """One value for each split of a row. The thread with its first column stores it."""
        fragments, split_columns = self.fragments, self.output.split_columns
        column = fragments.left + fragments.offsets[j]
        number = column // split_columns if split_columns else ir.constant(0, I64)
        is_first = (column == number * (split_columns or 0)) & fragments.has_column(j)
        has_row = [exists & is_first for exists in fragments.has_row]
        return Fragments(fragments.rows, has_row, number, range(1), 1, ir.constant(1, I32))

    def _epilogue(self, sweep: Sweep, fragments: Fragments, i: int) -> Epilogue:
        if sweep.width is not None and not i:  # each split has places of its own
            self._accessors.pop(id(sweep), None)
        used = sweep.views("load", "total", "store")
        rows = {number: _Row(self._accessor(sweep, number, fragments), i) for number in used}
        reducer = _ColumnReducer(self.columns, fragments.has_row[i])
        return Epilogue(sweep.instructions, rows, reducer)

    def _accessor(self, sweep: Sweep, number: int, fragments: Fragments) -> Accessor:
        problem, accessors = self.output.problem, self._accessors.setdefault(id(sweep), {})
        if number >= len(problem.views):
            buffer = problem.epilogue.windows[number - len(problem.views)].buffer
            return self._buffers.setdefault(buffer, _Registers())
        if number not in accessors:
            accessors[number] = self.staged.get(number) or self._direct(sweep, number, fragments)
        return accessors[number]

    def _direct(self, sweep: Sweep, number: int, fragments: Fragments) -> Accessor:
        output = self.output
        view, access = output.problem.views[number], output.accesses[number]
        if access == "by value":
            return ByValue(view.format, output.words[view.buffer])
        loads = [x for x in sweep.views("load") if x < len(output.accesses)]
        sharing = sum(output.accesses[x] in ("scalars", "vectors") for x in loads)
        matrix = view.matrix(output.buffer, output.batch, self.group)
        return Direct(
            matrix, fragments, access == "vectors", self.spare_registers // max(sharing, 1)
        )


class _Registers(dict[tuple[int, int], Value], Accessor):
    """One of the program's buffers: a value for each fragment, or one for each row."""

    def __init__(self, is_uniform: bool = False) -> None:
        self.has_uniform_rows = is_uniform

    def read(self, type: Type, i: int, j: int) -> Value:
        return self[i, j]

    def write(self, i: int, j: int, value: Value, plane: int = 0) -> None:
        self[i, j] = value


@dataclass(frozen=True)
class _Row:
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
    has_row: Value

    def absorb(self, kind: str, fields: Sequence[int], value: Value, fragment: Fragment) -> None:
        self.states.absorb(fields[0], _known(fragment.column), value, self.has_row)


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


def _merge(kind: str, x: Value, y: Value) -> Value:
    """In the values' own type. A split is short, so only its state needs to be wider."""
    return operators.apply(_MERGES[kind], x, y)


def _identity(kind: str, type: Type) -> Value:
    """The identity element of this kind of reduction."""
    lowest = -math.inf if type.is_float else -(type.kind == "i") << (type.bits - 1)
    highest = math.inf if type.is_float else lowest - 1
    return ir.constant({"sum": 0, "prod": 1, "max": lowest, "min": highest}[kind], type)
