"""Runs a small kernel beside the start of the product that it prepares an operand for.

With few rows, a product only waits for its weights. Their first stages come into L2 meanwhile, so
the small kernel costs next to nothing. In the product's own blocks, each would have to repeat it.
"""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import pairwise

from gemmsmith.cuda.codegen.ampere.config import AmpereConfig
from gemmsmith.cuda.codegen.hopper.config import HopperConfig
from gemmsmith.cuda.plan import hopper
from gemmsmith.cuda.plan.kernels import KernelPlan
from gemmsmith.kernel.problem import Problem
from gemmsmith.schedule.steps import Schedule, Step

_FEW_ROWS = 128
_LARGEST = 1 << 20
"""A kernel of so many elements has all its blocks on the device at once."""


def overlapping_steps(schedule: Schedule) -> set[int]:
    """The identities of the prologues, and of their products."""
    pairs = (pair for pair in pairwise(schedule.steps) if _is_prologue(*pair))
    return {id(step) for pair in pairs for step in pair}


def _is_prologue(step: Step, following: Step) -> bool:
    first, product = step.work, following.work
    if not (isinstance(first, Problem) and isinstance(product, Problem) and hopper.takes(product)):
        return False
    if first.terms or math.prod(first.shape) > _LARGEST or product.rows > _FEW_ROWS:
        return False
    written = {step.buffers[number] for number in first.written}
    has_weights = written.isdisjoint(following.buffers[term.b.buffer] for term in product.terms)
    return has_weights and not any(view.windows or view.indices for view in product.operands)


def overlapped(kernel: KernelPlan) -> KernelPlan:
    """One of such a pair. Where groups lie, only memory can tell, and that is not yet ready."""
    config = kernel.config
    if isinstance(config, AmpereConfig):
        config = replace(config, starts_next=config.architecture.overlaps_launches)
    elif isinstance(config, HopperConfig) and not config.order.ragged:
        config = replace(config, prefetches_weights=config.architecture.has_wgmma)
    return kernel._replace(config=config, fallback=kernel.fallback and overlapped(kernel.fallback))
