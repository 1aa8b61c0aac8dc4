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

_WHOLE_NUMBERS = {FLOAT16: (0x6400, 1024, 1), BFLOAT16: (0, 0, 2.0**-133)}
"""A float that a byte can be or-ed into: its bits, its value, and what its last bit is worth.

In bfloat16 that can only be zero. No bfloat16 is large enough to bring the result back to whole
numbers, so those codes come out as multiples of `Atom.code_unit`. Their products are still exact.
"""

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
        self._unit, self._constants = atom.code_unit, dict[int, Value]()
        self._places = 0, 8 - self._codes.bits  # of the code in each half of a `_pair`
        if self._codes.whole:
            step = _WHOLE_NUMBERS[self._half][2]
            self._factors = [self._unit / (step * 2**place) for place in self._places]
            self._mask = _held(ir.constant(self._in_place((1 << self._codes.bits) - 1), U32))
            self._factor = _held(self._packed(*self._factors))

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
        """This thread's two codes out of eight, one in each half, among junk."""
        chunk, byte = divmod(k * self._codes.bits // 8, 16)
        words, word, lane = self._chunk(row, chunk), byte // 4, self._lane.view(U32)
        if self._codes.bits == 8:
            return _permuted(words[word], words[word + 1], lane * 0x202 + 0x100)
        if self._codes.whole:
            return _permuted(words[word], words[word], lane * 0x1111)
        return _permuted(words[word], ir.constant(0, U32), lane + 0x4440) * 0x1001

    def _decoded(self, pair: Value, zero: Value | None, scale: Value | None) -> Value:
        codes = self._codes
        if codes.whole:
            bits, base, _ = _WHOLE_NUMBERS[self._half]
            offset = -codes.whole.start  # flipping the sign bit adds this
            if id(zero) not in self._constants:
                point = (offset if zero is None else zero + offset) * -self._unit
                addends = (point - base * factor for factor in self._factors)
                self._constants[id(zero)] = self._packed(*addends)
            floats = pair & self._mask ^ (bits * _BOTH | self._in_place(offset))
            return self._paired("fma", floats, self._factor, self._constants[id(zero)])
        if codes.name == "float4_e2m1fn":
            place, factor = _FP4_PLACES[self._half]
            values = self._paired("mul", _fp4_bits(pair, place), self._packed(factor, factor))
            if scale is None:
                return values
            if id(scale) not in self._constants:
                self._constants[id(scale)] = self._packed(scale, scale)
            return self._paired("mul", values, self._constants[id(scale)])
        stored = ir.join([(pair >> shift).to(U8) for shift in (0, 16)]).view(codes.stored)
        return self._half.encode(codes.decode_as(stored, F32)).view(U32)

    def _in_place(self, bits: int) -> int:
        """These bits of both codes of a pair."""
        return bits << self._places[0] | bits << 16 + self._places[1]

    def _packed(self, *halves: Value | float) -> Value:
        values = [x if isinstance(x, Value) else ir.constant(x, F32) for x in halves]
        return self._half.encode(ir.join(values)).view(U32)

    def _paired(self, operation: str, *inputs: Value) -> Value:
        operands = ", ".join("$" * (1 + len(inputs)))
        return gpu.pure(f"{operation}.rn.{PTX_TYPES[self._half]}x2", operands, U32, *inputs)


def _held(constant: Value) -> Value:
    """ptxas would load a constant that it knows into a new register for every use."""
    lane = warps.lane_number().view(U32)
    return warps.opaque_copy(lane + constant) - lane


def _fp4_bits(codes: Value, place: int) -> Value:
    """Each half's sign in bit 15, and its magnitude from bit `place` on."""
    return (codes << place & (7 << place) * _BOTH) | (codes << 12 & 0x8000 * _BOTH)


def _permuted(low: Value, high: Value, selectors: Value) -> Value:
    return gpu.pure("prmt.b32", "$, $, $, $", U32, low, high, selectors)
