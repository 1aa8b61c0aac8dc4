"""Powers, exponentials, logarithms, and the trigonometric and hyperbolic functions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gemmsmith import ir
from gemmsmith.graph.operations import complex_formulas
from gemmsmith.graph.operations.declaration import Formula, Operation
from gemmsmith.ir import Value, select


def _function(ufunc: np.ufunc, *derivatives: Formula, **others: Any) -> Operation:
    """Declares a ufunc whose code is the function of the same name in `ir.math`."""

    def lower(*args: Value) -> Value:
        return getattr(ir.math, ufunc.__name__)(*args)  # type: ignore[no-any-return]

    return Operation(ufunc, lower, derivatives, cost="transcendental", **others)


def _power_integers(x: Value, y: Value) -> Value:
    result, square, bits = (ir.Variable(v) for v in (ir.constant(1, x.type), x, y))
    with ir.repeat() as leave_if:
        leave_if(~ir.any_lane(bits.value > 0))
        result.value = select((bits.value & 1) != 0, result.value * square.value, result.value)
        square.value *= square.value
        bits.value >>= 1
    return result.value


POWER = _function(
    np.power,
    lambda y, a, b: np.where(b == 0, 0, b * a ** (b - 1)),
    lambda y, a, b: np.where((a == 0) & (b >= 0), 0, y * np.log(a)),
    torch="pow Tensor.__pow__ aten.pow.Tensor_Scalar aten.pow.Tensor_Tensor",
    lower_integers=_power_integers,
)
CBRT = _function(np.cbrt, lambda y, x: 1 / (3 * y * y))
HYPOT = _function(np.hypot, lambda y, a, b: a / y, lambda y, a, b: b / y, torch="hypot")

EXP = _function(
    np.exp,
    lambda y, x: y,
    torch="exp aten.exp.default",
    on_complex=complex_formulas.exp,
    approximate=lambda x: ir.math.approximate.exp(x),
)
EXP2 = _function(np.exp2, lambda y, x: y * math.log(2), torch="exp2 special.exp2")
EXPM1 = _function(np.expm1, lambda y, x: y + 1, torch="expm1 special.expm1")

LOG = _function(
    np.log, lambda y, x: 1 / x, torch="log aten.log.default", on_complex=complex_formulas.log
)
LOG2 = _function(np.log2, lambda y, x: 1 / (x * math.log(2)), torch="log2")
LOG10 = _function(np.log10, lambda y, x: 1 / (x * math.log(10)), torch="log10")
LOG1P = _function(np.log1p, lambda y, x: 1 / (1 + x), torch="log1p special.log1p")
LOGADDEXP = _function(
    np.logaddexp, lambda y, a, b: np.exp(a - y), lambda y, a, b: np.exp(b - y), torch="logaddexp"
)

SIN = _function(np.sin, lambda y, x: np.cos(x), torch="sin", calls_c_library=True)
COS = _function(np.cos, lambda y, x: -np.sin(x), torch="cos", calls_c_library=True)
TAN = _function(np.tan, lambda y, x: 1 + y * y, torch="tan", calls_c_library=True)
ARCSIN = _function(np.arcsin, lambda y, x: 1 / np.sqrt(1 - x * x), torch="arcsin asin")
ARCCOS = _function(np.arccos, lambda y, x: -1 / np.sqrt(1 - x * x), torch="arccos acos")
ARCTAN = _function(np.arctan, lambda y, x: 1 / (1 + x * x), torch="arctan atan")
ARCTAN2 = _function(
    np.arctan2,
    lambda y, a, b: b / (a * a + b * b),
    lambda y, a, b: -a / (a * a + b * b),
    torch="arctan2 atan2",
)

SINH = _function(np.sinh, lambda y, x: np.cosh(x), torch="sinh")
COSH = _function(np.cosh, lambda y, x: np.sinh(x), torch="cosh")
TANH = _function(
    np.tanh,
    lambda y, x: 1 - y * y,
    torch="tanh aten.tanh.default",
    tolerates_rounding=True,
    approximate=lambda x: ir.math.approximate.tanh(x),
)
ARCSINH = _function(np.arcsinh, lambda y, x: 1 / np.sqrt(x * x + 1), torch="arcsinh asinh")
ARCCOSH = _function(np.arccosh, lambda y, x: 1 / np.sqrt(x * x - 1), torch="arccosh acosh")
ARCTANH = _function(np.arctanh, lambda y, x: 1 / (1 - x * x), torch="arctanh atanh")
