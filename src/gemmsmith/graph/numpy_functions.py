"""The NumPy functions, other than ufuncs, that take traced arrays."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gemmsmith.graph import dtypes, elementwise, views
from gemmsmith.graph.errors import case_refusal
from gemmsmith.graph.nodes import constant
from gemmsmith.graph.traced import FUNCTIONS, Traced, as_node, as_term

Function = TypeVar("Function", bound=Callable[..., Any])


def stands_in_for(*originals: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        FUNCTIONS.update(dict.fromkeys(originals, function))
        return function

    return register


FUNCTIONS.update(
    {
        np.shape: lambda a: a.shape,
        np.ndim: lambda a: a.ndim,
        np.size: lambda a, axis=None: a.size if axis is None else a.shape[axis],
        np.result_type: lambda *xs: np.result_type(*(getattr(x, "dtype", x) for x in xs)),
        np.real: lambda val: val.real,
        np.imag: lambda val: val.imag,
        np.angle: lambda z: np.arctan2(z.imag if z.dtype.kind == "c" else 0, z.real),
        np.iscomplexobj: lambda x: x.dtype.kind == "c",
        np.copy: lambda a: Traced(a.node),
        np.astype: Traced.astype,
        np.transpose: lambda a, axes=None: a.viewed(views.transpose, axes),
        np.matrix_transpose: lambda x: x.mT,
        np.swapaxes: lambda a, axis1, axis2: a.viewed(views.swapaxes, axis1, axis2),
        np.moveaxis: lambda a, source, destination: a.viewed(views.moveaxis, source, destination),
        np.expand_dims: lambda a, axis: a.viewed(views.expand_dims, axis),
        np.squeeze: lambda a, axis=None: a.viewed(views.squeeze, axis),
        np.broadcast_to: lambda array, shape: array.viewed(views.broadcast_to, shape),
        np.reshape: lambda a, shape: a.viewed(views.reshape, shape),
        np.ravel: lambda a: a.viewed(views.reshape, -1),
        np.zeros_like: lambda a, dtype=None: np.full_like(a, 0, dtype),
        np.ones_like: lambda a, dtype=None: np.full_like(a, 1, dtype),
        np.isposinf: lambda x: x == np.inf,
        np.isneginf: lambda x: x == -np.inf,
        np.linalg.matmul: np.matmul,
    }
)


@stands_in_for(np.where)
def where(condition: Any, x: Any, y: Any) -> Traced:
    return Traced(elementwise.where(as_term(condition), as_term(x), as_term(y)))


@stands_in_for(np.clip)
def clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Traced:
    bounds = (min if a_min is None else a_min, max if a_max is None else a_max)
    low, high = (None if bound is None else as_term(bound) for bound in bounds)
    return Traced(elementwise.clip(as_node(a), low, high))


@stands_in_for(np.round, np.around)
def round_(a: Any, decimals: int = 0) -> Any:
    if a.dtype == dtypes.BOOL and decimals:
        raise TypeError(f"booleans cannot be rounded to {decimals} decimals")
    if a.dtype in dtypes.INTEGERS:
        return a.copy() if decimals >= 0 else round_(a.astype(float), decimals).astype(a.dtype)
    scale = 10.0 ** abs(decimals)
    if decimals == 0:
        return np.rint(a)
    return np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale


@stands_in_for(np.nan_to_num)
def nan_to_num(
    x: Any, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Any:
    if x.dtype.kind == "c":
        raise elementwise.complex_refusal("np.nan_to_num")
    if not issubclass(x.dtype.type, np.floating):  # NumPy leaves ml_dtypes' floats alone too
        return x.copy()
    largest = float(np.finfo(x.dtype).max)
    finite = np.where(x == np.inf, largest if posinf is None else posinf, x)
    finite = np.where(x == -np.inf, -largest if neginf is None else neginf, finite)
    return Traced(elementwise.convert(as_node(np.where(np.isnan(x), nan, finite)), x.dtype))


@stands_in_for(np.full_like)
def full_like(a: Any, fill_value: Any, dtype: Any = None) -> Traced:
    wanted = dtypes.supported(dtype or a.dtype, "the filled array")
    fill = as_node(fill_value) if isinstance(fill_value, Traced) else constant(fill_value, wanted)
    return Traced(views.broadcast_to(elementwise.astype(fill, wanted), a.shape))


@stands_in_for(np.split)
def split(ary: Traced, indices_or_sections: Any, axis: int = 0) -> list[Traced]:
    axis, cuts = normalize_axis_index(axis, ary.ndim), indices_or_sections
    if not isinstance(cuts, Sequence | np.ndarray):
        if operator.index(cuts) < 1 or ary.shape[axis] % cuts:
            raise ValueError(f"an axis of size {ary.shape[axis]} has no {cuts} equal parts")
        cuts = [ary.shape[axis] // cuts * i for i in range(1, cuts)]
    return [ary.viewed(views.part, axis, slice(*each)) for each in pairwise([0, *cuts, None])]


@stands_in_for(np.repeat)
def repeat(a: Any, repeats: Any, axis: int | None = None) -> Traced:
    if not isinstance(repeats, int | np.integer):
        way_out = "Pass their cumulative sum as an argument, for the `ends` of gs.per_group."
        raise case_refusal("np.repeat", "by an array of counts", way_out)
    if (repeats := int(repeats)) < 0:
        raise ValueError(f"repeats is {repeats}, but must not be negative")
    x = as_node(a)
    x = views.reshape(x, -1) if axis is None or not x.ndim else x
    axis = normalize_axis_index(axis or 0, x.ndim)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    spread = views.broadcast_to(views.expand_dims(x, axis + 1), (*before, size, repeats, *after))
    return Traced(views.reshape(spread, (*before, size * repeats, *after)))
