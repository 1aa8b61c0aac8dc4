"""The middle's functions, from the hardware's approximate instructions.

Whatever they compute is rounded to 16 bits on its way into a second product.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from gemmsmith import ir
from gemmsmith.ir import F32, Value, gpu
from gemmsmith.kernel import operators
from gemmsmith.kernel.program import Instruction

LOG2_E = 1 / math.log(2)

_LINEAR_TANH = 0.008
"""Below this x is nearer to tanh(x) than the formula is. Either is within 3e-5, relatively."""


def generate(step: Instruction, *args: Value) -> Value:
    """As `operators.generate`, with more of the steps that are marked taken approximately."""
    if step.detail == operators.APPROXIMATE and step.op in QUICK:
        return QUICK[step.op](*args)
    return operators.generate(step, *args)


def exp2(x: Value) -> Value:
    return _each("ex2.approx.ftz.f32", x)


def _tanh(x: Value) -> Value:
    """The hardware's own has 11 bits, too few for a score that is then exponentiated."""
    below = _each("rcp.approx.ftz.f32", exp2(x * (2 * LOG2_E)) + 1)
    return ir.select(ir.absolute(x) < _LINEAR_TANH, x, ir.multiply_add(below, -2, 1))


def _divide(x: Value, y: Value) -> Value:
    if y.type.lanes < x.type.lanes:  # one divisor serves the row
        return x * _each("rcp.approx.f32", y)
    return _each("div.full.f32", x, y)


def _each(opcode: str, *values: Value) -> Value:
    values, operands = tuple(ir.unify(*values)), ", ".join("$" * (1 + len(values)))
    lanes = range(values[0].type.lanes)
    return ir.join([gpu.pure(opcode, operands, F32, *(x[lane] for x in values)) for lane in lanes])


QUICK: dict[str, Callable[..., Value]] = {
    "exp": lambda x: exp2(x * LOG2_E),
    "exp2": exp2,
    "tanh": _tanh,
    "divide": _divide,
    "reciprocal": partial(_each, "rcp.approx.f32"),
    "sqrt": partial(_each, "sqrt.approx.f32"),
    "rsqrt": partial(_each, "rsqrt.approx.f32"),
    "maximum": partial(_each, "max.NaN.f32"),
    "minimum": partial(_each, "min.NaN.f32"),
    # With no rounding mode, ptxas may merge a product with the sum that follows it.
    "multiply": partial(_each, "mul.f32"),
    "add": partial(_each, "add.f32"),
    "subtract": partial(_each, "sub.f32"),
}
