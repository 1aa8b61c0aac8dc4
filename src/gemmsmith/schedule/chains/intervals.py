"""Bounds on a mask's values over each tile, by interval arithmetic, as more graph.

A boolean's bounds say whether it must hold and whether it may. A number's are float64, and NaN
stands for a bound that is not known.
"""

from __future__ import annotations

import math
from functools import partial, reduce

import numpy as np

from gemmsmith.graph import states
from gemmsmith.graph.dtypes import BOOL, FLOAT32, FLOAT64, INTEGERS, DType, is_narrow
from gemmsmith.graph.elementwise import apply, convert, where
from gemmsmith.graph.nodes import Node, constant
from gemmsmith.schedule.chains.frames import Frame

Bounds = tuple[Node, Node]

_EXACT = 2**52
_and, _or, _not = (partial(apply, x) for x in (np.bitwise_and, np.bitwise_or, np.invert))


class Intervals:
    """For tiles of so many rows and keys. What runs along only one of these has exact bounds."""

    def __init__(self, frame: Frame, rows: int, keys: int) -> None:
        self._frame, self._sizes = frame, {frame.rows: rows, frame.keys: keys}
        self._known: dict[Node, Bounds] = {}

    def of(self, x: Node) -> Bounds:
        if x not in self._known:
            is_line = 1 in x.shape[-2:] or self._frame.is_read(x)
            low, high = self._exact(x) if is_line else self._derived(x)
            self._known[x] = _unless_wrapped(low, high, x.dtype)
        return self._known[x]

    def _exact(self, x: Node) -> Bounds:
        def extreme(kind: str) -> Node:
            value = self._frame.sources.get(x, x)
            for axis, size in self._sizes.items() if x.shape else ():
                value = states.reduce_blocks(kind, value, axis, size)
            return value if x.dtype == BOOL else convert(value, FLOAT64)

        return extreme("min"), extreme("max")

    def _derived(self, x: Node) -> Bounds:
        args = list(map(self.of, x.args))
        if x.args[-1].dtype == BOOL == x.dtype:
            found = _of_logic(x.op, *args)
        elif x.dtype == BOOL:
            found = _of_comparison(x.op, *args)
        elif all(y.dtype in INTEGERS for y in (x, *x.args)):
            found = _of_arithmetic(x.op, *args)
        elif x.op == "cast" and _widens(x.args[0].dtype, x.dtype):
            found = args[0]
        else:
            found = None
        if x.dtype == BOOL:
            return found or (constant(False, BOOL), constant(True, BOOL))
        return found or (constant(math.nan, FLOAT64),) * 2


def _widens(source: DType, target: DType) -> bool:
    return source != BOOL if target == FLOAT64 else target == FLOAT32 and is_narrow(source)


def _unless_wrapped(low: Node, high: Node, dtype: DType) -> Bounds:
    """Integers wrap at their limits, and large ones have no float64 of their own."""
    if dtype not in INTEGERS:
        return low, high
    least, most = max(np.iinfo(dtype).min, -_EXACT), min(np.iinfo(dtype).max, _EXACT)
    fits = _and(apply(np.greater_equal, low, least), apply(np.less_equal, high, most))
    return where(fits, low, math.nan), where(fits, high, math.nan)


def _negated(x: Bounds) -> Bounds:
    return _not(x[1]), _not(x[0])


def _both(x: Bounds, y: Bounds) -> Bounds:
    return _and(x[0], y[0]), _and(x[1], y[1])


def _either(x: Bounds, y: Bounds) -> Bounds:
    return _or(x[0], y[0]), _or(x[1], y[1])


def _of_logic(op: str, *args: Bounds) -> Bounds | None:
    match op:
        case "logical_and" | "bitwise_and" | "multiply" | "minimum":
            return _both(*args)
        case "logical_or" | "bitwise_or" | "add" | "maximum":
            return _either(*args)
        case "logical_not" | "invert":
            return _negated(*args)
        case "equal":
            return _either(_both(*args), _both(*map(_negated, args)))
        case "logical_xor" | "bitwise_xor" | "not_equal":
            return _both(_either(*args), _negated(_both(*args)))
        case "where":
            return _either(_both(args[0], args[1]), _both(_negated(args[0]), args[2]))
    return None


def _of_comparison(op: str, x: Bounds, y: Bounds | None = None) -> Bounds | None:
    """Each test is false of NaN, so that an unknown bound decides nothing."""
    if op == "cast":
        op, y = "not_equal", (constant(0, FLOAT64),) * 2
    if y is None:
        return None
    if op.startswith("greater"):
        op, x, y = op.replace("greater", "less"), y, x
    if op in ("less", "less_equal"):
        opposite = np.greater_equal if op == "less" else np.greater
        return apply(getattr(np, op), x[1], y[0]), _not(apply(opposite, x[0], y[1]))
    if op in ("equal", "not_equal"):
        is_one_value = _and(apply(np.less_equal, x[1], y[0]), apply(np.less_equal, y[1], x[0]))
        are_apart = _or(apply(np.less, x[1], y[0]), apply(np.less, y[1], x[0]))
        equal = is_one_value, _not(are_apart)
        return equal if op == "equal" else _negated(equal)
    return None


def _of_arithmetic(op: str, x: Bounds, y: Bounds | None = None) -> Bounds | None:
    low, high = x
    match op, y:
        case "cast", None:
            return x
        case "negative", None:
            return apply(np.negative, high), apply(np.negative, low)
        case "absolute", None:
            least = apply(np.maximum, apply(np.maximum, low, apply(np.negative, high)), 0)
            return least, apply(np.maximum, high, apply(np.negative, low))
        case "add" | "subtract" | "multiply" | "maximum" | "minimum", (_, _):
            corners = [apply(getattr(np, op), a, b) for a in x for b in y]
            lowest, highest = (reduce(partial(apply, f), corners) for f in (np.minimum, np.maximum))
            return lowest, highest
    return None
