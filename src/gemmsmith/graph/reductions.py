"""NumPy's and SciPy's reductions, with their dtypes, axes and answers for empty input."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from gemmsmith.graph import convolutions, distances, dtypes, states, tapes, views
from gemmsmith.graph.checks import InBounds
from gemmsmith.graph.dtypes import BOOL, FLOAT64, INT64, INTEGERS, UINT64, DType
from gemmsmith.graph.elementwise import apply, astype, convert, imag, real, where
from gemmsmith.graph.nodes import VIEWS, Node, is_symbolic, node

Axis: TypeAlias = int | Sequence[int] | None


def dtype_of_total(dtype: DType) -> DType:
    return dtype if dtypes.rank(dtype) else UINT64 if dtype.kind == "u" else INT64


def total(kind: str, x: Node, axis: Axis, keepdims: bool, dtype: DType | None = None) -> Node:
    """A "sum" or a "prod"."""
    dtype = dtype or dtype_of_total(x.dtype)
    term = x if dtype == x.dtype else astype(x, dtype)
    (state,) = _reduce(kind, convert(term, INT64) if dtype == BOOL else term, axis, keepdims)
    return convert(state, dtype)


def mean(x: Node, axis: Axis, keepdims: bool, dtype: DType | None = None) -> Node:
    term = _as_float(x, dtype)
    (summed,) = _reduce("sum", term, axis, keepdims)
    count = _count(x, axis)
    divisor = node("size", [], (), INT64, count) if is_symbolic(count) else 1.0 * count
    return convert(apply(np.divide, summed, divisor), term.dtype)


def variance(x: Node, axis: Axis, keepdims: bool, ddof: float, dtype: DType | None = None) -> Node:
    term = _as_float(x, dtype)
    if term.dtype.kind == "c":
        planes = (variance(plane(term), axis, keepdims, ddof) for plane in (real, imag))
        return apply(np.add, *planes)
    *_, squares = _reduce("moments", term, axis, keepdims)
    return convert(apply(np.divide, squares, float(max(_count(x, axis) - ddof, 0))), term.dtype)


def extreme(kind: str, x: Node, axis: Axis, keepdims: bool) -> Node:
    """A "max", a "min", an "argmax" or an "argmin"."""
    if kind.startswith("arg") and axis is not None:
        axis = operator.index(axis)  # type: ignore[arg-type]
    return _reduce(kind, x, axis, keepdims)[-1]


def truth(kind: str, x: Node, axis: Axis, keepdims: bool) -> Node:
    """An "any" or an "all"."""
    if not _count(x, axis):
        return convert(total("sum" if kind == "any" else "prod", x, axis, keepdims), BOOL)
    return extreme("max" if kind == "any" else "min", convert(x, BOOL), axis, keepdims)


def logsumexp(x: Node, axis: Axis, keepdims: bool) -> Node:
    term = _as_float(x)
    peak, summed = _reduce("logsumexp", term, axis, keepdims)
    return convert(apply(np.add, convert(peak, FLOAT64), apply(np.log, summed)), term.dtype)


def topk(x: Node, k: int, axis: int, largest: bool) -> list[Node]:
    axis, k = normalize_axis_index(axis, x.ndim), operator.index(k)
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"k is {k}, but axis {axis} of shape {x.shape} has {x.shape[axis]} values")
    if k == 0:
        return [_filled(0, dtype, x, [axis], 0) for dtype in (x.dtype, INT64)]
    kind = "largest" if largest else "smallest"
    if x.op == "reshape" and x.shape[axis] == x.size and k < x.args[0].shape[-1]:
        best = _topk_of_all(kind, x.args[0], k)
        return [
            views.reshape(field, [k if i == axis else 1 for i in range(x.ndim)]) for field in best
        ]
    return states.reduce(kind, x, axis, k)


def _topk_of_all(kind: str, x: Node, k: int) -> list[Node]:
    """The best of each row's best, so that the flattened array need not exist."""
    values, columns = (views.reshape(field, -1) for field in states.reduce(kind, x, x.ndim - 1, k))
    best, places = states.reduce(kind, values, 0, k)
    row_starts = apply(np.multiply, apply(np.floor_divide, places, k), x.shape[-1])
    return [best, apply(np.add, row_starts, states.take(columns, places, 0))]


