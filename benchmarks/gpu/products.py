"""Groups, narrow and wide types, and convolution. Shapes are M x N x K."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import gemmsmith as gs
from benchmarks.gpu.rows import Function, Row, compiled, factors, normal

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
_EXPERTS, _GROUP = 128, 128


def _scales(*shape: int) -> torch.Tensor:
    return (0.5 + torch.rand(shape, device="cuda")) / 8


def _experts(rows: int, n: int = 1536, k: int = 2048) -> list[torch.Tensor]:
    """The groups' shares of the rows are log-normal."""
    shares = np.random.default_rng(0).lognormal(size=_EXPERTS)
    sizes = np.random.default_rng(1).multinomial(rows, shares / shares.sum())
    ends = torch.tensor(sizes.cumsum(), dtype=torch.int32, device="cuda")
    return [normal(rows, k), normal(_EXPERTS, n, k, scale=k**-0.5).mT, ends]


def _each_expert(x: Any, w: Any, ends: Any) -> Any:
    parts = x.tensor_split(ends[:-1].long().tolist())
    return torch.cat([part @ own for part, own in zip(parts, w, strict=True)])


def _experts_row(name: str, rows: int) -> Row:
    return Row(
        *(name, 1.1, lambda x, w, ends: torch._grouped_mm(x, w, ends), partial(_experts, rows)),
        ours=lambda x, w, ends: gs.grouped_matmul(x, w, ends=ends),
        answer=_each_expert,
    )


def _list() -> list[torch.Tensor]:
    """24 pairs of factors, with every size from 256 to 2048."""
    sizes = 64 * np.random.default_rng(0).integers(4, 33, (24, 3))
    return [x for shape in sizes.tolist() for x in factors(*shape)]


def _each_pair(*operands: Any) -> Any:
    return tuple(map(torch.matmul, operands[::2], operands[1::2]))


def _our_list(*_: Any) -> Function:
    return lambda *operands: tuple(gs.grouped_matmul(operands[::2], operands[1::2]))


def _fp8_experts() -> list[torch.Tensor]:
    x, w, ends = _experts(65536)
    return [x.to(FP8), (32 * w).to(FP8), _scales(len(x)), _scales(len(w), w.shape[2]), ends]


def _our_fp8_experts(x: Any, w: Any, down: Any, across: Any, ends: Any) -> Any:
    a = gs.Quantized(x, down[:, None], format="float8_e4m3fn", block=(1, None))
    b = gs.Quantized(w, across[:, None], format="float8_e4m3fn", block=(None, 1))
    return gs.grouped_matmul(a, b, ends=ends, out_dtype=BF16)


