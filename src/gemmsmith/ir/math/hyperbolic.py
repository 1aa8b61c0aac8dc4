"""The hyperbolic functions and their inverses."""

from __future__ import annotations

import math

from gemmsmith.ir.math.coefficients import SINH, TANH
from gemmsmith.ir.math.exponential import precise_exp
from gemmsmith.ir.math.floats import clamp, exponent_bias, nearest_whole
from gemmsmith.ir.math.logarithm import log1p
from gemmsmith.ir.math.polynomials import odd_polynomial
from gemmsmith.ir.operations import absolute, copysign, multiply_add, select, sqrt
from gemmsmith.ir.values import Value

# Above this, 1 is nothing beside x in either format. Below it, x^2 is finite in both.
_HUGE = 2.0**60


def tanh(x: Value) -> Value:
    """The addition formula for x = n log(2) / 2 + r, whose first part has tanh (2^n-1) / (2^n+1).

    One formula serves every x, so there is no sign to restore and nothing to select.
    """
    x = clamp(x, -20, 20)  # where the result is 1 in either format
    n = nearest_whole(x, 2 / math.log(2), exponent_bias(x.type))
    # One piece of log(2) is enough: the curve flattens faster than the error in r grows.
    t = odd_polynomial(multiply_add(n.value, -math.log(2) / 2, x), TANH)
    power = n.power_of_two()
    above, below = power + 1, -(1 - power)  # not `power - 1`, which would lose the sign of -0
    return multiply_add(above, t, below) / multiply_add(below, t, above)


def sinh(x: Value) -> Value:
    half = precise_exp(absolute(x), exponent=-1)
    return select(absolute(x) < 1, odd_polynomial(x, SINH), copysign(half - 0.25 / half, x))


def cosh(x: Value) -> Value:
    half = precise_exp(absolute(x), exponent=-1)
    return half + 0.25 / half


def arcsinh(x: Value) -> Value:
    a, square = absolute(x), x * x
    return copysign(_log1p_or_doubled(a + square / (1 + sqrt(1 + square)), a), x)


def arccosh(x: Value) -> Value:
    t = select(x < 1, math.nan, x - 1)
    return _log1p_or_doubled(t + sqrt(multiply_add(t, t, t + t)), x)


def arctanh(x: Value) -> Value:
    a = absolute(x)
    return copysign(0.5 * log1p((a + a) / (1 - a)), x)


def _log1p_or_doubled(argument: Value, x: Value) -> Value:
    """log1p(argument), or for a huge x, where `argument` may overflow, its limit log(2 x)."""
    is_huge = x > _HUGE
    result = log1p(select(is_huge, x, argument))
    return select(is_huge, result + math.log(2), result)
