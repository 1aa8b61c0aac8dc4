"""Exponentials: e^x = 2^n e^r, with n whole and |r| <= log(2) / 2."""

from __future__ import annotations

import math

from gemmsmith.ir.math.coefficients import EXP, EXPM1, LN_2
from gemmsmith.ir.math.floats import (
    Whole,
    at_least,
    clamp,
    exact_sum,
    exponent_bias,
    nearest_whole,
)
from gemmsmith.ir.math.polynomials import polynomial
from gemmsmith.ir.operations import absolute, copysign, multiply_add, select
from gemmsmith.ir.values import Value

# Beyond this magnitude e^x overflows or rounds to zero, even after multiplying by x.
SATURATION = {32: 110.0, 64: 755.0}


def reduce(x: Value, bias: int, *, negate: bool = False) -> tuple[Whole, Value]:
    """n and r with x = n log(2) + r, for |x| up to `SATURATION`.

    `negate` reduces -x at no cost. LLVM would move a caller's own negation into the clamp before
    it, which then takes three instructions instead of one.
    """
    high, low = LN_2[x.type.bits]
    n = nearest_whole(x, (-1 if negate else 1) / math.log(2), bias)
    return n, multiply_add(n.value, -low, multiply_add(n.value, -high, -x if negate else x))


def exp(x: Value) -> Value:
    n, r = reduce(_saturated(x), 2 * exponent_bias(x.type))
    return _scale(polynomial(r, EXP), n)


def precise_exp(x: Value, exponent: int = 0) -> Value:
    """e^x 2^exponent, with half the error of `exp`, for callers that add errors of their own."""
    n, r = reduce(_saturated(x), 2 * exponent_bias(x.type) + exponent)
    return _scale(polynomial(r, EXPM1), n)


def exp_nonpositive(x: Value) -> Value:
    """A cheaper `exp` for x <= 0 or NaN. A result below the smallest normal number may be 0."""
    bias = exponent_bias(x.type)
    # At the limit the exponent field is zero, which makes the power of two zero.
    n, r = reduce(at_least(x, -bias * math.log(2)), bias)
    return polynomial(r, EXP) * n.power_of_two()


def exp2(x: Value) -> Value:
    limit = SATURATION[x.type.bits] / math.log(2)
    x = clamp(x, -limit, limit)
    n = nearest_whole(x, 1.0, 2 * exponent_bias(x.type))
    return _scale(polynomial((x - n.value) * math.log(2), EXPM1), n)


def expm1(x: Value) -> Value:
    """2^n (e^r - 1) + (2^n - 1), with a factor of 2^n taken outside so that it cannot overflow."""
    n, r = reduce(_saturated(x), 2 * exponent_bias(x.type))
    inner, outer = n.two_factors()
    small = multiply_add(r * r, polynomial(r, EXPM1, skip=2), r)
    return copysign(multiply_add(inner, small, inner - 1 / outer) * outer, x)


def exp_of_sum(x: Value, tail: Value) -> Value:
    """e^(x + tail) for a tiny `tail`, with little more error than the last rounding."""
    high, low = LN_2[x.type.bits]
    tail = select(absolute(x) < SATURATION[x.type.bits], tail, 0)
    x = _saturated(x)
    n = nearest_whole(x, 1 / math.log(2), 2 * exponent_bias(x.type))
    r, r_tail = exact_sum(multiply_add(n.value, -high, x), multiply_add(n.value, -low, tail))
    linear, lost = exact_sum(r, 1.0)
    rest = multiply_add(r * r, polynomial(r, EXPM1, skip=2), multiply_add(r_tail, linear, lost))
    return _scale(linear + rest, n)


def _saturated(x: Value) -> Value:
    return clamp(x, -SATURATION[x.type.bits], SATURATION[x.type.bits])


def _scale(x: Value, n: Whole) -> Value:
    """x 2^n. The first product is exact, so a subnormal result is rounded only once."""
    first, second = n.two_factors()
    return x * first * second
