"""Products of codes that come with scales: FP8, and 4-bit weights."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn

import gemmsmith as gs
from benchmarks import peers
from benchmarks.data import Array, Recipe, integers, normal, scales
from benchmarks.row import Contender, Row

FP8_FORMAT = "float8_e4m3fn"
GROUP = 128
# A group's largest activation is near 3 standard deviations, so rounding to 1/127 of it leaves
# errors of 3 / 127 / sqrt(12) = 0.007 of the results. This is twice that.
INT8_ACTIVATION_ERROR = 0.014


def fp8_codes(*shape: int) -> Recipe:
    """Spread over the format's range, as quantising leaves them."""
    return lambda rng: normal(*shape, scale=100)(rng).clip(-448, 448).astype(float8_e4m3fn)


def scaled(codes: Any, block_scales: Any) -> Any:
    """Each block of `codes` times its scale, in any library's arrays."""
    (rows, columns), (down, across) = codes.shape, block_scales.shape
    blocks = codes.reshape(down, rows // down, across, columns // across)
    return (blocks * block_scales[:, None, :, None]).reshape(rows, columns)


def fp8(
    name: str,
    m: int,
    n: int,
    k: int,
    target: float,
    w_block: tuple[int, int],
    contenders: list[Contender],
) -> Row:
    """The weights are N x K. Each row of `x` is cut along K as they are. Results are float32."""
    columns, depth = w_block

    def our_operands(x: Array, x_scales: Array, w: Array, w_scales: Array) -> tuple[Any, Any]:
        return (
            gs.Quantized(x, x_scales, format=FP8_FORMAT, block=(1, depth)),
            gs.Quantized(w, w_scales, format=FP8_FORMAT, block=w_block).T,
        )

    return Row(
        name=name,
        target=target,
        flops=2 * m * n * k,
        operands={
            "x": fp8_codes(m, k),
            "x_scales": scales(m, k // depth, near=0.01),
            "w": fp8_codes(n, k),
            "w_scales": scales(n // columns, k // depth, near=0.01 * k**-0.5),
        },
        answer=lambda x, x_scales, w, w_scales: scaled(x, x_scales) @ scaled(w, w_scales).T,
        ours=gs.matmul,
        our_operands=our_operands,
        peers=contenders,
    )


def fp8_rowwise(m: int, n: int, k: int, target: float) -> Row:
    def in_torch(torch: Any, x: Any, x_scales: Any, w: Any, w_scales: Any) -> Any:
        return (x.float() @ w.float().T).mul_(x_scales).mul_(w_scales.T)

    def by_scaled_mm(torch: Any, x: Any, x_scales: Any, w: Any, w_scales: Any) -> Any:
        return torch._scaled_mm(x, w.T, x_scales, w_scales.T, out_dtype=torch.float32)

    def in_jax(dtype: Any, jax: Any, x: Any, x_scales: Any, w: Any, w_scales: Any) -> Any:
        x, w = x.astype(dtype), w.astype(dtype)
        y = jax.numpy.einsum("mk,nk->mn", x, w, preferred_element_type=np.float32)
        return y * x_scales * w_scales.T

    contenders = [
        peers.torch_eager(in_torch, "through float32"),
        peers.torch_eager(by_scaled_mm, "scaled_mm"),
        peers.torch_compile(in_torch, "through float32"),
        peers.jax_jit(partial(in_jax, np.float32), "through float32"),
        peers.jax_jit(partial(in_jax, bfloat16), "through bfloat16"),
        peers.onnx_runtime("""
            p = Cast<to = 1>(x)  q = Cast<to = 1>(w)  z = Gemm<transB = 1>(p, q)
            across = Transpose(w_scales)  r = Mul(z, x_scales)  y = Mul(r, across)
        """),
    ]
    return fp8("fp8-rowwise", m, n, k, target, (1, k), contenders)


def fp8_blocks(m: int, n: int, k: int, target: float) -> Row:
    """Codes are exact in bfloat16 but scaled ones are not, so that route scales partial sums."""

    def in_torch(torch: Any, x: Any, x_scales: Any, w: Any, w_scales: Any) -> Any:
        return scaled(x.float(), x_scales) @ scaled(w.float(), w_scales).T

    def in_jax(jax: Any, x: Any, x_scales: Any, w: Any, w_scales: Any) -> Any:
        x, w = scaled(x.astype(np.float32), x_scales), scaled(w.astype(np.float32), w_scales)
        return jax.numpy.einsum("mk,nk->mn", x, w)

    def in_jax_by_groups(jax: Any, x: Any, x_scales: Any, w: Any, w_scales: Any) -> Any:
        y = 0
        for group in range(k // GROUP):
            a, b = (t[:, group * GROUP : (group + 1) * GROUP].astype(bfloat16) for t in (x, w))
            z = jax.numpy.einsum("mk,nk->mn", a, b, preferred_element_type=np.float32)
            y += z * x_scales[:, group, None] * w_scales[:, group].repeat(GROUP)
        return y

    def in_jax_by_columns(jax: Any, x: Any, x_scales: Any, w: Any, w_scales: Any) -> Any:
        x = scaled(x.astype(np.float32), x_scales)

        def product(block: tuple[Any, Any]) -> Any:
            return jax.numpy.einsum("mk,nk->mn", x, scaled(block[0].astype(np.float32), block[1]))

        y = jax.lax.map(product, (w.reshape(8, -1, k), w_scales.reshape(8, -1, k // GROUP)))
        return y.swapaxes(0, 1).reshape(m, n)

    contenders = [
        peers.torch_eager(in_torch, "through float32"),
        peers.torch_compile(in_torch, "through float32"),
        peers.jax_jit(in_jax, "through float32"),
        peers.jax_jit(in_jax_by_columns, "column chunks"),
        peers.jax_jit(in_jax_by_groups, "through bfloat16"),
    ]
    return fp8("fp8-blocks", m, n, k, target, (GROUP, GROUP), contenders)


def matmul_nbits(n: int, k: int, accuracy_level: int) -> Contender:
    """Level 1 multiplies in float32, and level 4 quantises the activations to int8."""

    def convert(w: Array, w_scales: Array) -> dict[str, Array]:
        codes = (w.T + 8).astype(np.uint8).reshape(n, k // GROUP, GROUP)
        return {"w": codes[..., ::2] | codes[..., 1::2] << 4, "w_scales": w_scales.T}

    options = f"K = {k}, N = {n}, bits = 4, block_size = {GROUP}, {accuracy_level = }"
    node = f"y = com.microsoft.MatMulNBits<{options}>(x, w, w_scales)"
    return peers.with_constants(convert, peers.onnx_runtime(node, f"level {accuracy_level}"))


def torch_int4(dtype: Any) -> Contender:
    """PyTorch's weight-only product, with activations, scales and results in `dtype`."""

    def convert(w: Array, w_scales: Array) -> dict[str, Array]:
        torch = peers.import_torch()
        codes = torch.from_numpy(w.T + 8).int().contiguous()
        return {
            "w": torch._convert_weight_to_int4pack_for_cpu(codes, 1).numpy(),
            "scales_and_zeros": np.dstack([w_scales, np.zeros_like(w_scales)]).astype(dtype),
        }

    def product(torch: Any, x: Any, w: Any, scales_and_zeros: Any) -> Any:
        x = x.to(scales_and_zeros.dtype)
        return torch._weight_int4pack_mm_for_cpu(x, w, GROUP, scales_and_zeros)

    return peers.with_constants(convert, peers.torch_eager(product, np.dtype(dtype).name))


def int4_decode(n: int, k: int, target: float) -> Row:
    def our_operands(x: Array, w: Array, w_scales: Array) -> tuple[Array, Any]:
        return x, gs.pack(gs.Quantized(w, w_scales, format="int4", block=(GROUP, 1)))

    def dequantized(w: Array, w_scales: Array) -> dict[str, Array]:
        return {"w": scaled(w, w_scales)}

    def in_halves(w: Array, w_scales: Array) -> dict[str, Array]:
        """A byte holds a code from each half of a group, so a compiler needs no shuffles."""
        codes = (w.T + 8).astype(np.int32).reshape(n, k // GROUP, 2, GROUP // 2)
        return {"w": (codes[:, :, 0] | codes[:, :, 1] << 4).astype(np.uint8), "s": w_scales.T}

    def by_broadcasting(library: Any, x: Any, w: Any, w_scales: Any) -> Any:
        x = x.reshape(k // GROUP, 2, GROUP // 2)
        terms = ((w & 15) - 8.0) * x[:, 0] + ((w >> 4) - 8.0) * x[:, 1]
        return (terms * w_scales[..., None]).sum((1, 2))[None]

    on_floats = peers.numpy(np.matmul, "float32 ahead")
    return Row(
        name="int4-decode",
        target=target,
        flops=2 * n * k,
        operands={
            "x": normal(1, k),
            "w": integers(k, n, dtype=np.int8, bits=4),
            "w_scales": scales(k // GROUP, n, near=0.25 * k**-0.5),
        },
        constant=["w", "w_scales"],
        bytes_read=4 * k + k * n // 2 + 4 * (k // GROUP) * n,
        answer=lambda x, w, w_scales: x @ scaled(w, w_scales),
        ours=gs.matmul,
        our_operands=our_operands,
        peers=[
            peers.with_constants(dequantized, on_floats),
            peers.with_constants(dequantized, peers.with_transposed_weights(on_floats)),
            torch_int4(np.float32),
            peers.with_constants(in_halves, peers.torch_compile(by_broadcasting, "broadcast")),
            peers.with_constants(in_halves, peers.jax_jit(by_broadcasting, "broadcast")),
            matmul_nbits(n, k, accuracy_level=1),
        ],
    )


def int4_int8(n: int, k: int, target: float) -> Row:
    """Peers need not quantise the activations: anything at least as accurate may enter."""
    row = int4_decode(n, k, target)
    return replace(
        row,
        name="int4-int8",
        tolerance=INT8_ACTIVATION_ERROR,
        ours=gs.fuse(lambda x, w: gs.quantize(x, "int8", block=(1, GROUP)) @ w),
        peers=[*row.peers, torch_int4(bfloat16), matmul_nbits(n, k, accuracy_level=4)],
    )


ROWS = [
    fp8_rowwise(128, 4096, 4096, target=2.0),
    fp8_blocks(128, 4096, 4096, target=2.0),
    int4_decode(14336, 4096, target=2.0),
    int4_int8(14336, 4096, target=1.0),
]
