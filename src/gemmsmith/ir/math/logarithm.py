"""Logarithms: log(x) = k log(2) + log(1 + f), with k whole and 1 + f within sqrt(2) of 1."""

from __future__ import annotations

import math
from fractions import Fraction

from gemmsmith.ir.math.coefficients import LN_2, LOG, LOG10_2, LOG_TAIL
from gemmsmith.ir.math.exponential import exp_of_sum
from gemmsmith.ir.math.floats import exact_product, exact_sum, exponent_bias, fraction_bits
from gemmsmith.ir.math.polynomials import Table, polynomial
from gemmsmith.ir.operations import (
    copysign,
    fused_multiply_add,
    greater,
    lesser,
    multiply_add,
    select,
)
from gemmsmith.ir.types import I32
from gemmsmith.ir.values import Value, constant


def log(x: Value) -> Value:
    k, f = _decompose(x)
    return _with_special_cases(x, _add_multiple(_log1p_reduced(f), k, LN_2))


def log2(x: Value) -> Value:
    k, f = _decompose(x)
    return _with_special_cases(x, multiply_add(_log1p_reduced(f), 1 / math.log(2), k))


def log10(x: Value) -> Value:
    k, f = _decompose(x)
    return _with_special_cases(x, _add_multiple(_log1p_reduced(f) * math.log10(math.e), k, LOG10_2))


def log1p(x: Value) -> Value:
    """log(1 + x) as that sum is rounded, plus the derivative times what the rounding lost."""
    total = 1 + x
    k, f = _decompose_normal(total)
    correction = (x - (total - 1)) / total
    result = _add_multiple(_log1p_reduced(f) + correction, k, LN_2)
    return _with_special_cases(total, copysign(result, x))


def logaddexp(x: Value, y: Value) -> Value:
    larger, smaller = greater(x, y), lesser(y, x)  # in opposite orders, so that a NaN is in one
    ratio = exp_of_sum(*exact_sum(smaller, -larger))
    return larger + log1p(select(x == y, 1, ratio))  # equal infinities have no difference


def log_as_sum(x: Value) -> tuple[Value, Value]:
    """log(x) to about 63 bits, as a float64 and a tail. Ignore the tail unless log(x) is finite.

    The series is that of `_log1p_reduced`, with every rounding in its first two terms recovered.
    """
    k, f = _decompose(x)
    divisor, divisor_tail = exact_sum(f, 2.0)
    s = f / divisor
    s_tail = (fused_multiply_add(-s, divisor, f) - s * divisor_tail) / divisor

    square, square_tail = exact_product(s, s)
    cube, cube_tail = exact_product(square, s)
    cubic, tail = exact_product(cube, 2 / 3)
    tail = multiply_add(multiply_add(square_tail, s, cube_tail), 2 / 3, tail)
    tail = multiply_add(cube, float(Fraction(2, 3) - Fraction(2 / 3)), tail)
    tail = multiply_add(s_tail, 2 / (1 - square), tail)  # the derivative of the series

    high, low = LN_2[64]
    series, first_loss = exact_sum(2 * s, cubic)
    total, second_loss = exact_sum(k * high, series)
    tail = multiply_add(k, low, tail + first_loss + second_loss)
    total, tail = exact_sum(total, multiply_add(cube * square, polynomial(square, LOG_TAIL), tail))
    return _with_special_cases(x, total), tail


def _decompose(x: Value) -> tuple[Value, Value]:
    """k and f with x = 2^k (1 + f), for a positive finite x."""
    shift = fraction_bits(x.type)
    is_subnormal = x < 2.0 ** (1 - exponent_bias(x.type))
    k, f = _decompose_normal(select(is_subnormal, x * 2.0**shift, x))
    return select(is_subnormal, k - shift, k), f


def _decompose_normal(x: Value) -> tuple[Value, Value]:
    shift, bits = fraction_bits(x.type), x.view(x.type.signed)
    k = (bits - constant(math.sqrt(0.5), x.type).view(bits.type)) >> shift
    # Through 32 bits, since AVX2 cannot convert a vector of 64-bit integers.
    return k.to(I32).to(x.type), (bits - (k << shift)).view(x.type) - 1


def _log1p_reduced(f: Value) -> Value:
    """2 s + 2/3 s^3 + ..., with s = f / (2 + f). Writing 2 s as f - s f keeps the lead exact."""
    s = f / (2 + f)
    square = s * s
    return multiply_add(s, multiply_add(square, polynomial(square, LOG, skip=1), -f), f)


def _add_multiple(x: Value, k: Value, pieces: Table) -> Value:
    high, low = pieces[x.type.bits]
    return multiply_add(k, high, multiply_add(k, low, x))


def _with_special_cases(x: Value, logarithm: Value) -> Value:
    """`logarithm` where x is positive and finite, and what any logarithm of x is elsewhere."""
    otherwise = select(x == 0, -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), logarithm, otherwise)
