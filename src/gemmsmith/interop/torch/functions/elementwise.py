"""Element-wise functions and activations."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, special
from torch.utils._python_dispatch import _disable_current_modes

from gemmsmith.graph import dtypes, elementwise
from gemmsmith.graph.checks import NonZero
from gemmsmith.graph.dtypes import BOOL
from gemmsmith.graph.nodes import node
from gemmsmith.graph.traced import Traced
from gemmsmith.interop.torch.functions.table import IN_PLACE, stands_for
from gemmsmith.interop.torch.promotion import (
    applied,
    converted,
    fitted,
    floats,
    is_number,
    promoted,
    result_type,
)

_TWINS: dict[Any, tuple[Any, ...]] = {
    **{
        getattr(np, name): (name,)
        for name in (
            *("sqrt", "exp", "log", "log2", "log10", "sin", "cos", "tan", "sinh", "cosh", "tanh"),
            *("hypot", "logaddexp", "copysign", "deg2rad", "rad2deg", "reciprocal"),
            *("maximum", "minimum", "fmax", "fmin", "floor", "ceil"),
            *("isnan", "isinf", "isfinite", "signbit"),
        )
    },
    **{
        getattr(np, f"arc{name}"): (f"arc{name}", f"a{name}")
        for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")
    },
    np.multiply: ("mul", "multiply"),
    np.negative: ("neg", "negative"),
    np.absolute: ("abs", "absolute"),
    np.trunc: ("trunc", "fix"),
    np.exp2: ("exp2", special.exp2),
    np.expm1: ("expm1", special.expm1),
    np.log1p: ("log1p", special.log1p),
    np.equal: ("eq", Tensor.__eq__),
    np.not_equal: ("ne", "not_equal"),
    np.less: ("lt", "less"),
    np.less_equal: ("le", "less_equal"),
    np.greater: ("gt", "greater"),
    np.greater_equal: ("ge", "greater_equal"),
    np.bitwise_and: ("bitwise_and", Tensor.__and__),
    np.bitwise_or: ("bitwise_or", Tensor.__or__),
    np.bitwise_xor: ("bitwise_xor", Tensor.__xor__),
    np.invert: ("bitwise_not",),
    np.left_shift: ("bitwise_left_shift", Tensor.__lshift__),
    np.right_shift: ("bitwise_right_shift", Tensor.__rshift__),
}
"""The ufuncs that mean the same in PyTorch, once its rules have chosen the dtype."""


def _twin(ufunc: np.ufunc) -> Callable[..., Any]:
    if ufunc.nin == 1:
        return lambda input: applied(ufunc, input)
    return lambda input, other: applied(ufunc, input, other)


for _ufunc, _originals in _TWINS.items():
    stands_for(*_originals)(_twin(_ufunc))
for _ufunc in (np.logical_and, np.logical_or, np.logical_xor, np.logical_not):
    stands_for(_ufunc.__name__)(_twin(_ufunc))


def scaled(x: Any, factor: Any) -> Any:
    """In `x`'s dtype, as an `alpha` or a `beta` does it."""
    return x if factor == 1 else x * converted(factor, x.dtype)


def _with_alpha(ufunc: np.ufunc, input: Any, other: Any, *, alpha: Any = 1) -> Any:
    left, right = promoted(input, other)
    if dtypes.rank(result_type(alpha)) > dtypes.rank(left.dtype):
        raise TypeError(f"alpha is {alpha!r}, which cannot scale {left.dtype} values")
    return ufunc(left, scaled(right, alpha))


add = stands_for("add")(partial(_with_alpha, np.add))


@stands_for("sub", "subtract")
def sub(input: Any, other: Any, *, alpha: Any = 1) -> Any:
    if BOOL in (result_type(input), result_type(other)):
        raise TypeError("PyTorch does not subtract booleans; use `^` or `~`")
    return _with_alpha(np.subtract, input, other, alpha=alpha)


