"""Batches, deep sums, complex numbers, symmetric results and ragged groups."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

import gemmsmith as gs
from benchmarks import peers
from benchmarks.data import Array, complex_normal, normal, skewed_ends
from benchmarks.row import Row


def batch(name: str, count: int, size: int, target: float) -> Row:
    def by_broadcasting(library: Any, a: Any, b: Any) -> Any:
        """A compiler fuses this into one loop, with no call to a BLAS for each tiny matrix."""
        return sum(a[:, :, k, None] * b[:, None, k, :] for k in range(size))

    return Row(
        name=name,
        target=target,
        flops=2 * count * size**3,
        operands={"a": normal(count, size, size), "b": normal(count, size, size)},
        answer=np.matmul,
        ours=gs.matmul,
        peers=[
            peers.numpy(np.matmul),
            peers.torch_eager(lambda torch, a, b: torch.bmm(a, b)),
            peers.torch_compile(lambda torch, a, b: torch.bmm(a, b)),
            peers.torch_compile(by_broadcasting, "broadcast"),
            peers.jax_jit(lambda jax, a, b: a @ b),
            peers.jax_jit(by_broadcasting, "broadcast"),
            peers.onnx_runtime("y = MatMul(a, b)"),
        ],
    )


def deep_k(m: int, n: int, k: int, slices: int, target: float) -> Row:
    """Peers may also split K by hand, as a batch of that many `slices`."""

    def sliced(library: Any, a: Any, b: Any) -> Any:
        return (a.reshape(m, slices, -1).swapaxes(0, 1) @ b.reshape(slices, -1, n)).sum(0)

    return Row(
        name="deep-k",
        target=target,
        flops=2 * m * n * k,
        operands={"a": normal(m, k), "b": normal(k, n)},
        answer=np.matmul,
        ours=gs.matmul,
        peers=[
            peers.numpy(np.matmul),
            peers.numpy(lambda a, b: sliced(np, a, b), "slices of K"),
            peers.torch_eager(lambda torch, a, b: torch.mm(a, b)),
            peers.torch_eager(sliced, "slices of K"),
            peers.torch_compile(lambda torch, a, b: a @ b),
            peers.jax_jit(lambda jax, a, b: a @ b),
            peers.onnx_runtime("y = MatMul(a, b)"),
        ],
    )


def complex_product(m: int, n: int, k: int, target: float) -> Row:
    """Inductor and ONNX Runtime have no complex products."""
    return Row(
        name="c64",
        target=target,
        flops=8 * m * n * k,
        operands={"a": complex_normal(m, k), "b": complex_normal(k, n)},
        answer=np.matmul,
        ours=gs.matmul,
        peers=[
            peers.numpy(np.matmul),
            peers.torch_eager(lambda torch, a, b: torch.mm(a, b)),
            peers.jax_jit(lambda jax, a, b: a @ b),
        ],
    )


def gram(m: int, k: int, target: float) -> Row:
    """The unavoidable work is one triangle. NumPy sees that too, and calls `syrk`."""
    return Row(
        name="gram",
        target=target,
        flops=m * (m + 1) * k,
        operands={"x": normal(m, k)},
        answer=lambda x: x @ x.T,
        ours=lambda x: gs.matmul(x, x.T),
        peers=[
            peers.numpy(lambda x: x @ x.T),
            peers.torch_eager(lambda torch, x: torch.mm(x, x.T)),
            peers.torch_compile(lambda torch, x: x @ x.T),
            peers.jax_jit(lambda jax, x: jax.numpy.einsum("mk,nk->mn", x, x)),
            peers.onnx_runtime("y = Gemm<transB = 1>(x, x)"),
        ],
    )


def experts(name: str, groups: int, m: int, n: int, k: int, target: float) -> Row:
    """Nobody packs the weights, and everybody learns the routing only when called."""

    def busy_groups(ends: Any) -> Iterator[tuple[int, slice]]:
        for group, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
            if end > start:
                yield group, slice(start, end)

    def in_numpy(x: Array, w: Array, ends: Array) -> Array:
        out = np.empty((m, n), x.dtype)
        for group, rows in busy_groups(ends):
            np.matmul(x[rows], w[group], out=out[rows])
        return out

    def in_torch(torch: Any, x: Any, w: Any, ends: Any) -> Any:
        out = x.new_empty((m, n))
        for group, rows in busy_groups(ends):
            torch.mm(x[rows], w[group], out=out[rows])
        return out

    def in_jax(jax: Any, x: Any, w: Any, ends: Any) -> Any:
        return jax.lax.ragged_dot(x, w, jax.numpy.diff(ends, prepend=0))

    return Row(
        name=name,
        target=target,
        flops=2 * m * n * k,
        operands={"x": normal(m, k), "w": normal(groups, k, n), "ends": skewed_ends(groups, m)},
        answer=in_numpy,
        ours=lambda x, w, ends: gs.grouped_matmul(x, w, ends=ends),
        peers=[
            peers.numpy(in_numpy, "loop"),
            peers.torch_eager(in_torch, "loop"),
            peers.torch_eager(lambda torch, *operands: torch._grouped_mm(*operands), "grouped_mm"),
            peers.jax_jit(in_jax, "ragged_dot"),
        ],
    )


ROWS = [
    batch("batch-4x4", 200_000, 4, target=4.0),
    batch("batch-32", 2048, 32, target=1.5),
    deep_k(32, 32, 500_000, slices=500, target=1.5),
    complex_product(1024, 1024, 1024, target=1.0),
    gram(1024, 4096, target=1.0),
    experts("experts", 64, 1024, 768, 512, target=1.5),
    experts("experts-few", 64, 256, 768, 512, target=1.5),
]
