"""Tries each dot-product instruction against its emulation, before a kernel first uses it."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from gemmsmith import ir
from gemmsmith.cpu.codegen.atoms import WordAtom
from gemmsmith.cpu.instructions import DotProduct
from gemmsmith.cpu.plan.planner import KernelPlan
from gemmsmith.cpu.targets import Target
from gemmsmith.cpu.threads import pool
from gemmsmith.cpu.threads.protocol import Worker
from gemmsmith.jit import cache as code

_TRIALS = 64


def faulty(kernels: Sequence[object], target: Target) -> list[DotProduct]:
    """The instructions of these kernels that this CPU gets wrong."""
    configs = [kernel.config for kernel in kernels if isinstance(kernel, KernelPlan)]
    atoms = (x.tiling.atom for config in configs for x in (config, *config.prologues))
    used = dict.fromkeys(atom.instruction for atom in atoms if isinstance(atom, WordAtom))
    return [x for x in used if target.runs_here and not is_sound(x, target)]


@cache
def is_sound(instruction: DotProduct, target: Target) -> bool:
    """Whether this CPU gives the emulation's results. If it does not, this warns, once."""
    generate = partial(_generate, instruction, target)
    kernel = code.addresses(("check", instruction, target), generate, ["kernel"])["kernel"]
    inputs = _samples(instruction, (3, _TRIALS, target.vector_bytes))
    real, emulated = np.zeros_like(inputs[:2])
    record = pool.record(kernel, _TRIALS, 1, 0, [])
    pool.the_pool().launch(record, pool.workspace(0), *inputs, real, emulated)
    if not (agrees := np.array_equal(real, emulated)):
        warnings.warn(
            f"this CPU's {instruction.name} instruction disagrees with gemmsmith's portable code, "
            "so products will do without it",
            RuntimeWarning,
            stacklevel=1,
        )
    return agrees


def _samples(instruction: DotProduct, shape: tuple[int, int, int]) -> pool.Array:
    """The bytes of `x`, `y` and the accumulator. Their sums are exact in any order."""
    numbers = np.arange(np.prod(shape), dtype=np.uint32).reshape(shape) * np.uint32(2654435761)
    noise = ((numbers ^ numbers >> 15) * np.uint32(2246822519) >> 24).astype(np.uint8)
    if instruction.accumulator.is_float:
        whole = (noise[..., ::2].astype(np.float32) - 128).view(np.uint32)
        halves = (whole >> 16).astype(np.uint16)
        halves[2, :, ::2] = 0
        return halves.view(np.uint8)
    noise[:2, 0], noise[:2, 1], noise[:2, 2] = 0xFF, 0x80, 0x7F
    if instruction.span < 256:
        noise[0] %= instruction.span
    return noise


def _generate(instruction: DotProduct, target: Target) -> ir.Module:
    module, lanes = ir.Module(target.machine), target.vector_bytes // 4
    with ir.function(module, "kernel", [ir.PTR, ir.I64, ir.I64]) as (context, first, stop):
        with ir.loop(first, stop) as trial:
            worker, offset = Worker(ir.Pointer(context)), trial * target.vector_bytes
            x, y, acc, real, emulated = (worker.buffer(i) + offset for i in range(5))
            words = ir.U32.vector(lanes)
            operands = (
                x.load(words),
                y.load(words),
                acc.load(instruction.accumulator.vector(lanes)),
            )
            real.store(instruction(*operands))
            emulated.store(instruction.emulate(*operands))
    return module
