"""Sine, cosine and tangent: x = n pi / 2 + r, with n whole and |r| <= pi / 4."""

from __future__ import annotations

import math

from gemmsmith.ir.control import Variable, rarely
from gemmsmith.ir.lanes import any_lane
from gemmsmith.ir.math import huge
from gemmsmith.ir.math.coefficients import COS, HALF_PI, SIN
from gemmsmith.ir.math.floats import exact_sum, nearest_whole
from gemmsmith.ir.math.polynomials import polynomial
from gemmsmith.ir.module import has_c_library
from gemmsmith.ir.operations import absolute, call, multiply_add, select
from gemmsmith.ir.types import F64
from gemmsmith.ir.values import Value

# Up to here n has at most 20 bits, so that its products with the pieces of pi / 2 are exact.
_LIMIT = 2.0**20


def sin(x: Value) -> Value:
    n, sine, cosine = _reduced_sin_cos(x)
    return _mend_huge("sin", x, select(x == 0, x, _turn(n, sine, cosine)))


def cos(x: Value) -> Value:
    n, sine, cosine = _reduced_sin_cos(x)
    return _mend_huge("cos", x, _turn(n + 1, sine, cosine))


def tan(x: Value) -> Value:
    n, sine, cosine = _reduced_sin_cos(x)
    is_odd = (n & 1) != 0
    ratio = select(is_odd, -cosine, sine) / select(is_odd, sine, cosine)
    return _mend_huge("tan", x, select(x == 0, x, ratio))


def _reduce(x: Value) -> tuple[Value, Value, Value]:
    """The low bits of n, then r as a float and a tail.

    Near a multiple of pi / 2 nearly everything cancels, so this takes far more bits than x has.
    """
    first, *middle, last = HALF_PI[x.type.bits]
    wide = x.to(F64)
    n = nearest_whole(wide, 2 / math.pi)
    r, tail = multiply_add(n.value, -first, wide), n.value * -last
    for piece in middle:
        r, lost = exact_sum(r, n.value * -piece)
        tail = tail + lost
    head = (r + tail).to(x.type)
    usual = n.biased.to(x.type.unsigned), head, (r - head.to(F64) + tail).to(x.type)
    return usual if has_c_library() else _with_huge_reduced(x, usual)


def _with_huge_reduced(x: Value, usual: tuple[Value, ...]) -> tuple[Value, Value, Value]:
    n, r, tail = map(Variable, usual)
    is_huge = (absolute(x) > _LIMIT) & (absolute(x) < math.inf)
    with huge.each_lane(is_huge) as lane:
        turns, high, low = huge.quarter_turns(lane.of(x).to(F64))
        head = high.to(x.type)
        lane.set(n, turns.to(n.type))
        lane.set(r, head)
        lane.set(tail, (high - head.to(F64) + low).to(x.type))
    return n.value, r.value, tail.value


def _reduced_sin_cos(x: Value) -> tuple[Value, Value, Value]:
    """The low bits of n, sin(r) and cos(r)."""
    n, r, tail = _reduce(x)
    square = r * r
    sine = r + multiply_add(r * square, polynomial(square, SIN, skip=1), tail)
    cosine = 1 + multiply_add(square, polynomial(square, COS, skip=1), -r * tail)
    return n, sine, cosine


def _turn(n: Value, sine: Value, cosine: Value) -> Value:
    """The sine of an angle that is n quarter turns further on."""
    unsigned = select((n & 1) != 0, cosine, sine)
    return select((n & 2) != 0, -unsigned, unsigned)


def _mend_huge(name: str, x: Value, usual: Value) -> Value:
    """Ask the C library about angles past `_LIMIT`, which need up to a thousand bits of pi."""
    if not has_c_library():
        return usual
    result = Variable(usual)
    is_huge = absolute(x) > _LIMIT
    with rarely(any_lane(is_huge)):
        wide = x.to(F64)
        exact = call(f"llvm.{name}.{wide.type.suffix}", wide.type, wide)
        result.value = select(is_huge, exact.to(x.type), usual)
    return result.value
