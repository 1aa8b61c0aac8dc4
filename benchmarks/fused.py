"""Products with an element-wise epilogue."""

from typing import Any

import numpy as np
from scipy.special import ndtr

import gemmsmith as gs
from benchmarks import peers
from benchmarks.data import Array, normal, weights
from benchmarks.row import Row


def linear_gelu(m: int, n: int, k: int, target: float) -> Row:
    def in_numpy(x: Array, w: Array, bias: Array) -> Array:
        z = x @ w
        z += bias
        z *= ndtr(z)
        return z

    def in_torch(torch: Any, x: Any, w: Any, bias: Any) -> Any:
        return torch.ops.aten.gelu_(torch.addmm(bias, x, w))

    def in_jax(jax: Any, x: Any, w: Any, bias: Any) -> Any:
        return jax.nn.gelu(x @ w + bias, approximate=False)

    def in_jax_by_erf(jax: Any, x: Any, w: Any, bias: Any) -> Any:
        z = x @ w + bias
        return 0.5 * z * (1 + jax.lax.erf(z * 0.5**0.5))

    return Row(
        name="linear-gelu",
        target=target,
        flops=2 * m * n * k,
        operands={"x": normal(m, k), "w": weights(k, n), "bias": normal(n)},
        constant=["w", "bias"],
        answer=in_numpy,
        ours=gs.fuse(lambda x, w, bias: gs.gelu(x @ w + bias)),
        peers=[
            peers.numpy(in_numpy),
            peers.torch_eager(in_torch),
            peers.with_transposed_weights(peers.torch_eager(in_torch)),
            peers.torch_compile(in_torch),
            peers.torch_compile(in_torch, "max-autotune", autotune=True),
            peers.jax_jit(in_jax),
            peers.jax_jit(in_jax_by_erf, "erf"),
            peers.onnx_runtime("p = MatMul(x, w)  z = Add(p, bias)  y = Gelu(z)"),
        ],
    )


def shallow_residual(m: int, n: int, k: int, target: float) -> Row:
    def in_numpy(x: Array, w: Array, bias: Array, residual: Array) -> Array:
        z = x @ w
        z += bias
        np.maximum(z, 0, out=z)
        z += residual
        return z

    def in_torch(torch: Any, x: Any, w: Any, bias: Any, residual: Any) -> Any:
        return torch.addmm(bias, x, w).relu_().add_(residual)

    def in_torch_chunks(torch: Any, x: Any, w: Any, bias: Any, residual: Any) -> Any:
        out = torch.empty_like(residual)
        for rows, added, z in zip(*(t.split(512) for t in (x, residual, out)), strict=True):
            torch.addmm(bias, rows, w, out=z).relu_().add_(added)
        return out

    return Row(
        name="shallow-residual",
        target=target,
        flops=2 * m * n * k,
        operands={
            "x": normal(m, k),
            "w": weights(k, n),
            "bias": normal(n),
            "residual": normal(m, n),
        },
        answer=in_numpy,
        ours=gs.fuse(lambda x, w, bias, residual: gs.relu(x @ w + bias) + residual),
        peers=[
            peers.numpy(in_numpy),
            peers.torch_eager(in_torch),
            peers.torch_eager(in_torch_chunks, "row chunks"),
            peers.torch_compile(in_torch),
            peers.jax_jit(lambda jax, x, w, bias, residual: jax.nn.relu(x @ w + bias) + residual),
            peers.onnx_runtime("z = Gemm(x, w, bias)  r = Relu(z)  y = Add(r, residual)"),
        ],
    )


ROWS = [
    linear_gelu(512, 3072, 768, target=1.1),
    shallow_residual(8192, 512, 32, target=1.2),
]
