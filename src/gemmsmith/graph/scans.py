"""Scans and segment totals along one axis, with NumPy's dtypes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gemmsmith.graph import dtypes, products, reductions, tracing, views
from gemmsmith.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType
from gemmsmith.graph.elementwise import Term, apply, broadcast, complex_refusal, convert, where
from gemmsmith.graph.errors import at_least
from gemmsmith.graph.nodes import Node, Shape, constant, node

METHODS = ("auto", "simd", "matmul")

IDENTITIES = {"cumsum": 0, "cumprod": 1, "logcumsumexp": -math.inf}
"""What an exclusive scan starts with. A linear one has its `initial`, and the others have none."""

EXTREMES = ("cummax", "cummin")
OPERATORS = (*IDENTITIES, *EXTREMES, "linear_scan")


class Scan(NamedTuple):
    """The detail of a "scan" node. Its segments have a `size`, or ends in its last argument.

    Before those come its values. A linear scan has `a` and `b` in the result's shape, and then
    `initial`, which has length 1 along the axis.
    """

    totals: bool = False  # one value for each segment, and not for each element; only of sums
    exclusive: bool = False
    reverse: bool = False
    method: str = "auto"
    size: int = 0
    axis: int = 0
    operator: str = "cumsum"

    @classmethod
    def asked(cls, totals: bool, exclusive: Any, reverse: Any, method: Any, size: Any) -> Scan:
        if not isinstance(method, str) or method not in METHODS:
            raise ValueError(f"method is {method!r}; choose one of {METHODS}")
        size = at_least(1, size, "segment_size") or 0
        return cls(totals, bool(exclusive), bool(reverse), method, size)

    @property
    def operands(self) -> int:
        """How many arguments come before any ends."""
        return 3 if self.operator == "linear_scan" else 1


def ends_of(scan: Node) -> Node | None:
    return next(iter(scan.args[scan.detail.operands :]), None)


def scan(x: Node, axis: int | None, ends: Node | None, dtype: DType | None, how: Scan) -> Node:
    """Any but a linear one. With no `axis`, over the flattened array."""
    natural = _natural_dtype(how.operator, x.dtype)
    dtype = _checked(how, natural if how.operator == "logcumsumexp" else x.dtype, dtype or natural)
    if axis is None or not x.ndim:
        x = views.reshape(x, -1)
    how, shape = _placed(how, x.shape, 0 if axis is None else axis, ends)
    if not x.size or (x.shape[how.axis] == 1 and how.exclusive):
        return views.filled(IDENTITIES.get(how.operator, 0), shape, dtype, x)
    if x.shape[how.axis] == 1 and shape == x.shape:
        return convert(x, dtype)
    if dtype.kind == "c" and x.dtype.kind != "c":
        x = convert(x, dtype)
    if how.operator in EXTREMES and not dtypes.rank(x.dtype):  # compared before they can wrap
        return convert(_node([x], ends, shape, x.dtype, how), dtype)
    if how.operator in (*EXTREMES, "logcumsumexp") and not _has_infinities(x.dtype):
        x = convert(x, dtypes.promoted(dtypes.carried(x.dtype), FLOAT32))
    return _node([x], ends, shape, dtype, how)


def linear(
    a: Term, b: Term, initial: Term, axis: int, ends: Node | None, dtype: DType | None, how: Scan
) -> Node:
    """`h = a * h + b`. Python numbers take the dtype of the arrays."""
    how = how._replace(operator="linear_scan")
    natural = _linear_dtype([a, b, initial])
    dtype = _checked(how, natural, dtype or natural)
    a, b, initial = (x if isinstance(x, Node) else constant(x, natural) for x in (a, b, initial))
    how, shape = _placed(how, broadcast(a.shape, b.shape), axis, ends)
    a, b = views.broadcast_to(a, shape), views.broadcast_to(b, shape)
    start = _initial(initial, shape, ends, how)
    if not a.size:
        return views.filled(0, shape, dtype, a, b, initial)
    if shape[how.axis] == 1 and start.shape == shape:
        stepped = start if how.exclusive else _step(a, start, b, dtype)
        return convert(stepped, dtype)
    if start.shape[how.axis] != 1:  # each segment's first step takes in its own
        start, is_first = each_segment(start, ends, shape[how.axis], how), heads(shape, ends, how)
        a, b = where(is_first, 0, a), where(is_first, _step(a, start, b, dtype), b)
        start = _initial(constant(0, natural), shape, ends, how)
    return _node([a, b, start], ends, shape, dtype, how)


def positions(shape: Shape, ends: Node | None, how: Scan) -> Node:
    """How many elements of its segment are scanned before each, to broadcast against `shape`."""
    ones = views.broadcast_to(constant(1, INT64), (shape[how.axis],))
    counted = Scan(exclusive=True, reverse=how.reverse, size=how.size)
    counts = scan(ones, 0, ends, INT64, counted)
    return views.expand_dims(counts, range(1, len(shape) - how.axis))


def heads(shape: Shape, ends: Node | None, how: Scan) -> Node:
    """Whether each element is the first of its segment to be scanned."""
    return apply(np.equal, positions(shape, ends, how), 0)


def each_segment(values: Node, ends: Node | None, length: int, how: Scan) -> Node:
    """A segment's value for each of its elements."""
    ends = ends or constant([*range(how.size, length, how.size), length], INT64)
    return products.per_group(values, ends, how.axis)


