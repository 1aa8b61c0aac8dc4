"""Plans the kernels that sort indices and add at them."""

from __future__ import annotations

from dataclasses import replace

from gemmsmith.cuda.codegen.scatters import RUN, THREADS, Digit, IndexConfig
from gemmsmith.cuda.codegen.warps import WARP
from gemmsmith.cuda.plan import scans
from gemmsmith.cuda.plan.kernels import ALIGNED, Buffers, KernelPlan, Scratch
from gemmsmith.cuda.targets import Architecture
from gemmsmith.graph.dtypes import INT32
from gemmsmith.graph.nodes import Node, node
from gemmsmith.graph.scans import Scan
from gemmsmith.kernel.layout import Layout
from gemmsmith.kernel.parameters import Runtime
from gemmsmith.kernel.scans import ScanProblem
from gemmsmith.kernel.scatters import IndexProblem, ScatterProblem, SortProblem
from gemmsmith.kernel.views import View

_DIGIT_BITS = 8
"""A warp's counters then take 32 KiB."""


def plan(problem: IndexProblem, architecture: Architecture, buffers: Buffers) -> list[KernelPlan]:
    if isinstance(problem, SortProblem):
        return _sort(problem, architecture, buffers)
    matrices, rows, columns = problem.shape
    lanes = _lanes(problem, buffers)
    config = IndexConfig(architecture, problem.for_any_size(), "add", lanes=lanes)
    return [
        KernelPlan(config, "scatter", -(-matrices * rows * columns // lanes // THREADS), THREADS)
    ]


def _lanes(problem: ScatterProblem, buffers: Buffers) -> int:
    lanes = ALIGNED // max(problem.target.itemsize, 2)
    fits = (
        buffers.alignment(view, 2) >= min(lanes * view.itemsize, ALIGNED) or not view.column_stride
        for view in (problem.terms, problem.base, problem.target)
    )
    return lanes if problem.shape[-1] % lanes == 0 and all(fits) else 1


def _sort(problem: SortProblem, architecture: Architecture, buffers: Buffers) -> list[KernelPlan]:
    def new(count: int) -> Layout:
        return Layout.contiguous(buffers.add(Scratch(INT32.itemsize * count)), INT32, (count,))

    def as_rows(layout: Layout, length: int) -> View:
        strides = Runtime(length * INT32.itemsize), INT32.itemsize
        return replace(View.of(layout), strides=strides)

    bits, runs = problem.bins.bit_length(), -(-problem.count // RUN)
    shifts = range(0, bits, -(-bits // -(-bits // _DIGIT_BITS)))
    kernels, source, places = [], problem, None
    for shift in shifts:
        mask = (1 << shifts.step) - 1
        radix = min(problem.bins >> shift, mask) + 1
        counts, starts = new(radix * runs), new(radix * runs)
        keys, order = (as_rows(new(problem.count), 0) for _ in range(2))
        source = replace(source, order=problem.order if shift == shifts[-1] else order)
        digit = Digit(
            Runtime(shift), Runtime(mask), Runtime(radix), as_rows(counts, runs), places, keys
        )
        count = IndexConfig(architecture, source.for_any_size(), "count", digit)
        move = replace(count, step="move", digit=replace(digit, table=as_rows(starts, runs)))
        sizes = -(-runs // WARP), WARP, radix * WARP * INT32.itemsize
        kernels += [
            KernelPlan(count, "sort", *sizes),
            *scans.plan(_running_sum(counts, starts), architecture, buffers),
            KernelPlan(move, "sort", *sizes),
        ]
        source, places = replace(source, keys=keys, wraps=False), order
    search = IndexConfig(architecture, source.for_any_size(), "search")
    return [*kernels, KernelPlan(search, "sort", problem.bins // THREADS + 1, THREADS)]


def _running_sum(counts: Layout, starts: Layout) -> ScanProblem:
    how = Scan(exclusive=True, size=counts.shape[0])
    scan = node("scan", [Node("input", (), counts.shape, INT32)], counts.shape, INT32, how)
    return ScanProblem.of(scan, [counts], starts)
