"""The error function."""

from __future__ import annotations

from gemmsmith.ir.math.coefficients import ERF, LOG_ERFC
from gemmsmith.ir.math.exponential import exp_nonpositive
from gemmsmith.ir.math.floats import at_most
from gemmsmith.ir.math.polynomials import polynomial
from gemmsmith.ir.operations import absolute, copysign, multiply_add, select
from gemmsmith.ir.values import Value

# From here on erf rounds to 1. The fit of LOG_ERFC ends here too.
_SATURATION = {32: 4.0, 64: 6.0}


def erf(x: Value) -> Value:
    a = at_most(absolute(x), _SATURATION[x.type.bits])
    near_zero = multiply_add(a, polynomial(a * a, ERF), a)
    near_one = 1 - exp_nonpositive(polynomial(a - 1, LOG_ERFC))
    return copysign(select(a < 1, near_zero, near_one), x)
