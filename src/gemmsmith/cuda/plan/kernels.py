"""What planners are told of a step's buffers, and what they answer."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from gemmsmith.cuda.codegen.accessors import Access
from gemmsmith.cuda.codegen.kernels import KernelConfig
from gemmsmith.cuda.launches import AnyMap
from gemmsmith.graph import tapes
from gemmsmith.kernel.problem import Problem
from gemmsmith.kernel.views import View

ALIGNED = 16
"""The greatest alignment that any access needs."""


class Scratch(NamedTuple):
    nbytes: int
    is_zeroed: bool = False


@dataclass
class Buffers:
    """Each buffer's address modulo `ALIGNED`. The `scratch` that planners add comes last.

    Those `by_value` hold one number from the host.
    """

    remainders: list[int]
    by_value: frozenset[int] = frozenset()
    scratch: list[Scratch] = field(default_factory=list)

    def add(self, scratch: Scratch) -> int:
        self.scratch.append(scratch)
        self.remainders.append(0)
        return len(self.remainders) - 1

    def alignment(self, view: View, rows: int) -> int:
        """The alignment that the start of every row has, or 1 if rows are not contiguous."""
        steps = [self.remainders[view.buffer] + view.offset, *view.strides[:-2], view.group_stride]
        steps += [view.lookup.step] if view.lookup else []
        if not (windows := view.windows):
            is_contiguous = view.column_stride == view.itemsize
            return common_alignment(*steps, view.row_stride * (rows > 1)) if is_contiguous else 1
        if not (windows.has_pixels_for_rows and windows.channels_last):
            return 1
        steps += [
            windows.image_step,
            *(x * view.itemsize for x in (windows.channels, windows.padding)),
        ]
        steps += [axis.step for axis in windows.axes]
        return common_alignment(*steps) if windows.lane_step == view.itemsize else 1

    def direct_access(self, view: View, problem: Problem, lanes: int) -> Access:
        """For a thread that reaches a view of the epilogue by itself, so many lanes at a time."""
        if view.buffer in self.by_value:
            return "by value"
        is_aligned = self.alignment(view, problem.rows) >= min(lanes * view.itemsize, ALIGNED)
        is_plain = not view.scales and view.block == (1, 1)
        return "vectors" if is_plain and is_aligned and not problem.columns % lanes else "scalars"


class KernelPlan(NamedTuple):
    """One launch. If the device cannot schedule its clusters, its `fallback` runs instead.

    With a `preferred_cluster_size` one kernel serves both sizes, and the device may mix them.

    `alternatives` names the candidates that lost, with their estimated time over this one's.
    """

    config: KernelConfig
    family: str
    blocks: int
    threads: int
    shared_bytes: int = 0
    cluster_size: int = 1
    maps: tuple[AnyMap, ...] = ()
    fallback: KernelPlan | None = None
    alternatives: tuple[tuple[str, float], ...] = ()
    is_tuned: bool = False
    preferred_cluster_size: int = 0


def common_alignment(*steps: int) -> int:
    return tapes.derived(math.gcd, ALIGNED, *steps)


def stored_views(problem: Problem) -> set[int]:
    return {number for sweep in problem.epilogue.sweeps for number in sweep.views("store")}
