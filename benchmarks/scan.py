"""Scans and segment totals, each into an array that exists."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

import gemmsmith as gs
from benchmarks import peers
from benchmarks.data import Array, normal
from benchmarks.row import Function, Row

# Room for the peers that add millions of values in float32, one after another.
TOLERANCE = 1e-3


def fixed(name: str, length: int, size: int, target: float, dtype: DTypeLike = np.float32) -> Row:
    def in_numpy(x: Array, out: Array) -> Array:
        return np.cumsum(x, axis=1, dtype=np.float32, out=out)

    def in_numba(prange: Function) -> Function:
        def scan(x: Array, out: Array) -> Array:
            for i in prange(x.shape[0]):
                total = np.float32(0)
                for j in range(x.shape[1]):
                    total += x[i, j]
                    out[i, j] = total
            return out

        return scan

    def ours(x: Array, out: Array) -> Array:
        gs.cumsum(x, segment_size=size if size < length else None, out=out.reshape(-1))
        return out

    shape = length // size, size
    loops = [peers.numba(in_numba, parallel=size < length)] if dtype == np.float32 else []
    return Row(
        name=name,
        target=target,
        flops=length,
        operands={"x": normal(*shape, dtype=dtype), "out": lambda rng: np.ones(shape, dtype)},
        bytes_read=length * np.dtype(dtype).itemsize,
        answer=lambda x, out: x.cumsum(axis=1),
        tolerance=TOLERANCE,
        ours=ours,
        peers=[
            peers.numpy(in_numpy),
            peers.torch_eager(lambda torch, x, out: torch.cumsum(x, 1, out=out)),
            peers.torch_compile(lambda torch, x, out: torch.cumsum(x, 1)),
            peers.jax_jit(lambda jax, x, out: x.astype(np.float32).cumsum(1).astype(dtype)),
            *loops,
        ],
    )


def totals(name: str, length: int, size: int, target: float) -> Row:
    def in_torch(torch: Any, x: Any, ones: Any) -> Any:
        return x.sum(1)

    return Row(
        name=name,
        target=target,
        flops=length,
        operands={"x": normal(length // size, size), "ones": lambda rng: np.ones(size, np.float32)},
        answer=np.matmul,
        ours=lambda x, ones: gs.segment_sum(x, segment_size=size),
        peers=[
            peers.numpy(np.matmul, "x @ ones"),
            peers.torch_eager(in_torch),
            peers.torch_eager(lambda torch, x, ones: x @ ones, "x @ ones"),
            peers.torch_compile(in_torch),
            peers.jax_jit(lambda jax, x, ones: x.sum(1)),
        ],
    )


def ragged(name: str, length: int, mean: int, target: float) -> Row:
    def ends(rng: np.random.Generator) -> Array:
        return np.append(np.sort(rng.integers(0, length, length // mean)), length)

    def answer(x: Array, ends: Array, out: Array) -> Array:
        sums, starts = np.append(0, x.cumsum()), np.append(0, ends[:-1])
        return sums[1:] - np.repeat(sums[starts], ends - starts)

    def in_numba(prange: Function) -> Function:
        def scan(x: Array, ends: Array, out: Array) -> Array:
            for i in prange(len(ends)):
                total = np.float32(0)
                for j in range(ends[i - 1] if i else 0, ends[i]):
                    total += x[j]
                    out[j] = total
            return out

        return scan

    return Row(
        name=name,
        target=target,
        flops=length,
        operands={"x": normal(length), "ends": ends, "out": lambda rng: np.ones(length, "f4")},
        bytes_read=4 * length + 8 * length // mean,
        answer=answer,
        ours=lambda x, ends, out: gs.cumsum(x, ends=ends, out=out),
        peers=[peers.numba(in_numba, parallel=parallel) for parallel in (False, True)],
    )


def linear(name: str, rows: int, length: int, target: float) -> Row:
    def answer(a: Array, b: Array, out: Array) -> Array:
        found, h = np.empty_like(b.T), np.zeros(rows)
        for t, (factor, term) in enumerate(zip(a.T.copy(), b.T.copy(), strict=True)):
            found[t] = h = factor * h + term
        return found.T

    def in_numba(prange: Function) -> Function:
        def scan(a: Array, b: Array, out: Array) -> Array:
            for i in prange(a.shape[0]):
                h = np.float32(0)
                for j in range(a.shape[1]):
                    h = a[i, j] * h + b[i, j]
                    out[i, j] = h
            return out

        return scan

    shape = rows, length
    return Row(
        name=name,
        target=target,
        flops=2 * rows * length,
        operands={
            "a": lambda rng: rng.uniform(0.8, 1, shape).astype(np.float32),
            "b": normal(*shape),
            "out": lambda rng: np.ones(shape, np.float32),
        },
        bytes_read=8 * rows * length,
        answer=answer,
        ours=lambda a, b, out: gs.linear_scan(a, b, out=out),
        peers=[peers.numba(in_numba, parallel=True)],
    )


ROWS = [
    fixed("scan-whole", 2**25, 2**25, target=2.5),
    fixed("scan-16", 2**25, 16, target=1.5),
    fixed("scan-23", 2**25 // 23 * 23, 23, target=1.5),
    fixed("scan-4096", 2**25, 4096, target=1.5),
    fixed("scan-f16-256", 2**25, 256, target=3.0, dtype=np.float16),
    totals("segment-sum-16", 2**25, 16, target=1.3),
    totals("segment-sum-23", 2**25 // 23 * 23, 23, target=1.3),
    ragged("scan-ragged", 2**24, 40, target=2.0),
    linear("linear-scan", 256, 65536, target=1.4),
]
