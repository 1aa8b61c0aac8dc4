"""Powers and roots."""

from __future__ import annotations

import math

from gemmsmith.ir.math.exponential import exp, exp2, exp_of_sum
from gemmsmith.ir.math.floats import exact_product, exponent_bias
from gemmsmith.ir.math.logarithm import log, log2, log_as_sum
from gemmsmith.ir.operations import absolute, copysign, greater, multiply_add, select, sqrt, trunc
from gemmsmith.ir.types import F32, F64
from gemmsmith.ir.values import Value, constant


def power(x: Value, y: Value) -> Value:
    a = absolute(x)
    magnitude = select((a == 1) | (y == 0), 1, _positive_power(a, y))
    is_whole, half = trunc(y) == y, 0.5 * y
    is_odd = is_whole & (trunc(half) != half)
    is_complex = (x < 0) & (x > -math.inf) & ~is_whole
    return select(is_complex, math.nan, select(is_odd, copysign(magnitude, x), magnitude))


def cbrt(x: Value) -> Value:
    a = absolute(x)
    # A large logarithm has lost some low bits, which one step of Newton's method restores.
    guess = exp2(log2(a) * (1 / 3))
    root = multiply_add(a / (guess * guess) - guess, 1 / 3, guess)
    return select((a > 0) & (a < math.inf), copysign(root, x), x)


def hypot(x: Value, y: Value) -> Value:
    a, b = absolute(x), absolute(y)
    larger, bias = greater(a, b), exponent_bias(x.type)
    # Outside the middle of the range, move the larger square to where it is normal and finite.
    limit, step = 2.0 ** (2 * bias // 5), constant(2.0 ** (3 * bias // 4), x.type)
    scale = select(larger > limit, 1 / step, select(larger < 1 / limit, step, 1))
    u, v = a * scale, b * scale
    length = sqrt(multiply_add(u, u, v * v)) / scale
    return select((a == math.inf) | (b == math.inf), math.inf, length)  # even beside a NaN


def _positive_power(x: Value, y: Value) -> Value:
    """e^(y log(x)). The exponential magnifies its argument's error, so that needs ten more bits."""
    if x.type.bits == 32:
        return exp(y.to(F64) * log(x.to(F64))).to(F32)
    logarithm, tail = log_as_sum(x)
    product, lost = exact_product(y, logarithm)
    return exp_of_sum(product, multiply_add(y, tail, lost))
