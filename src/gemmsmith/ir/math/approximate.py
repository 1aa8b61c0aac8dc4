"""float32 functions from a GPU's approximate instructions, for results of 16 bits or fewer.

Each is within 1e-5 of its true value, relatively, or for GELU within that or 1e-30. NaN,
infinities and extreme arguments give what the precise functions give.
"""

from __future__ import annotations

import math

from gemmsmith.ir import gpu
from gemmsmith.ir.lanes import join
from gemmsmith.ir.math.exponential import SATURATION
from gemmsmith.ir.operations import absolute, multiply_add, select
from gemmsmith.ir.types import F32
from gemmsmith.ir.values import Value, constant

_LOG2_E = 1 / math.log(2)

# A sigmoid is subnormal where 1 + e^-x overflows, so that sum is computed times 2^-_HEADROOM.
_HEADROOM = 24


def exp(x: Value) -> Value:
    return _each("ex2.approx.f32", x * _LOG2_E)


def flushed_exp(x: Value) -> Value:
    """Subnormal results would take three more instructions."""
    return _each("ex2.approx.ftz.f32", x * _LOG2_E)


def sigmoid(x: Value) -> Value:
    power = _each("ex2.approx.ftz.f32", multiply_add(x, -_LOG2_E, -_HEADROOM))
    return _each("rcp.approx.ftz.f32", power + 2.0**-_HEADROOM) * 2.0**-_HEADROOM


def silu(x: Value) -> Value:
    return _bounded_below(x) * sigmoid(x)


def tanh(x: Value) -> Value:
    """The hardware's own has only 11 bits. Near zero, where the formula cancels, its series."""
    below = _each("rcp.approx.ftz.f32", flushed_exp(x + x) + 1)
    series = x * multiply_add(x * x, -1 / 3, 1)
    return select(absolute(x) < 1 / 16, series, multiply_add(below, -2, 1))


def softplus(x: Value) -> Value:
    """max(x, 0) + log(1 + t), with t = e^-|x|. A small t takes the series, which keeps its bits."""
    t = exp(-absolute(x))
    series = t * multiply_add(t, multiply_add(t, multiply_add(t, -1 / 4, 1 / 3), -1 / 2), 1)
    logarithm = _each("lg2.approx.ftz.f32", t + 1) * math.log(2)
    return select(x > 0, x, 0) + select(t < 1 / 16, series, logarithm)


def gelu_tanh(x: Value) -> Value:
    return _bounded_below(x) * gelu_gate(x)


def gelu_gate(x: Value) -> Value:
    """sigmoid(2u). The hardware's own tanh would leave the negative tail no digits."""
    slope = -2 * math.sqrt(2 / math.pi) * _LOG2_E
    power = _each("ex2.approx.ftz.f32", x * multiply_add(x * x, 0.044715 * slope, slope))
    return _each("rcp.approx.ftz.f32", power + 1)


def _bounded_below(x: Value) -> Value:
    """So that minus infinity times its sigmoid is zero."""
    return _each("max.NaN.f32", x, constant(-SATURATION[32], F32))


def _each(opcode: str, *values: Value) -> Value:
    operands = ", ".join("$" * (1 + len(values)))
    lanes = range(values[0].type.lanes)
    return join([gpu.pure(opcode, operands, F32, *(x[lane] for x in values)) for lane in lanes])
