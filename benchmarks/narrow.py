"""Products of 16-bit floats and of 8-bit integers."""

from typing import Any

import ml_dtypes
import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import DTypeLike

import gemmsmith as gs
from benchmarks import peers
from benchmarks.data import Array, integers, normal
from benchmarks.row import Row

# Without these instructions, PyTorch takes seconds over a product in the narrow type itself.
NATIVE = {"float16": {"avx512fp16", "fullfp16"}, "bfloat16": {"avx512bf16", "avx512bw", "bf16"}}
# Without these, ONNX Runtime's uint8 x int8 saturates at 16 bits.
EXACT_MIXED_SIGNS = {"avx512vnni", "avxvnni", "neon"}


def rounding(dtype: DTypeLike) -> float:
    """Room for one rounding to `dtype`, of a sum made in float32."""
    return 0.55 * float(ml_dtypes.finfo(dtype).eps)


def half(name: str, m: int, n: int, k: int, target: float, dtype: DTypeLike) -> Row:
    def in_numpy(a: Array, b: Array) -> Array:
        return (a.astype(np.float32) @ b.astype(np.float32)).astype(dtype)

    def in_torch(torch: Any, a: Any, b: Any) -> Any:
        return torch.mm(a, b)

    def in_torch_widened(torch: Any, a: Any, b: Any) -> Any:
        return torch.mm(a.float(), b.float()).to(a.dtype)

    def in_jax(jax: Any, a: Any, b: Any) -> Any:
        return jax.numpy.dot(a, b, preferred_element_type=np.float32).astype(dtype)

    # ONNX Runtime cannot multiply or return bfloat16, so it is spared the last rounding.
    widened = "p = Cast<to = 1>(a)  q = Cast<to = 1>(b)  y = MatMul(p, q)"
    return Row(
        name=name,
        target=target,
        flops=2 * m * n * k,
        operands={"a": normal(m, k, dtype=dtype), "b": normal(k, n, dtype=dtype)},
        answer=np.matmul,
        tolerance=rounding(dtype),
        ours=gs.matmul,
        peers=[
            peers.numpy(in_numpy, "through float32"),
            *peers.only_with(
                NATIVE[np.dtype(dtype).name],
                peers.torch_eager(in_torch),
                peers.torch_compile(in_torch),
            ),
            peers.torch_eager(in_torch_widened, "through float32"),
            peers.torch_compile(in_torch_widened, "through float32"),
            peers.jax_jit(lambda jax, a, b: a @ b),
            peers.jax_jit(in_jax, "float32 sums"),
            peers.onnx_runtime(widened if dtype == bfloat16 else "y = MatMul(a, b)"),
        ],
    )


def bf16_decode(name: str, m: int, n: int, k: int, target: float) -> Row:
    """A compiler fuses the broadcast form into one pass, with no float32 copy of the weights."""

    def in_torch_by_rows(torch: Any, x: Any, w: Any) -> Any:
        return torch.mv(w, x[0])[None] if m == 1 else torch.stack([torch.mv(w, y) for y in x])

    def in_torch_broadcast(torch: Any, x: Any, w: Any) -> Any:
        return (x.float()[:, None] * w.float()).sum(2).to(x.dtype)

    def in_jax(jax: Any, x: Any, w: Any) -> Any:
        y = jax.numpy.einsum("mk,nk->mn", x, w, preferred_element_type=np.float32)
        return y.astype(bfloat16)

    def in_jax_broadcast(jax: Any, x: Any, w: Any) -> Any:
        return (x.astype(np.float32)[:, None] * w.astype(np.float32)).sum(2).astype(bfloat16)

    return Row(
        name=name,
        target=target,
        flops=2 * m * n * k,
        operands={"x": normal(m, k, dtype=bfloat16), "w": normal(n, k, dtype=bfloat16)},
        answer=lambda x, w: x @ w.T,
        tolerance=rounding(bfloat16),
        ours=lambda x, w: gs.matmul(x, w.T),
        peers=[
            peers.torch_eager(lambda torch, x, w: torch.nn.functional.linear(x, w)),
            peers.torch_eager(in_torch_by_rows, "mv"),
            peers.torch_eager(lambda torch, x, w: torch.mm(w, x.T).T, "swapped"),
            peers.torch_compile(lambda torch, x, w: torch.nn.functional.linear(x, w)),
            peers.torch_compile(in_torch_broadcast, "broadcast"),
            peers.jax_jit(in_jax),
            peers.jax_jit(in_jax_broadcast, "broadcast"),
        ],
    )


def int8(name: str, m: int, n: int, k: int, target: float, dtype: DTypeLike) -> Row:
    """`dtype` is the left operand's. Peers may shift either one by 128 to reach a faster kernel."""
    signed = dtype == np.int8

    def in_torch(torch: Any, a: Any, b: Any) -> Any:
        return torch._int_mm(a, b)

    def in_jax(jax: Any, a: Any, b: Any, shift: Any) -> Any:
        if signed:
            return jax.numpy.dot(a, b, preferred_element_type=np.int32)
        return jax.numpy.dot((a ^ 128).view(np.int8), b, preferred_element_type=np.int32) + shift

    def with_shift(b: Array) -> dict[str, Array]:
        return {"b": b, "shift": 128 * b.sum(axis=0, dtype=np.int32)}

    def unsigned(b: Array) -> dict[str, Array]:
        return {"b": b.view(np.uint8) ^ 128}

    def in_onnx(b_zero: str) -> str:
        middle = "middle = Constant<value = uint8 {128}>()"
        if signed:
            flip = "bits = Cast<to = 2>(a)  shifted = Add(bits, middle)"
            return f"{middle}  {flip}  y = MatMulInteger(shifted, b, middle, {b_zero})"
        return f'{middle}  y = MatMulInteger(a, b, "", {b_zero})'

    return Row(
        name=name,
        target=target,
        flops=2 * m * n * k,
        operands={"a": integers(m, k, dtype=dtype), "b": integers(k, n, dtype=np.int8)},
        constant=["b"],
        answer=lambda a, b: a.astype(np.float64) @ b.astype(np.float64),
        tolerance=0,
        ours=gs.matmul,
        peers=[
            *peers.only_with(
                {"avx512vnni"},
                peers.torch_eager(in_torch),
                peers.with_transposed_weights(peers.torch_eager(in_torch)),
                peers.torch_compile(in_torch, "max-autotune", autotune=True),
            ),
            peers.with_constants(with_shift, peers.jax_jit(in_jax, "int8 x int8")),
            *peers.only_with(EXACT_MIXED_SIGNS, peers.onnx_runtime(in_onnx('""'), "uint8 x int8")),
            peers.with_constants(unsigned, peers.onnx_runtime(in_onnx("middle"), "uint8 x uint8")),
        ],
    )


ROWS = [
    half("f16", 512, 2048, 2048, target=1.15, dtype=np.float16),
    half("bf16", 512, 2048, 2048, target=1.15, dtype=bfloat16),
    bf16_decode("bf16-decode", 1, 8192, 4096, target=2.0),
    bf16_decode("bf16-two-rows", 2, 8192, 4096, target=2.0),
    int8("int8", 512, 2048, 2048, target=1.0, dtype=np.uint8),
    int8("int8-signed", 512, 2048, 2048, target=1.0, dtype=np.int8),
]
