"""A traced call made ready to run: its kernels planned and its memory laid out."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from operator import attrgetter
from typing import Any

import numpy as np

from gemmsmith.cpu import hardware, kernels, self_check, targets
from gemmsmith.cpu.launches import LaunchPlan
from gemmsmith.cpu.plan import tuning
from gemmsmith.cpu.plan.policy import fusion_policy
from gemmsmith.cpu.plan.tuning import Tweak
from gemmsmith.cpu.threads import pool
from gemmsmith.dispatch.handle import Handle, Settings
from gemmsmith.dispatch.plan import Plan
from gemmsmith.graph.dtypes import DType
from gemmsmith.graph.errors import WorkspaceError
from gemmsmith.graph.evaluate import evaluate
from gemmsmith.graph.nodes import Shape
from gemmsmith.graph.trace import Graph
from gemmsmith.kernel.layout import Layout
from gemmsmith.operands.arrays import Array
from gemmsmith.operands.panels import Panels
from gemmsmith.schedule.orders import new_results
from gemmsmith.schedule.passes import schedule
from gemmsmith.schedule.steps import IndexCheck, Schedule

Shortcut = tuple[Callable[..., bool], Array, Shape, DType, Plan]
"""The entry point, its record, the result's shape and dtype, and the plan."""

Launch = tuple[Array, float, list[Any]]
"""A kernel's record, its estimated cycles and its buffers."""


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
        self._name, self._settings = name, settings
        self._schedule, self._readers, written = _schedule(graph, arrays, outs, settings)
        self._problems = [
            s.work for s in self._schedule.steps if not isinstance(s.work, IndexCheck)
        ]
        self.layouts = written
        self.takes_addresses = len(self._problems) == len(self._schedule.steps)  # it has no checks
        self._results = [
            (layout.shape, layout.dtype, None, 0, layout.strides) for layout in written
        ]
        self.can_overwrite = cache(self._schedule.can_overwrite)
        results = range(len(arrays), len(arrays) + len(graph.results))
        self.may_fail_late = self._schedule.may_fail_after_writing(results)

        unpacked = [arrays[i] for i, read in self._readers if read is Panels.unpack]
        copies = [*unpacked, *(graph.results if staged else ())]
        self.held_bytes = self._schedule.peak_bytes + sum(x.size * x.dtype.itemsize for x in copies)
        self._notes = [f"first: unpack {b}, which is not only a right operand" for b in unpacked]
        if staged:
            self._notes.append("last: copy to `out`, which cannot safely be written any sooner")
        self._plan([tuning.recall(self._tuning_key(problem)) for problem in self._problems])

    def _plan(self, tweaks: Sequence[Tweak], room: int | None = None) -> None:
        threads, limit, _, target_name, is_uniform, *_ = self._settings
        target, caches = targets.named(target_name), hardware.caches()
        room = room if limit is None else limit - self.held_bytes
        self._tweaks = tweaks
        self._within: dict[int, NativeProgram] = {}
        while True:
            self.kernels = [
                kernels.plan(problem, target, caches, threads, room, tweak, is_uniform)
                for problem, tweak in zip(self._problems, tweaks, strict=True)
            ]
            if not (faulty := self_check.faulty(self.kernels, targets.named(target_name))):
                break
            target = target.without(faulty)
        self.cycles = sum(kernel.cycles for kernel in self.kernels)
        self._scratch = max((kernel.workspace_bytes for kernel in self.kernels), default=0)
        self._threads = max((kernel.threads for kernel in self.kernels), default=1)
        total = self.held_bytes + self._scratch + sum(k.zeroed_bytes for k in self.kernels)
        check_workspace(self._name, total, limit)
        self.plan = Plan(f"{self._name} on {target.name}", self.kernels, total, self._notes)
        self._records: list[tuple[Array, LaunchPlan]] | None = None

    def _tuning_key(self, problem: object) -> object:
        return problem, self._settings._replace(workspace_limit=None), hardware.caches()

    def adjusted(self, tweaks: Sequence[Tweak]) -> NativeProgram:
        other = copy.copy(self)
        other._plan(tweaks)
        return other

    def within(self, room: int) -> NativeProgram:
        """This program, which has no limit of its own, with scratch that fits `room` if any can."""
        if (other := self._within.get(room)) is None:
            other = copy.copy(self)
            other._plan(self._tweaks, room)
            self._within = {room: other}
        return other

    def keep(self, tweaks: Sequence[Tweak]) -> None:
        """Have every later program of the same kernels adjusted like this."""
        for problem, tweak in zip(self._problems, tweaks, strict=True):
            tuning.keep(self._tuning_key(problem), tweak)

    def run(self, handle: Handle, arrays: list[Any], outs: Sequence[Array] | None) -> list[Array]:
        results, launches = self.start(arrays, outs)
        if self._threads > 1:
            self._pool.provide(self._threads)
        for record, _, buffers in launches:
            handle._launch(self._pool.launch, record, self._scratch, buffers)
            buffers.clear()
        return results

    def start(
        self, arrays: list[Any], outs: Sequence[Array] | None
    ) -> tuple[list[Array], Iterator[Launch]]:
        """The arrays for the results, and the launches that fill them. Run each before the next."""
        records = self._records
        if records is None:
            self._pool = pool.the_pool()
            records = [(kernels.launch_record(k), k) for k in self.kernels]
            self._records = records
        results = list(outs) if outs else [np.ndarray(*result) for result in self._results]
        buffers = arrays + results + [None] * self._schedule.temporaries
        for position, read in self._readers:
            buffers[position] = read(buffers[position])
        return results, self._launches(iter(records), buffers)

    def _launches(
        self, records: Iterator[tuple[Array, LaunchPlan]], buffers: list[Any]
    ) -> Iterator[Launch]:
        for step in self._schedule.steps:
            for buffer, temporary in step.created.items():
                buffers[buffer] = temporary.allocate()
            if type(step.work) is IndexCheck:
                step.work.run(buffers[step.buffers[0]])
            else:
                (record, kernel), own = next(records), [buffers[buffer] for buffer in step.buffers]
                if kernel.zeroed_bytes:
                    own.append(np.zeros(kernel.zeroed_bytes, np.uint8))
                yield record, kernel.cycles, own
            for buffer in step.released:
                buffers[buffer] = None

    def shortcut(self) -> Shortcut | None:
        """After a run, if that was one kernel from two arrays to one."""
        ((shape, dtype, *_),), steps = self._results, self._schedule.steps
        if not shape or [step.buffers for step in steps] != [(0, 1, 2)]:
            return None
        assert self._records
        launch = self._pool.launch if self._threads == 1 else self._launch_on_threads
        return launch, self._records[0][0], shape, dtype, self.plan

    def _launch_on_threads(self, *arguments: Array) -> bool:
        self._pool.provide(self._threads)
        return self._pool.launch(*arguments)


