"""Arrays that are put together from pieces."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from gemmsmith.graph import coordinates, views
from gemmsmith.graph.elementwise import combine, convert
from gemmsmith.graph.nodes import Node, Shape, node


def concatenate(pieces: Sequence[Node], axis: int) -> Node:
    """The pieces have one dtype."""
    if not pieces or not pieces[0].ndim:
        raise ValueError("joining takes at least one array, with at least one axis")
    first, axis = pieces[0], normalize_axis_index(operator.index(axis), pieces[0].ndim)

    def with_length(x: Node, length: int) -> Shape:
        return (*x.shape[:axis], length, *x.shape[axis + 1 :])

    if any(x.ndim != first.ndim or with_length(x, 0) != with_length(first, 0) for x in pieces):
        shapes = " and ".join(str(x.shape) for x in pieces)
        raise ValueError(f"shapes {shapes} cannot be joined along axis {axis}")
    if len(pieces) == 1:
        return first
    *starts, length = accumulate((x.shape[axis] for x in pieces), initial=0)
    places = (tuple((at if i == axis else 0, 1) for i in range(first.ndim)) for at in starts)
    return node("assemble", pieces, with_length(first, length), first.dtype, tuple(places))


def stack(pieces: Sequence[Node], axis: int) -> Node:
    if any(x.shape != pieces[0].shape for x in pieces):
        raise ValueError(f"shapes {' and '.join(str(x.shape) for x in pieces)} cannot be stacked")
    return concatenate([views.expand_dims(x, axis) for x in pieces], axis)


def padded(x: Node, widths: Sequence[tuple[int, int]], value: Node) -> Node:
    """With a number so many times before and after each axis."""
    for axis, both in enumerate(widths):
        before, after = (
            [views.broadcast_to(value, (*x.shape[:axis], n, *x.shape[axis + 1 :]))] * (n > 0)
            for n in both
        )
        x = concatenate([*before, x, *after], axis)
    return x


def rolled(x: Node, shift: int, axis: int) -> Node:
    axis = normalize_axis_index(axis, x.ndim)
    if not x.size or not (cut := -shift % x.shape[axis]):
        return x
    return concatenate([views.part(x, axis, slice(*at)) for at in ((cut, None), (cut,))], axis)


def tiled(x: Node, counts: Sequence[int]) -> Node:
    """Whole copies, so many along each of the last axes."""
    if any(count < 0 for count in counts):
        raise ValueError(f"an array cannot be repeated {tuple(counts)} times")
    ndim = max(x.ndim, len(counts))
    counts, sizes = ((*[1] * (ndim - len(each)), *each) for each in (counts, x.shape))
    axes = [(size,) if n == 1 else (n, size) for n, size in zip(counts, sizes, strict=True)]
    spaced = views.reshape(x, [n for own in axes for n in (1, own[-1])[-len(own) :]])
    spread = views.broadcast_to(spaced, [n for own in axes for n in own])
    return views.reshape(spread, list(map(math.prod, axes)))


def with_part(x: Node, key: Any, values: Node) -> Node:
    """What `x[key] = values` makes of `x`, for integers, slices, None and an ellipsis."""
    shape, steps, sources = views.selection(x.shape, key)
    wanted = [1 if axis is None else shape[axis] for axis in sources]
    extra = range(max(values.ndim - len(wanted), 0))
    values = convert(views.squeeze(values, extra), x.dtype)
    piece = views.reshape(views.broadcast_to(values, wanted), shape)
    if shape == x.shape and all(step == (0, 1) for step in steps):
        return piece
    if not piece.size:
        return x
    if values.size == 1:
        spread = views.reshape(values, ())
    else:
        spread = node("assemble", [piece], x.shape, x.dtype, (steps,))
    mask = coordinates.part_mask(x.shape, shape, steps)
    return combine("where", [mask, spread, x], x.dtype)
