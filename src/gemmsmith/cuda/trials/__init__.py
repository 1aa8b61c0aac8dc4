"""Tries each family of kernels on a small input, before its first use on an untried GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from gemmsmith.backend.plans import Plan
from gemmsmith.backend.requests import Limits, Request
from gemmsmith.cuda.runtime.driver import Gpu
from gemmsmith.cuda.runtime.executable import CudaExecutable
from gemmsmith.cuda.trials.inputs import Trial, trials_of
from gemmsmith.graph.evaluate import evaluate
from gemmsmith.graph.trace import trace
from gemmsmith.kernel.layout import Layout

Plans = Callable[[Request, str], Sequence[Plan]]
"""Gives the plans to try for a request, so that each form of this family's kernel runs."""

_trusted: set[tuple[Gpu, str]] = set()


def verify(plans: Plans, gpu: Gpu, families: Iterable[str], stream: int) -> bool:
    """A trial waits for the device, so it is put off while the stream is being captured."""
    for family in families:
        if (gpu, family) not in _trusted:
            if gpu.is_capturing(stream):
                return False
            if not all(_passes(x, family, plans, gpu, stream) for x in trials_of(family)):
                raise RuntimeError(
                    f"gemmsmith's kernel for {family} gives wrong results on {gpu.name}, "
                    "so it will not be used there"
                )
            _trusted.add((gpu, family))
    return True


def _passes(trial: Trial, family: str, plans: Plans, gpu: Gpu, stream: int) -> bool:
    function, inputs = trial
    graph = trace(function, inputs, "trial")
    (wanted,) = evaluate(graph.results, inputs)
    layouts = [Layout.contiguous(i, x.dtype, x.shape) for i, x in enumerate((*inputs, wanted))]
    request = Request("trial", graph, layouts[:-1], layouts[-1:], Limits(1))
    results = (_run(plan, inputs, wanted.nbytes, gpu, stream) for plan in plans(request, family))
    return all(np.array_equal(x.view(wanted.dtype), wanted.reshape(-1)) for x in results)


def _run(plan: Plan, inputs: Sequence[Any], nbytes: int, gpu: Gpu, stream: int) -> Any:
    """The bytes of its result. They start as zeros, in case an earlier trial's are still there."""
    executable = CudaExecutable(plan, gpu)
    with ExitStack() as memory:
        addresses = []
        for size in (*(x.nbytes for x in inputs), nbytes, executable.workspace_bytes):
            addresses.append(gpu.allocate(size, stream))
            memory.callback(gpu.free, addresses[-1], stream)
        for address, values in zip(addresses, inputs, strict=False):
            gpu.upload(address, values.reshape(-1).view(np.uint8), stream)
        gpu.clear(addresses[-2], nbytes, stream)
        executable.launch(addresses[:-1], addresses[-1], stream)
        return gpu.download(addresses[-2], nbytes, stream)
