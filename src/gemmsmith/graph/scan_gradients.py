"""The gradients of scans, which are scans in the other direction.

Each result depends on the one before it, with some slope. So a result's whole gradient is its own,
plus the next one's times that slope: a linear scan. Nothing is divided, so zeros need no care.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gemmsmith.graph import scans
from gemmsmith.graph.dtypes import FLOAT64, INT64
from gemmsmith.graph.elementwise import convert
from gemmsmith.graph.nodes import Node
from gemmsmith.graph.traced import Traced

_FALL = 1 << 32
"""Two counts share an integer, and so a scan."""


def of_scan(y: Node, position: int, g: Any) -> Any:
    """The gradient of the argument at this position, from that of the result."""
    how, ends = y.detail, scans.ends_of(y)
    x: Any = Traced(y.args[0])
    if how.totals:
        return Traced(scans.each_segment(g.node, ends, x.shape[how.axis], how))
    if how.operator == "cumsum":
        backwards = how._replace(reverse=not how.reverse)
        return Traced(scans.scan(g.node, how.axis, ends, g.dtype, backwards))
    if how.operator in scans.EXTREMES:
        is_new = is_taken(x, Traced(y))
        return np.where(is_new, _of_runs(y, ~is_new, g), 0)
    if how.operator == "logcumsumexp":
        # In float64, since a long run of slopes near 1 would add up their roundings.
        before, after = _results(y, True, FLOAT64), _results(y, False, FLOAT64)
        return _whole(y, _share(before, after), g) * _share(x, after)
    whole = _whole(y, x, g)
    if position == 0:
        return whole * _results(y, True, y.dtype)
    if position == 1:
        return whole
    is_first: Any = Traced(scans.heads(y.shape, ends, how))
    return np.where(is_first, x * whole + g if how.exclusive else x * whole, 0)


def is_taken(x: Any, extremes: Any) -> Any:
    """Where a running extreme comes from the value itself. Ties go to the latest, as in PyTorch."""
    return (x == extremes) | (x != x)


def _of_runs(y: Node, repeats: Any, g: Any) -> Any:
    """A slope of 0 would not stop an infinity, so each sign's are counted. NaN counts as both."""
    is_finite = np.isfinite(g)
    rises, falls = ((~(is_finite | other)).astype(INT64) for other in (g < 0, g > 0))
    counts = _whole(y, repeats, rises + falls * _FALL)
    total = _whole(y, repeats, np.where(is_finite, g, 0))
    total = np.where(counts & (_FALL - 1) != 0, np.inf, total)
    return np.where(counts >= _FALL, total - np.inf, total)


def _whole(y: Node, slopes: Any, g: Any) -> Any:
    """The gradient of each inclusive result, through all that follows it in its segment."""
    how = y.detail
    backwards = how._replace(exclusive=True, reverse=not how.reverse)
    terms = g if how.exclusive else slopes * g
    later = scans.linear(slopes.node, terms.node, 0, how.axis, scans.ends_of(y), None, backwards)
    return Traced(later) if how.exclusive else Traced(later) + g


def _results(y: Node, exclusive: bool, dtype: Any) -> Any:
    how, ends = y.detail._replace(exclusive=exclusive), scans.ends_of(y)
    if how.operator == "linear_scan":
        a, b, initial = y.args[:3]
        return Traced(scans.linear(a, b, initial, how.axis, ends, dtype, how))
    return Traced(scans.scan(y.args[0], how.axis, ends, dtype, how))


def _share(part: Any, total: Any) -> Any:
    """Of logarithms. A masked value has none, even if all before it are masked too."""
    part = Traced(convert(part.node, FLOAT64))
    return np.exp(part - np.where(total == -np.inf, 0, total))
