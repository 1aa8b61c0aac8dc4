"""The floats of a byte or more. Those narrower than float32 are computed in float32."""

from __future__ import annotations

import math

import numpy as np

from gemmsmith import ir
from gemmsmith.ir import F16, F32, F64, I16, U8, U16, U32, U64, Value, gpu
from gemmsmith.kernel.formats.base import MX, SYMMETRIC, Array, Format, declare

declare(Format("float64", F64))
declare(Format("float32", F32))


class BFloat16(Format):
    """The upper half of a float32."""

    fits_bfloat16 = True
    fold = 2

    def __init__(self) -> None:
        super().__init__("bfloat16", U16, F32)

    def decode(self, bits: Value) -> Value:
        if ir.machine_has("bfloat16") and bits.type.lanes > 1:  # a register holds two
            pairs = [bits.view(U32)[i] for i in range(bits.type.lanes // 2)]
            return ir.join([x for pair in pairs for x in (pair << 16, pair & 0xFFFF0000)]).view(F32)
        return (bits.to(U32) << 16).view(F32)

    def encode(self, value: Value) -> Value:
        if ir.machine_has("bfloat16"):
            return _round_on_gpu(_narrow_to_odd(value))
        bits = _narrow_to_odd(value).view(U32)
        rounded = _shift_to_even(bits, 16)
        return ir.select(value != value, (bits >> 16) | 0x40, rounded).to(U16)

    def encode_exact(self, value: Value) -> Value:
        return (value.view(U32) >> 16).to(U16)


declare(BFloat16())


class SmallFloat(Format):
    """A sign, an exponent of at most five bits and a fraction, with subnormals.

    `overflow` and `nan` are the codes, without a sign, for what is too large and for NaN.
    """

    exponent_bits: int
    fraction_bits: int
    overflow: int
    nan: int

    @property
    def bias(self) -> int:
        return (1 << (self.exponent_bits - 1)) - 1

    def encode(self, value: Value) -> Value:
        single, least = _narrow_to_odd(value), 1 - self.bias
        magnitude, dropped = ir.absolute(single), 23 - self.fraction_bits
        normal = _shift_to_even(magnitude.view(U32) - ((127 - self.bias) << 23), dropped)
        # Beside this number, a float32's last place is our smallest step, so the sum rounds.
        shifted = magnitude + 2.0 ** (least + dropped)
        subnormal = shifted.view(U32) & ((2 << self.fraction_bits) - 1)
        bits = ir.select(magnitude < 2.0**least, subnormal, ir.lesser(normal, self.overflow))
        sign = single.view(U32) >> 31 << (self.exponent_bits + self.fraction_bits)
        return (ir.select(single != single, self.nan, bits) | sign).to(self.stored)

    def _as_half(self, bits: Value) -> Value:
        """The float16 with the same fields. Its value is too small by of `2 ** (15 - bias)`."""
        unused = 5 - self.exponent_bits
        on_top = bits.to(U16) << (15 - self.exponent_bits - self.fraction_bits)
        return (on_top.view(I16) >> unused).view(U16) & (0x8000 | 0x7FFF >> unused)

    def _from_half(self, half: Value) -> Value:
        return FLOAT16.decode(half) * 2.0 ** (15 - self.bias)


class Float16(SmallFloat):
    """IEEE half precision. Without hardware for it, LLVM would call helpers that may not exist."""

    exponent_bits, fraction_bits, overflow, nan = 5, 10, 0x7C00, 0x7E00

    def __init__(self) -> None:
        super().__init__("float16", U16, F32)

    def decode(self, bits: Value) -> Value:
        if ir.machine_has("half"):
            return bits.view(F16).to(F32)
        magnitude, once = bits.to(U32) & 0x7FFF, (127 - self.bias) << 23
        rebias = ir.select(magnitude >= self.overflow, ir.constant(2 * once, U32), once)
        normal = ((magnitude << 13) + rebias).view(F32)
        subnormal = magnitude.view(ir.I32).to(F32) * 2.0**-24
        sign = (bits.to(U32) << 16).view(F32)
        return ir.copysign(ir.select(magnitude < 0x400, subnormal, normal), sign)

    def encode(self, value: Value) -> Value:
        if ir.machine_has("half"):
            return _narrow_to_odd(value).to(F16).view(U16)
        return super().encode(value)


FLOAT16 = declare(Float16())


class Float8E5M2(SmallFloat):
    """The upper half of a float16."""

    exponent_bits, fraction_bits, overflow, nan = 5, 2, 0x7C, 0x7E
    largest = 57344
    fits_bfloat16 = True

    def __init__(self) -> None:
        super().__init__("float8_e5m2", U8, F32)

    def decode(self, bits: Value) -> Value:
        return FLOAT16.decode(self._as_half(bits))


declare(Float8E5M2(), float8_e5m2=SYMMETRIC)


class Float8E4M3(SmallFloat):
    """FP8 with no infinity: the highest code is NaN."""

    exponent_bits, fraction_bits, overflow, nan = 4, 3, 0x7F, 0x7F
    largest = 448
    fits_bfloat16 = True

    def __init__(self) -> None:
        super().__init__("float8_e4m3fn", U8, F32)

    def decode(self, bits: Value) -> Value:
        half = self._as_half(bits)
        # Only from NaN does a carry reach the fifth bit of the exponent, which makes it NaN here.
        return self._from_half(half | ((half + 0x80) & 0x4000))


declare(Float8E4M3(), float8_e4m3fn=SYMMETRIC, mxfp8=MX._replace(other_dtypes=("float8_e5m2",)))


class Float8E8M0(Format):
    """The exponent of a float32, which the MX formats have for scales. It has no zero."""

    def __init__(self) -> None:
        super().__init__("float8_e8m0fnu", U8, F32)

    def decode(self, bits: Value) -> Value:
        power = ir.greater(bits.to(U32) << 23, 1 << 22)
        return ir.select(bits == 0xFF, math.nan, power.view(F32))

    def encode(self, value: Value) -> Value:
        """Rounds down, as the MX formats do in choosing a scale."""
        return (value.view(U32) >> 23).to(U8)

    def reference_codes(self, values: Array) -> Array:
        return (values.view(np.uint32) >> 23).astype(np.uint8)


declare(Float8E8M0())


class Piece(Format):
    """Reads a float32 as one of the shorter floats whose sum it is, the largest being number 0.

    Those have a float32's exponent, and lack the `dropped` bits of its fraction.
    """

    def __init__(self, kind: str, dropped: int, number: int) -> None:
        super().__init__(f"{kind} piece {number} of float32", F32)
        self.number, self.fits_bfloat16 = number, dropped == 16
        self._half, self._kept = 1 << (dropped - 1), (1 << 32) - (1 << dropped)

    def decode(self, bits: Value) -> Value:
        rest = bits
        for _ in range(self.number):
            rest = rest - self._leading(rest)
        return self._leading(rest)

    def _leading(self, x: Value) -> Value:
        """Rounded, unless that would overflow. A NaN may have nothing but low bits."""
        bits = x.view(U32)
        nearest = ir.select(ir.absolute(x) < 2.0**127, bits + self._half, bits)
        return ir.select(x != x, math.nan, (nearest & self._kept).view(F32))

    def reference(self, codes: Array) -> Array:
        rest = piece = codes
        for _ in range(self.number + 1):
            nearest = rest.view(np.uint32) + np.uint32(self._half) * (abs(rest) < 2.0**127)
            piece = np.where(np.isnan(rest), rest, (nearest & self._kept).view(np.float32))
            rest = rest - piece
        return piece


BFLOAT16_PIECES = tuple(Piece("bfloat16", 16, number) for number in range(3))
TF32_PIECES = tuple(Piece("tf32", 13, number) for number in range(2))


class Split(Format):
    """A float32, in a product that is the sum of these `pairs` of A's and B's `pieces`.

    The least significant pair comes first.
    """

    def __init__(self, algorithm: str, pieces: tuple[Piece, ...], *pairs: tuple[int, int]) -> None:
        super().__init__(f"float32 for {algorithm}", F32)
        self.pieces, self.pairs = pieces, pairs

    def reference(self, codes: Array) -> Array:
        return codes


COMPLEX_PAIRS = Format("pair of float32", U64)
"""A complex64 as two steps of K. Only a kernel that takes a `Turn` can read it."""

_THREE = (1, 0), (0, 1), (0, 0)
SPLITS = {
    name: Split(name, pieces, *pairs)
    for name, pieces, pairs in [
        ("tf32", TF32_PIECES, [(0, 0)]),
        ("tf32x3", TF32_PIECES, _THREE),
        ("bf16x3", BFLOAT16_PIECES, _THREE),
        ("bf16x9", BFLOAT16_PIECES, [(2, 2), (2, 1), (1, 2), (2, 0), (0, 2), (1, 1), *_THREE]),
    ]
}
"""For each `algorithm` of float32 products."""


def _round_on_gpu(x: Value) -> Value:
    """To bfloat16, two lanes at a time."""
    if x.type.lanes == 1:
        return gpu.pure("cvt.rn.bf16.f32", "$, $", U16, x)
    pairs = ((x[i + 1], x[i]) for i in range(0, x.type.lanes, 2))
    words = [gpu.pure("cvt.rn.bf16x2.f32", "$, $, $", U32, *pair) for pair in pairs]
    return ir.join(words).view(U16)


def _shift_to_even(bits: Value, places: int) -> Value:
    """Drop the low bits, rounding to nearest and ties to even."""
    return (bits + ((1 << (places - 1)) - 1) + ((bits >> places) & 1)) >> places


def _narrow_to_odd(value: Value) -> Value:
    """A float32 whose last bit records any bits lost, so that rounding it again is harmless."""
    if value.type.bits == 32:
        return value
    nearest = value.to(F32)
    went_up = ir.absolute(nearest.to(F64)) > ir.absolute(value)
    truncated = nearest.view(U32) - went_up.to(U32)
    return (truncated | (nearest.to(F64) != value).to(U32)).view(F32)
