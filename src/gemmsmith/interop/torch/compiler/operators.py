"""The ATen operators that the back end fuses, each with what stands in for it on traced arrays."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch

from gemmsmith.graph import dtypes
from gemmsmith.interop.torch import quantized  # noqa: F401  (registers its operators)
from gemmsmith.interop.torch.functions import ATEN, layers, products, views
from gemmsmith.interop.torch.linear import trace_linear
from gemmsmith.interop.torch.promotion import cast, converted

aten = torch.ops.aten
Table = dict[Any, Callable[..., Any]]

QUANTIZED_LINEAR = torch.ops.gemmsmith.quantized_linear.default


def _convolution(
    x: Any,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    is_transposed: bool,
    output_padding: Any,
    groups: int,
) -> Any:
    if is_transposed:
        raise TypeError("a transposed convolution is not fused")
    return products.conv(weight.ndim - 2, x, weight, bias, stride, padding, dilation, groups)


def _to_copy(x: Any, *, dtype: Any = None, layout: Any = None, device: Any = None) -> Any:
    """Only dense tensors on the CPU come here, or leave."""
    return cast(x, dtype)


def _layer_norm(x: Any, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    y, *statistics = layers.layer_norm_with_statistics(x, shape, weight, bias, eps)
    is_mixed = any(each is not None and each.dtype != x.dtype for each in (weight, bias))
    return y, *(converted(each, dtypes.FLOAT32 if is_mixed else x.dtype) for each in statistics)


def _batch_norm(
    x: Any, weight: Any, bias: Any, mean: Any, variance: Any, momentum: float, eps: float
) -> Any:
    """Outside training, the other two results are empty."""
    return (
        layers.batch_norm(x, mean, variance, weight, bias, False, momentum, eps),
        mean[:0],
        mean[:0],
    )


PRODUCTS: Table = {
    aten.mm.default: products.mm,
    aten.bmm.default: products.bmm,
    aten.mv.default: products.mv,
    aten.dot.default: products.dot,
    aten.addmm.default: products.addmm,
    trace_linear: trace_linear,  # what `batches` makes of the above
    aten.convolution.default: _convolution,
    QUANTIZED_LINEAR: lambda x, packed, bias, outputs: trace_linear(x, packed, bias),
}

FOLLOWERS: Table = {
    **ATEN,
    aten.clone.default: lambda x, memory_format=None: x,  # a region's results get their own strides
    aten._to_copy.default: _to_copy,
    aten._softmax.default: lambda x, dim, half_to_float: layers.softmax(x, dim),
    aten.native_layer_norm.default: _layer_norm,
    aten._native_batch_norm_legit_no_training.default: _batch_norm,
    operator.getitem: operator.getitem,
}
"""Operators that join the product whose result they read."""

OPERAND_VIEWS: Table = {aten.t.default: views.t}
"""Views that cost nothing inside a region, and a call of their own outside."""

OPERATORS = PRODUCTS | FOLLOWERS | OPERAND_VIEWS
