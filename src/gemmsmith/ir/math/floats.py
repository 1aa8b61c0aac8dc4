"""Working with the bits of floats, and with the rounding errors of their arithmetic."""

from __future__ import annotations

from typing import NamedTuple

from gemmsmith.ir.operations import fused_multiply_add, multiply_add, select
from gemmsmith.ir.types import Type
from gemmsmith.ir.values import Number, Value


def fraction_bits(type: Type) -> int:
    return {32: 23, 64: 52}[type.bits]


def exponent_bias(type: Type) -> int:
    return {32: 127, 64: 1023}[type.bits]


def at_least(x: Value, low: float) -> Value:
    """`x` or, if that is smaller, `low`. NaN stays NaN."""
    return select(x < low, low, x)


def at_most(x: Value, high: float) -> Value:
    """`x` or, if that is larger, `high`. NaN stays NaN."""
    return select(x > high, high, x)


def clamp(x: Value, low: float, high: float) -> Value:
    return at_most(at_least(x, low), high)


def has_sign_bit(x: Value) -> Value:
    """`x < 0`, but true of -0 too."""
    return x.view(x.type.signed) < 0


class Whole(NamedTuple):
    """A whole number n: as a float, and as an integer whose low bits hold n plus some bias."""

    value: Value
    biased: Value

    def power_of_two(self) -> Value:
        """The float whose exponent field is the biased number: 2^n, with the format's own bias."""
        return self._from_exponent(self.biased)

    def two_factors(self) -> tuple[Value, Value]:
        """Two floats whose product is 2^n, with twice the format's bias.

        Each is normal even where 2^n itself would overflow or underflow.
        """
        half = self.biased >> 1
        return self._from_exponent(half), self._from_exponent(self.biased - half)

    def _from_exponent(self, field: Value) -> Value:
        return (field << fraction_bits(self.value.type)).view(self.value.type)


def nearest_whole(x: Value, factor: float, bias: int = 0) -> Whole:
    """Round `x * factor`, by adding a number so large that no bits are left for a fraction.

    Unlike a conversion to an integer, this is one instruction everywhere and is defined for NaN.
    """
    shifter = 1.5 * 2.0 ** fraction_bits(x.type) + bias
    shifted = multiply_add(x, factor, shifter)
    return Whole(shifted - shifter, shifted.view(x.type.unsigned))


def exact_sum(x: Value, y: Number) -> tuple[Value, Value]:
    """`x + y` as it is rounded, and what the rounding lost."""
    total = x + y
    from_y = total - x
    return total, (x - (total - from_y)) + (y - from_y)


def exact_product(x: Value, y: Number) -> tuple[Value, Value]:
    """`x * y` as it is rounded, and what the rounding lost."""
    product = x * y
    return product, fused_multiply_add(x, y, -product)
