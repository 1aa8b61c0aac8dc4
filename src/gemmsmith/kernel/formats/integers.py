"""Whole numbers of a byte or more, and bool."""

from __future__ import annotations

from gemmsmith.ir import BOOL, I8, I32, U8, Int, Type, Value
from gemmsmith.kernel.formats.base import SYMMETRIC, WORD_BITS, ZERO_POINT, Format, declare


class Integer(Format):
    def __init__(self, stored: Type) -> None:
        super().__init__(f"{'u' * (stored.kind == 'u')}int{stored.bits}", stored)
        lowest = -(1 << (stored.bits - 1)) if stored.kind == "i" else 0
        self.whole = range(lowest, lowest + (1 << stored.bits))
        self.largest = self.whole[-1]
        self.fits_bfloat16 = stored.bits == 8
        self.fold = max(WORD_BITS // stored.bits, 1)

    def decode_step(self, words: Value, step: Int, element: Type) -> Value:
        """Two shifts keep the value in its lane, where narrowing it would take a shuffle."""
        spare = WORD_BITS - self.bits
        on_top = words << (spare - self._place(step, words))
        return ((on_top.view(I32) if self.stored.kind == "i" else on_top) >> spare).to(element)


declare(Integer(I8), int8=SYMMETRIC)
declare(Integer(U8), uint8=ZERO_POINT)
for _type in (Type(kind, bits) for kind in "iu" for bits in (16, 32, 64)):
    declare(Integer(_type))


class Bool(Format):
    whole = range(2)
    fits_bfloat16 = True
    fold = 4

    def __init__(self) -> None:
        super().__init__("bool", U8, BOOL)

    def decode(self, bits: Value) -> Value:
        return bits != 0

    def encode(self, value: Value) -> Value:
        return value.to(U8)


declare(Bool())
