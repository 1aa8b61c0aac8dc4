"""PyTorch's functions and tensor methods, by name, on traced arrays."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

import gemmsmith as gs
from gemmsmith.graph import elementwise
from gemmsmith.graph.errors import refusal
from gemmsmith.graph.traced import Traced, as_node
from gemmsmith.interop.torch.promotion import activated, applied, promoted
from gemmsmith.interop.torch.tensors import numpy_dtype

NAMES = {
    "__truediv__": "div",
    "__floordiv__": "floor_divide",
    "__mod__": "remainder",
    "__and__": "bitwise_and",
    "__or__": "bitwise_or",
    "__xor__": "bitwise_xor",
    "__pos__": "positive",
    "__invert__": "invert",
    "special_erf": "erf",
    "special_expit": "sigmoid",
}
"""Other names for the same functions."""

_UFUNCS = {
    **{ufunc.__name__: ufunc for ufunc in elementwise.UFUNCS},
    "mul": np.multiply,
    "true_divide": np.divide,
    "neg": np.negative,
    "abs": np.absolute,
    "pow": np.power,
    "round": np.rint,
    "conj": np.conjugate,
    "bitwise_not": np.invert,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    **{
        f"a{x}": getattr(np, f"arc{x}")
        for x in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")
    },
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: partial(applied, ufunc) for name, ufunc in _UFUNCS.items() if name != "equal"
}


class Extremes(NamedTuple):
    values: Any
    indices: Any


def _named(*names: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        FUNCTIONS.update(dict.fromkeys(names, function))
        return function

    return register


def _scaled(x: Any, factor: Any) -> Any:
    return (
        x
        if factor == 1
        else applied(np.multiply, x, factor)
        if isinstance(x, Traced)
        else x * factor
    )


@_named("add")
def _add(x: Any, other: Any, *, alpha: Any = 1) -> Any:
    return applied(np.add, x, _scaled(other, alpha))


@_named("sub")
def _sub(x: Any, other: Any, *, alpha: Any = 1) -> Any:
    return applied(np.subtract, x, _scaled(other, alpha))


@_named("div")
def _div(x: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "trunc":
        raise refusal("a division that rounds towards zero", "Use torch.trunc on the quotient.")
    return applied(np.floor_divide if rounding_mode else np.divide, x, other)


@_named("clamp", "clip")
def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    """On a bound, the whole gradient goes to `x`."""
    x = x if min is None else _where(applied(np.less, x, min), min, x)
    return x if max is None else _where(applied(np.greater, x, max), max, x)


@_named("hardtanh")
def _hardtanh(x: Any, min_val: float = -1.0, max_val: float = 1.0) -> Any:
    """On a bound, the gradient is 0."""
    return _to(_where(x <= min_val, min_val, _where(x >= max_val, max_val, x)), x.dtype)


@_named("where")
def _where(condition: Any, x: Any, other: Any) -> Any:
    if as_node(condition).dtype != np.bool_:  # as a method, it takes `x` first
        condition, x = x, condition
    return np.where(condition, *promoted(x, other))


@_named("to", "type")
def _to(
    x: Any, dtype: Any = None, *others: Any, device: Any = None, non_blocking: bool = False
) -> Any:
    wanted = [each for each in (dtype, *others) if not isinstance(each, str | torch.device | None)]
    if not wanted:
        return x
    dtype = wanted[0].dtype if isinstance(wanted[0], Traced) else wanted[0]
    return x.astype(numpy_dtype(dtype) if isinstance(dtype, torch.dtype) else dtype, copy=False)


def _reduced(
    name: str, x: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    x = x if dtype is None else _to(x, dtype)
    x = x.astype(np.int64) if name in ("sum", "prod") and x.dtype.kind == "u" else x
    return getattr(np, name)(x, axis=_axes(dim), keepdims=keepdim)


def _axes(dim: Any) -> Any:
    return (tuple(dim) or None) if isinstance(dim, list | tuple) else dim


def _extreme(name: str, x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Traced):
        return applied(getattr(np, f"{name}imum"), x, dim)
    if dim is None:
        return _reduced(name, x)
    found = gs.topk(x, 1, dim) if name == "max" else _least(x, dim)
    return Extremes(*(each if keepdim else each.squeeze(dim) for each in found))


def _least(x: Any, dim: int) -> Any:
    """NaN wins, which it would not in `topk`."""
    index = x.argmin(dim, keepdims=True)
    return np.take_along_axis(x, index, dim), index


@_named("var")
def _var(
    x: Any, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
) -> Any:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    ddof = int(unbiased) if correction is None else correction
    return x.var(_axes(dim), ddof=ddof, keepdims=keepdim)


@_named("std")
def _std(*args: Any, **kwargs: Any) -> Any:
    """The gradient of equal values is 0, where the square root's would be NaN."""
    variance = _var(*args, **kwargs)
    return np.where(variance == 0, 0, np.sqrt(np.where(variance == 0, 1, variance)))


