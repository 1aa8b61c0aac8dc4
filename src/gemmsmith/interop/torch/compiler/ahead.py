"""Compiles a graph's regions on other threads, while Inductor compiles the rest.

LLVM and a GPU's driver release the GIL. The first call then finds its kernels in their caches.
"""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from torch import fx

from gemmsmith.backend.interface import Backend
from gemmsmith.backend.requests import Request
from gemmsmith.dispatch.handle import Handle, current
from gemmsmith.dispatch.settings import backend_for, settings_of
from gemmsmith.interop.torch.compiler.examples import example_of, first_tensor
from gemmsmith.interop.torch.compiler.subgraphs import REGION, subgraph_of

_THREADS = 4
"""Only one generates code at a time. The others wait for the driver's assembler."""


@contextmanager
def compiling(graph: fx.Graph) -> Iterator[None]:
    """No thread outlasts the block. A failure is left for the call to meet again, and to raise."""
    calls = {x.args[0]: x for x in graph.find_nodes(op="call_function", target=REGION)}
    with ThreadPoolExecutor(_THREADS, "gemmsmith-compile") as pool:
        for call in calls.values() if current()._settings.provider == "native" else ():
            subgraph, (_, tensors, sizes) = subgraph_of(call), fx.map_arg(call.args, example_of)
            if not subgraph.is_quantized:  # it is planned with a plain weight
                request = subgraph.request(*subgraph.outlines([*tensors, *sizes]))
                pool.submit(_compile, _backend(first_tensor(call).device), request)
        yield


def _backend(device: torch.device) -> Backend:
    own = current()._settings
    place = Handle(device=str(device))._settings if device.type == "cuda" else own
    settings = settings_of(own.limits, own.provider, own.target, place.device, place.gpu)
    return backend_for(settings, [])[0]


def _compile(backend: Backend, request: Request) -> None:
    backend.compile(backend.plan(request))
