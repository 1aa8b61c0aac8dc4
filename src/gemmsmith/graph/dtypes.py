"""Which dtypes exist, and what they combine into."""

from __future__ import annotations

import importlib
import math
from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]

BOOL, INT32, INT64, UINT64 = (np.dtype(name) for name in ("bool", "int32", "int64", "uint64"))
FLOAT16, FLOAT32, FLOAT64 = (np.dtype(f"float{bits}") for bits in (16, 32, 64))
INTEGERS = tuple(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
COMPLEX64, COMPLEX128 = np.dtype(np.complex64), np.dtype(np.complex128)
_NUMPYS_OWN = {
    dtype: dtype for dtype in (BOOL, *INTEGERS, FLOAT16, FLOAT32, FLOAT64, COMPLEX64, COMPLEX128)
}

# Known by name, because importing ml_dtypes can take a second. Whoever has such an array did so.
_FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
_FROM_ML_DTYPES = ("bfloat16", *_FLOAT8)


def named(name: str) -> DType:
    """One of NumPy's dtypes, or of ml_dtypes'."""
    home = np if hasattr(np, name) else importlib.import_module("ml_dtypes")
    return np.dtype(getattr(home, name))  # type: ignore[no-any-return]


def supported(dtype: Any, what: str) -> DType:
    """`dtype` in native byte order, or a TypeError that blames `what`."""
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    if isinstance(dtype, str) and dtype in _FROM_ML_DTYPES:
        dtype = named(dtype)
    given = np.dtype(dtype)
    native = given if given.isnative else given.newbyteorder()
    if native not in _NUMPYS_OWN and not is_narrow(native):
        raise TypeError(
            f"{what} has dtype {given}; the supported dtypes are bool, the integers, "
            "float8_e4m3fn, float8_e5m2, float16, bfloat16, float32, float64, "
            "complex64 and complex128"
        )
    return _NUMPYS_OWN.get(native, native)


def is_narrow(dtype: DType) -> bool:
    """Whether this is a float with fewer bits than float32."""
    return dtype.type.__name__ in ("float16", *_FROM_ML_DTYPES)


def is_float8(dtype: DType) -> bool:
    return dtype.type.__name__ in _FLOAT8


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or is_narrow(dtype)


def rank(dtype: DType) -> int:
    """0 for whole numbers, 1 for floats and 2 for complex numbers."""
    return 2 if dtype.kind == "c" else int(is_float(dtype))


def real_part(dtype: DType) -> DType:
    return {COMPLEX64: FLOAT32, COMPLEX128: FLOAT64}.get(dtype, dtype)


def complex_of(part: DType) -> DType:
    return COMPLEX128 if part.itemsize == 8 else COMPLEX64


def carried(dtype: DType) -> DType:
    """The type in which values of `dtype` are computed and passed from step to step."""
    return FLOAT32 if is_narrow(dtype) else dtype


def of_product(a: DType | None, b: DType | None, depth: int) -> DType:
    """The dtype of a sum of `depth` products.

    None stands for a quantised operand, which like FP8 takes the type of the other, wider float.
    """
    if a is None or b is None or is_float8(a) or is_float8(b):
        wider = (x for x in (a, b) if x is not None and rank(x) and not is_float8(x))
        return next(wider, FLOAT32)
    if a in INTEGERS and b in INTEGERS and a.itemsize == b.itemsize == 1:
        largest = math.prod(255 if x.kind == "u" else 128 for x in (a, b))
        return INT32 if depth * largest < 2**31 else INT64
    return promoted(a, b)


def promoted(a: DType, b: DType) -> DType:
    """`np.result_type`, which has no answer for some pairs with one of ml_dtypes' floats."""
    try:
        return supported(np.result_type(a, b), "the result")
    except np.exceptions.DTypePromotionError:
        return promoted(carried(a), carried(b))


def can_store(value: DType, target: DType) -> bool:
    """NumPy's "same_kind" rule: precision may go, but no sign, fraction or imaginary part."""
    if rank(value) or rank(target):
        return rank(target) >= rank(value)
    return bool(np.can_cast(value, target, "same_kind"))
