"""Arrays of indices: reading at them, adding and writing at them, and counting them."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gemmsmith.graph import constants, coordinates, joins, sorting, tapes, views
from gemmsmith.graph.checks import Places
from gemmsmith.graph.dtypes import BOOL, INT64, INTEGERS
from gemmsmith.graph.elementwise import apply, broadcast, combine, convert, where
from gemmsmith.graph.errors import refusal
from gemmsmith.graph.evaluate import evaluate
from gemmsmith.graph.nodes import Node, Shape, constant, node
from gemmsmith.graph.reductions import take_along_axis
from gemmsmith.graph.rounding import rounded

Key = tuple[Any, ...]
Update = Callable[[Node, Node, Node, int], Node]


def checked(index: Node, length: int, wraps: bool) -> Node:
    """With `wraps`, a negative index counts from the end. Otherwise it is out of bounds."""
    if index.dtype not in INTEGERS:
        raise IndexError(f"indices must be integers, not {index.dtype}")
    if not index.size or ((bound := sorting.bound_of(index)) is not None and bound <= length):
        return index
    check = Places(tapes.index(length), wraps)
    if not length:
        raise IndexError("cannot index an empty axis")
    if constants.is_known(index):
        check.run(evaluate([index], [])[0])
        return index
    return node("checked", [index], index.shape, index.dtype, check)


def take(x: Node, index: Node, axis: int) -> Node:
    """`np.take`, for indices that are `checked`. Narrow values pass through memory as they are."""
    axis = normalize_axis_index(axis, x.ndim)
    shape = (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
    if not math.prod(shape):
        return views.filled(0, shape, x.dtype, x)
    return node("indexed", [rounded(x), index], shape, x.dtype, axis)


def added(base: Node, index: Node, values: Node, axis: int) -> Node:
    """The transpose of `take`: `base` plus, in order, the values that have each index."""
    terms, flat = _in_a_row(base, index, values, axis), views.reshape(index, -1)
    if not terms.size:
        return node("tied", [base, values], base.shape, base.dtype)
    if base.dtype == BOOL:
        return convert(added(convert(base, INT64), flat, convert(terms, INT64), axis), BOOL)
    return node("scattered", [rounded(terms), flat, base], base.shape, base.dtype, axis)


def assigned(base: Node, index: Node, values: Node, axis: int) -> Node:
    """`base` with the last of the values that have each index."""
    terms, flat = _in_a_row(base, index, values, axis), views.reshape(index, -1)
    if not terms.size:
        return node("tied", [base, values], base.shape, base.dtype)
    if flat.size == 1:  # as in a step of decoding; it needs no sort
        places = coordinates.along(base.shape, axis)
        is_hit = apply(np.equal, places, _forwards(flat, base.shape[axis]))
        return combine("where", [is_hit, rounded(terms), base], base.dtype)
    starts, stops = _edges(sorting.bounds(flat, base.shape[axis], wraps=True))
    order = sorting.order(flat, base.shape[axis], wraps=True)
    last = take(terms, take(order, apply(np.subtract, stops, 1), 0), axis)
    is_hit = views.expand_dims(apply(np.less, starts, stops), range(1, base.ndim - axis))
    return combine("where", [is_hit, last, base], base.dtype)


def _in_a_row(base: Node, index: Node, values: Node, axis: int) -> Node:
    """The values that `take` would give the shape of, with one axis for all those of the index."""
    before, after = base.shape[:axis], base.shape[axis + 1 :]
    shape = (*before, *index.shape, *after)
    values = views.squeeze(convert(values, base.dtype), range(max(values.ndim - len(shape), 0)))
    spread = views.broadcast_to(values, shape)
    return views.reshape(spread, (*before, index.size, *after))


def _edges(bounds: Node) -> tuple[Node, Node]:
    return views.index(bounds, slice(-1)), views.index(bounds, slice(1, None))


def counts(keys: Node, bins: int) -> Node:
    """How many of a vector's keys are in each bin."""
    if not keys.size or not bins:
        return views.broadcast_to(constant(0, INT64), (bins,))
    return apply(np.subtract, *_edges(sorting.bounds(keys, bins))[::-1])


def argsort(keys: Node) -> Node:
    """Of a vector of integers. Equal ones keep their order."""
    if keys.size <= 1:
        return views.broadcast_to(constant(0, INT64), keys.shape)
    bound = 2 if keys.dtype == BOOL else sorting.bound_of(keys)
    return sorting.order(convert(keys, INT64) if keys.dtype == BOOL else keys, bound)


def selected(x: Node, key: Key, integers_are_arrays: bool) -> Node:
    """`x[key]`, for any key."""
    if not any(type(item) is Node for item in key):
        return views.index(x, key)
    return _Selection.of(key, x.shape, integers_are_arrays).read(x)


def updated(x: Node, key: Key, values: Node, how: Update, integers_are_arrays: bool = True) -> Node:
    """`x` with these values `added` or `assigned` at any key."""
    mask = key[0] if len(key) == 1 and type(key[0]) is Node and key[0].dtype == BOOL else None
    if mask and not values.ndim:
        if mask.shape != x.shape[: mask.ndim]:
            raise IndexError(f"a mask of shape {mask.shape} does not fit shape {x.shape}")
        changed = apply(np.add, x, values) if how is added else values
        return where(views.expand_dims(mask, range(mask.ndim, x.ndim)), changed, x)
    if any(type(item) is Node for item in key):
        selection = _Selection.of(key, x.shape, integers_are_arrays)
        key, values = selection.basic, selection.written(x, values, how)
    elif how is added:
        values = apply(np.add, views.index(x, key), values)
    return joins.with_part(x, key, values)


