"""NumPy's accumulating functions, for traced arrays."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from gemmsmith.graph import dtypes, scans
from gemmsmith.graph.scan_reference import UFUNCS
from gemmsmith.graph.traced import FUNCTIONS, Traced


def _scan(operator: str, a: Traced, axis: int | None = None, dtype: Any = None) -> Traced:
    wanted = None if dtype is None else dtypes.supported(dtype, "`dtype=`")
    terms = a if wanted is None or wanted == a.dtype else a.astype(wanted)
    return Traced(scans.scan(terms.node, axis, None, wanted, scans.Scan(operator=operator)))


def _accumulate(operator: str, array: Traced, axis: int = 0, dtype: Any = None) -> Traced:
    if not array.ndim:
        raise TypeError("cannot accumulate on a scalar")
    if dtype is None and operator == "logcumsumexp":
        dtype = np.logaddexp.resolve_dtypes((array.dtype, array.dtype, None))[-1]
    return _scan(operator, array, axis, dtype)


def _logical(operator: str, array: Traced, axis: int = 0) -> Traced:
    return _accumulate(operator, array, axis, bool)


def _cumulative(operator: str, x: Traced, *, axis: int | None = None, dtype: Any = None) -> Traced:
    if axis is None and x.ndim > 1:
        name = operator.replace("cum", "np.cumulative_")
        raise ValueError(f"{name} needs an `axis` for an array of shape {x.shape}")
    return _scan(operator, x, axis, dtype)


FUNCTIONS.update({(f, "accumulate"): partial(_accumulate, name) for name, f in UFUNCS.items()})
FUNCTIONS[np.logical_or, "accumulate"] = partial(_logical, "cummax")
FUNCTIONS[np.logical_and, "accumulate"] = partial(_logical, "cummin")
FUNCTIONS[np.cumsum] = partial(_scan, "cumsum")
FUNCTIONS[np.cumprod] = partial(_scan, "cumprod")
FUNCTIONS[np.cumulative_sum] = partial(_cumulative, "cumsum")
FUNCTIONS[np.cumulative_prod] = partial(_cumulative, "cumprod")
