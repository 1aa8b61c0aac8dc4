"""Prefix sums and segment totals along one axis, with NumPy's dtypes."""

from __future__ import annotations

from typing import Any, NamedTuple

from numpy.lib.array_utils import normalize_axis_index

from gemmsmith.graph import dtypes, reductions, tracing, views
from gemmsmith.graph.dtypes import DType
from gemmsmith.graph.elementwise import convert
from gemmsmith.graph.errors import at_least
from gemmsmith.graph.nodes import Node, node

METHODS = ("auto", "simd", "matmul")


class Scan(NamedTuple):
    """The detail of a "scan" node. Its segments have a `size`, or ends in its second argument."""

    totals: bool = False  # one value for each segment, and not for each element
    exclusive: bool = False
    reverse: bool = False
    method: str = "auto"
    size: int = 0
    axis: int = 0

    @classmethod
    def asked(cls, totals: bool, exclusive: Any, reverse: Any, method: Any, size: Any) -> Scan:
        if not isinstance(method, str) or method not in METHODS:
            raise ValueError(f"method is {method!r}; choose one of {METHODS}")
        size = at_least(1, size, "segment_size") or 0
        return cls(totals, bool(exclusive), bool(reverse), method, size)


def scan(x: Node, axis: int | None, ends: Node | None, dtype: DType | None, how: Scan) -> Node:
    """With no `axis`, over the flattened array."""
    if ends is not None and how.size:
        raise ValueError("give `segment_size` or `ends`, but not both")
    dtype = dtype or reductions.dtype_of_total(x.dtype)
    if dtype == dtypes.BOOL or not dtypes.can_store(x.dtype, dtype):
        raise TypeError(f"sums of {x.dtype} values cannot be stored as {dtype}")
    if axis is None or not x.ndim:
        x = views.reshape(x, -1)
    axis = normalize_axis_index(0 if axis is None else axis, x.ndim)
    length = x.shape[axis]
    if ends is not None:
        tracing.use_ends(ends, None, length)
    segments = ends.size if ends else -(-length // how.size) if how.size else 1
    shape = (*x.shape[:axis], segments if how.totals else length, *x.shape[axis + 1 :])
    if not x.size or (length == 1 and how.exclusive):
        return views.filled(0, shape, dtype, x)
    if length == 1 and shape == x.shape:
        return convert(x, dtype)
    if dtype.kind == "c" and x.dtype.kind != "c":
        x = convert(x, dtype)
    how = how._replace(axis=axis, size=0 if ends else min(how.size or length, length))
    return node("scan", [x, ends] if ends else [x], shape, dtype, how)
