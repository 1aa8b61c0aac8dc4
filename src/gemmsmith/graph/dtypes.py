"""Which dtypes exist, and what they combine into."""

from __future__ import annotations

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]

BOOL, INT32, INT64, UINT64 = (np.dtype(name) for name in ("bool", "int32", "int64", "uint64"))
FLOAT16, FLOAT32, FLOAT64 = (np.dtype(f"float{bits}") for bits in (16, 32, 64))
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)

NARROW_FLOATS = (FLOAT16, BFLOAT16)
FLOATS = (*NARROW_FLOATS, FLOAT32, FLOAT64)
INTEGERS = tuple(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
_SUPPORTED = {dtype: dtype for dtype in (BOOL, *INTEGERS, *FLOATS)}


def supported(dtype: Any, what: str) -> DType:
    """`dtype` in native byte order, or a TypeError that blames `what`."""
    given = np.dtype(dtype)
    found = _SUPPORTED.get(given if given.isnative else given.newbyteorder())
    if found is None:
        raise TypeError(
            f"{what} has dtype {given}; the supported dtypes are bool, the integers, "
            "float16, bfloat16, float32 and float64"
        )
    return found


def carried(dtype: DType) -> DType:
    """The type in which values of `dtype` are computed and passed from step to step."""
    return FLOAT32 if dtype in NARROW_FLOATS else dtype


def of_product(a: DType, b: DType) -> DType:
    if a in INTEGERS and b in INTEGERS and a.itemsize == b.itemsize == 1:
        return INT32
    return promoted(a, b)


def promoted(a: DType, b: DType) -> DType:
    """`np.result_type`, which has no answer for bfloat16 with float16 or a wide integer."""
    try:
        return _SUPPORTED[np.result_type(a, b)]
    except np.exceptions.DTypePromotionError:
        return promoted(carried(a), carried(b))


def can_store(value: DType, target: DType) -> bool:
    """NumPy's "same_kind" rule: precision may be lost, but not a fraction or a sign."""
    return target in FLOATS or (value not in FLOATS and np.can_cast(value, target, "same_kind"))
