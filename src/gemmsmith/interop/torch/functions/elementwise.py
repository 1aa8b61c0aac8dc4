"""PyTorch's element-wise functions.

A declared operation gets its spellings from its declaration. Here are only those whose meaning
differs in PyTorch, and the functions that are formulas of several operations.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from gemmsmith.graph import dtypes, elementwise
from gemmsmith.graph.checks import NonZero
from gemmsmith.graph.dtypes import BOOL
from gemmsmith.graph.nodes import node
from gemmsmith.graph.operations import OPERATIONS, Operation, activations
from gemmsmith.graph.traced import Traced
from gemmsmith.interop.torch.functions.table import Function, stands_for
from gemmsmith.interop.torch.promotion import (
    applied,
    converted,
    fitted,
    floats,
    is_number,
    promoted,
    result_type,
)

_DIFFERENT: dict[str, Callable[..., Any]] = {}


def _instead_of(op: str) -> Callable[[Function], Function]:
    """Registers what the spellings of a declared operation mean in PyTorch."""

    def register(function: Function) -> Function:
        _DIFFERENT[op] = function
        return function

    return register


def scaled(x: Any, factor: Any) -> Any:
    """In `x`'s dtype, as an `alpha` or a `beta` does it."""
    return x if factor == 1 else x * converted(factor, x.dtype)


def _with_alpha(ufunc: np.ufunc, input: Any, other: Any, *, alpha: Any = 1) -> Any:
    left, right = promoted(input, other)
    if dtypes.rank(result_type(alpha)) > dtypes.rank(left.dtype):
        raise TypeError(f"alpha is {alpha!r}, which cannot scale {left.dtype} values")
    return ufunc(left, scaled(right, alpha))


add = _instead_of("add")(partial(_with_alpha, np.add))


@_instead_of("subtract")
def sub(input: Any, other: Any, *, alpha: Any = 1) -> Any:
    if BOOL in (result_type(input), result_type(other)):
        raise TypeError("PyTorch does not subtract booleans; use `^` or `~`")
    return _with_alpha(np.subtract, input, other, alpha=alpha)


@stands_for(Tensor.__rsub__, "aten.rsub.Tensor", "aten.rsub.Scalar")
def rsub(input: Any, other: Any, alpha: Any = 1) -> Any:
    return sub(other, input, alpha=alpha)


@_instead_of("divide")
def div(
    input: Any, other: Any, *, rounding_mode: str | None = None, is_checked: bool = True
) -> Any:
    if rounding_mode is None:
        return applied(np.divide, input, other)
    if rounding_mode not in ("floor", "trunc"):
        raise ValueError(f"rounding_mode is {rounding_mode!r}; choose None, 'floor' or 'trunc'")
    x, y = promoted(input, _divisor(input, other, is_checked))
    if rounding_mode == "floor":
        return x // y
    return np.trunc(x / y) if dtypes.rank(x.dtype) else (x - np.fmod(x, y)) // y


@_instead_of("floor_divide")
def floor_divide(input: Any, other: Any, *, is_checked: bool = True) -> Any:
    return div(input, other, rounding_mode="floor", is_checked=is_checked)


@_instead_of("remainder")
def remainder(input: Any, other: Any, *, is_checked: bool = True) -> Any:
    return applied(np.remainder, input, _divisor(input, other, is_checked))


@_instead_of("fmod")
def fmod(input: Any, other: Any, *, is_checked: bool = True) -> Any:
    return applied(np.fmod, input, _divisor(input, other, is_checked))


DIVISIONS = frozenset({div, floor_divide, remainder, fmod})
"""On the CPU, and only there, PyTorch checks that these divide no integer by zero."""


def _divisor(x: Any, y: Any, is_checked: bool) -> Any:
    dtype = result_type(x, y)
    if dtype == BOOL:
        raise TypeError("PyTorch has no division of booleans that rounds")
    if dtypes.rank(dtype) or not is_checked or 0 in (*np.shape(x), *np.shape(y)):
        return y
    divisor = converted(y, dtype).node
    if is_number(y):
        NonZero().run(np.array(y).astype(dtype))
        return y
    return Traced(node("checked", [divisor], divisor.shape, dtype, NonZero()))


@_instead_of("power")
def pow(input: Any, exponent: Any) -> Any:
    x, y = promoted(input, exponent)
    if x.dtype == BOOL:
        return x | ~y
    if not dtypes.rank(x.dtype) and not is_number(exponent) and x.dtype.kind == "i":
        return _signed_power(x, y)
    if is_number(exponent) and not dtypes.rank(x.dtype) and exponent < 0:
        raise ValueError("integers to negative integer powers are not allowed")
    if is_number(exponent) and exponent in (0.5, -0.5) and x.dtype != dtypes.FLOAT16:
        return np.sqrt(x) if exponent > 0 else rsqrt(x)  # as PyTorch does, but not in float16
    return np.power(x, y)


def _signed_power(x: Any, y: Any) -> Any:
    """A negative power rounds to zero, unless the base is 1 or -1."""
    exponent = np.where(y < 0, y & 1, y)
    power = Traced(elementwise.combine("power", [x.node, exponent.node], x.dtype))
    return np.where((y < 0) & (abs(x) != 1), 0, power)


@_instead_of("square")
def square(input: Any) -> Any:
    return pow(input, 2)


@stands_for("rsqrt", "aten.rsqrt.default")
def rsqrt(input: Any) -> Any:
    return np.reciprocal(applied(np.sqrt, input))


