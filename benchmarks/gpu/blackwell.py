"""`algorithm="tcgen05"`. These rows need compute capability 10.0, and have never been timed."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import gemmsmith as gs
from benchmarks.gpu import products, rows
from benchmarks.gpu.rows import Function, Row, compiled, factors, layer

_times = partial(gs.matmul, algorithm="tcgen05")
_LARGE = 8192, 8192, 8192


def _linear_gelu(x: Any, w: Any, bias: Any) -> Any:
    return F.gelu(_times(x, w.T) + bias, approximate="tanh")


def _with_scales(a: Any, b: Any, down: Any, across: Any) -> Any:
    return (_times(a, b) * down * across).to(torch.bfloat16)


def _in_blocks(format: str, block: int) -> Row:
    """The peer multiplies the same values in bfloat16."""

    def quantized(a: Any, b: Any) -> list[Any]:
        return [gs.quantize(x, format, block=(1, block)) for x in (a, b.T)]

    def operands() -> list[torch.Tensor]:
        a, b = (x.dequantize().to(torch.bfloat16) for x in quantized(*factors(*_LARGE)))
        return [a, b.T]

    def ours(*given: Any) -> Function:
        a, b = quantized(*given)
        return lambda *_: _times(a, b.T, out_dtype=torch.bfloat16)

    return Row(f"tcgen05-{format}", 1.0, torch.matmul, operands, prepared=ours)


def _narrow(name: str, peer: Function, dtype: torch.dtype) -> Row:
    operands = partial(products.scaled_factors, *_LARGE, dtype)
    return Row(name, 1.0, peer, operands, ours=_with_scales, answer=products.dequantised_product)


ROWS = [
    Row("tcgen05-bf16", 1.0, torch.matmul, partial(factors, *_LARGE), ours=_times),
    Row(
        *("tcgen05-gelu", 1.1, rows.linear_gelu, partial(layer, 16384, 3072, 768)),
        compiled(rows.linear_gelu),
        ours=_linear_gelu,
    ),
    Row(
        *("tcgen05-tf32", 1.0, products.in_tf32()(torch.matmul)),
        partial(factors, *_LARGE, dtype=torch.float32),
        ours=partial(gs.matmul, algorithm="tcgen05-tf32"),
        answer=torch.matmul,
    ),
    _narrow("tcgen05-fp8", products.fp8_product, torch.float8_e4m3fn),
    _narrow("tcgen05-int8", products.int8_product, torch.int8),
    *(_in_blocks(*x) for x in [("mxfp8", 32), ("mxfp4", 32), ("nvfp4", 16)]),
]