def is_well_formed(y: Node) -> bool:
    """Whether a node that was read from a file has a known operator, and operands that suit it."""
    how, operands = y.detail, y.args[: y.detail.operands]
    if how.operator == "cumsum":
        return y.dtype != BOOL
    if how.operator not in OPERATORS or how.totals or how.method != "auto" or y.dtype.kind == "c":
        return False
    if how.operator == "linear_scan":
        shapes = [y.shape, y.shape, _with_length(y.shape, how.axis, 1)]
        is_storable = all(dtypes.can_store(x.dtype, y.dtype) for x in operands)
        return [x.shape for x in operands] == shapes and is_storable and y.dtype != BOOL
    if how.operator == "cumprod":
        return y.dtype != BOOL
    is_whole = how.operator in EXTREMES and y.dtype == y.args[0].dtype and not dtypes.rank(y.dtype)
    is_exclusive_extreme = how.exclusive and how.operator in EXTREMES
    return (is_whole or _has_infinities(y.args[0].dtype)) and not is_exclusive_extreme


def _natural_dtype(operator: str, values: DType) -> DType:
    if operator == "logcumsumexp":
        return values if dtypes.rank(values) else dtypes.promoted(values, FLOAT32)
    return values if operator in EXTREMES else reductions.dtype_of_total(values)


def _linear_dtype(terms: Sequence[Term]) -> DType:
    """That of `a * initial + b`, but that booleans alone count as integers."""
    found = reduce(dtypes.promoted, (x.dtype for x in terms if isinstance(x, Node)), BOOL)
    for number in (np.result_type(type(x)) for x in terms if not isinstance(x, Node)):
        found = number if dtypes.rank(number) > dtypes.rank(found) else found
    return INT64 if found == BOOL else found


def _checked(how: Scan, values: DType, result: DType) -> DType:
    if how.operator != "cumsum" and "c" in (values.kind, result.kind):
        raise complex_refusal(f"gs.{how.operator}")
    if (result == BOOL and how.operator not in EXTREMES) or not dtypes.can_store(values, result):
        what = "sums" if how.operator == "cumsum" else f"the {how.operator}"
        raise TypeError(f"{what} of {values} values cannot be stored as {result}")
    return result


def _has_infinities(dtype: DType) -> bool:
    """Kernels pad their values with the operator's identity."""
    return dtypes.is_float(dtype) and not dtypes.is_float8(dtype)


def _placed(how: Scan, shape: Shape, axis: int, ends: Node | None) -> tuple[Scan, Shape]:
    """The detail for values of this shape, and the shape of the result."""
    if ends is not None and how.size:
        raise ValueError("give `segment_size` or `ends`, but not both")
    axis = normalize_axis_index(axis, len(shape))
    length = shape[axis]
    if ends is not None:
        tracing.use_ends(ends, None, length)
    segments = _segments(length, ends, how)
    size = 0 if ends else min(how.size or length, length)
    method = how.method if how.operator == "cumsum" else "auto"
    placed = how._replace(axis=axis, size=size, method=method)
    return placed, _with_length(shape, axis, segments) if how.totals else shape


def _segments(length: int, ends: Node | None, how: Scan) -> int:
    return ends.size if ends else -(-length // how.size) if how.size else 1


def _initial(initial: Node, shape: Shape, ends: Node | None, how: Scan) -> Node:
    """With all the result's axes. Along the scanned one it has one value, or one a segment."""
    axis, segments = how.axis, _segments(shape[how.axis], ends, how)
    lines = (*shape[:axis], *shape[axis + 1 :])
    try:
        if initial.ndim < len(shape):
            return views.expand_dims(views.broadcast_to(initial, lines), axis)
        count = 1 if initial.shape[axis] == 1 else segments
        return views.broadcast_to(initial, _with_length(shape, axis, count))
    except ValueError:
        raise ValueError(
            f"`initial` has shape {initial.shape}, but must broadcast to {lines} for a value for "
            f"each line, or to {_with_length(shape, axis, segments)} for one for each segment"
        ) from None


def _step(a: Node, h: Node, b: Node, dtype: DType) -> Node:
    a, h, b = (convert(x, FLOAT64 if dtypes.rank(dtype) else dtype) for x in (a, h, b))
    return apply(np.add, apply(np.multiply, a, h), b)


def _with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _node(operands: list[Node], ends: Node | None, shape: Shape, dtype: DType, how: Scan) -> Node:
    return node("scan", [*operands, ends] if ends else operands, shape, dtype, how)
