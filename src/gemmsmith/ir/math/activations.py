"""The smooth activation functions of neural networks."""

from __future__ import annotations

import math

from gemmsmith.ir.math.coefficients import EXP, EXPM1, GELU, GELU_TANH
from gemmsmith.ir.math.exponential import SATURATION, precise_exp, reduce
from gemmsmith.ir.math.floats import at_least, at_most, exponent_bias
from gemmsmith.ir.math.logarithm import log1p
from gemmsmith.ir.math.polynomials import Table, polynomial
from gemmsmith.ir.operations import absolute, lesser, multiply_add, select
from gemmsmith.ir.values import Value

# Beyond this magnitude GELU is ReLU, to a tenth of its absolute bound. The fits end here too.
_GELU_CUTOFF = {32: 5.5, 64: 8.5}

# A sigmoid is subnormal where 1 + e^-x overflows, so that sum is computed times 2^-_HEADROOM.
_HEADROOM = {32: 40, 64: 80}


def sigmoid(x: Value) -> Value:
    bounded = at_least(x, -SATURATION[x.type.bits])
    return 2.0 ** -_HEADROOM[x.type.bits] / _scaled_denominator(bounded, EXP)


def silu(x: Value) -> Value:
    bounded = at_least(x, -SATURATION[x.type.bits])
    return _times_sigmoid(bounded, bounded)


def softplus(x: Value) -> Value:
    return at_least(x, 0) + log1p(precise_exp(-absolute(x)))


def gelu(x: Value) -> Value:
    """x Phi(x), with Phi the normal distribution function."""
    return _relu_minus_tail(x, GELU)


def gelu_tanh(x: Value) -> Value:
    """x (1 + tanh(u)) / 2, with u = sqrt(2 / pi) (x + 0.044715 x^3)."""
    if x.type.bits == 32:
        return _relu_minus_tail(x, GELU_TANH)
    # The poles of tanh would make a float64 polynomial longer than an exponential is.
    x = at_least(x, -SATURATION[64])
    slope = 2 * math.sqrt(2 / math.pi)
    twice_u = x * multiply_add(x * x, 0.044715 * slope, slope)
    return _times_sigmoid(x, at_least(twice_u, -SATURATION[64]))


def _relu_minus_tail(x: Value, table: Table) -> Value:
    """x F(x) = relu(x) - |x| F(-|x|), for the distribution function F of anything symmetric.

    The tail F(-|x|) falls too steeply for a short polynomial to follow, but its eighth root does
    not, and three squarings cost much less than an exponential or a division.
    """
    a = absolute(x)
    a = select(a < _GELU_CUTOFF[x.type.bits], a, 0)
    tail = polynomial(a, table)
    for _ in range(3):
        tail = tail * tail
    return multiply_add(-a, tail, at_least(x, -0.0))


def _scaled_denominator(x: Value, table: Table) -> Value:
    """(1 + e^-x) 2^-_HEADROOM, for x no lower than `-SATURATION`."""
    headroom = _HEADROOM[x.type.bits]
    # From 40 on, e^-x is nothing beside 1 in either format.
    n, r = reduce(at_most(x, 40), exponent_bias(x.type) - headroom, negate=True)
    return multiply_add(polynomial(r, table), n.power_of_two(), 2.0**-headroom)


def _times_sigmoid(x: Value, argument: Value) -> Value:
    product = x / _scaled_denominator(argument, EXPM1) * 2.0 ** -_HEADROOM[x.type.bits]
    # The quotient overflows for a huge x, which is then the result. Comparing the bits picks the
    # smaller magnitude in one instruction, as the signs agree.
    return lesser(product.view(x.type.unsigned), x.view(x.type.unsigned)).view(x.type)
