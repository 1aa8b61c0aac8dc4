"""NumPy's functions that make and join arrays. The makers come here only with `like=`."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gemmsmith.graph import coordinates, dtypes, joins, purity, views
from gemmsmith.graph.elementwise import astype, convert
from gemmsmith.graph.errors import case_refusal
from gemmsmith.graph.nodes import Node, constant
from gemmsmith.graph.numpy_functions import stands_in_for
from gemmsmith.graph.traced import FUNCTIONS, Traced, as_node

purity.trust([np.arange, np.empty, np.eye, np.full, np.identity, np.ones, np.tri, np.zeros])
purity.trust([np.linspace, np.logspace])


def _dtype(dtype: Any) -> dtypes.DType:
    return dtypes.supported(dtype, "`dtype=`")


@stands_in_for(np.arange)
def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Traced:
    given = (0, start, step) if stop is None else (start, stop, step)
    bounds = [np.asarray(x).item() for x in given]
    wanted = _dtype(np.result_type(*bounds) if dtype is None else dtype)
    if not dtypes.rank(wanted) and not all(type(x) is int for x in bounds):
        raise case_refusal("np.arange", "of floats, as integers", "Give it integers.")
    return Traced(coordinates.arange(bounds[0], bounds[1], bounds[2], wanted))


@stands_in_for(np.full)
def full(shape: Any, fill_value: Any, dtype: Any = None, **placement: Any) -> Traced:
    fill = as_node(fill_value)
    if min(sizes := views.as_shape(shape), default=0) < 0:
        raise ValueError(f"shape {sizes} has a negative size")
    return Traced(views.broadcast_to(fill if dtype is None else astype(fill, _dtype(dtype)), sizes))


@stands_in_for(np.zeros, np.empty)
def zeros(shape: Any, dtype: Any = float, order: str = "C", **placement: Any) -> Traced:
    return full(shape, np.zeros((), _dtype(dtype)))


@stands_in_for(np.ones)
def ones(shape: Any, dtype: Any = float, order: str = "C", **placement: Any) -> Traced:
    return full(shape, np.ones((), _dtype(dtype)))


@stands_in_for(np.eye)
def eye(N: int, M: Any = None, k: int = 0, dtype: Any = float, **placement: Any) -> Traced:
    return Traced(coordinates.banded(ones((N, N if M is None else M), dtype).node, k, k))


@stands_in_for(np.tri)
def tri(N: int, M: int | None = None, k: int = 0, dtype: Any = float) -> Traced:
    return tril(ones((N, N if M is None else M), dtype), k)


def _as_matrices(x: Node) -> Node:
    return x if x.ndim > 1 else views.broadcast_to(x, (x.size, x.size))


@stands_in_for(np.tril)
def tril(m: Traced, k: int = 0) -> Traced:
    return Traced(coordinates.banded(_as_matrices(m.node), None, operator.index(k)))


@stands_in_for(np.triu)
def triu(m: Traced, k: int = 0) -> Traced:
    return Traced(coordinates.banded(_as_matrices(m.node), operator.index(k), None))


@stands_in_for(np.diagonal)
def diagonal(a: Traced, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Traced:
    return a.viewed(views.diagonal, operator.index(offset), axis1, axis2)


@stands_in_for(np.diag)
def diag(v: Traced, k: int = 0) -> Traced:
    if v.ndim not in (1, 2):
        raise ValueError(f"np.diag takes a vector or a matrix, not shape {v.shape}")
    if v.ndim == 2:
        return diagonal(v, k)
    line = joins.padded(v.node, [(max(k, 0), max(-k, 0))], constant(0, v.dtype))
    return Traced(coordinates.banded(_as_matrices(line), k, k))


@stands_in_for(np.trace)
def trace(a: Traced, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return diagonal(a, offset, axis1, axis2).sum(-1, dtype)


def _of_one_dtype(arrays: Sequence[Any], dtype: Any) -> list[Node]:
    pieces = [as_node(x) for x in arrays]
    if dtype is None:
        common = reduce(dtypes.promoted, (x.dtype for x in pieces))
        return [convert(x, common) for x in pieces]
    for x in pieces:
        if not dtypes.can_store(x.dtype, _dtype(dtype)):
            raise TypeError(f"{x.dtype} values cannot be joined as {_dtype(dtype)}")
    return [astype(x, _dtype(dtype)) for x in pieces]


@stands_in_for(np.concatenate)
def concatenate(arrays: Sequence[Any], axis: int | None = 0, *, dtype: Any = None) -> Traced:
    pieces = _of_one_dtype(arrays, dtype)
    if axis is None:
        pieces = [views.reshape(x, -1) for x in pieces]
    return Traced(joins.concatenate(pieces, axis or 0))


@stands_in_for(np.stack)
def stack(arrays: Sequence[Any], axis: int = 0, *, dtype: Any = None) -> Traced:
    return Traced(joins.stack(_of_one_dtype(arrays, dtype), axis))


def _with_axes(count: int, x: Any) -> Node:
    found = as_node(x)
    return views.expand_dims(found, range(max(count - found.ndim, 0)))


@stands_in_for(np.hstack)
def hstack(tup: Sequence[Any], *, dtype: Any = None) -> Traced:
    pieces = [_with_axes(1, x) for x in tup]
    return concatenate(pieces, int(pieces[0].ndim > 1), dtype=dtype)


@stands_in_for(np.vstack)
def vstack(tup: Sequence[Any], *, dtype: Any = None) -> Traced:
    return concatenate([_with_axes(2, x) for x in tup], dtype=dtype)


@stands_in_for(np.column_stack)
def column_stack(tup: Sequence[Any]) -> Traced:
    pieces = map(as_node, tup)
    return concatenate([x if x.ndim > 1 else views.reshape(x, (x.size, 1)) for x in pieces], 1)


@stands_in_for(np.pad)
def pad(array: Traced, pad_width: Any, mode: Any = "constant", **options: Any) -> Traced:
    value = options.pop("constant_values", 0)
    if mode != "constant" or options or np.ndim(value):
        raise case_refusal("np.pad", "with anything but one number", "Use np.concatenate.")
    widths = np.broadcast_to(pad_width, (array.ndim, 2))
    if widths.dtype not in dtypes.INTEGERS or (widths < 0).any():
        raise ValueError(f"pad_width is {pad_width}, but must hold integers that are not negative")
    return Traced(joins.padded(array.node, widths.tolist(), astype(as_node(value), array.dtype)))


@stands_in_for(np.flip)
def flip(m: Traced, axis: Any = None) -> Traced:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if i in axes else 1) for i in range(m.ndim))]


@stands_in_for(np.roll)
def roll(a: Traced, shift: Any, axis: Any = None) -> Traced:
    x = views.reshape(a.node, -1) if axis is None else a.node
    for by, along in np.broadcast(shift, 0 if axis is None else axis):
        x = joins.rolled(x, operator.index(by), operator.index(along))
    return Traced(views.reshape(x, a.shape))


@stands_in_for(np.tile)
def tile(A: Traced, reps: Any) -> Traced:
    return Traced(joins.tiled(A.node, views.as_shape(reps)))


@stands_in_for(np.append)
def append(arr: Any, values: Any, axis: int | None = None) -> Traced:
    return concatenate([arr, values], axis)


FUNCTIONS[np.atleast_1d] = lambda a: a.viewed(partial(_with_axes, 1))
FUNCTIONS[np.atleast_2d] = lambda a: a.viewed(partial(_with_axes, 2))
FUNCTIONS[np.unstack] = lambda x, axis=0: tuple(np.moveaxis(x, axis, 0))
FUNCTIONS[np.identity] = lambda n, dtype=float: eye(n, dtype=dtype)
FUNCTIONS[np.empty_like] = FUNCTIONS[np.zeros_like]
