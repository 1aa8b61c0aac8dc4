"""The formats of four bits. A code is the low half of whatever holds it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gemmsmith import ir
from gemmsmith.ir import F32, I8, I32, U8, U16, U32, Int, Type, Value
from gemmsmith.kernel.formats.base import MX, SYMMETRIC, ZERO_POINT, Array, Format, Scaling, declare
from gemmsmith.kernel.formats.floats import SmallFloat

_EACH_BYTE = 0x01010101


class Nibbles(Format):
    """A 4-bit format. `table` has the value of each code.

    In a packed word, the bytes' low halves are four steps of K and their high halves the next
    four. One mask then gives the bytes that a dot-product instruction takes.
    """

    fold = 8

    def __init__(self, name: str, carried: Type, table: Sequence[float]) -> None:
        super().__init__(name, U8, carried)
        self.bits, self.table, self.largest = 4, table, max(table)
        self.fits_bfloat16 = not (np.array(table, np.float32).view(np.uint32) & 0xFFFF).any()

    def decode_as(self, bits: Value, element: Type) -> Value:
        if element.is_float and bits.type.lanes == 16 and ir.machine_has("lookup"):
            table, codes = ir.constants(self.table, F32), bits.to(U32)
            return ir.call("llvm.x86.avx512.permvar.sf.512", table.type, table, codes).to(element)
        return self.decode(bits).to(element)

    def decode_step(self, words: Value, step: Int, element: Type) -> Value:
        return self.decode_as(words >> self._place(step, words), element)

    def _place(self, step: Int, words: Value) -> Int:
        return super()._place(2 * (step & 3) + (step >> 2), words)

    def four_steps(self, words: Value, first: Int) -> Value:
        """The codes of half of each word's steps, a byte each."""
        return ((words >> self._place(first, words)) & 0x0F0F0F0F).view(U8)

    def two_bfloat16s(self, words: Value, first: Int, zeros: Value | None) -> Value:
        """Two steps of each of 16 words, less their zero points, by a lookup among 32 values."""
        codes, table = self.four_steps(words, first & 4).view(U32), [*self.table] * 2
        if zeros is not None:
            assert self.whole
            least, table = self.whole.start, [*range(-16, 16)]
            codes = (codes ^ -least * _EACH_BYTE) + (16 + least - zeros).view(U32) * _EACH_BYTE
        if not isinstance(first, int):
            codes, first = codes >> (8 * (first & 2)).to(U32), 0
        places = [4 * word + (first & 2) + half // 2 for word in range(16) for half in range(4)]
        indices = ir.shuffle(codes.view(U8), codes.view(U8), places).view(U16)
        bits = ir.constants((np.array(table, np.float32).view(np.uint32) >> 16).tolist(), U16)
        return ir.call("llvm.x86.avx512.permvar.hi.512", bits.type, bits, indices).view(U32)

    def repack(self, panel: Array) -> Array:
        steps = super().repack(panel)
        return steps[..., :4] & 15 | steps[..., 4:] << 4

    def unpack(self, words: Array) -> Array:
        return super().unpack(np.concatenate([words & 15, words >> 4], axis=-1))


class Int4(Nibbles):
    whole = range(-8, 8)

    def __init__(self) -> None:
        super().__init__("int4", I8, [*range(8), *range(-8, 0)])

    def decode(self, bits: Value) -> Value:
        if bits.type.bits == 8:  # x86 cannot shift bytes
            return (((bits & 15) ^ 8) - 8).view(I8)
        return (bits << 28).view(I32) >> 28

    def encode(self, value: Value) -> Value:
        return value.to(U8) & 15

    def reference(self, codes: Array) -> Array:
        return (codes << 4).view(np.int8) >> 4

    def reference_codes(self, values: Array) -> Array:
        return values.astype(np.int8).view(np.uint8) & 15


declare(Int4(), int4=SYMMETRIC)


class UInt4(Nibbles):
    whole = range(16)

    def __init__(self) -> None:
        super().__init__("uint4", U8, self.whole)

    def decode(self, bits: Value) -> Value:
        return bits & 15

    def reference(self, codes: Array) -> Array:
        return codes & 15

    def reference_codes(self, values: Array) -> Array:
        return values.astype(np.uint8)


declare(UInt4(), uint4=ZERO_POINT)


class Float4E2M1(Nibbles, SmallFloat):
    """FP4. With neither infinity nor NaN, it saturates at 6."""

    exponent_bits, fraction_bits, overflow, nan = 2, 1, 7, 0

    def __init__(self) -> None:
        magnitudes = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
        super().__init__("float4_e2m1fn", F32, [*magnitudes, *(-x for x in magnitudes)])

    def decode(self, bits: Value) -> Value:
        return self._from_half(self._as_half(bits))

    def reference(self, codes: Array) -> Array:
        return super().reference(codes & 15)


declare(Float4E2M1(), mxfp4=MX, nvfp4=Scaling("two levels", 16))
