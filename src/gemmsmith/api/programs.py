"""A traced call made ready to run: its kernels planned and its memory laid out."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.api.arrays import Array
from gemmsmith.api.handle import Handle, Settings
from gemmsmith.api.packed import Packed
from gemmsmith.api.plan import Plan
from gemmsmith.cpu import hardware, kernels, planner, targets
from gemmsmith.cpu.threads import pool
from gemmsmith.graph.dtypes import DType
from gemmsmith.graph.errors import WorkspaceError
from gemmsmith.graph.evaluate import evaluate
from gemmsmith.graph.nodes import Shape
from gemmsmith.graph.trace import Graph
from gemmsmith.kernel.layout import Layout
from gemmsmith.kernel.problem import Problem
from gemmsmith.kernel.schedule import NeedsUnpacking, schedule
from gemmsmith.kernel.steps import IndexCheck, Schedule, Step

Shortcut = tuple[Callable[..., bool], Array | None, Shape, DType, Plan]
"""The entry point, its record, the result's shape and dtype, and the plan."""


class _Launch(NamedTuple):
    record: Array | None  # None for a check
    step: Step


class NativeProgram:
    """Runs a graph on generated kernels, for arrays laid out like the examples.

    `outs` is None if the results are to be new arrays. If those are only `staged` on their way
    to the caller's, they count as workspace.
    """

    def __init__(
        self,
        name: str,
        graph: Graph,
        arrays: Sequence[Any],
        outs: Sequence[Array] | None,
        settings: Settings,
        staged: bool = False,
    ) -> None:
        target = targets.named(settings.target)
        self._schedule, self._readers = _schedule(graph, arrays, outs, target)
        self._results = [(node.shape, node.dtype) for node in graph.results]
        self.can_overwrite = cache(self._schedule.can_overwrite)
        results = range(len(arrays), len(arrays) + len(graph.results))
        self.may_fail_late = self._schedule.may_fail_after_writing(results)

        unpacked = [arrays[i] for i, read in self._readers if read is Packed.unpack]
        held = self._schedule.peak_bytes + sum(
            math.prod(b.shape) * b.dtype.itemsize for b in unpacked
        )
        held += staged * sum(node.size * node.dtype.itemsize for node in graph.results)
        limit = settings.workspace_limit
        room = None if limit is None else limit - held
        self._kernels = [
            planner.plan(step.work, target, hardware.caches(), settings.threads, room)
            for step in self._schedule.steps
            if isinstance(step.work, Problem)
        ]
        self._scratch = max((kernel.workspace_bytes for kernel in self._kernels), default=0)
        self._threads = max((kernel.threads for kernel in self._kernels), default=1)
        if limit is not None and held + self._scratch > limit:
            raise WorkspaceError(
                f"{name} needs {held + self._scratch} bytes of workspace, "
                f"but the handle's workspace_limit is {limit}"
            )
        notes = [f"first: unpack {b}, which is not only a right operand" for b in unpacked]
        notes += ["last: copy to `out`, which cannot safely be written as the kernels run"] * staged
        self.plan = Plan(f"{name} on {target.name}", self._kernels, held + self._scratch, notes)
        self._launches: list[_Launch] | None = None

    def run(self, handle: Handle, arrays: list[Any], outs: Sequence[Array] | None) -> list[Array]:
        launches = self._launches or self._compile()
        results = list(outs) if outs else [np.empty(*result) for result in self._results]
        buffers = arrays + results + [None] * self._schedule.temporaries
        for position, read in self._readers:
            buffers[position] = read(buffers[position])
        if self._threads > 1:
            self._pool.provide(self._threads)
        workspace = handle._reserve(self._scratch)
        for record, step in launches:
            for buffer, temporary in step.created.items():
                buffers[buffer] = temporary.allocate()
            used = [buffers[buffer] for buffer in step.buffers]
            if isinstance(step.work, IndexCheck):
                step.work.run(*used)
            while record is not None and not self._pool.launch(record, workspace, *used):
                workspace = pool.workspace(self._scratch)  # the handle's is serving another call
            for buffer in step.released:
                buffers[buffer] = None
        return results

    def shortcut(self) -> Shortcut | None:
        """After a run, if that was one kernel from two arrays to one, on the calling thread."""
        ((shape, dtype),), launches = self._results, self._launches or []
        if [step.buffers for _, step in launches] != [(0, 1, 2)] or self._threads > 1 or not shape:
            return None
        return self._pool.launch, launches[0].record, shape, dtype, self.plan

    def _compile(self) -> list[_Launch]:
        self._pool = pool.the_pool()
        records = map(kernels.launch_record, self._kernels)
        self._launches = [
            _Launch(next(records) if isinstance(step.work, Problem) else None, step)
            for step in self._schedule.steps
        ]
        return self._launches


class ReferenceProgram:
    """Runs a graph in NumPy."""

    may_fail_late = False

    def __init__(self, name: str, graph: Graph) -> None:
        self._graph = graph
        self.plan = Plan(f"{name} on reference")

    def can_overwrite(self, source: int, target: int) -> bool:
        return True

    def run(self, handle: Handle, arrays: list[Any], outs: Sequence[Array] | None) -> list[Array]:
        results = evaluate(self._graph, [np.asarray(array) for array in arrays])
        for out, result in zip(outs or (), results, strict=False):
            out[...] = result
        return list(outs or results)


def _schedule(
    graph: Graph, arrays: Sequence[Any], outs: Sequence[Array] | None, target: targets.Target
) -> tuple[Schedule, list[tuple[int, Callable[[Packed], Array]]]]:
    """The kernels, and for each packed input, how to get the memory that they read."""
    results = [
        _layout(buffer, outs[i]) if outs else Layout.contiguous(buffer, node.dtype, node.shape)
        for i, (buffer, node) in enumerate(enumerate(graph.results, len(arrays)))
    ]
    readers: dict[int, Callable[[Packed], Array]] = {}
    inputs = []
    for buffer, array in enumerate(arrays):
        if isinstance(array, Packed):
            readers[buffer] = attrgetter("_panels")
        inputs.append(
            array._layout(buffer, target) if buffer in readers else _layout(buffer, array)
        )
    while True:
        try:
            return schedule(graph, inputs, results), list(readers.items())
        except NeedsUnpacking as wanted:
            buffer, array = wanted.buffer, arrays[wanted.buffer]
            inputs[buffer] = Layout.contiguous(buffer, array.dtype, array.shape)
            readers[buffer] = Packed.unpack


def _layout(buffer: int, array: Array) -> Layout:
    return Layout(buffer, array.dtype, array.shape, array.strides)
