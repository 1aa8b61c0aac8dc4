"""From a plan to its module, its machine code and the record that launches it."""

from __future__ import annotations

from functools import partial

from gemmsmith import ir
from gemmsmith.cpu.blueprint import Blueprint
from gemmsmith.cpu.planner import KernelPlan
from gemmsmith.cpu.threads import pool
from gemmsmith.cpu.threads.protocol import Worker
from gemmsmith.jit import cache
from gemmsmith.kernel import parameters


def generate(template: Blueprint) -> ir.Module:
    """A module with `kernel(worker, first, stop)`, which computes that range of cells."""
    from gemmsmith.cpu.main_loop import main_loop  # with a warm cache, never needed

    module = ir.Module(template.target.machine)
    blueprint = parameters.bind(template, lambda context: Worker(context).words.pointer())
    with ir.function(module, "kernel", [ir.PTR, ir.I64, ir.I64]) as (context, first, stop):
        main_loop(blueprint, Worker(ir.Pointer(context)), first, stop)
    return module


def launch_record(plan: KernelPlan) -> pool.Array:
    template, words = parameters.lift(plan.blueprint)
    address = cache.addresses(template, partial(generate, template), ["kernel"])["kernel"]
    cells, threads = plan.blueprint.grid.cells, plan.threads
    return pool.record(address, cells, threads, plan.scratch_bytes, words, plan.largest_claim)
