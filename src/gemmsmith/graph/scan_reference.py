"""What a scan must give: the sequential loop over each segment, with floats in float64."""

from __future__ import annotations

from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from gemmsmith.graph.dtypes import carried, rank
from gemmsmith.graph.nodes import Node

Array: TypeAlias = np.ndarray[Any, Any]

UFUNCS: dict[str, Any] = {
    "cumsum": np.add,
    "cumprod": np.multiply,
    "cummax": np.maximum,
    "cummin": np.minimum,
    "logcumsumexp": np.logaddexp,
}


def by_segments(scan: Node, *arrays: Array) -> Array:
    how = scan.detail
    wide = np.promote_types(carried(scan.dtype), np.float64) if rank(scan.dtype) else scan.dtype
    result = np.zeros(scan.shape, wide)
    outputs = np.moveaxis(result, how.axis, 0)
    x, *others = (np.moveaxis(x.astype(wide), how.axis, 0) for x in arrays[: how.operands])
    stops = range(how.size, len(x) + how.size, how.size) if how.size else arrays[-1].tolist()
    for number, (start, stop) in enumerate(pairwise([0, *stops])):
        if how.totals:
            outputs[number] = x[start:stop].sum(0, wide)
            continue
        prefixes, *terms = (
            part[start:stop][:: -1 if how.reverse else 1] for part in (outputs, x, *others[:1])
        )
        if how.operator == "linear_scan":
            first, found = others[1][0], _recurrence(terms[0], terms[1], others[1][0])
        else:
            first = UFUNCS[how.operator].identity
            found = UFUNCS[how.operator].accumulate(terms[0], 0, wide)
        if how.exclusive:
            prefixes[:1], prefixes[1:] = first, found[:-1]
        else:
            prefixes[...] = found
    return result


def _recurrence(a: Array, b: Array, h: Array) -> Array:
    found = np.empty_like(b)
    for t in range(len(b)):
        found[t] = h = a[t] * h + b[t]
    return found
