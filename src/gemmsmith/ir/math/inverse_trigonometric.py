"""Angles from their sines, cosines and tangents."""

from __future__ import annotations

import math

from gemmsmith.ir.math.coefficients import ARCSIN, ARCTAN
from gemmsmith.ir.math.floats import has_sign_bit
from gemmsmith.ir.math.polynomials import odd_polynomial, polynomial
from gemmsmith.ir.operations import absolute, copysign, multiply_add, select, sqrt
from gemmsmith.ir.values import Value, constant


def arcsin(x: Value) -> Value:
    is_small, angle = _reduced_arcsin(absolute(x))
    return copysign(select(is_small, angle, multiply_add(angle, -2, math.pi / 2)), x)


def arccos(x: Value) -> Value:
    is_small, angle = _reduced_arcsin(absolute(x))
    near_an_end = select(x < 0, multiply_add(angle, -2, math.pi), 2 * angle)
    return select(is_small, math.pi / 2 - copysign(angle, x), near_an_end)


def arctan(x: Value) -> Value:
    return arctan2(x, constant(1, x.type))


def arctan2(y: Value, x: Value) -> Value:
    """Find the angle in the first octant, and reflect it into the point's own."""
    rise, run = absolute(y), absolute(x)
    is_steep = rise > run
    slope = select(is_steep, run, rise) / select(is_steep, rise, run)
    # Two zeros lie on the axis, and two infinities on the diagonal.
    slope = select(rise == run, select(run == 0, run, 1), slope)
    angle = odd_polynomial(slope, ARCTAN)
    angle = select(is_steep, math.pi / 2 - angle, angle)
    return copysign(select(has_sign_bit(x), math.pi - angle, angle), y)


def _reduced_arcsin(a: Value) -> tuple[Value, Value]:
    """Whether a <= 1/2. Then arcsin(a) if so, and otherwise arccos(a) / 2, by the half angle."""
    is_small = a <= 0.5
    square = select(is_small, a * a, multiply_add(a, -0.5, 0.5))
    sine = select(is_small, a, sqrt(square))
    return is_small, multiply_add(sine * square, polynomial(square, ARCSIN, skip=1), sine)
