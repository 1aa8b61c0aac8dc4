"""An NVIDIA GPU, or its simulator, as a back end."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from gemmsmith.backend import tuning
from gemmsmith.backend.interface import Backend, Executable, Race
from gemmsmith.backend.plans import Plan
from gemmsmith.backend.requests import Request
from gemmsmith.cuda import trials
from gemmsmith.cuda.descriptions import PRINTER
from gemmsmith.cuda.plan import tcgen05
from gemmsmith.cuda.plan.hopper import Choice
from gemmsmith.cuda.plan.policy import fusion_policy
from gemmsmith.cuda.plan.steps import StepPlanner
from gemmsmith.cuda.runtime.devices import ALIGNMENT, Device
from gemmsmith.cuda.runtime.driver import Gpu
from gemmsmith.cuda.runtime.executable import CudaExecutable
from gemmsmith.cuda.support import SUPPORT
from gemmsmith.cuda.targets import TARGETS, Target
from gemmsmith.graph.nodes import in_order
from gemmsmith.graph.products import asks_for_tcgen05
from gemmsmith.schedule.passes import schedule

_CANDIDATES = 10

_FLUSHED_BYTES = 128 << 20
"""Clearing so much empties L2, and keeps the device busy while the host launches."""


@dataclass(frozen=True)
class CudaBackend(Backend):
    """Without a `device` it can only plan."""

    target: Target
    device: Device | None = None
    support = SUPPORT
    saves_products = True

    def plan(self, request: Request) -> Plan:
        return self._plan(request, self._planner(request), {}).within(request.limits)

    def compile(self, plan: Plan) -> Executable:
        assert self.device is not None
        return CudaExecutable(plan, self.device)

    def verify(self, plan: Plan, stream: Any) -> bool:
        if self.target.architecture.has_run_on_hardware or not isinstance(self.device, Gpu):
            return True
        families = [kernel.family for kernel, _ in plan.launches]
        return trials.verify(self._plans_to_try, self.device, families, stream)

    def tune(self, request: Request, race: Race) -> None:
        """Race the most promising choices for each step. The simulator's times mean nothing."""
        planner = self._planner(request)
        for position, step in enumerate(planner.schedule.steps):
            if isinstance(self.device, Gpu) and (choices := planner.choices(step)[:_CANDIDATES]):
                plans = [self._plan(request, planner, {position: x}) for x in choices]
                tuning.keep((step.work, planner.target), choices[race(plans)])

    def seconds(self, launch: Callable[[], object], stream: Any) -> float:
        assert isinstance(self.device, Gpu)
        flushed = self.device.allocate(_FLUSHED_BYTES, stream)
        try:
            self.device.clear(flushed, _FLUSHED_BYTES, stream)
            return self.device.seconds(launch, stream)
        finally:
            self.device.free(flushed, stream)

    def _plans_to_try(self, request: Request, family: str) -> list[Plan]:
        """For `tcgen05`, on so few blocks that each is reused.

        There is one for each shape of cluster, and one each for the narrowest and widest tile.
        """
        if not family.startswith("tcgen05"):
            return [self.plan(request)]
        planner = CudaBackend(self.target._replace(clusters=(4, 2, 1, 1)))._planner(request)
        (step,), is_paired = planner.schedule.steps, "cta_group::2" in family
        offered = [x for x in planner.choices(step) if x.tiling.is_paired == is_paired]
        offered = sorted(x for x in offered if not x.is_transposed)
        clusters = {x.tiling.cluster: x for x in offered if x.tiling.columns == 64}
        choices = dict.fromkeys([*clusters.values(), offered[0], offered[-1]])
        return [self._plan(request, planner, {0: choice}) for choice in choices]

    def _planner(self, request: Request) -> StepPlanner:
        target = self.target
        if any(map(asks_for_tcgen05, in_order(request.graph.results))):
            is_simulated = self.device is not None and not isinstance(self.device, Gpu)
            is_other = target.architecture != TARGETS["sm_100"].architecture
            target = tcgen05.with_tcgen05(
                TARGETS["sm_100"] if is_simulated and is_other else target
            )
        policy = fusion_policy(target, request)
        steps = schedule(request.graph, request.inputs, request.results, policy)
        return StepPlanner(steps, target, request)

    def _plan(self, request: Request, planner: StepPlanner, choices: Mapping[int, Choice]) -> Plan:
        steps = planner.schedule
        planned = [planner.plan(step, choices.get(i)) for i, step in enumerate(steps.steps)]
        plan = Plan.of(request, planner.target.name, PRINTER, steps, planned, ALIGNMENT)
        return replace(plan, by_value=planner.by_value)