def scaled_factors(
    m: int, n: int, k: int, dtype: torch.dtype, block: int = 0
) -> list[torch.Tensor]:
    """Block scales lie as cuBLASLt wants them."""
    a, b = ((24 * normal(rows, k)).clamp(-127, 127).to(dtype) for rows in (m, n))
    if block:
        return [a, b.T, _scales(k // block, m).T, _scales(n // block, k // block).T]
    return [a, b.T, _scales(m, 1), _scales(1, n)]


def dequantised_product(a: Any, b: Any, down: Any, across: Any) -> Any:
    def spread(scales: Any, like: Any) -> Any:
        for axis in (0, 1):
            scales = scales.repeat_interleave(like.shape[axis] // scales.shape[axis], axis)
        return like * scales

    return spread(down, a) @ spread(across, b)


def _scaled_row(name: str, target: float, function: Function, *shape: Any, **peers: Any) -> Row:
    def ours(a: Any, b: Any, down: Any, across: Any) -> Any:
        format = "int8" if a.dtype == torch.int8 else "float8_e4m3fn"
        blocks = [
            (x.shape[0] // y.shape[0], x.shape[1] // y.shape[1])
            for x, y in [(a, down), (b, across)]
        ]
        left = gs.Quantized(a, down, format=format, block=blocks[0])
        return gs.matmul(
            left, gs.Quantized(b, across, format=format, block=blocks[1]), out_dtype=BF16
        )

    operands = partial(scaled_factors, *shape)
    return Row(name, target, function, operands, peers, ours=ours, answer=dequantised_product)


def fp8_product(a: Any, b: Any, down: Any, across: Any) -> Any:
    return torch._scaled_mm(a, b, down, across, out_dtype=BF16)


def int8_product(a: Any, b: Any, down: Any, across: Any) -> Any:
    return (torch._int_mm(a, b) * down * across).to(BF16)


def _int4_layer(rows: int, n: int = 28672, k: int = 8192) -> list[torch.Tensor]:
    """The input, the weight rounded to bfloat16, its codes and its scales."""
    codes = torch.randint(-8, 8, (n, k), dtype=torch.int8, device="cuda")
    scales = (torch.randint(16, 32, (k // _GROUP, n), device="cuda") / 8192).to(BF16)
    return [normal(rows, k), codes * scales.T.repeat_interleave(_GROUP, 1), codes, scales]


def _our_int4(x: Any, w: Any, codes: Any, scales: Any) -> Function:
    weight = gs.Quantized(codes.cpu().T, scales.cpu(), format="int4", block=(_GROUP, 1)).to("cuda")
    return lambda x, *_: gs.matmul(x, weight)


def _pytorchs_int4(x: Any, w: Any, codes: Any, scales: Any) -> Function:
    unsigned = (codes + 8).to(torch.uint8)
    packed = torch._convert_weight_to_int4pack(unsigned[:, ::2] << 4 | unsigned[:, 1::2], 8)
    both = torch.stack([scales, torch.zeros_like(scales)], -1)
    return lambda x, *_: torch._weight_int4pack_mm(x, packed, _GROUP, both)


def _int4_row(name: str, target: float, rows: int) -> Row:
    operands, peers = partial(_int4_layer, rows), {"PyTorch's int4": _pytorchs_int4}
    return Row(name, target, lambda x, w, *_: x @ w.T, operands, peers, prepared=_our_int4)


@contextmanager
def in_tf32() -> Iterator[None]:
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def _complex_factors(size: int) -> list[torch.Tensor]:
    a, b = torch.randn(2, size, size, dtype=torch.complex64, device="cuda")
    return [a, b.T]


def _convolution(x: Any, w: Any, bias: Any) -> Any:
    return F.relu(F.conv2d(x, w, bias, padding=1))


def _feature_maps(channels: int = 256) -> list[torch.Tensor]:
    torch.backends.cudnn.benchmark = True
    half = partial(normal, dtype=torch.float16)
    x, w = half(64, 56, 56, channels), half(channels, 3, 3, channels, scale=(9 * channels) ** -0.5)
    return [x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), half(channels)]


def _channels_first() -> list[torch.Tensor]:
    return [x.contiguous() for x in _feature_maps()]


def _by_cudnn(*_: Any) -> Function:
    return lambda x, w, bias: torch.cudnn_convolution_relu(x, w, bias, (1, 1), (1, 1), (1, 1), 1)


_SQUARE = partial(factors, 4096, 4096, 4096, dtype=torch.float32)

GROUPS = {
    "groups": [
        _experts_row("experts", 65536),
        _experts_row("experts-decode", 1024),
        Row(
            *("experts-fp8", 1.2, partial(torch._scaled_grouped_mm, out_dtype=BF16), _fp8_experts),
            ours=_our_fp8_experts,
            answer=lambda x, w, a, b, ends: _each_expert(x * a[:, None], w * b[:, None], ends),
        ),
        Row("list", 1.0, _each_pair, _list, prepared=_our_list, is_graphed=True),
    ],
    "narrow": [
        _scaled_row("fp8-rowwise", 1.0, fp8_product, 4096, 8192, 8192, FP8),
        _scaled_row("fp8-blocks", 1.0, fp8_product, 4096, 7168, 8192, FP8, 128),
        _scaled_row(
            *("int8-scaled", 1.2, int8_product, 4096, 8192, 4096, torch.int8),
            **compiled(int8_product),
        ),
        _int4_row("int4-1-row", 1.1, 1),
        _int4_row("int4-32-rows", 2.2, 32),
    ],
    "wide": [
        Row(
            *("tf32", 1.0, in_tf32()(torch.matmul), _SQUARE),
            ours=lambda a, b: gs.matmul(a, b, algorithm="tf32"),
            answer=torch.matmul,
        ),
        Row("f32", 1.5, torch.matmul, _SQUARE),
        Row("c64", 1.5, torch.matmul, partial(_complex_factors, 2048)),
    ],
    "conv": [
        Row(name, 1.0, _convolution, operands, {"cuDNN": _by_cudnn, **compiled(_convolution)})
        for name, operands in [
            ("conv-3x3", _feature_maps),
            ("conv-3x3-first", _channels_first),
            ("conv-3x3-96", partial(_feature_maps, 96)),
        ]
    ],
}
