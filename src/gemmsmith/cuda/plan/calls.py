"""Plans all of a call's kernels, and gives what passes between them a place in one workspace."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gemmsmith.cuda.codegen.kernels import Template, lift
from gemmsmith.cuda.plan import ampere, hopper, scans, tuning
from gemmsmith.cuda.plan.hopper import Choice
from gemmsmith.cuda.plan.kernels import Buffers, KernelPlan
from gemmsmith.cuda.plan.support import check_problem, lacks
from gemmsmith.cuda.targets import Target
from gemmsmith.kernel.problem import Problem
from gemmsmith.kernel.scans import ScanProblem
from gemmsmith.schedule.steps import Schedule, Step

_MOST_BLOCKS = 2**31 - 1
ALIGNMENT = 256


class Placed(NamedTuple):
    """A kernel, with the call's number for each of its buffers."""

    kernel: KernelPlan
    buffers: tuple[int, ...]

    def lifted(self, is_listed: bool = False) -> tuple[Template, list[int]]:
        return lift(self.kernel.config, len(self.kernel.maps), len(self.buffers), is_listed)


class _Temporary(NamedTuple):
    """It is needed from one step to another, both included."""

    nbytes: int
    first: int
    last: int
    contents: bytes | None = None
    is_zeroed: bool = False


@dataclass(frozen=True)
class CallPlan:
    """Buffers are numbered: the inputs, the results, and then those at `offsets` in the workspace.

    Before the first kernel, the workspace gets its `constants` and its `zeros`, each by its offset.
    """

    target: Target
    arrays: int  # the inputs and the results
    kernels: tuple[Placed, ...]
    offsets: tuple[int, ...]
    constants: tuple[tuple[int, bytes], ...]
    zeros: tuple[tuple[int, int], ...]
    workspace_bytes: int


@dataclass(frozen=True)
class CallPlanner:
    """`remainders` has the low bits of the address of each input and result."""

    schedule: Schedule
    target: Target
    remainders: Sequence[int]
    by_value: Container[int] = ()
    is_uniform: bool = False

    def plan(self, choices: Mapping[int, Choice] | None = None) -> CallPlan:
        """`choices` overrules the cost model and any tuning, for the steps that it names."""
        given, steps = len(self.remainders), self.schedule.steps
        last_use = {buffer: i for i, step in enumerate(steps) for buffer in step.buffers}
        temporaries = [_Temporary(0, 0, 0)] * self.schedule.temporaries
        placed: list[Placed] = []
        for i, step in enumerate(steps):
            for number, new in step.created.items():
                first = i if new.contents is None else 0
                temporaries[number - given] = _Temporary(
                    new.nbytes, first, last_use[number], new.contents
                )
            buffers, own = self._buffers(step), step.buffers
            kernels = self._kernels(step, buffers, (choices or {}).get(i))
            for nbytes, is_zeroed in buffers.scratch:
                own += (given + len(temporaries),)
                temporaries.append(_Temporary(nbytes, 0 if is_zeroed else i, i, None, is_zeroed))
            placed += [Placed(kernel, own) for kernel in kernels]

        used = {
            own[x.buffer] - given for kernel, own in placed for x in kernel.config.problem.all_views
        }
        offsets = _first_fit(temporaries)
        located = list(enumerate(zip(offsets, temporaries, strict=True)))
        return CallPlan(
            self.target,
            given,
            tuple(placed),
            tuple(offsets),
            tuple((at, x.contents) for i, (at, x) in located if x.contents and i in used),
            tuple((at, x.nbytes) for _, (at, x) in located if x.is_zeroed),
            max((at + x.nbytes for _, (at, x) in located), default=0),
        )

    def choices(self, position: int) -> list[Choice]:
        """What a step could be tuned to, the most promising first."""
        step = self.schedule.steps[position]
        if not (isinstance(step.work, Problem) and hopper.takes(step.work)):
            return []
        return [x for _, x in hopper.Planner(step.work, self.target, self._buffers(step)).ranked()]

    def keep(self, position: int, choice: Choice) -> None:
        tuning.keep((self.schedule.steps[position].work, self.target), choice)

    def _buffers(self, step: Step) -> Buffers:
        known = dict(enumerate(self.remainders))
        by_value = (i for i, number in enumerate(step.buffers) if number in self.by_value)
        return Buffers([known.get(number, 0) for number in step.buffers], frozenset(by_value))

    def _kernels(self, step: Step, buffers: Buffers, choice: Choice | None) -> list[KernelPlan]:
        work, architecture = step.work, self.target.architecture
        if isinstance(work, ScanProblem):
            kernels = [scans.plan(work, architecture, buffers)]
        else:
            assert isinstance(work, Problem)
            check_problem(work)
            if hopper.takes(work):
                planner = hopper.Planner(work, self.target, buffers)
                kernel = planner.plan(choice or tuning.recall((work, self.target)))
                kernels = [*planner.copies, kernel]
            else:
                kernels = [ampere.plan(work, architecture, buffers, self.is_uniform)]
        if (blocks := max(kernel.blocks for kernel in kernels)) > _MOST_BLOCKS:
            raise lacks(f"a launch of {blocks} blocks")
        return kernels


def can_pass_by_value(schedule: Schedule, buffer: int) -> bool:
    """Whether only epilogues read this buffer, and only as it is."""
    for step in schedule.steps:
        if buffer in step.buffers:
            work, own = step.work, step.buffers.index(buffer)
            if not isinstance(work, Problem):
                return False
            plain = [x for x in work.views if not x.scales and x.block == (1, 1) and not x.offset]
            uses = [sum(x.buffer == own for x in views) for views in (plain, work.all_views)]
            if uses[0] < uses[1]:
                return False
    return True


def _first_fit(temporaries: Sequence[_Temporary]) -> list[int]:
    """Each gets the lowest offset that none uses while it does."""
    offsets = [0] * len(temporaries)
    live: list[tuple[int, int, int]] = []
    for i, (nbytes, first, last, *_) in sorted(enumerate(temporaries), key=lambda x: x[1].first):
        live = sorted(x for x in live if x[2] >= first)
        for start, stop, _ in live:
            if offsets[i] + nbytes <= start:
                break
            offsets[i] = max(offsets[i], -(-stop // ALIGNMENT) * ALIGNMENT)
        live.append((offsets[i], offsets[i] + nbytes, last))
    return offsets
