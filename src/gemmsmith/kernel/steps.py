"""A call's kernels in order, and the lifetimes of the arrays that pass between them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gemmsmith.graph.dtypes import DType
from gemmsmith.graph.nodes import Shape
from gemmsmith.kernel.problem import Problem
from gemmsmith.kernel.views import View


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
class Step:
    """One kernel. Its views number their buffers by position in `buffers`."""

    problem: Problem
    buffers: tuple[int, ...]
    created: dict[int, Temporary]
    released: tuple[int, ...]


@dataclass(frozen=True)
class Schedule:
    """A call's buffers are numbered: its inputs, then its results, then its temporaries."""

    steps: tuple[Step, ...]
    temporaries: int
    peak_bytes: int

    @classmethod
    def of(cls, problems: Sequence[Problem], pool: Sequence[Temporary], first: int) -> Schedule:
        """`pool` holds the temporaries, whose numbers start at `first`."""
        used = [tuple(dict.fromkeys(view.buffer for view in _views(p))) for p in problems]
        last_use = {buffer: i for i, buffers in enumerate(used) for buffer in buffers}
        steps, peak = [], 0
        live: dict[int, Temporary] = {}
        for i, (problem, buffers) in enumerate(zip(problems, used, strict=True)):
            created = {b: pool[b - first] for b in buffers if b >= first and b not in live}
            live |= created
            peak = max(peak, sum(temporary.nbytes for temporary in live.values()))
            released = tuple(buffer for buffer in live if last_use[buffer] == i)
            live = {buffer: live[buffer] for buffer in live if buffer not in released}
            steps.append(Step(_renumbered(problem, buffers), buffers, created, released))
        return cls(tuple(steps), len(pool), peak)

    def can_overwrite(self, source: int, target: int) -> bool:
        """Whether one buffer may be the other: each element is read just before it is written."""
        uses = [step for step in self.steps if {source, target} & {*step.buffers}]
        if not any(source in step.buffers for step in uses):
            return True
        (step, *others), problem = uses, uses[0].problem
        operands = [view for term in problem.terms for view in (term.a, term.b)]
        if others or any(step.buffers[view.buffer] == source for view in operands):
            return False
        shared = [view for view in problem.views if step.buffers[view.buffer] in (source, target)]
        return len({(view.dtype, view.strides, view.offset) for view in shared}) == 1


def _views(problem: Problem) -> list[View]:
    return [*(view for term in problem.terms for view in (term.a, term.b)), *problem.views]


def _renumbered(problem: Problem, buffers: tuple[int, ...]) -> Problem:
    return problem.with_views(lambda view: replace(view, buffer=buffers.index(view.buffer)))