class _Selection(NamedTuple):
    """A key with arrays in it, as one `index` along one `axis` of a view of the array.

    That view is what the key's other items, `basic`, leave of it, with its axes in this `order`
    and the indexed ones merged.
    """

    basic: tuple[Any, ...]
    order: list[int]
    axis: int
    indices: list[Node]

    @classmethod
    def of(cls, key: Key, shape: Shape, integers_are_arrays: bool) -> _Selection:
        """Arrays that are not side by side put their axes first.

        Unless `integers_are_arrays`, an array with no axes is an integer, and its axis is gone.
        """
        key = _without_masks(key, shape)
        items = views.one_for_each_axis(key, len(shape))
        marked = [
            place
            for place, x in enumerate(key)
            if type(x) is Node or (integers_are_arrays and hasattr(x, "__index__"))
        ]
        basic = tuple(slice(None) if type(x) is Node else x for x in items)
        remaining = [x for x in items if type(x) is Node or x is None or type(x) is slice]
        axes = [axis for axis, x in enumerate(remaining) if type(x) is Node]
        others = [axis for axis in range(len(remaining)) if axis not in axes]
        kept = [x for x in remaining if integers_are_arrays or type(x) is not Node or x.ndim]
        arrays = [axis for axis, x in enumerate(kept) if type(x) is Node] or [0]
        places = marked if integers_are_arrays else arrays
        axis = arrays[0] if places[-1] - places[0] == len(places) - 1 else 0
        indices = [x for x in remaining if type(x) is Node]
        return cls(basic, [*others[:axis], *axes, *others[axis:]], axis, indices)

    def read(self, x: Node) -> Node:
        source = views.transpose(views.index(x, self.basic), self.order)
        if self._picks_from_each_row(source.shape):  # which needs no stored copy of `x`
            places = views.expand_dims(self.indices[1], 1)
            return views.squeeze(take_along_axis(source, places, 1), 1)
        return take(*self._merged(source), self.axis)

    def written(self, x: Node, values: Node, how: Update) -> Node:
        """The part of `x` that `basic` takes, once `added` or `assigned` has put these in it."""
        source = views.transpose(views.index(x, self.basic), self.order)
        changed = views.reshape(how(*self._merged(source), values, self.axis), source.shape)
        return views.transpose(changed, [self.order.index(i) for i in range(source.ndim)])

    def _picks_from_each_row(self, shape: Shape) -> bool:
        """Whether it is `x[np.arange(len(x)), labels]`."""
        rows = coordinates.along(shape, 0) if len(shape) == len(self.indices) == 2 else None
        is_counted = rows is not None and self.indices[0] is views.squeeze(rows, 1)
        return is_counted and self.indices[1].shape == shape[:1]

    def _merged(self, source: Node) -> tuple[Node, Node]:
        stop = self.axis + len(self.indices)
        sizes = source.shape[self.axis : stop]
        indices = [checked(x, n, wraps=True) for x, n in zip(self.indices, sizes, strict=True)]
        if len(indices) == 1:
            return source, indices[0]
        try:
            broadcast(*(x.shape for x in indices))
        except ValueError as error:
            raise IndexError(f"the indices' {error}") from None
        terms = (
            apply(np.multiply, _forwards(x, sizes[i]), math.prod(sizes[i + 1 :]))
            for i, x in enumerate(indices)
        )
        shape = (*source.shape[: self.axis], math.prod(sizes), *source.shape[stop:])
        return views.reshape(source, shape), reduce(partial(apply, np.add), terms)


def _without_masks(key: Key, shape: Shape) -> Key:
    """A mask that follows from constants becomes its indices, one array for each of its axes."""
    items: list[Any] = []
    sizes: dict[int, int] = {}  # that the mask has for each of those arrays
    for x in key:
        if type(x) is not Node or x.dtype != BOOL:
            items.append(x)
            continue
        if not (x.ndim and constants.is_known(x)):
            raise refusal(
                "indexing with a mask, which makes a shape depend on values",
                "Use `where`, or pass the indices of the mask as an argument.",
            )
        sizes.update(enumerate(x.shape, len(items)))
        items += map(constants.recognised, np.nonzero(evaluate([x], [])[0]))
    axes = [x for x in views.one_for_each_axis(tuple(items), len(shape)) if x is not None]
    found = (size for x, size in zip(axes, shape, strict=True) if type(x) is Node)
    places = (place for place, x in enumerate(items) if type(x) is Node)
    for place, size in zip(places, found, strict=True):
        if sizes.get(place, size) != size:
            raise IndexError(f"a mask of length {sizes[place]} does not fit an axis of {size}")
    return tuple(items)


def _forwards(index: Node, length: int) -> Node:
    index = convert(index, INT64)
    return where(apply(np.less, index, 0), apply(np.add, index, length), index)
