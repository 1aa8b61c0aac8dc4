"""Turns a stage's codes of 4 or 8 bits into the registers from which `wgmma` takes its A.

Of every 16 steps of K, a thread needs steps 2t, 2t + 1, 2t + 8 and 2t + 9 of rows g and g + 8,
where (g, t) is its `quad_place`. Each pair of steps is one register. Weights keep their plain
layout, so a quad reads the same 16 bytes and each thread picks its own.
"""

from __future__ import annotations

from functools import cache

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.hopper.atoms import BFLOAT16, FLOAT16, PTX_TYPES, Atom
from gemmsmith.cuda.codegen.hopper.config import SLAB_ROWS, WARP_ROWS, StagedOperand
from gemmsmith.cuda.codegen.hopper.scales import TileScales
from gemmsmith.ir import F32, U8, U32, AlignedPointer, Value, gpu

_BOTH = 0x10001
"""Times this, a number of 16 bits fills both halves of a register."""

_WHOLE_NUMBERS = {FLOAT16: (0x6400, 1024), BFLOAT16: (0x4300, 128)}
"""The bits and the value of the float whose last bit is worth 1. Small integers can be or-ed in."""

_FP4_PLACES = {FLOAT16: (9, 2.0**14), BFLOAT16: (6, 2.0**126)}
"""Shifted so far, FP4's magnitude is a float's, subnormals too, but for this factor."""


class Decoder:
    """For a warpgroup whose rows start at `top`."""

    def __init__(self, atom: Atom, operand: StagedOperand, top: Value) -> None:
        assert atom.codes is not None
        self._half, self._codes, self._line = atom.a, atom.codes, operand.line_bytes
        quad, self._lane = warps.quad_place()
        row = top + (warps.thread_number() >> 5 & 3) * WARP_ROWS + quad
        self._offset = self._start = row * self._line
        self._swizzle = (row * self._line >> 7 & (self._line // 16 - 1)) << 4
        self._chunk = cache(self._load)
        lane, masks = self._lane.view(U32), (0x7F, 0x80, (1 << self._codes.bits) - 1)
        # ptxas would load a constant that it knows into a new register for every use.
        self._masks = {x: warps.opaque_copy(lane + x * _BOTH) - lane for x in masks}
        self._constants: dict[tuple[int, float], Value] = {}

    def begin(self, stage: Value) -> None:
        self._start = stage + self._offset

    def fragment(self, slab: int, k: int, scales: TileScales) -> list[Value]:
        return [
            self._decoded(
                self._pair(slab * SLAB_ROWS + 8 * i, k + half), *scales.of_codes(slab, i, k)
            )
            for half in (0, 8)
            for i in (0, 1)
        ]

    def _load(self, row: int, chunk: int) -> Value:
        address = self._start + (self._swizzle ^ 16 * chunk) + row * self._line
        return AlignedPointer(gpu.in_shared(address).address).load(U32.vector(4))

    def _pair(self, row: int, k: int) -> Value:
        """This thread's two codes out of eight, at the bottom of each half, below junk."""
        chunk, byte = divmod(k * self._codes.bits // 8, 16)
        words, word, lane = self._chunk(row, chunk), byte // 4, self._lane.view(U32)
        if self._codes.bits == 8:
            return _permuted(words[word], words[word + 1], lane * 0x202 + 0x100)
        return _permuted(words[word], ir.constant(0, U32), lane + 0x4440) * 0x1001

    def _decoded(self, pair: Value, zero: Value | None, scale: Value | None) -> Value:
        codes, (bits, unit) = self._codes, _WHOLE_NUMBERS[self._half]
        if codes.whole and len(codes.whole) <= unit:
            offset = -codes.whole.start  # flipping the sign bit adds this
            shifted = pair & self._masks[(1 << codes.bits) - 1] ^ (bits | offset) * _BOTH
            return self._paired("sub", shifted, self._constant(zero, unit + offset))
        if codes.whole:  # bfloat16 has room for only seven bits, so the top one goes apart
            offset = 0x80 + codes.whole.start  # flipping the top bit takes this away
            low = pair & self._masks[0x7F] | bits * _BOTH
            values = self._paired("sub", low, pair & self._masks[0x80] ^ (bits | offset) * _BOTH)
            is_done = zero is None and not offset
            return values if is_done else self._paired("sub", values, self._constant(zero, -offset))
        if codes.name == "float4_e2m1fn":
            place, factor = _FP4_PLACES[self._half]
            values = self._paired("mul", _fp4_bits(pair, place), self._constant(None, factor))
            return (
                values if scale is None else self._paired("mul", values, self._constant(scale, 0))
            )
        stored = ir.join([(pair >> shift).to(U8) for shift in (0, 16)]).view(codes.stored)
        return self._half.encode(codes.decode_as(stored, F32)).view(U32)

    def _constant(self, value: Value | None, addend: float) -> Value:
        """A register with their sum in each half."""
        if (key := (id(value), addend)) not in self._constants:
            total = (
                ir.constant(addend, F32) if value is None else value + addend if addend else value
            )
            self._constants[key] = self._half.encode(ir.join([total, total])).view(U32)
        return self._constants[key]

    def _paired(self, operation: str, x: Value, y: Value) -> Value:
        return gpu.pure(f"{operation}.rn.{PTX_TYPES[self._half]}x2", "$, $, $", U32, x, y)


def _fp4_bits(codes: Value, place: int) -> Value:
    """Each half's sign in bit 15, and its magnitude from bit `place` on."""
    return (codes << place & (7 << place) * _BOTH) | (codes << 12 & 0x8000 * _BOTH)


def _permuted(low: Value, high: Value, selectors: Value) -> Value:
    return gpu.pure("prmt.b32", "$, $, $, $", U32, low, high, selectors)
