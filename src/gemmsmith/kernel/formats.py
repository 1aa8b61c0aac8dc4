"""How each dtype's stored bits become values to compute with, and back."""

from __future__ import annotations

from functools import cache

from gemmsmith import ir
from gemmsmith.graph.dtypes import DType
from gemmsmith.ir import BOOL, F16, F32, F64, U8, U16, U32, Type, Value


class Format:
    """A dtype that is computed as it is stored. Other formats override both conversions."""

    def __init__(self, stored: Type, carried: Type | None = None) -> None:
        self.stored = stored
        self.carried = carried or stored

    def decode(self, bits: Value) -> Value:
        return bits

    def encode(self, value: Value) -> Value:
        return value


class Bool(Format):
    def decode(self, bits: Value) -> Value:
        return bits != 0

    def encode(self, value: Value) -> Value:
        return value.to(U8)


class BFloat16(Format):
    """The upper half of a float32."""

    def decode(self, bits: Value) -> Value:
        return (bits.to(U32) << 16).view(F32)

    def encode(self, value: Value) -> Value:
        bits = _narrow_to_odd(value).view(U32)
        rounded = _shift_to_even(bits, 16)
        return ir.select(value != value, (bits >> 16) | 0x40, rounded).to(U16)


class Float16(Format):
    """IEEE half precision. Without hardware for it, LLVM would call helpers that may not exist."""

    _REBIAS = (127 - 15) << 23

    def decode(self, bits: Value) -> Value:
        if ir.machine_has("half"):
            return bits.view(F16).to(F32)
        magnitude = bits.to(U32) & 0x7FFF
        rebias = ir.select(magnitude >= 0x7C00, ir.constant(2 * self._REBIAS, U32), self._REBIAS)
        normal = ((magnitude << 13) + rebias).view(F32)
        subnormal = magnitude.view(ir.I32).to(F32) * 2.0**-24
        sign = (bits.to(U32) << 16).view(F32)
        return ir.copysign(ir.select(magnitude < 0x400, subnormal, normal), sign)

    def encode(self, value: Value) -> Value:
        single = _narrow_to_odd(value)
        if ir.machine_has("half"):
            return single.to(F16).view(U16)
        magnitude = ir.absolute(single)
        normal = ir.lesser(_shift_to_even(magnitude.view(U32) - self._REBIAS, 13), 0x7C00)
        # Beside 0.5, a float32's last place is a half's smallest step, so this sum rounds.
        subnormal = (magnitude + 0.5).view(U32) & 0x7FF
        bits = ir.select(magnitude < 2.0**-14, subnormal, normal)
        bits = ir.select(single != single, 0x7E00, bits)
        return (bits | ((single.view(U32) >> 16) & 0x8000)).to(U16)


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


_CONVERTED = {"bool": Bool(U8, BOOL), "float16": Float16(U16, F32), "bfloat16": BFloat16(U16, F32)}


@cache
def format_of(dtype: DType) -> Format:
    return _CONVERTED.get(dtype.name) or Format(Type.of(dtype))
