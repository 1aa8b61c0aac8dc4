"""float32 quotients and square roots with no branch, for the epilogue of a product.

`div.rn` and `sqrt.rn` each test for a slow path, so a thread's elements would go one at a time,
and a product has too few warps to hide that. These refine the hardware's estimate instead. They
round correctly too, but for a last bit where the dividend or the quotient is below about 1e-30.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from gemmsmith import ir
from gemmsmith.ir import F32, Value, gpu, multiply_add, select
from gemmsmith.ir.module import substituting
from gemmsmith.kernel import operators
from gemmsmith.kernel.program import Instruction

_FAR, _NEARER = 2.0**64, 2.0**32


def generate(step: Instruction, *args: Value) -> Value:
    """As `operators.generate`."""
    each = {("fdiv", F32): partial(_by_lane, _divide), ("sqrt", F32): partial(_by_lane, _sqrt)}
    with substituting(each):
        return operators.generate(step, *args)


def _by_lane(function: Callable[..., Value], *args: Value) -> Value:
    return ir.join([function(*(x[i] for x in args)) for i in range(args[0].type.lanes)])


def _divide(x: Value, y: Value) -> Value:
    """Both are first scaled, so that the reciprocal is normal. A row's divisor takes that once."""
    one, size = ir.constant(1, F32), ir.absolute(y)
    scale = select(size < 1 / _FAR, _NEARER, select(size > _FAR, 1 / _NEARER, one))
    x, y = x * scale, y * scale
    estimate = gpu.pure("rcp.approx.ftz.f32", "$, $", F32, y)
    inverse = multiply_add(multiply_add(-y, estimate, one), estimate, estimate)
    inverse = select(inverse == inverse, inverse, estimate)  # of zero or of infinity
    first = x * inverse
    quotient = multiply_add(multiply_add(-y, first, x), inverse, first)
    return select((quotient != 0) & (ir.absolute(quotient) < math.inf), quotient, first)


def _sqrt(x: Value) -> Value:
    is_tiny = x < 1 / _FAR
    scaled = select(is_tiny, x * _FAR, x)
    inverse = gpu.pure("rsqrt.approx.ftz.f32", "$, $", F32, scaled)
    root = scaled * inverse
    root = multiply_add(multiply_add(-root, root, scaled), inverse * 0.5, root)
    return select((x == 0) | (x == math.inf), x, select(is_tiny, root * (1 / _NEARER), root))
