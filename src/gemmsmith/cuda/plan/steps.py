"""Plans each step of a schedule: which pipeline takes it, and how its buffers are passed."""

from __future__ import annotations

from dataclasses import replace

from gemmsmith.backend import tuning
from gemmsmith.backend.plans import StepPlan
from gemmsmith.backend.requests import Request
from gemmsmith.cuda.codegen.hopper.config import Tiling
from gemmsmith.cuda.plan import ampere, chains, hopper, prologues, scans, scatters
from gemmsmith.cuda.plan.hopper import Choice
from gemmsmith.cuda.plan.kernels import Buffers
from gemmsmith.cuda.targets import Target
from gemmsmith.graph.errors import refusal
from gemmsmith.kernel.chains import ChainProblem
from gemmsmith.kernel.problem import Problem
from gemmsmith.kernel.scans import ScanProblem
from gemmsmith.kernel.scatters import IndexProblem
from gemmsmith.schedule.steps import Schedule, Step, Work

_MOST_BLOCKS = 2**31 - 1


class StepPlanner:
    def __init__(self, schedule: Schedule, target: Target, request: Request) -> None:
        self.schedule, self.target, self._request = schedule, target, request
        self.by_value = frozenset(i for i in request.numbers if _can_pass_by_value(schedule, i))
        is_alone = not request.limits.is_uniform
        self._overlapping = prologues.overlapping_steps(schedule) if is_alone else set()

    def plan(self, step: Step, choice: Choice | None = None) -> StepPlan:
        """A `choice` overrules the cost model and any tuning."""
        work, architecture, buffers = step.work, self.target.architecture, self._buffers(step)
        if isinstance(work, ScanProblem):
            kernels = scans.plan(work, architecture, buffers)
        elif isinstance(work, ChainProblem):
            kernels = chains.Planner(work, self.target, buffers).plan()
        elif isinstance(work, IndexProblem):
            kernels = scatters.plan(work, architecture, buffers)
        else:
            assert isinstance(work, Problem)
            is_uniform, work = self._request.limits.is_uniform, _with_numbers(work, buffers)
            if hopper.takes(work):
                planner = hopper.Planner(work, self.target, buffers)
                kernel = (
                    planner.for_list()
                    if is_uniform
                    else planner.plan(choice or self._tuned(step.work))
                )
                kernels = [*planner.copies, kernel]
            else:
                kernels = [ampere.plan(work, architecture, buffers, is_uniform)]
        if id(step) in self._overlapping:
            kernels[-1] = prologues.overlapped(kernels[-1])
        if (blocks := max(kernel.blocks for kernel in kernels)) > _MOST_BLOCKS:
            raise refusal(f"a result that needs {blocks:,} blocks of a GPU", "Compute it in parts.")
        return StepPlan(kernels, buffers.scratch)

    def choices(self, step: Step) -> list[Choice]:
        """What a step could be tuned to, the most promising first."""
        if not (isinstance(step.work, Problem) and hopper.takes(step.work)):
            return []
        planner = hopper.Planner(step.work, self.target, self._buffers(step))
        return [choice for _, choice in planner.ranked()]

    def _tuned(self, problem: Work) -> Choice | None:
        if (kept := tuning.recall((problem, self.target))) is None:
            return None
        (rows, columns, consumers, is_pingpong, cluster, is_paired), is_transposed = kept
        tiling = Tiling(rows, columns, consumers, is_pingpong, tuple(cluster), is_paired)
        return Choice(tiling, is_transposed)

    def _buffers(self, step: Step) -> Buffers:
        known = dict(enumerate(self._request.remainders))
        by_value = (i for i, number in enumerate(step.buffers) if number in self.by_value)
        return Buffers([known.get(number, 0) for number in step.buffers], frozenset(by_value))


def _with_numbers(problem: Problem, buffers: Buffers) -> Problem:
    if not buffers.by_value:
        return problem
    return problem.with_views(lambda x: replace(x, is_number=x.buffer in buffers.by_value))


def _can_pass_by_value(schedule: Schedule, buffer: int) -> bool:
    """Whether it is only read as it is by epilogues, or as a quantised operand's global scale."""
    for step in schedule.steps:
        if buffer in step.buffers:
            work, own = step.work, step.buffers.index(buffer)
            if not isinstance(work, Problem):
                return False
            plain = [x for x in work.views if not x.scales and x.block == (1, 1) and not x.offset]
            scales = (x.scales for x in work.all_views if x.scales)
            plain += [x.scales for x in scales if x.scales and not x.scales.offset]
            uses = [sum(x.buffer == own for x in views) for views in (plain, work.all_views)]
            if uses[0] < uses[1]:
                return False
    return True