class ReferenceProgram:
    """Runs a graph in NumPy."""

    may_fail_late = False

    def __init__(self, name: str, graph: Graph) -> None:
        self._graph = graph
        self.plan = Plan(f"{name} on reference")

    def run(self, handle: Handle, arrays: list[Any], outs: Sequence[Array] | None) -> list[Array]:
        results = evaluate(self._graph.results, arrays)
        for out, result in zip(outs or (), results, strict=False):
            out[...] = result
        return list(outs or results)


def check_workspace(name: str, needed: int, limit: int | None) -> None:
    if limit is not None and needed > limit:
        raise WorkspaceError(
            f"{name} needs {needed} bytes of workspace, but the handle's workspace_limit is {limit}"
        )


def _schedule(
    graph: Graph, arrays: Sequence[Any], outs: Sequence[Array] | None, settings: Settings
) -> tuple[Schedule, list[tuple[int, Callable[[Panels], Array]]], list[Layout]]:
    """The kernels, how to get the memory of each packed input, and where the results go."""
    target = targets.named(settings.target)
    readers: dict[int, Callable[[Panels], Array]] = {
        buffer: attrgetter("memory") for buffer, x in enumerate(arrays) if isinstance(x, Panels)
    }
    inputs = [
        array.layout(buffer, target) if buffer in readers else _layout(buffer, array)
        for buffer, array in enumerate(arrays)
    ]
    if outs:
        results = [_layout(buffer, out) for buffer, out in enumerate(outs, len(arrays))]
    else:
        results = new_results(graph, inputs)
    steps = schedule(graph, inputs, results, fusion_policy(settings.is_uniform))
    readers |= dict.fromkeys(steps.unpacked, Panels.unpack)
    return steps, list(readers.items()), results


def _layout(buffer: int, array: Array) -> Layout:
    return Layout(buffer, array.dtype, array.shape, array.strides)
