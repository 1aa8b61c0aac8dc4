"""Tries each family of kernels on a small input, before its first use on an untried GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from gemmsmith.backend.interface import Backend
from gemmsmith.backend.requests import Limits, Request
from gemmsmith.cuda.runtime.driver import Gpu
from gemmsmith.graph import convolutions, dtypes, products, scans
from gemmsmith.graph.evaluate import evaluate
from gemmsmith.graph.products import Product
from gemmsmith.graph.scans import Scan
from gemmsmith.graph.trace import trace
from gemmsmith.graph.traced import Traced
from gemmsmith.kernel.layout import Layout

_trusted: set[tuple[Gpu, str]] = set()

_DTYPES = {
    "f16": "float16",
    "bf16": "bfloat16",
    "tf32": "float32",
    "f64": "float64",
    "s8": "int8",
    "u8": "uint8",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
}


def verify(backend: Backend, gpu: Gpu, families: Iterable[str], stream: int) -> bool:
    """A trial waits for the device, so it is put off while the stream is being captured."""
    for family in families:
        if (gpu, family) not in _trusted:
            if gpu.is_capturing(stream):
                return False
            if not _agrees(backend, gpu, stream, *_trial(family)):
                raise RuntimeError(
                    f"gemmsmith's kernel for {family} gives wrong results on {gpu.name}, "
                    "so it will not be used there"
                )
            _trusted.add((gpu, family))
    return True


def _agrees(
    backend: Backend, gpu: Gpu, stream: int, function: Callable[..., Any], *inputs: Any
) -> bool:
    graph = trace(function, inputs, "trial")
    (wanted,) = evaluate(graph.results, inputs)
    layouts = [Layout.contiguous(i, x.dtype, x.shape) for i, x in enumerate((*inputs, wanted))]
    plan = backend.plan(Request("trial", graph, layouts[:-1], layouts[-1:], Limits(1)))
    executable = backend.compile(plan)
    with ExitStack() as memory:
        addresses = []
        for size in (*(x.nbytes for x in inputs), wanted.nbytes, executable.workspace_bytes):
            addresses.append(gpu.allocate(size, stream))
            memory.callback(gpu.free, addresses[-1], stream)
        for address, values in zip(addresses, inputs, strict=False):
            gpu.upload(address, values.reshape(-1).view(np.uint8), stream)
        executable.launch(addresses[:-1], addresses[-1], stream)
        found = gpu.download(addresses[-2], wanted.nbytes, stream)
    return np.array_equal(found.view(wanted.dtype), wanted.reshape(-1))


def _trial(family: str) -> tuple[Any, ...]:
    """A function and its inputs: small whole numbers, exact in any order, with ragged edges."""

    def values(dtype: str, *shape: int) -> Any:
        return np.random.default_rng(shape).integers(0, 3, shape).astype(dtypes.named(dtype))

    if family.startswith("scan"):
        dtype, method = ("float16", "matmul") if "tensor" in family else ("float32", "simd")
        scan = partial(scans.scan, axis=0, ends=None, dtype=dtypes.FLOAT32, how=Scan(method=method))
        return lambda x: Traced(scan(x.node)), values(dtype, 20_000)
    if family == "convolution":
        return _convolved, values("float16", 1, 8, 9, 7), values("float16", 5, 8, 3, 3)
    if family == "reduction":
        return lambda x: x.sum(0) + x.max(1), values("float32", 37, 37)
    if family == "element-wise":
        return lambda x: x * 2 + 1, values("float32", 37, 37)
    names = family.split(".")[-3:-1] if family.startswith("mma") else [family.split()[-1]] * 2
    how = Product(algorithm="tf32" if "tf32" in names else None)

    def product(a: Traced, b: Traced) -> Traced:
        return Traced(products.matmul(a.node, b.node, products.dtype_of(a.node, b.node), how))

    a, b = (_DTYPES.get(name, name) for name in names)
    return product, values(a, 67, 112), values(b, 112, 72)


def _convolved(x: Traced, w: Traced) -> Traced:
    options, args = convolutions.Options(padding=1), [x.node, w.node]
    return Traced(
        convolutions.convolve("forward", args, x.shape, w.shape, options, x.dtype, Product())
    )
