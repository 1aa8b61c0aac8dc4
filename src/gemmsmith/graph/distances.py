"""Squared distances between all pairs of points, which a product's main loop can compute.

Each step subtracts and then squares. The expanded form, `|x|^2 - 2 x.y + |y|^2`, would be a plain
product, but it loses the distance between close points to cancellation.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gemmsmith.graph import dtypes, views
from gemmsmith.graph.elementwise import broadcast
from gemmsmith.graph.nodes import Node, node


def summed(x: Node, axis: int) -> Node | None:
    """The sum along an axis, which is kept, if `x` is the square of a difference of all pairs."""
    difference = _root(x)
    if difference is None or difference.op != "subtract" or not dtypes.is_float(difference.dtype):
        return None
    p, q = (views.expand_dims(y, range(x.ndim - y.ndim)) for y in difference.args)
    rows, columns = (
        max((i for i in range(x.ndim) if own.shape[i] > 1 == other.shape[i]), default=None)
        for own, other in ((p, q), (q, p))
    )
    if rows is None or columns is None or min(p.shape[axis], q.shape[axis]) < 2 or not x.size:
        return None
    if rows > columns:
        p, q, rows, columns = q, p, columns, rows
    batch = [i for i in range(x.ndim) if i not in (rows, columns, axis)]
    a, b = views.rearrange(p, [*batch, rows, axis]), views.rearrange(q, [*batch, axis, columns])
    shape = (*broadcast(a.shape[:-2], b.shape[:-2]), x.shape[rows], x.shape[columns])
    kept = [*batch, rows, columns]
    places = (kept.index(i) if i in kept else None for i in range(x.ndim))
    return views.rearrange(node("distance", [a, b], shape, x.dtype), places)


def _root(x: Node) -> Node | None:
    """What this is the square of, but for its sign."""
    if x.op != "square" and not (x.op == "multiply" and x.args[0] is x.args[1]):
        return None
    return x.args[0].args[0] if x.args[0].op == "absolute" else x.args[0]


def reference(a: Any, b: Any) -> Any:
    total = np.zeros((), np.float64)
    for k in range(a.shape[-1]):
        total = total + np.square(a[..., k, None].astype(np.float64) - b[..., None, k, :])
    return total


def gradient(position: int, g: Any, a: Any, b: Any) -> Any:
    """Of one operand, in traced NumPy.

    The expanded form serves if it can be computed with so many more bits that cancellation does no
    harm. For float64, each difference is taken.
    """
    if position:
        return gradient(0, g.mT, b.mT, a.mT).mT
    if a.dtype == dtypes.FLOAT64:
        return 2 * (g[..., None, :] * (a[..., None] - b[..., None, :, :])).sum(-1)
    g, a, b = (x.astype(np.float64) for x in (g, a, b))
    return 2 * (a * g.sum(-1, keepdims=True) - g @ b.mT)
