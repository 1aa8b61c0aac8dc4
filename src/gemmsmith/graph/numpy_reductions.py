"""NumPy's reducing functions, for traced arrays."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from gemmsmith.graph import dtypes, reductions, views
from gemmsmith.graph.dtypes import DType
from gemmsmith.graph.errors import AFTERWARDS, refusal
from gemmsmith.graph.numpy_functions import stands_in_for
from gemmsmith.graph.reductions import Axis
from gemmsmith.graph.traced import FUNCTIONS, Traced, as_node


def _dtype(dtype: Any) -> DType | None:
    return None if dtype is None else dtypes.supported(dtype, "`dtype=`")


def _lenient(a: Traced, axis: Axis) -> Axis:
    """A ufunc's reduction lets 0 and -1 name the axis of an array that has none."""
    return None if not a.ndim and axis in (0, -1) else axis


def _total(
    kind: str, a: Traced, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False
) -> Traced:
    return Traced(reductions.total(kind, a.node, _lenient(a, axis), keepdims, _dtype(dtype)))


def _extreme(kind: str, a: Traced, axis: Axis = None, *, keepdims: bool = False) -> Traced:
    return Traced(reductions.extreme(kind, a.node, _lenient(a, axis), keepdims))


def _truth(kind: str, a: Traced, axis: Axis = None, *, keepdims: bool = False) -> Traced:
    return Traced(reductions.truth(kind, a.node, _lenient(a, axis), keepdims))


def _along_first_axis(function: Any, array: Traced, axis: Axis = 0, **options: Any) -> Any:
    """A ufunc's `reduce` is the function of the same meaning, but for its default axis."""
    return function(array, axis, **options)


for _reduce, _kind, _ufunc in (
    (_total, "sum", np.add),
    (_total, "prod", np.multiply),
    (_extreme, "max", np.maximum),
    (_extreme, "min", np.minimum),
    (_extreme, "argmax", None),
    (_extreme, "argmin", None),
    (_truth, "any", np.logical_or),
    (_truth, "all", np.logical_and),
):
    FUNCTIONS[getattr(np, _kind)] = partial(_reduce, _kind)
    FUNCTIONS[_ufunc, "reduce"] = partial(_along_first_axis, getattr(np, _kind))
FUNCTIONS[np.amax], FUNCTIONS[np.amin] = FUNCTIONS[np.max], FUNCTIONS[np.min]


@stands_in_for(np.mean)
def mean(a: Traced, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False) -> Traced:
    return Traced(reductions.mean(a.node, axis, keepdims, _dtype(dtype)))


@stands_in_for(np.var)
def var(
    a: Traced, axis: Axis = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Traced:
    return Traced(reductions.variance(a.node, axis, keepdims, ddof, _dtype(dtype)))


@stands_in_for(np.std)
def std(
    a: Traced, axis: Axis = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Any:
    return np.sqrt(var(a, axis, dtype, ddof=ddof, keepdims=keepdims))


@stands_in_for(np.ptp)
def ptp(a: Any, axis: Axis = None, *, keepdims: bool = False) -> Any:
    return a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)


@stands_in_for(np.count_nonzero)
def count_nonzero(a: Any, axis: Axis = None, *, keepdims: bool = False) -> Any:
    return a.astype(bool).sum(axis, keepdims=keepdims)


@stands_in_for(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Axis = None, keepdims: bool = False) -> Any:
    magnitude = abs(x if np.issubdtype(x.dtype, np.inexact) else x.astype(float))
    axes = x.ndim if axis is None else np.size(axis)
    if not 1 <= axes <= min(x.ndim, 2) and (axis is not None or ord is not None):
        raise ValueError(f"np.linalg.norm cannot take {axes} of the axes of shape {x.shape}")
    of_vectors = axes == 1
    if ord is None or ord == (2 if of_vectors else "fro"):
        return np.sqrt(np.square(magnitude).sum(axis, keepdims=keepdims))
    if of_vectors and ord in (1, np.inf):
        return (np.max if ord != 1 and x.size else np.sum)(magnitude, axis, keepdims=keepdims)
    is_spectral = not of_vectors and ord in (2, -2, "nuc")
    way_out = AFTERWARDS if is_spectral else "Write it out with `abs`, `sum`, `max` or `min`."
    raise refusal(f"np.linalg.norm with ord={ord!r}", way_out)


@stands_in_for(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Traced:
    x = as_node(arr) if axis is not None else views.reshape(as_node(arr), -1)
    return Traced(reductions.take_along_axis(x, as_node(indices), axis or 0))
