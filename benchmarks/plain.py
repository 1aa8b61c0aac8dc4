"""Products with nothing fused into them."""

import numpy as np
from numpy.typing import DTypeLike

import gemmsmith as gs
from benchmarks import peers
from benchmarks.data import normal
from benchmarks.row import Row


def product(name: str, m: int, n: int, k: int, target: float, dtype: DTypeLike = "float32") -> Row:
    return Row(
        name=name,
        target=target,
        flops=2 * m * n * k,
        operands={"a": normal(m, k, dtype=dtype), "b": normal(k, n, dtype=dtype)},
        answer=np.matmul,
        ours=gs.matmul,
        peers=[
            peers.numpy(np.matmul),
            peers.numpy(np.dot, "dot"),
            peers.torch_eager(lambda torch, a, b: torch.mm(a, b)),
            peers.torch_compile(lambda torch, a, b: a @ b),
            peers.jax_jit(lambda jax, a, b: a @ b),
            peers.onnx_runtime("y = MatMul(a, b)"),
        ],
    )


def product_with_transpose(name: str, m: int, n: int, k: int, target: float) -> Row:
    return Row(
        name=name,
        target=target,
        flops=2 * m * n * k,
        operands={"a": normal(m, k), "b": normal(n, k)},
        answer=lambda a, b: a @ b.T,
        ours=lambda a, b: gs.matmul(a, b.T),
        peers=[
            peers.numpy(lambda a, b: a @ b.T),
            peers.numpy(lambda a, b: (b @ a.T).T, "swapped"),
            peers.torch_eager(lambda torch, a, b: torch.nn.functional.linear(a, b)),
            peers.torch_eager(lambda torch, a, b: torch.mm(b, a.T).T, "swapped"),
            peers.torch_compile(lambda torch, a, b: torch.nn.functional.linear(a, b)),
            # Given `a @ b.T` with one row, XLA transposes `b` in memory first.
            peers.jax_jit(lambda jax, a, b: jax.numpy.einsum("mk,nk->mn", a, b)),
            peers.jax_jit(lambda jax, a, b: (b @ a.T).T, "swapped"),
            peers.onnx_runtime("y = Gemm<transB = 1>(a, b)"),
        ],
    )


ROWS = [
    product("f32-large", 2048, 2048, 2048, target=1.0),
    product_with_transpose("f32-odd-nt", 1001, 999, 1003, target=1.0),
    product("f32-medium", 256, 256, 256, target=1.0),
    product("f64-large", 1024, 1024, 1024, target=1.0, dtype="float64"),
    product_with_transpose("f32-gemv", 1, 4096, 4096, target=1.0),
    product_with_transpose("f32-gemv-128", 1, 8192, 128, target=1.0),
    product_with_transpose("f32-skinny", 8, 4096, 4096, target=2.0),
    product("f32-tiny", 16, 16, 16, target=1.0),
]
