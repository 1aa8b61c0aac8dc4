"""NumPy's functions that are short formulas of its others, for traced arrays."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from gemmsmith.graph import views
from gemmsmith.graph.elementwise import broadcast
from gemmsmith.graph.errors import case_refusal
from gemmsmith.graph.numpy_functions import stands_in_for
from gemmsmith.graph.operations import UFUNCS
from gemmsmith.graph.traced import FUNCTIONS, Traced, as_node


def _traced(x: Any) -> Any:
    return x if type(x) is Traced else Traced(as_node(x))


def _outer(ufunc: Any, a: Any, b: Any) -> Any:
    return ufunc(_traced(a)[(..., *[None] * np.ndim(b))], _traced(b))


FUNCTIONS.update({(x, "outer"): partial(_outer, x) for x in UFUNCS if x is not np.multiply})


@stands_in_for(np.kron)
def kron(a: Any, b: Any) -> Any:
    ndim = max(np.ndim(a), np.ndim(b))
    left, right = (_traced(x)[(None,) * (ndim - np.ndim(x))] for x in (a, b))
    shape = tuple(map(operator.mul, left.shape, right.shape))
    left = np.expand_dims(left, tuple(range(1, 2 * ndim, 2)))
    return (left * np.expand_dims(right, tuple(range(0, 2 * ndim, 2)))).reshape(shape)


@stands_in_for(np.linalg.matrix_power)
def matrix_power(a: Any, n: int) -> Any:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(f"matrix_power takes square matrices, not shape {a.shape}")
    if (n := operator.index(n)) < 0:
        raise case_refusal("matrix_power", "with a negative power, which is an inverse")
    if not n:  # `a` gets a gradient of zero
        return np.where(False, a, np.eye(a.shape[-1], dtype=a.dtype, like=a))
    if n == 1:
        return a.copy()
    half = matrix_power(a, n // 2)
    return half @ half @ a if n % 2 else half @ half


@stands_in_for(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    x, axis = _traced(a), normalize_axis_index(axis, np.ndim(a))
    if n < 0:
        raise ValueError(f"the order of a difference is {n}, but must not be negative")
    edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    pieces = [_traced(y) for y in (prepend, x, append) if y is not None]
    if n and len(pieces) > 1:
        x = np.concatenate([y if y.ndim else np.broadcast_to(y, edge) for y in pieces], axis)
    for _ in range(n):
        later, earlier = (x.viewed(views.part, axis, at) for at in (slice(1, None), slice(-1)))
        x = later != earlier if x.dtype == np.bool_ else later - earlier
    return x


@stands_in_for(np.array_split)
def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    cuts = indices_or_sections
    if not isinstance(cuts, Sequence | np.ndarray):
        if (count := operator.index(cuts)) < 1:
            raise ValueError(f"an axis cannot be split into {count} parts")
        size, longer = divmod(ary.shape[normalize_axis_index(axis, ary.ndim)], count)
        cuts = list(accumulate(size + (i < longer) for i in range(count - 1)))
    return np.split(ary, cuts, axis)


@stands_in_for(np.broadcast_arrays)
def broadcast_arrays(*args: Any) -> tuple[Any, ...]:
    shape = broadcast(*map(np.shape, args))
    return tuple(np.broadcast_to(_traced(x), shape) for x in args)


@stands_in_for(np.meshgrid)
def meshgrid(*xi: Any, sparse: bool = False, indexing: str = "xy") -> tuple[Any, ...]:
    if indexing not in ("xy", "ij"):
        raise ValueError(f"indexing is {indexing!r}; choose 'xy' or 'ij'")
    axes = [*range(len(xi))]
    axes[:2] = axes[:2][:: -1 if indexing == "xy" else 1]
    lines = [
        _traced(x).reshape([np.size(x) if i == axis else 1 for i in range(len(xi))])
        for x, axis in zip(xi, axes, strict=True)
    ]
    return tuple(x.copy() for x in (lines if sparse else broadcast_arrays(*lines)))


@stands_in_for(np.linalg.vector_norm)
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    kept = [size for i, size in enumerate(x.shape) if i not in axes]
    last = np.moveaxis(x, axes, range(len(kept), x.ndim))
    norms = np.linalg.norm(last.reshape([*kept, math.prod(last.shape[len(kept) :])]), ord, -1)
    return np.expand_dims(norms, tuple(axes)) if keepdims else norms


def _vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    left, right = (np.moveaxis(_traced(x), axis, -1) for x in (x1, x2))
    if left.shape[-1] != right.shape[-1]:
        raise ValueError(f"axis {axis} of shapes {np.shape(x1)} and {np.shape(x2)} does not match")
    return np.einsum("...i,...i->...", left.conj(), right)


FUNCTIONS.update(
    {
        np.hsplit: lambda ary, cuts: np.split(ary, cuts, int(ary.ndim > 1)),
        np.vsplit: lambda ary, cuts: np.split(ary, cuts, 0),
        np.linalg.trace: lambda x, offset=0, dtype=None: np.trace(x, offset, -2, -1, dtype),
        np.linalg.diagonal: lambda x, offset=0: np.diagonal(x, offset, -2, -1),
        np.linalg.matrix_transpose: lambda x: x.mT,
        np.linalg.outer: np.outer,
        np.linalg.vecdot: _vecdot,
        (np.vecdot, "__call__"): _vecdot,
    }
)
if hasattr(np, "matvec"):  # from NumPy 2.2
    FUNCTIONS[np.matvec, "__call__"] = lambda a, v: (a @ v[..., None])[..., 0]
    FUNCTIONS[np.vecmat, "__call__"] = lambda v, a: (v.conj()[..., None, :] @ a)[..., 0, :]
