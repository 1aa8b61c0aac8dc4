"""NumPy's functions of indices, for traced arrays."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gemmsmith.graph import dtypes, indexing, reductions, views
from gemmsmith.graph.dtypes import BOOL, FLOAT64, INT64, INTEGERS
from gemmsmith.graph.elementwise import apply, clip, convert
from gemmsmith.graph.errors import case_refusal
from gemmsmith.graph.nodes import Node, constant
from gemmsmith.graph.numpy_functions import stands_in_for
from gemmsmith.graph.traced import FUNCTIONS, Traced, as_key, as_node, as_term, overwrite

_LONGEST_ROW = 512
"""A row is sorted as its own top k, whose work for each value grows with k."""


@stands_in_for(np.take)
def take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Traced:
    x, index = as_node(a), as_node(indices)
    x = views.reshape(x, -1) if axis is None or not x.ndim else x
    length = x.shape[normalize_axis_index(axis or 0, x.ndim)]
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"mode is {mode!r}; choose 'raise', 'wrap' or 'clip'")
    if mode == "raise" or index.dtype not in INTEGERS or not length:
        index = indexing.checked(index, length, wraps=True)
    elif mode == "wrap":
        index = apply(np.remainder, convert(index, INT64), length)
    else:
        index = clip(convert(index, INT64), 0, length - 1)
    return Traced(indexing.take(x, index, axis or 0))


def _at(ufunc: Any, a: Any, indices: Any, b: Any) -> None:
    """Terms to subtract are negated in the array's dtype, since they might wrap in their own."""
    x = as_node(a)
    values = as_term(b)
    if isinstance(values, Node) and not dtypes.can_store(values.dtype, x.dtype):
        way_out = "Convert them with `.astype` first."
        raise case_refusal("np.add.at", f"of {values.dtype} values into {x.dtype}", way_out)
    terms = convert(values, x.dtype)
    terms = apply(np.negative, terms) if ufunc is np.subtract else terms
    overwrite(a, indexing.updated(x, as_key(indices), terms, indexing.added))


FUNCTIONS.update({(ufunc, "at"): partial(_at, ufunc) for ufunc in (np.add, np.subtract)})


@stands_in_for(np.bincount)
def bincount(x: Any, weights: Any = None, minlength: int = 0) -> Traced:
    """A key that would make the result longer than `minlength` is out of bounds."""
    keys, bins = as_node(x), operator.index(minlength)
    if bins <= 0:
        way_out = "Give the number of bins as `minlength`, since no shape can depend on values."
        raise case_refusal("np.bincount", "without `minlength`", way_out)
    if keys.ndim != 1 or (weights is not None and np.shape(weights) != keys.shape):
        raise ValueError(f"bincount takes a vector, and weights of its shape, not {keys.shape}")
    keys = indexing.checked(convert(keys, INT64) if keys.dtype == BOOL else keys, bins, wraps=False)
    if weights is None:
        return Traced(indexing.counts(keys, bins))
    zeros = views.broadcast_to(constant(0, FLOAT64), (bins,))
    return Traced(indexing.added(zeros, keys, as_node(weights), 0))


def in_sorted_order(a: Traced, axis: int | None, descending: bool = False) -> list[Traced]:
    """The values and their places. It is always stable."""
    keys = views.reshape(a.node, -1) if axis is None else a.node
    axis = normalize_axis_index(axis or 0, keys.ndim)
    if keys.ndim == 1 and not dtypes.rank(keys.dtype):
        order = indexing.argsort(apply(np.invert, keys) if descending else keys)
        return [Traced(indexing.take(keys, order, 0)), Traced(order)]
    if (length := keys.shape[axis]) > _LONGEST_ROW:
        case = f"of over {_LONGEST_ROW} values, unless they are a vector of integers"
        raise case_refusal(
            "np.sort", case, "Use gs.topk for the best few, or do this step outside."
        )
    return list(map(Traced, reductions.topk(keys, length, axis, descending)))


@stands_in_for(np.argsort)
def argsort(a: Traced, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Traced:
    return in_sorted_order(a, axis)[1]


@stands_in_for(np.sort)
def sort(a: Traced, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Traced:
    return in_sorted_order(a, axis)[0]