def _softmax_axis(x: Any, dim: int | None) -> int:
    return dim if dim is not None else 0 if x.ndim in (0, 1, 3) else 1


@_named("log_softmax")
def _log_softmax(x: Any, dim: Any = None, dtype: Any = None, _stacklevel: int = 0) -> Any:
    x, dim = _to(x, dtype), _softmax_axis(x, dim)
    shifted = x - x.max(dim, keepdims=True)
    return shifted - gs.logsumexp(shifted, dim, keepdims=True)


@_named("softmax")
def _softmax(x: Any, dim: Any = None, dtype: Any = None, _stacklevel: int = 0) -> Any:
    x, dim = _to(x, dtype), _softmax_axis(x, dim)
    powers = np.exp(x - x.max(dim, keepdims=True))
    return powers / powers.sum(dim, keepdims=True)


def _affine(x: Any, weight: Any, bias: Any) -> Any:
    scaled = x if weight is None else applied(np.multiply, x, weight)
    return Traced(
        elementwise.convert((scaled if bias is None else _add(scaled, bias)).node, x.dtype)
    )


@_named("layer_norm")
def _layer_norm(
    x: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    axes = tuple(range(-np.size(normalized_shape), 0))
    centred = x - x.mean(axes, keepdims=True)
    spread = _add(np.square(centred).mean(axes, keepdims=True), eps)
    return _affine(centred * np.reciprocal(np.sqrt(spread)), weight, bias)


@_named("batch_norm")
def _batch_norm(
    x: Any,
    mean: Any,
    variance: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if training:
        raise refusal("batch norm in training", "It updates its statistics: do it outside.")
    mean, variance, weight, bias = (_by_channel(v, x.ndim) for v in (mean, variance, weight, bias))
    return _affine(
        _affine(x, None, -mean),
        applied(np.divide, 1 if weight is None else weight, np.sqrt(_add(variance, eps))),
        bias,
    )


def _by_channel(values: Any, ndim: int) -> Any:
    return None if values is None else values.reshape(-1, *[1] * (ndim - 2))


@_named("conv1d", "conv2d", "conv3d")
def _conv(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    y = gs.conv(x, weight, stride=stride, padding=padding, dilation=dilation, groups=groups)
    return _affine(y, None, _by_channel(bias, weight.ndim))


@_named("dropout")
def _dropout(x: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if training and p:
        raise refusal("dropout in training", "Pass a mask as an argument.")
    return x


@_named("reshape", "view")
def _reshape(x: Any, *shape: Any) -> Any:
    if any(isinstance(each, torch.dtype) for each in shape):
        raise refusal("a view of a tensor's bits as another dtype")
    return x.reshape(*shape)


@_named("squeeze")
def _squeeze(x: Any, dim: Any = None) -> Any:
    axes = range(x.ndim) if dim is None else np.ravel(dim).tolist()
    return x.squeeze(tuple(axis for axis in axes if x.ndim and x.shape[axis] == 1))


@_named("flatten")
def _flatten(x: Any, start_dim: int = 0, end_dim: int = -1) -> Any:
    return x.reshape(*x.shape[:start_dim], -1, *x.shape[end_dim:][1:])


@_named("expand")
def _expand(x: Any, *sizes: Any) -> Any:
    wanted = _axes(sizes[0]) if not isinstance(sizes[0], int) else sizes
    own = (1,) * (len(wanted) - x.ndim) + x.shape
    return np.broadcast_to(
        x, [old if new == -1 else new for old, new in zip(own, wanted, strict=True)]
    )


@_named("chunk")
def _chunk(x: Any, chunks: int, dim: int = 0) -> Any:
    size = -(-x.shape[dim] // chunks)
    before = (slice(None),) * (dim % x.ndim)
    return tuple(x[*before, start : start + size] for start in range(0, x.shape[dim], size))


@_named("gather")
def _gather(x: Any, dim: int, index: Any) -> Any:
    kept = (slice(None if i == dim % x.ndim else size) for i, size in enumerate(index.shape))
    return np.take_along_axis(x[tuple(kept)], index, dim)


_CASTS = {
    "float": torch.float32,
    "double": torch.float64,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "long": torch.int64,
    "int": torch.int32,
    "bool": torch.bool,
}
MAY_DO_NOTHING = {*_CASTS, "to", "type", "type_as", "contiguous", "dropout"}
"""Unless the dtype changes, PyTorch gives the tensor itself, which `no_grad` does not detach."""

FUNCTIONS |= {
    **{name: partial(_to, dtype=dtype) for name, dtype in _CASTS.items()},
    **{
        x: partial(_reduced, x)
        for x in ("sum", "prod", "mean", "any", "all", "amax", "amin", "argmax", "argmin")
    },
    **{x: partial(_extreme, x) for x in ("max", "min")},
    **{
        x: partial(activated, x)
        for x in ("relu", "sigmoid", "silu", "hardswish", "erf", "softplus")
    },
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot"), lambda a, b: gs.matmul(a, b)),
    **dict.fromkeys(("transpose", "swapaxes"), lambda x, dim0, dim1: x.swapaxes(dim0, dim1)),
    "clone": lambda x: x.copy(),
    "contiguous": lambda x: x[...],  # it may be the tensor itself
    "softplus": lambda x: activated("softplus", x),
    "gelu": lambda x, approximate="none": gs.gelu(x, approximate),
    "leaky_relu": lambda x, negative_slope=0.01: activated("leaky_relu", x, negative_slope),
    "relu6": lambda x: _hardtanh(x, 0, 6),
    "rsqrt": lambda x: np.reciprocal(applied(np.sqrt, x)),
    "real": lambda x: x.real,
    "imag": lambda x: x.imag,
    "type_as": _to,
    "masked_fill": lambda x, mask, value: np.where(
        mask, Traced(elementwise.convert(as_node(value), x.dtype)), x
    ),
    "linear": lambda x, weight, bias=None: _affine(gs.matmul(x, weight.T), None, bias),
    "addmm": lambda c, a, b, *, beta=1, alpha=1: _add(
        _scaled(a @ b, alpha), _scaled(c, beta) if beta else 0
    ),
    "outer": lambda a, b: applied(np.multiply, a[:, None], b),
    "logsumexp": lambda x, dim, keepdim=False: gs.logsumexp(x, _axes(dim), keepdims=keepdim),
    "topk": lambda x, k, dim=-1, largest=True, sorted=True: Extremes(
        *gs.topk(x, k, dim, largest=largest)
    ),
    "cumsum": lambda x, dim, *, dtype=None: _to(
        x, np.int64 if x.dtype.kind == "u" and not dtype else dtype
    ).cumsum(dim),
    "t": lambda x: x.T,
    "permute": lambda x, *dims: x.transpose(*dims),
    "unsqueeze": lambda x, dim: np.expand_dims(x, dim),
    "size": lambda x, dim=None: torch.Size(x.shape) if dim is None else x.shape[dim],
    "dim": lambda x: x.ndim,
    "numel": lambda x: x.size,
    "zeros_like": np.zeros_like,
    "ones_like": np.ones_like,
}
