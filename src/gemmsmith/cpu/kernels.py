"""From a problem of any kind to its plan, its machine code and the record that launches it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from gemmsmith import ir
from gemmsmith.cpu.codegen.config import KernelConfig
from gemmsmith.cpu.hardware import Caches
from gemmsmith.cpu.launches import LaunchPlan
from gemmsmith.cpu.plan import planner
from gemmsmith.cpu.plan.tuning import Tweak
from gemmsmith.cpu.targets import Target
from gemmsmith.cpu.threads import pool
from gemmsmith.cpu.threads.protocol import Worker
from gemmsmith.graph import tapes
from gemmsmith.jit import cache
from gemmsmith.kernel import parameters
from gemmsmith.kernel.chains import ChainProblem
from gemmsmith.kernel.problem import Problem
from gemmsmith.kernel.prologues import PreparedProduct
from gemmsmith.kernel.scans import ScanProblem
from gemmsmith.kernel.scatters import IndexProblem


def plan(
    problem: Problem | PreparedProduct | ScanProblem | ChainProblem | IndexProblem,
    target: Target,
    caches: Caches,
    threads: int,
    room: int | None,
    tweak: Tweak,
    is_uniform: bool,
) -> LaunchPlan:
    if isinstance(problem, PreparedProduct):
        return planner.plan_prepared(problem, target, caches, threads, room, tweak)
    if isinstance(problem, Problem):
        return planner.plan(problem, target, caches, threads, room, tweak, is_uniform)
    from gemmsmith.cpu import loops

    return loops.plan(problem, target, max(threads >> -tweak.threads, 1), room)


def generate(template: Any) -> ir.Module:
    """A module with `kernel(worker, first, stop)`, which computes that range of cells."""
    module = ir.Module(template.target.machine)
    config = parameters.bind(template, _word)
    with ir.function(module, "kernel", [ir.PTR, ir.I64, ir.I64]) as (context, first, stop):
        _loop_for(template)(config, Worker(ir.Pointer(context)), first, stop)
    return module


def _word(slot: parameters.Slot) -> ir.Value:
    def read(context: ir.Pointer) -> ir.Value:
        return (Worker(context).words.pointer() + slot.index * ir.WORD).load(ir.I64)

    return ir.Ambient(slot, ir.I64, read)


def _loop_for(template: object) -> Callable[..., None]:
    """With a warm cache, no generator is ever imported."""
    if isinstance(template, KernelConfig):
        from gemmsmith.cpu.codegen.main_loop import main_loop

        return main_loop
    from gemmsmith.cpu import loops

    return loops.loop_for(template)


def launch_record(plan: LaunchPlan) -> pool.Array:
    """Made once for each plan, since every list that has a call asks for its records again."""
    if not plan.record:
        plan.record.append(_record(plan))
    return plan.record[0]  # type: ignore[no-any-return]


def _record(plan: LaunchPlan) -> pool.Array:
    template, words = parameters.lift(plan.config)
    address = cache.addresses(template, partial(generate, template), ["kernel"])["kernel"]
    sizes = plan.cells, plan.threads, plan.scratch_bytes
    return tapes.again(pool.record, address, *sizes, words, plan.largest_claim, plan.is_in_order)