@_instead_of("rint")
def round(input: Any) -> Any:
    return np.rint(input) if dtypes.rank(input.dtype) else input.copy()


@_instead_of("sign")
def sign(input: Any) -> Any:
    """NaN gives 0, where NumPy gives NaN."""
    if input.dtype == BOOL:
        return input.copy()
    return np.where(np.isnan(input), converted(0, input.dtype), np.sign(input))


@_instead_of("heaviside")
def heaviside(input: Any, values: Any) -> Any:
    """NaN gives 0, where NumPy gives NaN."""
    if input.dtype != values.dtype:
        raise TypeError(f"heaviside takes one dtype, not {input.dtype} and {values.dtype}")
    return np.where(input == 0, values, converted(input > 0, input.dtype))


@stands_for(torch.where)
def where(condition: Any, input: Any, other: Any) -> Any:
    if condition.dtype not in (BOOL, np.uint8):
        raise TypeError(f"the condition of `where` must be boolean, not {condition.dtype}")
    dtype = result_type(input, other)
    operand = converted if dtypes.is_narrow(dtype) else fitted
    return np.where(condition, operand(input, dtype), operand(other, dtype))


@stands_for(Tensor.where)
def _where_method(input: Any, condition: Any, other: Any) -> Any:
    return where(condition, input, other)


@stands_for("masked_fill", "aten.masked_fill.Scalar", "aten.masked_fill.Tensor")
def masked_fill(input: Any, mask: Any, value: Any) -> Any:
    if mask.dtype != BOOL:
        raise TypeError(f"the mask must be boolean, not {mask.dtype}")
    if np.ndim(value):
        raise ValueError(f"the value must have no axes, but has shape {value.shape}")
    if isinstance(value, Traced) and value.dtype.kind == "c" != input.dtype.kind:
        raise TypeError(f"a complex value cannot fill a tensor of {input.dtype}")
    return np.where(mask, fitted(value, input.dtype), input)


@stands_for("clamp", "clip", "aten.clamp.default", "aten.clamp.Tensor")
def clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    """A bound that is NaN gives NaN. On a bound, the whole gradient goes to the input."""
    bounds = [(x, f) for x, f in ((min, np.less), (max, np.greater)) if x is not None]
    if not bounds:
        raise ValueError("clamp needs `min` or `max`")
    x = converted(input, result_type(input, *(bound for bound, _ in bounds)))
    for given, is_beyond in bounds:
        bound = fitted(given, x.dtype)
        replaces = is_beyond(x, bound)
        if not is_number(given) or (math.isnan(given) and (len(bounds) > 1 or _lone_nan_spreads())):
            replaces = replaces | np.isnan(bound)
        x = np.where(replaces, bound, x)
    return x


@cache
def _lone_nan_spreads() -> bool:
    """Some versions of PyTorch ignore a number that is NaN if it is the only bound."""
    with _disable_current_modes():
        return math.isnan(torch.zeros((), device="cpu").clamp(max=math.nan))


@stands_for("F.hardtanh", "aten.hardtanh.default")
def hardtanh(input: Any, min_val: Any = -1.0, max_val: Any = 1.0) -> Any:
    """On a bound, the gradient is 0."""
    if min_val > max_val:
        raise ValueError(f"min_val is {min_val}, which is greater than max_val, {max_val}")
    if input.dtype.kind == "u" and min_val < 0:
        raise ValueError(f"min_val is {min_val}, which {input.dtype} cannot hold")
    low, high = fitted(min_val, input.dtype), fitted(max_val, input.dtype)
    if math.isnan(min_val) or math.isnan(max_val):
        return input + math.nan
    return np.where(input <= low, low, np.where(input >= high, high, input))


@stands_for(F.relu6)
def relu6(input: Any) -> Any:
    return hardtanh(input, 0, 6)


@_instead_of("relu")
def relu(input: Any) -> Any:
    if input.dtype == BOOL:
        raise TypeError("relu takes no booleans")
    return activations.relu(*promoted(input))


@_instead_of("softplus")
def softplus(input: Any, beta: float = 1, threshold: float = 20) -> Any:
    steep = scaled(floats(input, "softplus"), beta)
    soft = activations.softplus(*promoted(steep))
    return np.where(steep > threshold, input, soft if beta == 1 else div(soft, beta))


@cache
def _takes_integers(operation: Operation) -> bool:
    """What only `torch.nn.functional` has takes none, unless PyTorch composes it in Python."""
    if any("." not in spelling for spelling in operation.torch.split()):
        return True
    return not hasattr(torch.ops.aten, operation.name)


def _activation(operation: Operation, input: Any, *args: Any, **kwargs: Any) -> Any:
    if not _takes_integers(operation):
        floats(input, operation.name)
    y = getattr(activations, operation.name)(*promoted(input, to_float=True), *args, **kwargs)
    if operation.is_gated:
        is_lowest = applied(np.equal, input, -math.inf)
        return np.where(is_lowest, converted(math.nan, y.dtype), y)
    return y


def _same_meaning(operation: Operation) -> Callable[..., Any]:
    """The declared operation, in the dtype that PyTorch's rules choose."""
    if not (ufunc := operation.ufunc):
        return partial(_activation, operation)
    if operation.arity == 1:
        return lambda input: applied(ufunc, input)
    return lambda input, other: applied(ufunc, input, other)


for _op, _operation in OPERATIONS.items():
    stands_for(*_operation.torch.split())(_DIFFERENT.get(_op) or _same_meaning(_operation))
