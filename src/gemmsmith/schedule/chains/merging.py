"""Adds up what a chain stores in parts: for the splits of its keys, or along its batch.

A few parts are written out one by one, which makes their merge one element-wise kernel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from gemmsmith.graph import states, views
from gemmsmith.graph.elementwise import apply, convert, where
from gemmsmith.graph.nodes import Node, constant

_MOST_UNROLLED = 16


def summed(x: Node, axis: int) -> Node:
    return _combined("sum", _parts(x, axis), axis)


def merged(splits: Sequence[Node], scale: float, is_online: bool) -> list[Node]:
    """A chain's sums, peak and total, from those of the splits along their first axis."""
    *sums, peaks, totals = (_parts(x, 0) for x in splits)
    peak = _combined("max", peaks, 0)
    shift = where(apply(np.equal, peak, -math.inf), constant(0, peak.dtype), peak)
    shares = [apply(np.exp, apply(np.multiply, apply(np.subtract, x, shift), scale)) for x in peaks]

    def added(parts: Sequence[Node]) -> Node:
        scaled = list(map(partial(apply, np.multiply), parts, shares))
        return _combined("sum", scaled if is_online else parts, 0)

    return [views.squeeze(x, 0) for x in (*map(added, sums), peak, added(totals))]


def _parts(x: Node, axis: int) -> list[Node]:
    if x.shape[axis] > _MOST_UNROLLED:
        return [x]
    return [views.part(x, axis, slice(i, i + 1)) for i in range(x.shape[axis])]


def _combined(kind: str, parts: Sequence[Node], axis: int) -> Node:
    whole = reduce(partial(apply, np.add if kind == "sum" else np.maximum), parts)
    return whole if len(parts) > 1 else convert(states.reduce(kind, whole, axis)[0], whole.dtype)