@stands_for(Tensor.__rsub__)
def rsub(input: Any, other: Any, alpha: Any = 1) -> Any:
    return sub(other, input, alpha=alpha)


@stands_for("div", "divide", "true_divide")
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


@stands_for("floor_divide", Tensor.__floordiv__)
def floor_divide(input: Any, other: Any, *, is_checked: bool = True) -> Any:
    return div(input, other, rounding_mode="floor", is_checked=is_checked)


@stands_for("remainder")
def remainder(input: Any, other: Any, *, is_checked: bool = True) -> Any:
    return applied(np.remainder, input, _divisor(input, other, is_checked))


@stands_for("fmod")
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


@stands_for("pow", Tensor.__pow__)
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


@stands_for("square")
def square(input: Any) -> Any:
    return pow(input, 2)


@stands_for("rsqrt")
def rsqrt(input: Any) -> Any:
    return np.reciprocal(applied(np.sqrt, input))


@stands_for("round", special.round)
def round(input: Any) -> Any:
    return np.rint(input) if dtypes.rank(input.dtype) else input.copy()


@stands_for("sign")
def sign(input: Any) -> Any:
    """That of NaN is 0."""
    if input.dtype == BOOL:
        return input.copy()
    return np.where(np.isnan(input), converted(0, input.dtype), np.sign(input))


@stands_for("heaviside")
def heaviside(input: Any, values: Any) -> Any:
    """That of NaN is 0."""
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


@stands_for("masked_fill")
def masked_fill(input: Any, mask: Any, value: Any) -> Any:
    if mask.dtype != BOOL:
        raise TypeError(f"the mask must be boolean, not {mask.dtype}")
    if np.ndim(value):
        raise ValueError(f"the value must have no axes, but has shape {value.shape}")
    if isinstance(value, Traced) and value.dtype.kind == "c" != input.dtype.kind:
        raise TypeError(f"a complex value cannot fill a tensor of {input.dtype}")
    return np.where(mask, fitted(value, input.dtype), input)


@stands_for("clamp", "clip")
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


@stands_for(F.hardtanh)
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


def _activated(name: str, x: Any, *parameters: Any) -> Any:
    (operand,) = promoted(x, to_float=name != "relu")
    return Traced(elementwise.activation(name, operand.node, *parameters))


def _gated(name: str, x: Any) -> Any:
    """PyTorch multiplies minus infinity by a gate of 0, where ours take the limit."""
    y = _activated(name, floats(x, name))
    return np.where(x == -math.inf, converted(math.nan, y.dtype), y)


@stands_for("relu", F.relu)
def relu(input: Any) -> Any:
    if input.dtype == BOOL:
        raise TypeError("relu takes no booleans")
    return _activated("relu", input)


@stands_for(F.leaky_relu)
def leaky_relu(input: Any, negative_slope: float = 0.01) -> Any:
    return _activated("leaky_relu", floats(input, "leaky_relu"), float(negative_slope))


@stands_for("sigmoid", special.expit)
def sigmoid(input: Any) -> Any:
    return _activated("sigmoid", input)


@stands_for("erf", special.erf)
def erf(input: Any) -> Any:
    return _activated("erf", input)


@stands_for(F.gelu)
def gelu(input: Any, approximate: str = "none") -> Any:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate is {approximate!r}; choose 'none' or 'tanh'")
    return _gated("gelu_tanh" if approximate == "tanh" else "gelu", input)


@stands_for(F.silu)
def silu(input: Any) -> Any:
    return _gated("silu", input)


@stands_for(F.hardswish)
def hardswish(input: Any) -> Any:
    return _gated("hardswish", input)


@stands_for(F.softplus)
def softplus(input: Any, beta: float = 1, threshold: float = 20) -> Any:
    steep = scaled(floats(input, "softplus"), beta)
    soft = _activated("softplus", steep)
    return np.where(steep > threshold, input, soft if beta == 1 else div(soft, beta))


IN_PLACE[F.hardtanh_], IN_PLACE[F.leaky_relu_] = hardtanh, leaky_relu
