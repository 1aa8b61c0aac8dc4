"""Asks the scheduler what a call would run, before any of its tensors exists."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gemmsmith.backend.plans import Plan
from gemmsmith.backend.requests import Request
from gemmsmith.dispatch.handle import current
from gemmsmith.dispatch.settings import backend_for, settings_of
from gemmsmith.graph.trace import trace
from gemmsmith.interop.torch.compiler.examples import gpu_target, hint
from gemmsmith.interop.torch.dtypes import numpy_dtype
from gemmsmith.interop.torch.recording.programs import Outline
from gemmsmith.kernel.chains import ChainProblem
from gemmsmith.kernel.layout import Layout
from gemmsmith.kernel.problem import Problem
from gemmsmith.schedule.orders import new_results
from gemmsmith.schedule.steps import IndexCheck, Work

_ONE_TILE = 256
"""On a GPU, longer rows are held whole by clusters of blocks, which leave multiprocessors idle."""

_DEEPEST_IN_CLUSTERS = 1024
"""With a greater K, that costs more than a pass over the rows. An estimate from a K of 768."""


def outline(x: Tensor) -> Outline:
    dtype = numpy_dtype(x.dtype)
    strides = tuple(hint(step) * dtype.itemsize for step in x.stride())
    return Outline(tuple(map(hint, x.shape)), dtype, x.device, strides)


def request_for(name: str, function: Callable[..., Any], arrays: Sequence[Outline]) -> Request:
    graph = trace(function, arrays, name)
    inputs = [Layout(i, x.dtype, x.shape, x.strides) for i, x in enumerate(arrays)]
    results, limits = new_results(graph, inputs), current()._settings.limits
    aligned = [0] * (len(inputs) + len(results))
    return Request(name, graph, inputs, results, limits._replace(workspace=None), aligned)


def planned(request: Request, device: torch.device) -> Plan:
    given = current()._settings
    settings = settings_of(given.limits, "native", given.target, given.device, given.gpu)
    if target := gpu_target(device):
        settings = settings.planning_for(target)
    backend, _ = backend_for(settings, [])
    backend.support.check(request.graph)
    return backend.plan(request)


def has_chain(plan: Plan) -> bool:
    return any(isinstance(x, ChainProblem) for x in _kernels(plan))


def passes(plan: Plan, size: int) -> int:
    """How often it goes over an array of about this size. A slowed product counts once more."""
    large = [x for x in _kernels(plan) if 8 * math.prod(x.shape) >= size]  # type: ignore[union-attr]
    return len(large) + plan.target.startswith("sm_") * sum(map(_is_slowed, large))


def _kernels(plan: Plan) -> list[Work]:
    assert plan.schedule is not None
    return [x.work for x in plan.schedule.steps if not isinstance(x.work, IndexCheck)]


def _is_slowed(kernel: Work) -> bool:
    if not isinstance(kernel, Problem) or kernel.columns <= _ONE_TILE:
        return False
    is_deep = any(term.depth > _DEEPEST_IN_CLUSTERS for term in kernel.terms)
    return (is_deep or bool(kernel.column_states)) and kernel.epilogue.needs_whole_rows
