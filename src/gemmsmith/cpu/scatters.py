"""The CPU's kernels that sort indices and add at them, with their plans."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from gemmsmith import ir
from gemmsmith.cpu.launches import LaunchPlan, threads_for
from gemmsmith.cpu.targets import Target
from gemmsmith.cpu.threads.protocol import Worker
from gemmsmith.ir import Span, Value, blocks, loop
from gemmsmith.kernel.scatters import IndexProblem, Scatter, ScatterProblem, SortProblem

_VECTORS = 4
"""So many sums go on side by side along a row."""

_CLAIMS = 16
_CYCLES_FOR_A_TERM = 6
_POLLED = 1 << 16


@dataclass(frozen=True)
class IndexConfig:
    """A sort is one cell. A scatter has one for each row, and adds `lanes` columns at a time."""

    target: Target
    problem: IndexProblem
    lanes: int = 1


def plan(problem: IndexProblem, target: Target, threads: int) -> LaunchPlan:
    if isinstance(problem, SortProblem):
        cells, lanes, cycles = 1, 1, 2 * _CYCLES_FOR_A_TERM * problem.count + problem.bins
    else:
        matrices, rows, columns = problem.shape
        widest = _VECTORS * target.vector_bytes // problem.target.format.carried.itemsize
        cells, lanes = matrices * rows, min(widest, 1 << (columns - 1).bit_length())
        cycles = matrices * (problem.count + rows) * (_CYCLES_FOR_A_TERM + columns // 4)
    threads = min(threads_for(cycles, threads), cells)
    return LaunchPlan(
        config=IndexConfig(target, problem.for_any_size(), lanes),
        cycles=cycles,
        cells=cells,
        largest_claim=max(cells // (_CLAIMS * threads), 1),
        threads=threads,
        scratch_bytes=0,
    )


def describe(step: LaunchPlan) -> tuple[str, Iterator[tuple[str, str]]]:
    details = [("threads", f"{step.threads}, over {step.cells} cells")]
    return step.config.problem.headline, iter(details)


def index_loop(config: IndexConfig, worker: Worker, first: Value, stop: Value) -> None:
    if isinstance(config.problem, SortProblem):
        _sort(config.problem, worker)
    else:
        _scatter(config.problem, config.lanes, worker, Span(first, stop - first))


def _sort(problem: SortProblem, worker: Worker) -> None:
    """Each bin fills from its end, so that its counter finishes as its bound."""
    keys, order, bounds = (view.matrix(worker.buffer, ()) for view in problem.all_views)
    with loop(problem.bins + 1) as bin:
        bounds.store(0, bin, ir.as_value(0))
    with loop(problem.count) as place:
        bin = problem.bin_of(keys.load(0, place))
        bounds.store(0, bin, bounds.load(0, bin) + 1)
    total = ir.Variable(0)
    with loop(problem.bins + 1) as bin:
        total.value += bounds.load(0, bin)
        bounds.store(0, bin, total.value)
    with blocks(Span(0, problem.count), _POLLED) as part:
        worker.poll(_CYCLES_FOR_A_TERM * part.size)
        with loop(part.start, part.stop) as done:
            place = problem.count - 1 - done
            bin = problem.bin_of(keys.load(0, place))
            slot = bounds.load(0, bin) - 1
            bounds.store(0, bin, slot)
            order.store(0, slot, place)


def _scatter(problem: ScatterProblem, lanes: int, worker: Worker, cells: Span) -> None:
    _, rows, columns = problem.shape
    order, bounds = (view.matrix(worker.buffer, ()) for view in (problem.order, problem.bounds))
    with loop(cells.start, cells.stop) as cell:
        matrix, row = cell // rows, cell % rows
        arrays = (view.matrix(worker.buffer, [matrix]) for view in problem.all_views[:3])
        scatter, whole = Scatter(*arrays, order, bounds), columns & -lanes  # type: ignore[call-arg]
        worker.poll((bounds.load(0, row + 1) - bounds.load(0, row) + 1) * columns)
        with loop(whole, step=lanes) as column:
            scatter.add_up(row, column, lanes, None)
        with ir.when(whole < columns):
            scatter.add_up(row, whole, lanes, columns - whole)
