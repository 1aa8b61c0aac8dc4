"""Reading, adding and writing at tensors of indices, and routing tokens by them."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import gemmsmith as gs
from gemmsmith.graph import coordinates, dtypes, indexing, views
from gemmsmith.graph.dtypes import BOOL, INT32, INT64
from gemmsmith.graph.elementwise import convert
from gemmsmith.graph.errors import case_refusal
from gemmsmith.graph.gradients import detached
from gemmsmith.graph.nodes import Node
from gemmsmith.graph.numpy_indexing import in_sorted_order
from gemmsmith.graph.traced import Traced, as_key
from gemmsmith.interop.torch.functions.elementwise import scaled
from gemmsmith.interop.torch.functions.reductions import Extremes
from gemmsmith.interop.torch.functions.table import stands_for
from gemmsmith.interop.torch.functions.views import axis_of
from gemmsmith.interop.torch.promotion import cast, converted, fitted, is_number

_LONGEST_KEY = 32


def _checked(index: Any, length: int, wraps: bool = False) -> Node:
    if index.dtype not in (INT32, INT64):
        raise TypeError(f"indices must be int32 or int64, not {index.dtype}")
    return indexing.checked(index.node, length, wraps)


def _key(key: Any) -> tuple[Any, ...]:
    """Bytes are a mask. A short list is a tuple, unless it holds only numbers."""
    is_short = isinstance(key, list) and len(key) < _LONGEST_KEY
    items = as_key(tuple(key) if is_short and not all(map(is_number, key)) else key)
    return tuple(convert(x, BOOL) if getattr(x, "dtype", 0) == np.uint8 else x for x in items)


def getitem(input: Any, key: Any) -> Any:
    return input.read(_key(key), integers_are_arrays=False)


def setitem(input: Any, key: Any, value: Any) -> Any:
    changed = input.copy()
    fill = fitted(value, input.dtype) if is_number(value) else value
    changed.write(_key(key), fill, integers_are_arrays=False)
    return changed


def _along(input: Any, dim: int, index: Any, wraps: bool = False) -> tuple[Node, Node, int]:
    """The tensor with at least one axis, a checked vector of indices, and their axis."""
    if index.ndim > 1:
        raise IndexError(f"the index must be a vector, not of shape {index.shape}")
    x, axis = views.reshape(input.node, input.shape or (1,)), axis_of(input, dim)
    return x, _checked(index.reshape(-1), x.shape[axis], wraps), axis


@stands_for("index_select")
def _index_select(input: Any, dim: int, index: Any) -> Any:
    taken = Traced(indexing.take(*_along(input, dim, index)))
    return taken if input.ndim else taken.reshape(())


def _with_source(how: Any, input: Any, dim: int, index: Any, source: Any) -> Any:
    x, places, axis = _along(input, dim, index)
    shape = (*x.shape[:axis], places.size, *x.shape[axis + 1 :])
    if (source.shape or (1,)) != shape:
        raise ValueError(f"the source has shape {source.shape}, but must have {shape}")
    if source.dtype != input.dtype:
        raise TypeError(f"the source has dtype {source.dtype}, but must have {input.dtype}")
    return Traced(how(x, places, source.node, axis)).reshape(input.shape)


@stands_for("index_add")
def _index_add(input: Any, dim: int, index: Any, source: Any, *, alpha: Any = 1) -> Any:
    return _with_source(indexing.added, input, dim, index, scaled(source, alpha))


@stands_for("index_copy")
def _index_copy(input: Any, dim: int, index: Any, source: Any) -> Any:
    return _with_source(indexing.assigned, input, dim, index, source)


@stands_for("index_fill")
def _index_fill(input: Any, dim: int, index: Any, value: Any) -> Any:
    x, places, axis = _along(input, dim, index, wraps=True)
    filled = indexing.assigned(x, places, fitted(value, input.dtype).node, axis)
    return Traced(filled).reshape(input.shape)


@stands_for("index_put")
def _index_put(input: Any, indices: Any, values: Any, accumulate: bool = False) -> Any:
    if not accumulate:
        return setitem(input, tuple(indices), values)
    return Traced(
        indexing.updated(input.node, _key(tuple(indices)), values.node, indexing.added, False)
    )


def _scattered(how: Any, input: Any, dim: int, index: Any, src: Any) -> Any:
    """Each element has an index of its own, unless one index is expanded over whole rows."""
    x, places = (views.reshape(y.node, y.shape or (1,)) for y in (input, index))
    terms, axis = (
        src.node if src.ndim else views.broadcast_to(src.node, places.shape),
        axis_of(x, dim),
    )
    if not index.size:
        return input.copy()
    if not places.ndim == x.ndim == terms.ndim or any(
        size > terms.shape[i] or (size > x.shape[i] and i != axis)
        for i, size in enumerate(places.shape)
    ):
        shapes = f"{input.shape} and {src.shape}"
        raise ValueError(f"an index of shape {index.shape} does not fit shapes {shapes}")
    key: list[Any] = [slice(size) for size in places.shape]
    terms = views.index(terms, tuple(key))
    if (line := _repeated_line(places, axis)) is None:
        key = [coordinates.along(places.shape, i) for i in range(x.ndim)]
    key[axis] = _checked(Traced(line or places), x.shape[axis])
    return Traced(indexing.updated(x, tuple(key), terms, how)).reshape(input.shape)


def _repeated_line(index: Node, axis: int) -> Node | None:
    """The vector along this axis, if the index was broadcast from it along all the others."""
    source, along = index, axis
    while source.op == "axes" and source.detail[along] is not None:
        source, along = source.args[0], source.detail[along]
    is_line = source.size == source.shape[along] == index.shape[axis]
    return views.reshape(source, -1) if is_line else None


def _like(input: Any, src: Any) -> Any:
    if not is_number(src) and src.dtype != input.dtype:
        raise TypeError(f"the source has dtype {src.dtype}, but must have {input.dtype}")
    return fitted(src, input.dtype)


@stands_for("scatter_add")
def _scatter_add(input: Any, dim: int, index: Any, src: Any) -> Any:
    return _scattered(indexing.added, input, dim, index, _like(input, src))


@stands_for("scatter")
def _scatter(input: Any, dim: int, index: Any, src: Any = None, *, value: Any = None) -> Any:
    return _scattered(
        indexing.assigned, input, dim, index, _like(input, value if src is None else src)
    )


@stands_for(F.embedding)
def _embedding(
    input: Any,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: Any = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    """The row at `padding_idx` gets no gradient."""
    if max_norm is not None or scale_grad_by_freq or sparse:
        raise case_refusal("F.embedding", "with `max_norm`, `scale_grad_by_freq` or `sparse`")
    if weight.ndim != 2 or not -len(weight) <= (padding_idx or 0) < max(len(weight), 1):
        raise ValueError(f"shape {weight.shape} is no table with padding_idx={padding_idx}")
    rows: Any = Traced(indexing.take(weight.node, _checked(input, len(weight)), 0))
    if padding_idx is None or not torch.is_grad_enabled():
        return rows
    return np.where(input[..., None] == padding_idx % len(weight), rows.viewed(detached), rows)


@stands_for(F.one_hot)
def _one_hot(input: Any, num_classes: int = -1) -> Any:
    if num_classes < 1:
        raise case_refusal("F.one_hot", "without `num_classes`", "Give their number.")
    labels: Any = Traced(_checked(input, num_classes))
    return converted(labels[..., None] == Traced(coordinates.along((num_classes,), 0)), INT64)


@stands_for("take_along_dim")
def _take_along_dim(input: Any, indices: Any, dim: int | None = None) -> Any:
    return np.take_along_axis(input, indices.reshape(-1) if dim is None else indices, dim)


@stands_for("argsort")
def _argsort(input: Any, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Any:
    return _sort(input, dim, descending).indices


@stands_for("sort")
def _sort(input: Any, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Any:
    found = in_sorted_order(input if input.ndim else input[None], dim, descending)
    return Extremes(*(x.reshape(input.shape) for x in found))


@stands_for("masked_select")
def _masked_select(input: Any, mask: Any) -> Any:
    values, mask = np.broadcast_arrays(input, mask)
    return getitem(np.atleast_1d(values), np.atleast_1d(mask))


@stands_for("bincount")
def _bincount(input: Any, weights: Any = None, minlength: int = 0) -> Any:
    totals = np.bincount(input, weights, minlength)
    return (
        converted(totals, weights.dtype) if getattr(weights, "dtype", 0) == np.float32 else totals
    )


@stands_for("histc")
def _histc(input: Any, bins: int = 100, min: Any = 0, max: Any = 0) -> Any:
    """The last bin has `max` too. Values beyond either end are not counted."""
    if not min < max or bins < 1:
        raise case_refusal("torch.histc", "without a range", "Give `min` and a greater `max`.")
    x: Any = input.reshape(-1).viewed(detached)
    wide = x if dtypes.rank(x.dtype) else converted(x, INT64)
    place = (wide - min) * bins
    place = np.floor(place / (max - min)) if dtypes.rank(x.dtype) else place // (max - min)
    inside = np.where((wide >= min) & (wide <= max), np.minimum(place, bins - 1), bins)
    return converted(Traced(indexing.counts(converted(inside, INT32).node, bins)), input.dtype)


@stands_for(*(x for x in (getattr(F, "grouped_mm", None), torch._grouped_mm) if x))
def _grouped_mm(
    input: Any, mat_b: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    if bias is not None:
        raise case_refusal("F.grouped_mm", "with `bias`", "Add gs.per_group(bias, offs).")
    product = (
        gs.matmul(input, mat_b) if offs is None else gs.grouped_matmul(input, mat_b, ends=offs)
    )
    return cast(product, out_dtype)
