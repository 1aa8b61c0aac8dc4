"""Scores that a mask makes very low, but finite. Their weights are zero only beside higher ones.

In a row that has nothing higher, they share all the weight, so there no tile may be skipped.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from gemmsmith.graph import dtypes, states, views
from gemmsmith.graph.dtypes import INT32
from gemmsmith.graph.elementwise import apply, convert, where
from gemmsmith.graph.nodes import Node, constant, node
from gemmsmith.kernel.chains import UNCHANGED
from gemmsmith.schedule.chains.frames import Frame, number_of

LOWEST = -(2.0**120)
"""Up to this, a value of an added matrix is a mask. So are float32's and bfloat16's least."""

_HIGHEST = 2.0**100
"""What is masked is taken to be below this, since a kernel may never look at it."""

_UNDERFLOW = 750
"""An exponential is zero this far below the peak, even in float64."""

_ROUNDINGS = 63 / 64
_FEWEST_SHARERS = 4


def added_masks(frame: Frame, tiles: Sequence[Node]) -> list[Node]:
    """The matrices of floats that several heads share, so that one more pass costs little."""
    return [
        x
        for x in frame.work_for(tiles)
        if x in frame.leaves and dtypes.is_float(x.dtype) and x.shape[-2:] == frame.shape[-2:]
        if x.shape[-3:-2] == (1,) and _FEWEST_SHARERS * x.size <= math.prod(frame.shape)
    ]


def floor_for(
    frame: Frame, scores: Node, ceilings: Mapping[Node, float], scale: float = 1.0
) -> float | None:
    """A negative peak above which these scores have no weight, given the most that some can be."""
    known = dict(ceilings)
    for x in frame.work_for([scores]):
        if x not in known:
            known[x] = _HIGHEST if frame.is_read(x) and x.op != "constant" else _ceiling(x, known)
    floor = known[scores] * _ROUNDINGS + _UNDERFLOW / scale
    return floor if floor < 0 else None


def _ceiling(x: Node, known: Mapping[Node, float]) -> float:
    ceilings, numbers = [known[arg] for arg in x.args], list(map(number_of, x.args))
    if not dtypes.is_float(x.dtype) or x.dtype.itemsize < 2:
        return _HIGHEST
    match x.op, numbers:
        case "constant", _ if (number := number_of(x)) is not None:
            return number if number < math.inf else math.inf
        case "cast" | "round" | "detach", _:
            return ceilings[0]
        case "add", _:
            return ceilings[0] + ceilings[1]
        case "where", _:
            return max(ceilings[1:])
        case "multiply", [_, factor] if factor and factor > 0:
            return ceilings[0] * factor
        case "multiply", [factor, _] if factor and factor > 0:
            return ceilings[1] * factor
        case "divide", [_, divisor] if divisor and divisor > 0:
            return ceilings[0] / divisor
    return _HIGHEST


def vanishing(
    frame: Frame, tiles: Sequence[Node], ceilings: Mapping[Node, float]
) -> dict[Node, Node]:
    """Each `exp(scores - peak)` with low scores and a stored peak, and where that is too low."""
    found = {}
    for x in frame.work_for(tiles):
        if x.op != "exp" or frame.is_read(x) or frame.is_read(difference := x.args[0]):
            continue
        if difference.op != "subtract" or 1 not in difference.args[1].shape[-2:]:
            continue
        scores, peak = difference.args
        if (floor := floor_for(frame, scores, ceilings)) is not None:
            found[x] = apply(np.invert, _is_above(frame.sources.get(peak, peak), floor))
    return found


def ranges_to_repeat(peaks: Node, floor: float, tile_rows: int, keys: int) -> Node:
    """All the keys for each tile of rows in which a peak is not above the floor."""
    axis = peaks.ndim - 2
    is_done = states.reduce_blocks("min", _is_above(peaks, floor), axis, tile_rows)
    column = node("position", (), (*[1] * (axis + 1), 4), INT32, axis + 1)
    stop = where(is_done, constant(UNCHANGED, INT32), constant(keys, INT32))
    table = where(apply(np.equal, column, 3), stop, constant(0, INT32))
    return views.broadcast_to(table, (*is_done.shape[:-1], 4))


def _is_above(peaks: Node, floor: float) -> Node:
    dtype = dtypes.carried(peaks.dtype)
    return apply(np.greater, convert(peaks, dtype), constant(floor, dtype))
