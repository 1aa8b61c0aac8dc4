"""Stable sorts of small whole numbers, which route tokens and order the terms of a scatter."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import numpy as np

from gemmsmith.graph.dtypes import INT64
from gemmsmith.graph.nodes import VIEWS, Node, node, value_of

LONGEST = 2**31 - 1
"""The most keys, and the most bins, that a sort takes."""


class Sorting(NamedTuple):
    """The detail of a "sorted" node, whose argument is a vector of integer keys.

    Its "order" has the keys' places, bin by bin. Bin b has those from its "bounds" b to b + 1.
    A negative key counts from the last bin if it `wraps`. Keys outside all bins come last.
    With no `bins`, the keys may be any integers, and there is only an order.
    """

    field: Literal["order", "bounds"]
    bins: int | None
    wraps: bool = False

    def reference(self, keys: Any) -> Any:
        if self.bins is not None:
            keys = keys.astype(np.int64)
            keys = np.where(self.wraps & (keys < 0), keys + self.bins, keys)
            keys = np.where((keys >= 0) & (keys < self.bins), keys, self.bins)
        if self.field == "order":
            return np.argsort(keys, stable=True)
        return np.searchsorted(np.sort(keys), np.arange((self.bins or 0) + 1))


def order(keys: Node, bins: int | None, wraps: bool = False) -> Node:
    return _sorted(keys, keys.size, Sorting("order", bins, wraps))


def bounds(keys: Node, bins: int, wraps: bool = False) -> Node:
    return _sorted(keys, bins + 1, Sorting("bounds", bins, wraps))


def _sorted(keys: Node, size: int, how: Sorting) -> Node:
    if keys.size > LONGEST or (how.bins or 0) > LONGEST:
        raise ValueError(f"cannot sort or scatter more than {LONGEST:,} indices or places")
    return node("sorted", [keys], (size,), INT64, how)


def bound_of(index: Node) -> int | None:
    """A number that these indices are known to be below. They are then not negative either."""
    while index.op in (*VIEWS, "indexed") or (index.op == "cast" and index.dtype == INT64):
        index = index.args[0]
    if index.op == "position" and index.dtype == INT64:
        return int(index.shape[index.detail])
    if index.op == "sorted":
        return index.args[0].size + bool(index.detail.field == "bounds")
    if index.op == "reduce" and index.dtype == INT64 and index.detail.field == 1:
        return int(index.args[0].shape[index.detail.axis])
    if index.op == "floor_divide" and index.args[1].op == "constant" and index.dtype == INT64:
        whole, least = bound_of(index.args[0]), int(value_of(index.args[1]).min(initial=2**62))
        return -(-whole // least) if whole and least > 0 else None
    return None


def keys_counted_by(ends: Node) -> tuple[int, bool] | None:
    """For the running sum of a count of keys: how many there are, and whether all are counted."""

    def uncast(x: Node) -> Node:
        while x.op == "cast" and x.dtype.itemsize >= 4:
            x = x.args[0]
        return x

    scan = uncast(ends)
    if scan.op != "scan" or scan.detail != type(scan.detail)(size=ends.size) or ends.ndim != 1:
        return None
    if (counts := uncast(scan.args[0])).op != "subtract" or scan.dtype.itemsize < 4:
        return None
    stops, starts = counts.args
    source = stops.args[0] if stops.op in VIEWS else stops
    is_count = source.op == "sorted" and source.detail.field == "bounds"
    steps = [(x.op, x.args, x.detail) for x in (stops, starts)]
    if not is_count or steps != [("slice", (source,), ((i, 1),)) for i in (1, 0)]:
        return None
    (keys,), bins = source.args, source.detail.bins
    bound = keys.detail.length if keys.op == "checked" else bound_of(keys)
    is_exact = keys.size <= 1 << 24  # the counts may have passed through float32
    return (keys.size, bound is not None and bound <= bins) if is_exact else None
