"""PyTorch's rules for dtypes, on traced arrays: promotion, casts and Python numbers."""

from __future__ import annotations

import math
from functools import cache, reduce
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from gemmsmith.graph import dtypes, elementwise
from gemmsmith.graph.dtypes import DType
from gemmsmith.graph.elementwise import Term
from gemmsmith.graph.gradients import detached
from gemmsmith.graph.nodes import Node
from gemmsmith.graph.operations import COMPARISONS, UFUNCS
from gemmsmith.graph.tapes import Varying, derived
from gemmsmith.graph.traced import Traced, as_term
from gemmsmith.interop.torch.dtypes import numpy_dtype, torch_dtype

_OF_FLOATS = frozenset(
    ufunc for ufunc in UFUNCS if ufunc.types[0][0] == "e" or ufunc is np.reciprocal
) | {np.divide}
"""The ufuncs whose PyTorch counterparts turn integers into the default float type."""

_ROUNDED_FIRST = frozenset(getattr(np, name) for name in (*COMPARISONS, "remainder", "fmod"))
"""Discontinuous ufuncs, for which it matters that PyTorch rounds operands to the common type."""


def is_number(x: Any) -> bool:
    return issubclass(type(x), int | float | complex | np.generic | Varying)


def result_type(*operands: Any, to_float: bool = False) -> DType:
    """FP8, which PyTorch cannot promote, counts as float32."""
    kinds = frozenset(map(_kind, map(_term, operands)))
    return _result_type(kinds, to_float, torch.get_default_dtype())


def _term(x: Any) -> Term:
    """NumPy's scalars count as Python's numbers."""
    number = x.item() if issubclass(type(x), np.generic) else x
    return number if type(number) is bool else as_term(number)


def _kind(term: Term) -> Any:
    if not isinstance(term, Node):
        return term.__class__
    return min(term.ndim, 1), dtypes.FLOAT32 if dtypes.is_float8(term.dtype) else term.dtype


@cache
def _result_type(kinds: frozenset[Any], to_float: bool, default: torch.dtype) -> DType:
    """Tensors with axes outrank those with none, which outrank numbers."""
    found: Any = next((kind(1) for kind in (complex, float, int) if kind in kinds), True)
    for ndim in (0, 1):
        if group := [torch_dtype(x[1]) for x in kinds if isinstance(x, tuple) and x[0] == ndim]:
            with _disable_current_modes():
                dtype = reduce(torch.promote_types, group)
                example = torch.empty((0,) * ndim, dtype=dtype, device="meta")
                found = example if found is True else example.to(torch.result_type(example, found))
    common = numpy_dtype(torch.result_type(found, found))
    return numpy_dtype(default) if to_float and not dtypes.rank(common) else common


def converted(x: Any, dtype: DType) -> Any:
    """`x` as an operand. A narrow float is not rounded, and an integer that does not fit wraps."""
    term = _term(x)
    if isinstance(term, int) and dtype in dtypes.INTEGERS:
        term = derived(_wrapped, term, dtype)
    return Traced(elementwise.convert(term, dtype))


def _wrapped(number: int, dtype: DType) -> Any:
    return np.array(number).astype(dtype).item()


def promoted(*operands: Any, to_float: bool = False) -> list[Any]:
    dtype = result_type(*operands, to_float=to_float)
    return [converted(x, dtype) for x in operands]


def applied(ufunc: np.ufunc, *operands: Any) -> Any:
    """A ufunc, in the dtype that PyTorch would choose."""
    dtype = result_type(*operands, to_float=ufunc in _OF_FLOATS)
    if ufunc in _ROUNDED_FIRST and dtypes.is_narrow(dtype):
        return ufunc(*(_rounded(x, dtype) for x in operands))
    return ufunc(*(converted(x, dtype) for x in operands))


def _rounded(x: Any, dtype: DType) -> Any:
    if is_number(x):
        with np.errstate(over="ignore"):
            return converted(float(np.array(float(x), dtype)), dtype)
    term = converted(x, dtype)
    return term if getattr(x, "dtype", None) == dtype else term.astype(dtype)


def fitted(x: Any, dtype: DType) -> Any:
    """A fill value or a bound in this dtype. Here PyTorch refuses a number that does not fit."""
    if is_number(x) and dtype != dtypes.BOOL:
        number: Any = _term(x)
        if dtypes.rank(dtype):
            largest = torch.finfo(torch_dtype(dtype)).max
            fits = not any(largest < abs(part) < math.inf for part in (number.real, number.imag))
        else:
            limits = np.iinfo(dtype)
            fits = (limits.min or -limits.max) <= number.real <= limits.max
        if not fits or (number.imag and dtype.kind != "c"):
            raise OverflowError(f"{number} cannot be converted to {dtype} without overflow")
        x = number if dtype.kind == "c" else number.real if dtypes.rank(dtype) else int(number.real)
    return converted(x, dtype)


def cast(x: Any, dtype: Any) -> Any:
    """`x.to(dtype)`, which is `x` itself if `dtype` is None or its own."""
    wanted = x.dtype if dtype is None else dtypes.supported(dtype, "`dtype`")
    if wanted != x.dtype and dtypes.is_float8(wanted) and (largest := _saturation(wanted)):
        wide = converted(x, dtypes.FLOAT32)
        x = _with_gradient_of(wide, np.clip(wide, -largest, largest))
    return x if dtype is None else x.astype(wanted, copy=False)


def _with_gradient_of(x: Any, values: Any) -> Any:
    """The `values`, which differ from `x` only where it is large, as if they were a copy of it."""
    finite: Any = np.where(np.isfinite(x), x, 0)
    return values.viewed(detached) - (finite.viewed(detached) - finite)


@cache
def _saturation(dtype: DType) -> float | None:
    """What a cast makes of infinity, if that is finite. It differs between PyTorch's versions."""
    with _disable_current_modes():
        found = torch.tensor(math.inf, device="cpu").to(torch_dtype(dtype)).item()
    return found if math.isfinite(found) else None


def floats(x: Any, name: str) -> Any:
    """`x`, which PyTorch would refuse if it held integers."""
    if not dtypes.rank(x.dtype):
        raise TypeError(f"{name} takes floats, not {x.dtype}")
    return x
