"""Reductions and selections."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import special

import gemmsmith as gs
from gemmsmith.graph import dtypes, reductions
from gemmsmith.graph.dtypes import INT32, INT64
from gemmsmith.graph.traced import Traced
from gemmsmith.interop.torch.functions.table import stands_for
from gemmsmith.interop.torch.functions.views import axes_of, axis_of
from gemmsmith.interop.torch.promotion import applied, cast, converted, floats, promoted


class Extremes(NamedTuple):
    values: Any
    indices: Any


def _axes(x: Any, dim: Any) -> tuple[int, ...] | None:
    """An empty list means every axis."""
    is_empty = isinstance(dim, list | tuple) and not dim
    return None if dim is None or is_empty else axes_of(x, dim)


def _with_an_axis(x: Any) -> Any:
    return x if x.ndim else x[None]


def _terms(x: Any, dtype: Any) -> Any:
    """What a sum or a product adds up, in the dtype of its result."""
    if dtype is None:
        return x if dtypes.rank(x.dtype) else converted(x, INT64)
    return cast(x, dtype)


def _total(
    function: Any, input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    terms = _terms(input, dtype)
    return function(terms, _axes(input, dim), terms.dtype, keepdims=keepdim)


stands_for("sum")(partial(_total, np.sum))
stands_for("prod")(partial(_total, np.prod))


@stands_for("mean")
def mean(input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return floats(cast(input, dtype), "mean").mean(_axes(input, dim), keepdims=keepdim)


@stands_for("var")
def _var(
    input: Any,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: Any = None,
) -> Any:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    ddof = int(unbiased) if correction is None else correction
    return floats(input, "var").var(_axes(input, dim), ddof=ddof, keepdims=keepdim)


@stands_for("std")
def _std(*args: Any, **kwargs: Any) -> Any:
    """The gradient of equal values is 0, where the square root's would be NaN."""
    variance = _var(*args, **kwargs)
    zero, one = (converted(x, variance.dtype) for x in (0, 1))
    return np.where(variance == 0, zero, np.sqrt(np.where(variance == 0, one, variance)))


@stands_for("logsumexp", special.logsumexp)
def _logsumexp(input: Any, dim: Any, keepdim: bool = False) -> Any:
    (x,) = promoted(input, to_float=True)
    return gs.logsumexp(x, _axes(input, dim), keepdims=keepdim)


def _truth(function: Any, input: Any, dim: Any = None, keepdim: bool = False) -> Any:
    """Here an empty list means no axis. Bytes stay bytes."""
    found = function(input, None if dim is None else axes_of(input, dim), keepdims=keepdim)
    return converted(found, input.dtype) if input.dtype == np.uint8 else found


stands_for("any")(partial(_truth, np.any))
stands_for("all")(partial(_truth, np.all))


def _extreme(function: Any, input: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return function(input, _axes(input, dim), keepdims=keepdim)


stands_for("amax")(partial(_extreme, np.max))
stands_for("amin")(partial(_extreme, np.min))


def _position(function: Any, input: Any, dim: Any = None, keepdim: bool = False) -> Any:
    axis = None if dim is None else axis_of(input, dim)
    return function(input, axis if input.ndim else None, keepdims=keepdim)


stands_for("argmax")(partial(_position, np.argmax))
stands_for("argmin")(partial(_position, np.argmin))


def _max_or_min(
    is_max: bool, input: Any, dim: Any = None, keepdim: bool = False, *, other: Any = None
) -> Any:
    if other is not None or isinstance(dim, Traced):
        return applied(np.maximum if is_max else np.minimum, input, dim if other is None else other)
    if dim is None:
        return input.max() if is_max else input.min()
    x, axis = _with_an_axis(input), axis_of(input, dim)
    found = gs.topk(x, 1, axis) if is_max else _least(x, axis)
    return Extremes(*(each if keepdim and input.ndim else each.squeeze(axis) for each in found))


def _least(x: Any, axis: int) -> Any:
    """NaN wins, which it would not in `topk`."""
    index = x.argmin(axis, keepdims=True)
    return np.take_along_axis(x, index, axis), index


stands_for("max")(partial(_max_or_min, True))
stands_for("min")(partial(_max_or_min, False))


@stands_for("topk")
def _topk(input: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    found = gs.topk(_with_an_axis(input), k, axis_of(input, dim), largest=largest)
    return Extremes(*(each if input.ndim else each.reshape(()) for each in found))


@stands_for("gather")
def _gather(input: Any, dim: int, index: Any) -> Any:
    """Nothing broadcasts, and an index does not count from the end."""
    x, indices, axis = _with_an_axis(input), _with_an_axis(index), axis_of(input, dim)
    if not index.size:
        return input.reshape(-1)[:0].reshape(index.shape).copy()
    if index.dtype not in (INT32, INT64):
        raise TypeError(f"gather's index must be int32 or int64, not {index.dtype}")
    sizes = [None if i == axis else size for i, size in enumerate(indices.shape)]
    if indices.ndim != x.ndim or any((a or 0) > b for a, b in zip(sizes, x.shape, strict=True)):
        raise ValueError(f"an index of shape {index.shape} does not fit in shape {input.shape}")
    part = x[tuple(slice(None if a == b else a) for a, b in zip(sizes, x.shape, strict=True))]
    taken = reductions.take_along_axis(part.node, indices.node, axis, wraps=False)
    return Traced(taken).reshape(index.shape)