def take_along_axis(x: Node, indices: Node, axis: int, wraps: bool = True) -> Node:
    """With `wraps`, a negative index counts from the end. Otherwise it is out of bounds."""
    axis = normalize_axis_index(axis, x.ndim)
    if indices.dtype not in INTEGERS:
        raise IndexError(f"indices must be integers, not {indices.dtype}")
    if indices.ndim != x.ndim:
        raise ValueError(f"indices of shape {indices.shape} do not have the axes of {x.shape}")
    length = tapes.index(x.shape[axis])
    shape = states.shape_for_take(x, indices, axis, indices.shape[axis])
    if not math.prod(shape):
        return views.filled(0, shape, x.dtype, x)
    if not length:
        raise IndexError(f"cannot take from the empty axis {axis} of shape {x.shape}")
    if _is_index_below(indices, length):
        return states.take(x, indices, axis)
    bounds = InBounds(length, wraps)
    checked = convert(node("checked", [indices], indices.shape, indices.dtype, bounds), INT64)
    forwards = where(apply(np.less, checked, 0), apply(np.add, checked, length), checked)
    taken = states.take(x, forwards, axis)
    # With one column there is nothing to choose, but the indices must still be checked.
    return where(apply(np.equal, forwards, 0), taken, taken) if length == 1 else taken


def _is_index_below(indices: Node, length: int) -> bool:
    """Whether these are positions that a reduction found along an axis no longer than this."""
    while indices.op in VIEWS:
        indices = indices.args[0]
    if indices.op != "reduce" or indices.dtype != INT64 or indices.detail.field != 1:
        return False
    return bool(indices.args[0].shape[indices.detail.axis] <= length)


def _reduce(kind: str, x: Node, axis: Axis, keepdims: bool) -> list[Node]:
    """The state over several axes: the last is reduced, and the others are merged in turn."""
    axes = _axes(x, axis)
    if not _count(x, axis):
        if (values := states.REDUCTIONS[kind].of_nothing) is None:
            raise ValueError(f"cannot take the {kind} over an empty axis of shape {x.shape}")
        fields = zip(values, states.field_dtypes(kind, x.dtype), strict=True)
        state = [_filled(value, dtype, x, axes, 1) for value, dtype in fields]
    elif kind == "sum" and len(axes) == 1 and (between := distances.summed(x, axes[0])):
        state = [between]
    elif _is_needless_reshape(x, axis):
        whole = _reduce(kind, x.args[0], None, keepdims=False)
        state = [views.reshape(field, (1,) * x.ndim) for field in whole]
    elif x.ndim > 3 and {*range(2, x.ndim)} <= {*axes} and convolutions.is_feature_map(x):
        pixels = views.reshape(x, (*x.shape[:2], -1))  # as the convolution's kernel has them
        whole = _reduce(kind, pixels, [axis for axis in axes if axis <= 2], keepdims=True)
        state = [views.expand_dims(field, range(3, x.ndim)) for field in whole]
    elif not axes:
        lone = states.reduce(kind, views.expand_dims(x, -1), x.ndim)
        state = [views.squeeze(field, -1) for field in lone]
    else:
        *outer, last = [axis for axis in axes if x.shape[axis] > 1] or axes[-1:]
        state = states.reduce(kind, x, last)
        for merged in reversed(outer):
            state = states.merge(kind, state, merged, spacing=math.prod(x.shape[merged + 1 :]))
    return state if keepdims else [views.squeeze(field, axes) for field in state]


def _is_needless_reshape(x: Node, axis: Axis) -> bool:
    """Whether this reshape is reduced whole, so its source will do. A feature map keeps its own."""
    is_whole = x.op == "reshape" and _count(x, axis) == x.size
    return is_whole and not (x.ndim == 3 and convolutions.is_feature_map(x.args[0]))


def _axes(x: Node, axis: Axis) -> list[int]:
    return list(range(x.ndim)) if axis is None else sorted(normalize_axis_tuple(axis, x.ndim))


def _count(x: Node, axis: Axis) -> int:
    return math.prod(x.shape[i] for i in _axes(x, axis))


def _filled(value: float, dtype: DType, like: Node, axes: Sequence[int], size: int) -> Node:
    shape = [size if axis in axes else length for axis, length in enumerate(like.shape)]
    return views.filled(value, shape, dtype, like)


def _as_float(x: Node, dtype: DType | None = None) -> Node:
    if dtype is not None and not dtypes.rank(dtype):
        raise TypeError(f"`dtype=` must be a float type here, not {dtype}")
    wanted = dtype or (x.dtype if dtypes.rank(x.dtype) else FLOAT64)
    return x if wanted == x.dtype else astype(x, wanted)
