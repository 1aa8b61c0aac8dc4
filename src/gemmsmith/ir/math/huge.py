"""Exact remainders of huge floats, in integer arithmetic, for machines with no C library."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from gemmsmith.ir.control import Variable, loop, rarely, when
from gemmsmith.ir.lanes import any_lane
from gemmsmith.ir.math.floats import exact_product, exact_sum
from gemmsmith.ir.module import has_c_library
from gemmsmith.ir.operations import absolute, copysign, greater, multiply_add, select
from gemmsmith.ir.types import F64, I32, I64, U32, U64
from gemmsmith.ir.values import Value, constant, constants

_HALF_PI_TAIL = 6.123233995736766e-17
_LIMBS = 7
"""Words of 2 / pi. They give 137 bits after the point, of which a float64 can cancel 61."""


class _Lane(NamedTuple):
    number: Value

    def of(self, x: Value) -> Value:
        """By selects, since indexing a vector at run time would take it through memory."""
        value = x[0]
        for lane in range(1, x.type.lanes):
            value = select(self.number == lane, x[lane], value)
        return value

    def set(self, variable: Variable, value: Value) -> None:
        numbers = constants(range(variable.type.lanes), I32)
        variable.value = select(numbers == self.number, value, variable.value)


@contextmanager
def each_lane(mask: Value) -> Iterator[_Lane]:
    """Run the body for the rare lanes of a mask, in a loop, so that its code is there only once."""
    with rarely(any_lane(mask)), loop(constant(mask.type.lanes, I32)) as number:
        lane = _Lane(number)
        with when(lane.of(mask)):
            yield lane


def mend_fmod(result: Variable, x: Value, y: Value, mask: Value) -> None:
    """Put C's `fmod` in the lanes of the mask, if not in all."""
    if has_c_library():
        with rarely(any_lane(mask)):
            result.value = x % y
        return
    with each_lane(mask) as lane:
        lane.set(result, _fmod(lane.of(x).to(F64), lane.of(y).to(F64)).to(x.type))


def _fmod(x: Value, y: Value) -> Value:
    """Long division of the significands, a bit at a time."""
    (rest, high), (divisor, low) = _unpacked(x), _unpacked(y)
    is_defined = (absolute(x) < math.inf) & (absolute(y) > 0)
    is_larger = is_defined & (absolute(x) >= absolute(y))
    remainder = Variable(rest % greater(divisor, 1))
    with loop(select(is_larger, high - low, 0)):
        doubled = remainder.value << 1
        remainder.value = select(doubled >= divisor, doubled - divisor, doubled)
    # In two steps, since the unit of a subnormal divisor is no normal number.
    exact = remainder.value.to(F64) * 2.0**-52 * (low << 52).view(F64)
    return select(is_larger, copysign(exact, x), select(is_defined, x, math.nan))


def _unpacked(x: Value) -> tuple[Value, Value]:
    """m and e, with |x| = m 2^(e - 1075)."""
    bits = absolute(x).view(I64)
    exponent = greater(bits >> 52, 1)
    return (bits - ((exponent - 1) << 52)).view(U64), exponent


def quarter_turns(x: Value) -> tuple[Value, Value, Value]:
    """The low bits of n, and r as a float and a tail, with x = n pi / 2 + r. |x| is at least 1.

    This is Payne and Hanek's method: of 2 / pi, only those bits matter whose product with x is
    neither a multiple of 4 nor tiny.
    """
    significand, exponent = _unpacked(x)
    skipped = (exponent - 1075 + 62).to(U32)  # bits of the table, which starts with 64 zeros
    window = _bits_of_two_over_pi(skipped >> 5)
    shift = (32 - (skipped & 31)).to(U64)
    limbs = [(a.to(U64) << 32 | b.to(U64)) >> shift & 0xFFFFFFFF for a, b in pairwise(window)][::-1]
    product = [constant(0, U64)] * len(limbs)  # the lowest first, and its top two bits are n's
    for place, factor in enumerate((significand & 0xFFFFFFFF, significand >> 32)):
        carry = constant(0, U64)
        for i in range(place, len(limbs)):
            total = limbs[i - place] * factor + product[i] + carry
            product[i], carry = total & 0xFFFFFFFF, total >> 32
    turns = (product[-1] + (1 << 29)) >> 30
    high, low = (product[-1] - (turns << 30)).view(I64).to(F64) * 2.0**-30, constant(0, F64)
    for i, limb in enumerate(product[-2:0:-1], 1):
        high, lost = exact_sum(high, limb.to(F64) * 2.0 ** (-30 - 32 * i))
        low += lost
    r, tail = exact_product(high, math.pi / 2)
    tail = multiply_add(low, math.pi / 2, multiply_add(high, _HALF_PI_TAIL, tail))
    sign = copysign(1, x)
    return select(x < 0, -turns, turns), r * sign, tail * sign


def _bits_of_two_over_pi(first: Value) -> list[Value]:
    """The words from number `first` on. A shifter picks them, so no table is needed in memory."""
    words = [constant(word, U32) for word in _two_over_pi()]
    for step in (32, 16, 8, 4, 2, 1):
        pairs = zip(words[: step + _LIMBS - 1], words[step:], strict=False)
        words = [select(first & step != 0, later, word) for word, later in pairs]
    return words


@cache
def _two_over_pi(words: int = 64 + _LIMBS) -> list[int]:
    """Two words of zeros and then its fraction, by Machin's formula."""
    bits = 32 * (words - 2)
    one = 1 << (bits + 64)

    def arccot(x: int) -> int:
        return sum(one // x**n // n * (-1) ** (n // 2 % 2) for n in range(1, bits // 2 + 32, 2))

    fraction = (2 * one << bits) // (16 * arccot(5) - 4 * arccot(239))
    return [fraction >> shift & 0xFFFFFFFF for shift in range(32 * (words - 1), -1, -32)]
