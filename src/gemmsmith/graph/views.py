"""Operations that rearrange an array without computing: transposes, indexing and reshapes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gemmsmith.graph import tapes
from gemmsmith.graph.dtypes import DType, rank
from gemmsmith.graph.elementwise import broadcast
from gemmsmith.graph.errors import refusal
from gemmsmith.graph.nodes import Node, Shape, constant, is_symbolic, node

Steps = tuple[tuple[int, int], ...]
"""A start and a step for each axis."""


def rearrange(x: Node, sources: Iterable[int | None], shape: Shape | None = None) -> Node:
    """Take each axis from `sources`, where None makes a new one. Axes of size 1 may be left out."""
    sources = tuple(sources)
    if shape is None:
        shape = tuple(1 if axis is None else x.shape[axis] for axis in sources)
    if sources == tuple(range(x.ndim)) and shape == x.shape:
        return x
    return node("axes", [x], shape, x.dtype, sources)


def transpose(x: Node, axes: Sequence[int] | None = None) -> Node:
    order = range(x.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, x.ndim)
    if len(order) != x.ndim:
        raise ValueError(f"axes {axes} do not match an array of shape {x.shape}")
    return rearrange(x, order)


def swapaxes(x: Node, first: int, second: int) -> Node:
    i, j = normalize_axis_tuple((first, second), x.ndim, allow_duplicate=True)
    return rearrange(x, [{i: j, j: i}.get(axis, axis) for axis in range(x.ndim)])


def moveaxis(x: Node, source: Any, destination: Any) -> Node:
    sources, places = (normalize_axis_tuple(axes, x.ndim) for axes in (source, destination))
    moved = dict(zip(places, sources, strict=True))
    others = (axis for axis in range(x.ndim) if axis not in sources)
    return rearrange(x, [moved[i] if i in moved else next(others) for i in range(x.ndim)])


def expand_dims(x: Node, axis: int | Sequence[int]) -> Node:
    ndim = x.ndim + (len(axis) if isinstance(axis, Sequence) else 1)
    new, old = normalize_axis_tuple(axis, ndim), iter(range(x.ndim))
    return rearrange(x, [None if i in new else next(old) for i in range(ndim)])


def squeeze(x: Node, axis: int | Sequence[int] | None = None) -> Node:
    units = [i for i, size in enumerate(x.shape) if size == 1]
    dropped = units if axis is None else normalize_axis_tuple(axis, x.ndim)
    if not set(dropped) <= set(units):
        raise ValueError(f"cannot squeeze axis {axis} out of shape {x.shape}")
    return rearrange(x, [i for i in range(x.ndim) if i not in dropped])


def broadcast_to(x: Node, shape: int | Sequence[int]) -> Node:
    wanted = as_shape(shape)
    if broadcast(x.shape, wanted) != wanted:
        raise ValueError(f"shape {x.shape} cannot be broadcast to {wanted}")
    return rearrange(x, [None] * (len(wanted) - x.ndim) + list(range(x.ndim)), wanted)


def filled(value: float, shape: Sequence[int], dtype: DType, *sources: Node) -> Node:
    """A constant result, as of empty input. Its `sources` still get their gradients."""
    values = broadcast_to(constant(value, dtype), shape)
    return node("tied", [values, *sources], values.shape, dtype) if rank(dtype) else values


def reshape(x: Node, shape: int | Sequence[int]) -> Node:
    sizes = as_shape(shape)
    known = math.prod(size for size in sizes if size != -1)
    if sizes.count(-1) == 1 and known:
        sizes = tuple(x.size // known if size == -1 else size for size in sizes)
    if math.prod(sizes) != x.size or any(size < 0 for size in sizes):
        raise ValueError(f"cannot reshape an array of shape {x.shape} into {shape}")
    long_axes = [axis for axis, size in enumerate(x.shape) if size != 1]
    if [x.shape[axis] for axis in long_axes] != [size for size in sizes if size != 1]:
        return node("reshape", [x], sizes, x.dtype)
    if len(sizes) == x.ndim and sizes == x.shape:
        return x
    return rearrange(x, [None if size == 1 else long_axes.pop(0) for size in sizes])


def as_shape(shape: Any) -> Shape:
    sizes = shape if isinstance(shape, Sequence) else [shape]
    return tuple([size if is_symbolic(size) else tapes.index(size) for size in sizes])


def index(x: Node, key: Any) -> Node:
    """`x[key]`, for integers, slices, None and an ellipsis."""
    shape, steps, sources = selection(x.shape, key)
    if shape != x.shape or any(step != (0, 1) for step in steps):
        x = node("slice", [x], shape, x.dtype, steps)
    return rearrange(x, sources)


def selection(whole: Shape, key: Any) -> tuple[Shape, Steps, list[int | None]]:
    """The shape and the steps of the slice that a key takes, and the sources of its axes."""
    shape, steps = list(whole), [(0, 1)] * len(whole)
    sources: list[int | None] = []
    axes = iter(range(len(whole)))
    for item in one_for_each_axis(key if isinstance(key, tuple) else (key,), len(whole)):
        axis = None if item is None else next(axes)
        if axis is None or isinstance(item, slice):
            sources.append(axis)
        if axis is None or item == slice(None):
            continue
        length = tapes.index(whole[axis])
        if not isinstance(item, slice) and not -length <= item < length:
            raise IndexError(f"index {item} is out of bounds for axis {axis} of shape {whole}")
        count, start, step = (
            _run(item, length) if isinstance(item, slice) else (1, item % length, 1)
        )
        if count != length or (count > 1 and step != 1):
            shape[axis], steps[axis] = count, (start if count else 0, step)
    return tuple(shape), tuple(steps), sources


def _run(item: slice, length: int) -> tuple[int, int, int]:
    """A slice's count, start and step. `range` would fix sizes that may vary."""
    if item.step is not None and item.step != 1:
        part = range(length)[item]
        return len(part), part.start, part.step
    given = ((item.start, 0), (item.stop, length))
    ends = (otherwise if x is None else tapes.index(x) for x, otherwise in given)
    start, stop = (max(x + length, 0) if x < 0 else min(x, length) for x in ends)
    return max(stop - start, 0), start, 1


def diagonal(x: Node, offset: int, first: int, second: int) -> Node:
    """It becomes the last axis."""
    moved = moveaxis(x, (first, second), (-2, -1))
    *batch, rows, columns = moved.shape
    top, left = max(-offset, 0), max(offset, 0)
    start, count = top * columns + left, max(min(rows - top, columns - left), 0)
    line = slice(start, start + count * (columns + 1), columns + 1)
    return index(reshape(moved, (*batch, rows * columns)), (..., line))


def part(x: Node, axis: int, which: int | slice) -> Node:
    return index(x, (*[slice(None)] * axis, which))


def one_for_each_axis(key: tuple[Any, ...], ndim: int) -> list[Any]:
    items = [_plain_index(item) for item in key]
    missing = ndim - sum(item is not None and item is not ... for item in items)
    if missing < 0 or items.count(...) > 1:
        raise IndexError(f"too many indices for an array with {ndim} axes")
    gap = items.index(...) if ... in items else len(items)
    return [*items[:gap], *[slice(None)] * missing, *items[gap + 1 :]]


def _plain_index(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice | Node):
        return item
    if isinstance(item, bool | np.bool_):
        raise refusal("indexing with True or False", "Use None for a new axis.")
    if not hasattr(item, "__index__"):
        raise IndexError(f"an index cannot be a {type(item).__name__}")
    return tapes.index(item)
