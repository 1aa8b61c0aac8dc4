"""Arithmetic, rounding and signs, with NumPy's answers in every corner."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from gemmsmith import ir
from gemmsmith.graph.operations import complex_formulas
from gemmsmith.graph.operations.declaration import Operation, unchanged
from gemmsmith.ir import Value, select

ADD = Operation(
    np.add,
    lambda x, y: x | y if x.type.kind == "b" else x + y,
    [lambda y, a, b: 1, lambda y, a, b: 1],
    torch="add aten.add.Tensor aten.add.Scalar",
    on_complex=lambda a, b, c, d: (a + c, b + d),
)
SUBTRACT = Operation(
    np.subtract,
    operator.sub,
    [lambda y, a, b: 1, lambda y, a, b: -1],
    torch="sub subtract aten.sub.Tensor aten.sub.Scalar",
    on_complex=lambda a, b, c, d: (a - c, b - d),
)
MULTIPLY = Operation(
    np.multiply,
    operator.mul,
    [lambda y, a, b: b, lambda y, a, b: a],
    torch="mul multiply aten.mul.Tensor aten.mul.Scalar",
    on_complex=lambda a, b, c, d: (a * c - b * d, a * d + b * c),
    tolerates_rounding=True,
)
SQUARE = Operation(
    np.square,
    lambda x: x * x,
    [lambda y, x: 2 * x],
    torch="square",
    on_complex=lambda a, b: (a * a - b * b, 2 * (a * b)),
)
DIVIDE = Operation(
    np.divide,
    operator.truediv,
    [lambda y, a, b: 1 / b, lambda y, a, b: -y / b],
    torch="div divide true_divide aten.div.Tensor aten.div.Scalar",
    cost="division",
    on_complex=complex_formulas.divide,
)
RECIPROCAL = Operation(
    np.reciprocal,
    lambda x: 1 / x,
    [lambda y, x: -y * y],
    torch="reciprocal aten.reciprocal.default",
    cost="division",
    lower_integers=lambda x: select(ir.absolute(x) == 1, x, 0),
    on_complex=complex_formulas.reciprocal,
)
SQRT = Operation(
    np.sqrt,
    ir.sqrt,
    [lambda y, x: 0.5 / y],
    torch="sqrt aten.sqrt.default",
    cost="division",
    on_complex=complex_formulas.sqrt,
)
DEG2RAD = Operation(
    np.deg2rad,
    lambda x: x * (math.pi / 180),
    [lambda y, x: math.pi / 180],
    aliases=("radians",),
    torch="deg2rad",
)
RAD2DEG = Operation(
    np.rad2deg,
    lambda x: x * (180 / math.pi),
    [lambda y, x: 180 / math.pi],
    aliases=("degrees",),
    torch="rad2deg",
)

# Signs

POSITIVE = Operation(np.positive, unchanged, [lambda y, x: 1], on_complex=lambda a, b: (a, b))
CONJUGATE = Operation(np.conjugate, unchanged, [lambda y, x: 1], on_complex=lambda a, b: (a, -b))
NEGATIVE = Operation(
    np.negative,
    operator.neg,
    [lambda y, x: -1],
    torch="neg negative aten.neg.default",
    on_complex=lambda a, b: (-a, -b),
    tolerates_rounding=True,
)
ABSOLUTE = Operation(
    np.absolute,
    ir.absolute,
    [lambda y, x: np.where(y == 0, 0, x.conj() / y) if x.dtype.kind == "c" else np.sign(x)],
    torch="abs absolute aten.abs.default",
    on_complex=np.hypot,
)
FABS = Operation(np.fabs, ir.absolute, [lambda y, x: np.sign(x)])
SIGN = Operation(
    np.sign, lambda x: select(x > 0, 1, select(x < 0, -1, ir.absolute(x))), torch="sign"
)
COPYSIGN = Operation(
    np.copysign,
    ir.copysign,
    [lambda y, a, b: np.sign(a) * np.sign(y), lambda y, a, b: 0],
    torch="copysign",
)
HEAVISIDE = Operation(
    np.heaviside,
    lambda x, y: select(x == 0, y, select(x > 0, 1, select(x < 0, 0, x))),
    torch="heaviside",
)

# Rounding

FLOOR = Operation(np.floor, ir.floor, torch="floor", lower_integers=unchanged)
CEIL = Operation(np.ceil, ir.ceil, torch="ceil", lower_integers=unchanged)
TRUNC = Operation(np.trunc, ir.trunc, torch="trunc fix", lower_integers=unchanged)
RINT = Operation(np.rint, ir.rint, torch="round special.round")

# The larger or the smaller of two


def _share_of_winner(y: Any, x: Any, other: Any) -> Any:
    """Tied arguments share the gradient, as in PyTorch."""
    return ((x == y) | (x != x) & (y != y)) / (1 + (x == other).astype(y.dtype))


_TO_WINNER = [_share_of_winner, lambda y, a, b: _share_of_winner(y, b, a)]

MAXIMUM = Operation(
    np.maximum,
    lambda x, y: select(x != x, x, select(x > y, x, y)),
    _TO_WINNER,
    torch="maximum",
    lower_integers=ir.greater,
)
MINIMUM = Operation(
    np.minimum,
    lambda x, y: select(x != x, x, select(x < y, x, y)),
    _TO_WINNER,
    torch="minimum",
    lower_integers=ir.lesser,
)
FMAX = Operation(
    np.fmax,
    lambda x, y: select(y != y, x, ir.greater(x, y)),
    _TO_WINNER,
    torch="fmax",
    lower_integers=ir.greater,
)
FMIN = Operation(
    np.fmin,
    lambda x, y: select(y != y, x, ir.lesser(x, y)),
    _TO_WINNER,
    torch="fmin",
    lower_integers=ir.lesser,
)

# Division with a remainder


def _safe_divisor(y: Value) -> Value:
    """1 in place of the integer divisors that can trap, 0 and -1."""
    return select((y == 0) | (y == -1) if y.type.kind == "i" else y == 0, 1, y)


def _rounds_down(rest: Value, divisor: Value) -> Value:
    """Whether rounding the quotient towards zero took it above its floor."""
    return (rest != 0) & ((rest < 0) != (divisor < 0))


def _fmod(x: Value, y: Value) -> Value:
    """Exact. For floats, one fused multiply-add serves unless the quotient is huge or NaN."""
    if not x.type.is_float:
        return x % _safe_divisor(y)
    dividend, divisor = ir.absolute(x), ir.absolute(y)
    quotient = ir.trunc(dividend / divisor)
    rest = ir.fused_multiply_add(-quotient, divisor, dividend)
    result = ir.Variable(ir.copysign(select(rest < 0, rest + divisor, rest), x))
    ordinary = (quotient < 2.0 ** (22 if x.type.bits == 32 else 51)) & (divisor < math.inf)
    ir.math.mend_fmod(result, x, y, ~ordinary)
    return result.value


def _remainder(x: Value, y: Value) -> Value:
    rest = _fmod(x, y)
    moved = select(_rounds_down(rest, y), rest + y, rest)
    return select(rest == 0, ir.copysign(0, y), moved) if x.type.is_float else moved


def _floor_divide_floats(x: Value, y: Value) -> Value:
    rest = _fmod(x, y)
    quotient = (x - rest) / y
    quotient = select(_rounds_down(rest, y), quotient - 1, quotient)
    whole = ir.floor(quotient)
    whole = select(quotient - whole > 0.5, whole + 1, whole)
    return select(y == 0, x / y, select(quotient == 0, ir.copysign(0, x / y), whole))


def _floor_divide_integers(x: Value, y: Value) -> Value:
    divisor = _safe_divisor(y)
    quotient = x // divisor
    if x.type.kind == "i":
        below = _rounds_down(x - quotient * divisor, y)
        quotient = select(y == -1, -x, select(below, quotient - 1, quotient))
    return select(y == 0, 0, quotient)


FMOD = Operation(
    np.fmod,
    _fmod,
    [lambda y, a, b: 1, lambda y, a, b: -np.trunc(a / b)],
    torch="fmod",
    cost="remainder",
    calls_c_library=True,
)
REMAINDER = Operation(
    np.remainder,
    _remainder,
    [lambda y, a, b: 1, lambda y, a, b: -(a // b)],
    torch="remainder",
    cost="remainder",
    calls_c_library=True,
)
FLOOR_DIVIDE = Operation(
    np.floor_divide,
    _floor_divide_floats,
    torch="floor_divide Tensor.__floordiv__",
    cost="remainder",
    lower_integers=_floor_divide_integers,
    calls_c_library=True,
)
