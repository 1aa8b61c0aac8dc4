"""Matrix products and convolutions."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import gemmsmith as gs
from gemmsmith.graph import dtypes
from gemmsmith.graph.elementwise import broadcast
from gemmsmith.graph.errors import case_refusal
from gemmsmith.interop.torch.functions.elementwise import scaled
from gemmsmith.interop.torch.functions.table import stands_for
from gemmsmith.interop.torch.promotion import applied, converted, floats, promoted


@stands_for("matmul", torch.linalg.matmul)
def matmul(input: Any, other: Any) -> Any:
    return gs.matmul(input, other)


def _check_axes(name: str, a: Any, b: Any, *counts: int) -> None:
    if (a.ndim, b.ndim) != counts:
        raise ValueError(
            f"{name} takes {counts[0]} and {counts[1]} axes, not shapes {a.shape} and {b.shape}"
        )


@stands_for("mm")
def mm(input: Any, mat2: Any) -> Any:
    _check_axes("mm", input, mat2, 2, 2)
    return matmul(input, mat2)


@stands_for("bmm")
def bmm(input: Any, mat2: Any) -> Any:
    _check_axes("bmm", input, mat2, 3, 3)
    if input.shape[0] != mat2.shape[0]:
        raise ValueError(f"bmm does not broadcast shapes {input.shape} and {mat2.shape}")
    return matmul(input, mat2)


@stands_for("mv")
def mv(input: Any, vec: Any) -> Any:
    _check_axes("mv", input, vec, 2, 1)
    return matmul(input, vec)


@stands_for("dot")
def dot(input: Any, tensor: Any) -> Any:
    _check_axes("dot", input, tensor, 1, 1)
    return matmul(input, tensor)


@stands_for("outer", "ger")
def _outer(input: Any, vec2: Any) -> Any:
    _check_axes("outer", input, vec2, 1, 1)
    return applied(np.multiply, input[:, None], vec2)


def with_bias(y: Any, bias: Any) -> Any:
    """A bias changes neither the shape nor the dtype."""
    if bias is None:
        return y
    if broadcast(y.shape, bias.shape) != y.shape:
        raise ValueError(f"shape {bias.shape} cannot be broadcast to the result's, {y.shape}")
    return converted(applied(np.add, y, bias), y.dtype)


@stands_for("addmm")
def addmm(input: Any, mat1: Any, mat2: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    return _added(input, mm(mat1, mat2), beta, alpha)


def _added(input: Any, product: Any, beta: Any, alpha: Any) -> Any:
    """With `beta=0`, no NaN of the input gets through."""
    term = scaled(converted(input, product.dtype), beta) if beta else np.zeros_like(input)
    return with_bias(scaled(product, alpha), term)


@stands_for("addmv")
def _addmv(input: Any, mat: Any, vec: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    return _added(input, mv(mat, vec), beta, alpha)


@stands_for("baddbmm")
def _baddbmm(input: Any, batch1: Any, batch2: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    return _added(input, bmm(batch1, batch2), beta, alpha)


@stands_for("addbmm")
def _addbmm(input: Any, batch1: Any, batch2: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    _check_axes("addbmm", batch1, batch2, 3, 3)
    return _added(input, np.tensordot(batch1, batch2, ((0, 2), (0, 1))), beta, alpha)


@stands_for("addr")
def _addr(input: Any, vec1: Any, vec2: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    input, vec1, vec2 = promoted(input[None], vec1, vec2)
    return _added(input[0], _outer(vec1, vec2), beta, alpha)


@stands_for(torch.linalg.multi_dot)
def _multi_dot(tensors: Any) -> Any:
    return np.linalg.multi_dot(tensors)


@stands_for(torch.linalg.vecdot)
def _vecdot(x: Any, y: Any, *, dim: int = -1) -> Any:
    return floats(applied(np.multiply, x.conj(), y), "vecdot").sum(dim)


@stands_for(F.bilinear)
def _bilinear(input1: Any, input2: Any, weight: Any, bias: Any = None) -> Any:
    if input1.shape[:-1] != input2.shape[:-1]:
        raise ValueError(f"bilinear does not broadcast shapes {input1.shape} and {input2.shape}")
    if weight.shape[1:] != (input1.shape[-1], input2.shape[-1]):
        raise ValueError(f"shape {weight.shape} does not fit {input1.shape} and {input2.shape}")
    x, w, y = promoted(input1, weight, input2)
    terms = np.einsum("...i,oij->...oj", x, w) * y[..., None, :]
    return with_bias(converted(terms.sum(-1), x.dtype), bias)


@stands_for(torch.einsum)
def einsum(*args: Any) -> Any:
    """PyTorch has already spelt any lists of numbers as an equation."""
    equation, *operands = args
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        (operands,) = operands
    operands = promoted(*operands) if len(operands) > 1 else operands  # one may give a view
    if not dtypes.rank(operands[0].dtype) and operands[0].dtype != dtypes.INT64:
        # PyTorch's dtype then depends on which steps it takes.
        way_out = "Convert them to int64 or to floats, or use np.einsum."
        raise case_refusal("torch.einsum", "of booleans or narrow integers", way_out)
    return np.einsum(equation, *operands)


@stands_for(torch.tensordot)
def _tensordot(a: Any, b: Any, dims: Any = 2) -> Any:
    """Axes of size 1 broadcast."""
    if isinstance(dims, int):
        if dims < 0:
            raise ValueError(f"tensordot cannot sum over {dims} axes")
        dims = range(-dims, 0), range(dims)
    if len(dims[0]) == len(dims[1]):
        left, right = list(a.shape), list(b.shape)
        for i, j in zip(*dims, strict=True):
            (left[i],) = (right[j],) = broadcast((left[i],), (right[j],))
        a, b = np.broadcast_to(a, left), np.broadcast_to(b, right)
    a, b = promoted(a, b)
    return np.tensordot(a, b, dims)


@stands_for("inner")
def _inner(input: Any, other: Any) -> Any:
    return np.inner(*promoted(input, other))


@stands_for(F.linear)
def linear(input: Any, weight: Any, bias: Any = None) -> Any:
    if weight.ndim > 2:
        raise ValueError(f"linear's weight has shape {weight.shape}, but takes at most two axes")
    return with_bias(matmul(input, weight.T), bias)


def by_channel(values: Any, channels: int, ndim: int) -> Any:
    """One value for each channel, shaped to broadcast over images with this many axes."""
    if values is None:
        return None
    if values.shape != (channels,):
        raise ValueError(f"shape {values.shape} does not hold a value for {channels} channels")
    return values.reshape(channels, *[1] * (ndim - 2))


def conv(
    axes: int,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    if weight.ndim != axes + 2:
        raise ValueError(f"conv{axes}d takes a weight of {axes + 2} axes, not {weight.shape}")
    stride, padding, dilation = (
        x[0] if isinstance(x, list | tuple) and len(x) == 1 else x
        for x in (stride, padding, dilation)
    )
    y = gs.conv(input, weight, stride=stride, padding=padding, dilation=dilation, groups=groups)
    return with_bias(y, by_channel(bias, weight.shape[0], weight.ndim))


for _count, _original in enumerate((torch.conv1d, torch.conv2d, torch.conv3d), 1):
    stands_for(_original)(partial(conv, _count))
