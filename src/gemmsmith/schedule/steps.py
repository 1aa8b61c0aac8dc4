"""A call's kernels in order, and the lifetimes of the arrays that pass between them."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gemmsmith.graph.checks import Check
from gemmsmith.graph.dtypes import DType
from gemmsmith.graph.nodes import Shape
from gemmsmith.kernel.chains import ChainProblem
from gemmsmith.kernel.layout import Layout
from gemmsmith.kernel.problem import Problem
from gemmsmith.kernel.prologues import PreparedProduct
from gemmsmith.kernel.scans import ScanProblem
from gemmsmith.kernel.scatters import IndexProblem


@dataclass(frozen=True)
class Temporary:
    """An array that a call needs for a while. A constant one comes with its `contents`."""

    shape: Shape
    dtype: DType
    contents: bytes | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def allocate(self) -> np.ndarray[Any, Any]:
        if self.contents is None:
            return np.empty(self.shape, self.dtype)
        return np.frombuffer(self.contents, self.dtype)


@dataclass(frozen=True)
class IndexCheck:
    """Integers that must pass a check before the next kernel may run."""

    indices: Layout
    check: Check

    def run(self, buffer: np.ndarray[Any, Any]) -> None:
        self.check.run(self.indices.array_in(buffer))


Work = Problem | PreparedProduct | ScanProblem | ChainProblem | IndexProblem | IndexCheck


@dataclass(frozen=True)
class Step:
    """One kernel, whose views number their buffers by position in `buffers`; or a check."""

    work: Work
    buffers: tuple[int, ...]
    created: dict[int, Temporary]  # to allocate before the step, by buffer number
    released: tuple[int, ...]  # to free after it


@dataclass(frozen=True)
class Schedule:
    """A call's buffers are numbered: its inputs, then its results, then its temporaries."""

    steps: tuple[Step, ...]
    temporaries: int
    peak_bytes: int
    unpacked: tuple[int, ...] = ()  # the packed inputs to hand over as plain contiguous arrays

    def can_overwrite(self, source: int, target: int) -> bool:
        """Whether a result can overwrite an input: each element is read, then written, once."""
        uses = [step for step in self.steps if {source, target} & {*step.buffers}]
        if not any(source in step.buffers for step in uses):
            return True
        (step, *others), problem = uses, uses[0].work
        if isinstance(problem, ScanProblem) and not others and target in step.buffers:
            return problem.can_overwrite(*map(step.buffers.index, (source, target)))
        if others or not isinstance(problem, Problem) or problem.epilogue.reductions:
            return False
        if any(step.buffers[view.buffer] == source for view in problem.operands):
            return False
        views = problem.epilogue_views
        shared = [view for view in views if step.buffers[view.buffer] in (source, target)]
        return len({replace(view, buffer=0) for view in shared}) == 1

    def may_fail_after_writing(self, results: Container[int]) -> bool:
        """Whether a check can fail when one of these buffers has already been written."""
        written = False
        for step in self.steps:
            if written and isinstance(step.work, IndexCheck):
                return True
            written |= any(buffer in results for buffer in step.buffers)
        return False


def assign_lifetimes(works: Sequence[Work], pool: Sequence[Temporary], first: int) -> Schedule:
    """Pass: each temporary lives from the first step that uses it to the last.

    `pool` holds the temporaries, whose buffer numbers start at `first`.
    """
    used = [buffers_of(work) for work in works]
    last_use = {buffer: i for i, buffers in enumerate(used) for buffer in buffers}
    steps, peak = [], 0
    live: dict[int, Temporary] = {}
    for i, (work, buffers) in enumerate(zip(works, used, strict=True)):
        created = {b: pool[b - first] for b in buffers if b >= first and b not in live}
        live |= created
        peak = max(peak, sum(temporary.nbytes for temporary in live.values()))
        released = tuple(buffer for buffer in live if last_use[buffer] == i)
        live = {buffer: live[buffer] for buffer in live if buffer not in released}
        steps.append(Step(_renumbered(work, buffers), buffers, created, released))
    return Schedule(tuple(steps), len(pool), peak)


def buffers_of(work: Work) -> tuple[int, ...]:
    if isinstance(work, IndexCheck):
        return (work.indices.buffer,)
    return tuple(dict.fromkeys(view.buffer for view in work.all_views))


def _renumbered(work: Work, buffers: tuple[int, ...]) -> Work:
    if isinstance(work, IndexCheck):
        return work
    return work.with_views(lambda view: replace(view, buffer=buffers.index(view.buffer)))
