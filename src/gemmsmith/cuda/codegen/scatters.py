"""The kernels that sort indices and add at them.

The sort takes a digit at a time, from the least significant on. Each thread counts the digits in
a run of keys, a scan turns the counts into places, and each thread then moves its run in order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.warps import WARP
from gemmsmith.cuda.targets import Architecture
from gemmsmith.ir import I32, I64, AlignedPointer, Int, Pointer, Value, gpu, loop, when
from gemmsmith.kernel.matrices import Matrix
from gemmsmith.kernel.scatters import IndexProblem, Scatter, ScatterProblem, SortProblem
from gemmsmith.kernel.views import View

THREADS = 256
RUN = 32
"""The keys that a thread sorts. Its block is one warp, with a counter for each digit and lane."""

_KEYS_AHEAD, _COUNTS_AHEAD, _TERMS_AHEAD = 16, 16, 4

Buffer = Callable[[Int], Pointer]


@dataclass(frozen=True)
class Digit:
    """Of a key, shifted and masked. It is below `radix`. `table` has a row for each, by runs."""

    shift: int
    mask: int
    radix: int
    table: View
    places: View | None  # those of the keys before any pass moved them
    moved_keys: View


@dataclass(frozen=True)
class IndexConfig:
    """A scatter's thread takes `lanes` columns, as one vector if there are several."""

    architecture: Architecture
    problem: IndexProblem
    step: Literal["count", "move", "search", "add"]
    digit: Digit | None = None
    lanes: int = 1


def index_loop(config: IndexConfig, words: Sequence[Value], block: Value) -> None:
    def buffer(number: Int) -> Pointer:
        assert isinstance(number, int)
        return gpu.in_global(words[number])

    if config.architecture.overlaps_launches:
        warps.follow_previous_kernel()
    problem, digit = config.problem, config.digit
    thread = block * (WARP if digit else THREADS) + warps.thread_number().to(I64)
    if isinstance(problem, ScatterProblem):
        _add(problem, config.lanes, buffer, thread)
    elif digit is None:
        _search(problem, buffer, thread)
    else:
        with when(thread * RUN < problem.count):
            run = _Run(problem, digit, buffer, thread)
            run.count() if config.step == "count" else run.move()


class _Run:
    """One thread's keys, in one pass."""

    def __init__(self, problem: SortProblem, digit: Digit, buffer: Buffer, number: Value) -> None:
        self._problem, self._digit, self._buffer, self._number = problem, digit, buffer, number
        self._table = digit.table.matrix(buffer, ()).at(0, number)
        self._counters = gpu.shared_memory() + warps.lane_number() * I32.itemsize

    def count(self) -> None:
        with loop(self._digit.radix) as digit:
            self._counter(digit).store(ir.constant(0, I32))
        self._take_keys(lambda slot, key, place: None)
        with loop(self._digit.radix) as digit:
            self._table.store(digit, 0, self._counter(digit).load(I32))

    def move(self) -> None:
        with self._digits() as digits:
            for digit, start in [(x, self._table.load(x, 0)) for x in digits]:
                self._counter(digit).store(start)
        keys, order = map(self._row, (self._digit.moved_keys, self._problem.order))

        def put(slot: Value, key: Value, place: Value) -> None:
            keys.store(0, slot, key.to(I32))
            order.store(0, slot, place.to(order.format.carried))

        self._take_keys(put)

    def _take_keys(self, take: Callable[[Value, Value, Value], None]) -> None:
        """Count each, and hand it on with the count before it and its first place."""
        problem, digit, start = self._problem, self._digit, self._number * RUN
        keys, places = self._row(problem.keys), digit.places and self._row(digit.places)
        with loop(start, ir.lesser(start + RUN, problem.count), step=_KEYS_AHEAD) as first:
            near = [ir.lesser(first + i, problem.count - 1) for i in range(_KEYS_AHEAD)]
            loaded = [(keys.load(0, x), places.load(0, x) if places else x) for x in near]
            for i, (stored, place) in enumerate(loaded):
                with when(first + i < problem.count):
                    key = problem.bin_of(stored)
                    counter = self._counter(key >> digit.shift & digit.mask)
                    counter.store((slot := counter.load(I32)) + 1)
                    take(slot.to(I64), key, place)

    @contextmanager
    def _digits(self) -> Iterator[list[Value]]:
        """Several at a time, so that their loads overlap. The last may come more than once."""
        with loop(self._digit.radix, step=_COUNTS_AHEAD) as first:
            yield [ir.lesser(first + i, self._digit.radix - 1) for i in range(_COUNTS_AHEAD)]

    def _counter(self, digit: Value) -> Pointer:
        return gpu.in_shared(self._counters + digit.to(I32) * (WARP * I32.itemsize))

    def _row(self, view: View) -> Matrix:
        return view.matrix(self._buffer, ())


def _search(problem: SortProblem, buffer: Buffer, bin: Value) -> None:
    """The keys are in order by now."""
    keys, bounds = (view.matrix(buffer, ()) for view in (problem.keys, problem.bounds))
    with when(bin <= problem.bins):
        bounds.store(
            0, bin, ir.first_where(problem.count, lambda i: keys.load(0, i).to(I64) >= bin)
        )


@dataclass(frozen=True)
class _Aligned(Matrix):
    def address(self, row: Int, column: Int) -> Pointer:
        return AlignedPointer(super().address(row, column).address)


def _add(problem: ScatterProblem, lanes: int, buffer: Buffer, thread: Value) -> None:
    matrices, rows, columns = problem.shape
    line, column = thread // (columns // lanes), thread % (columns // lanes) * lanes
    with when(line < matrices * rows):
        arrays = [view.matrix(buffer, [line // rows]) for view in problem.all_views[:3]]
        aligned = [_Aligned(x.origin, x.format, x.row_stride, x.column_stride) for x in arrays]
        order, bounds = (view.matrix(buffer, ()) for view in (problem.order, problem.bounds))
        scatter = Scatter(*aligned, order, bounds)  # type: ignore[call-arg]
        scatter.add_up(line % rows, column, lanes, None, _TERMS_AHEAD)
