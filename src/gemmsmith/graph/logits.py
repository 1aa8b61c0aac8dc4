"""Scores for classes, as one matrix that comes straight from its product."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from gemmsmith.graph import views
from gemmsmith.graph.nodes import Node, node
from gemmsmith.graph.rounding import rounded

_DEEPEST = 32

_Change = Callable[[Node], Node]
"""Reshapes and slices all the axes but the last, whatever the length of that."""


def as_matrix(x: Node, axis: int) -> Node:
    """With the classes along its columns, and all else along its rows.

    Reshapes and slices move to the product's left operand, so no kernel stores the scores for them.
    A narrow product is rounded, as PyTorch's is, which halves what its gradient keeps of it.
    """
    moved = views.moveaxis(x, axis, -1)
    if moved is not x and x.op == "axes" and x.size == x.args[0].size:
        moved = views.rearrange(x.args[0], [x.detail[i] for i in moved.detail])
    rows = x.size // x.shape[axis]
    return _changed(moved, lambda y: views.reshape(y, (rows, y.shape[-1])), 0)


def _changed(root: Node, change: _Change, start: int) -> Node:
    @cache
    def of(x: Node, depth: int) -> Node:
        if all(size == 1 for size in x.shape[:-1]) and x.shape != root.shape:
            return views.reshape(x, x.shape[-1:])
        if x.shape == root.shape and depth < _DEEPEST:
            if x.is_elementwise:
                args = [of(arg, depth + 1) for arg in x.args]
                return node(x.op, args, change(x).shape, x.dtype, x.detail)
            if x.op == "matmul" and x.args[1].ndim == 2 and not x.detail.cut:
                args = [change(x.args[0]), x.args[1]]
                return rounded(node("matmul", args, change(x).shape, x.dtype, x.detail))
            if _keeps_last_axis(x):
                return _changed(x.args[0], lambda y: change(_viewed_like(x, y)), depth + 1)
        return change(views.broadcast_to(x, (*root.shape[:-1], x.shape[-1])))

    return of(root, start)


def _keeps_last_axis(x: Node) -> bool:
    if x.op not in ("reshape", "slice") or x.shape[-1:] != x.args[0].shape[-1:]:
        return False
    return x.op == "reshape" or x.detail[-1] == (0, 1)


def _viewed_like(view: Node, x: Node) -> Node:
    return node(view.op, [x], (*view.shape[:-1], x.shape[-1]), x.dtype, view.detail)
