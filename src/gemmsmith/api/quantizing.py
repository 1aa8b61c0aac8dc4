"""`quantize` and its inverse, which are small fused functions."""

from __future__ import annotations

from typing import Any

import numpy as np

from gemmsmith.api.fused import named
from gemmsmith.graph import elementwise
from gemmsmith.graph.dtypes import FLOAT32, FLOAT64, DType
from gemmsmith.graph.traced import Traced, is_composite
from gemmsmith.operands import dynamo, wrapping
from gemmsmith.operands.base import OPERATIONS
from gemmsmith.operands.quantized import Quantized
from gemmsmith.operands.schemes import Block, Blocks, quantized_parts, scheme_named


@dynamo.eager
def quantize(x: Any, format: str, *, block: Block) -> Quantized:
    """`x` as codes of a format, with a scale for each block of its last two axes.

    `block` is the shape that shares one scale, with None for a whole axis. The formats are "int8",
    "uint8", "int4", "uint4", "float8_e4m3fn", "float8_e5m2", "mxfp8", "mxfp4" and "nvfp4".
    """
    block = scheme_named(format).checked(block)
    x = wrapping.real_array(x._joined() if is_composite(x) else x, "`x`")
    if x.ndim < 2:
        raise ValueError(f"`x` has shape {x.shape}, but quantising needs at least two axes")
    if type(x) is np.ndarray and min(x.shape[-2:]) > 1 and abs(x.strides[-2]) < abs(x.strides[-1]):
        return quantize(x.mT, format, block=block[::-1]).mT  # in the order of its memory
    return _quantize(x, format, block)  # type: ignore[no-any-return]


def _trace_quantize(x: Traced, format: str, block: Block) -> Quantized:
    scheme, blocks = scheme_named(format), Blocks(x.shape, block)
    parts = quantized_parts(scheme, Traced(elementwise.convert(x.node, FLOAT32)), blocks)
    return Quantized._of(format, blocks, None, parts)


def _trace_dequantize(x: Quantized, dtype: DType) -> Traced:
    """The cast makes it an ordinary float array, whose dtype counts in a product."""
    wide = FLOAT64 if dtype == FLOAT64 else FLOAT32
    return Traced(elementwise.astype(elementwise.combine("cast", [x._node(wide)], wide), dtype))


_quantize = named("quantize", _trace_quantize)
OPERATIONS["dequantize"] = named("dequantize", _trace_dequantize)
