"""Running sums, products and extremes."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from gemmsmith.graph import dtypes, scans
from gemmsmith.graph.scan_gradients import is_taken
from gemmsmith.graph.traced import Traced
from gemmsmith.interop.torch.functions.reductions import Extremes
from gemmsmith.interop.torch.functions.table import stands_for
from gemmsmith.interop.torch.functions.views import axis_of
from gemmsmith.interop.torch.promotion import cast, converted, floats


def _scanned(operator: str, x: Any, dim: int) -> Any:
    found = scans.scan(x.node, axis_of(x, dim), None, x.dtype, scans.Scan(operator=operator))
    return Traced(found).reshape(x.shape)


def _totals(operator: str, input: Any, dim: int, *, dtype: Any = None) -> Any:
    is_whole = dtype is None and not dtypes.rank(input.dtype)
    terms = converted(input, dtypes.INT64) if is_whole else cast(input, dtype)
    return _scanned(operator, terms, dim)


def _extremes(operator: str, input: Any, dim: int) -> Extremes:
    values = _scanned(operator, input, dim)
    places: Any = 0
    if input.ndim:
        places = Traced(scans.positions(input.shape, None, scans.Scan(axis=axis_of(input, dim))))
    return Extremes(values, _scanned("cummax", np.where(is_taken(input, values), places, 0), dim))


@stands_for("logcumsumexp")
def _logcumsumexp(input: Any, dim: int) -> Any:
    return _scanned("logcumsumexp", floats(input, "logcumsumexp"), dim)


for _name in ("cumsum", "cumprod"):
    stands_for(_name)(partial(_totals, _name))
for _name in scans.EXTREMES:
    stands_for(_name)(partial(_extremes, _name))
