"""Gathers the codes and scales of a quantised array, so that its rows stay quantised."""

from __future__ import annotations

import numpy as np

from gemmsmith.graph import coding, views
from gemmsmith.graph.dtypes import INT64
from gemmsmith.graph.elementwise import apply, convert, where
from gemmsmith.graph.nodes import Node, node


def kept_quantized(x: Node) -> Node:
    """The values of `x`. They are quantised if it picks rows or matrices from an array that is."""
    if x.op != "indexed" or not coding.is_quantized(x.args[0]):
        return x
    (whole, overall), index, axis = coding.unscaled(x.args[0]), x.args[1], x.detail
    how, (codes, *others), place = whole.detail, whole.args, axis - whole.ndim
    if place in (-1, how.paired) or not index.ndim:
        return x
    blocks = index
    if place == -2:
        blocks = _block_of(index, whole.shape[-2], how.block[0])
        is_shared = all(part.shape[-2] == 1 for part in others)
        how = how._replace(block=(x.shape[-2] if is_shared else 1, how.block[1]))
    parts = [_taken(codes, index, axis), *(_picked(part, blocks, axis) for part in others)]
    picked = node("dequantize", parts, x.shape, x.dtype, how)
    return coding.rescaled(picked, *overall) if overall else picked


def _block_of(row: Node, rows: int, height: int) -> Node:
    if height == 1:
        return row
    row = convert(row, INT64)
    forwards = where(apply(np.less, row, 0), apply(np.add, row, rows), row)
    return apply(np.floor_divide, forwards, height)


def _picked(part: Node, index: Node, axis: int) -> Node:
    """Scales that are the same all along the axis need no gather."""
    if part.shape[axis] > 1:
        return _taken(part, index, axis)
    return views.expand_dims(part, range(axis, axis + index.ndim - 1))


def _taken(part: Node, index: Node, axis: int) -> Node:
    shape = (*part.shape[:axis], *index.shape, *part.shape[axis + 1 :])
    return node("indexed", [part, index], shape, part.dtype, axis)
