"""The CPU as a back end."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gemmsmith.backend import tuning
from gemmsmith.backend.interface import Backend, Executable, Race
from gemmsmith.backend.plans import Plan, StepPlan
from gemmsmith.backend.requests import Limits, Request
from gemmsmith.backend.support import Support
from gemmsmith.cpu import hardware, kernels, self_check
from gemmsmith.cpu.descriptions import PRINTER
from gemmsmith.cpu.executable import CpuExecutable
from gemmsmith.cpu.launches import LaunchPlan, threads_for
from gemmsmith.cpu.plan.policy import fusion_policy
from gemmsmith.cpu.plan.tile_sizes import panel_width
from gemmsmith.cpu.plan.tuning import UNTUNED, Tweak
from gemmsmith.cpu.targets import Target
from gemmsmith.graph.dtypes import INT32, DType
from gemmsmith.ir import CACHE_LINE
from gemmsmith.kernel.chains import ChainSizes, ChainTiling
from gemmsmith.schedule.passes import schedule
from gemmsmith.schedule.steps import IndexCheck, Schedule

_BURST_SECONDS = 0.002


@dataclass(frozen=True)
class CpuBackend(Backend):
    target: Target
    support = Support("CPU", lacks={"tcgen05": "Leave `algorithm` out."}, remarks={})

    def _chain_tiling(self, sizes: ChainSizes) -> ChainTiling | None:
        from gemmsmith.cpu.chains.planner import chain_tiling  # most programs never need it

        return chain_tiling(self.target, sizes)

    def panel_width(self, dtype: DType) -> int:
        """That of the tiles which multiply it. Types below 32 bits accumulate in 32."""
        return panel_width(self.target, dtype if dtype.itemsize >= 4 else INT32)

    def plan(self, request: Request) -> Plan:
        return self._plan(request, self._schedule(request), {}).within(request.limits)

    def combine(self, name: str, plans: Sequence[Plan], limits: Limits) -> Plan:
        plan, room = Plan.combined(name, plans), None
        if limits.workspace is not None:
            room = limits.workspace - plan.workspace_bytes
            fitted = {x: self._fitted(x, limits, room) for x in set(plans)}
            plan = Plan.combined(name, [fitted[x] for x in plans])
        members = [x for launches in plan.rounds for x, _ in launches if isinstance(x, LaunchPlan)]
        scratch = max((kernel.scratch_bytes for kernel in members), default=0)
        threads = threads_for(sum(kernel.cycles for kernel in members), limits.threads)
        if room is not None and scratch:
            threads = max(min(threads, room // scratch), 1)
        note = f"{len(plans)} groups share each launch, on {threads} threads"
        notes = (f"{note}; equal ones are shown once",)
        plan = replace(plan, threads=threads, thread_bytes=threads * scratch, notes=notes)
        return plan.within(limits)

    def compile(self, plan: Plan) -> Executable:
        return CpuExecutable(plan)

    def tune(self, request: Request, race: Race) -> None:
        """Try one adjustment at a time, keeping each that helps."""
        steps = self._schedule(request)
        best = {i: UNTUNED for i, x in enumerate(steps.steps) if type(x.work) is not IndexCheck}
        for position in list(best):
            for field in Tweak._fields:
                tweaks = [best[position], *best[position].neighbours(field)]
                options = [best | {position: tweak} for tweak in tweaks]
                best = options[race([self._plan(request, steps, x) for x in options])]
        for position, tweak in best.items():
            tuning.keep(self._tuning_key(steps.steps[position].work, request.limits), tweak)

    def seconds(self, launch: Callable[[], object], stream: Any) -> float:
        calls, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < _BURST_SECONDS or not calls:
            launch()
            calls += 1
        return elapsed / calls

    def _schedule(self, request: Request) -> Schedule:
        policy = fusion_policy(request.limits.is_uniform)
        policy = replace(policy, chain_tiling=self._chain_tiling)
        return schedule(request.graph, request.inputs, request.results, policy)

    def _plan(self, request: Request, steps: Schedule, tweaks: Mapping[int, Tweak]) -> Plan:
        def assembled(planned: Sequence[Any]) -> Plan:
            own = [StepPlan([x], _shared_scratch(x)) for x in planned]
            return Plan.of(request, self.target.name, PRINTER, steps, own, CACHE_LINE)

        room = request.limits.workspace
        if room is not None:
            room -= assembled([None] * len(steps.steps)).workspace_bytes
        plan = assembled(self._kernels(steps, request.limits, room, tweaks))
        planned = [kernel for kernel, _ in plan.launches]
        threads = max((kernel.threads for kernel in planned), default=1)
        scratch = max((kernel.workspace_bytes for kernel in planned), default=0)
        return replace(plan, threads=threads, thread_bytes=scratch)

    def _fitted(self, plan: Plan, limits: Limits, room: int) -> Plan:
        """A member of a list, with blocks whose scratch fits the room that the list leaves."""
        assert plan.schedule is not None
        pairs = zip(self._kernels(plan.schedule, limits, room, {}), plan.rounds, strict=True)
        return replace(plan, rounds=[[old._replace(kernel=new)] for new, (old,) in pairs])

    def _kernels(
        self, steps: Schedule, limits: Limits, room: int | None, tweaks: Mapping[int, Tweak]
    ) -> list[Any]:
        """A plan for each step, without any instruction that this CPU gets wrong."""

        def planned(position: int, target: Target) -> LaunchPlan | IndexCheck:
            if isinstance(work := steps.steps[position].work, IndexCheck):
                return work
            tweak = tweaks.get(position) or Tweak(
                *tuning.recall(self._tuning_key(work, limits)) or ()
            )
            caches = hardware.caches()
            return kernels.plan(
                work, target, caches, limits.threads, room, tweak, limits.is_uniform
            )

        target = self.target
        while True:
            found = [planned(position, target) for position in range(len(steps.steps))]
            if not (faulty := self_check.faulty(found, self.target)):
                return found
            target = target.without(faulty)

    def _tuning_key(self, problem: object, limits: Limits) -> object:
        return problem, self.target.name, limits._replace(workspace=None), hardware.caches()


def _shared_scratch(kernel: object) -> list[tuple[int, bool]]:
    size = kernel.zeroed_bytes if isinstance(kernel, LaunchPlan) else 0
    return [(size, True)] if size else []
