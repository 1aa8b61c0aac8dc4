"""Splits float32 values into three bfloat16 pieces each, whose products tensor cores can take.

A value is exactly p0 + p1 / 2^8 + p2 / 2^16. The lesser pieces are scaled up so that even a
subnormal keeps all its bits. A's pieces are made in registers. B's go back to shared memory, by the
producer's three spare warps.
"""

from __future__ import annotations

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.hopper.atoms import BFLOAT16, LINE_BYTES
from gemmsmith.cuda.codegen.hopper.config import (
    SLAB_ROWS,
    SPLITTERS,
    WARP_ROWS,
    Pass,
    StagedOperand,
)
from gemmsmith.cuda.codegen.warps import WARP
from gemmsmith.ir import F32, I32, U32, AlignedPointer, Value, gpu

SCALE = 2.0**8

PRODUCTS = (((0, 2), (1, 1), (2, 0)), ((0, 1), (1, 0)), ((0, 0),))
"""Which pieces of A and B multiply, in groups of equal scale, from the least significant up.

The three that are left out are below a float32's last bit.
"""


def of_pair(low: Value, high: Value) -> list[Value]:
    """Each piece of two neighbours, in one register. The first is cut, so it never overflows."""
    pieces = [gpu.pure("cvt.rz.bf16x2.f32", "$, $, $", U32, high, low)]
    for _ in range(2):
        low = (low - (pieces[-1] << 16).view(F32)) * SCALE
        high = (high - (pieces[-1] & 0xFFFF0000).view(F32)) * SCALE
        pieces.append(BFLOAT16.encode(ir.join([low, high])).view(U32))
    return pieces


def fragments(a: StagedOperand, stage: Value, top: Value, slab: int, k: int) -> list[list[Value]]:
    """For each piece, the four registers of A's 16 steps of K from `k` on."""
    quad, lane = warps.quad_place()
    row = top + (warps.thread_number() >> 5 & 3) * WARP_ROWS + quad + slab * SLAB_ROWS

    def pair(row: Value, k: Value) -> list[Value]:
        if a.is_along_k:
            both = _at(stage + _swizzled(row, k * 4)).load(F32.vector(2))
            return [both[0], both[1]]
        box, byte = stage + (row >> 5) * (a.lines * LINE_BYTES), (row & 31) * 4
        return [_at(box + _swizzled(k + step, byte)).load(F32) for step in (0, 1)]

    pairs = (pair(row + 8 * i, 2 * lane + (k + half)) for half in (0, 8) for i in (0, 1))
    return [list(registers) for registers in zip(*(of_pair(*x) for x in pairs), strict=True)]


def split_b(product: Pass, stage: Value) -> None:
    """A thread takes 8 values at a time. Their line is half as long in each piece's copy."""
    (b,), first = product.bs, warps.thread_number() - WARP
    source = stage + product.a.nbytes
    with ir.loop(first, b.nbytes // 32, step=SPLITTERS * WARP) as number:
        line, part = number.to(I32) >> 2, number.to(I32) & 3
        halves = (_at(source + _swizzled(line, part * 32 + x)).load(F32.vector(4)) for x in (0, 16))
        pairs = [of_pair(half[i], half[i + 1]) for half in halves for i in (0, 2)]
        target = source + b.nbytes + line * (LINE_BYTES // 2) + ((part ^ (line >> 1 & 3)) << 4)
        for piece, registers in enumerate(zip(*pairs, strict=True)):
            _at(target + piece * b.piece.nbytes).store(ir.join(registers))


def _swizzled(line: Value, byte: Value) -> Value:
    return line * LINE_BYTES + (byte ^ (line & 7) << 4)


def _at(address: Value) -> AlignedPointer:
    return AlignedPointer(gpu.in_shared(address).address)
