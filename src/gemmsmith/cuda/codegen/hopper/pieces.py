"""Splits float32 values into three bfloat16 pieces each, whose products tensor cores can take.

The pieces add up to exactly 2^16 times the value, a factor with which even a subnormal keeps all
its bits. A's are made in registers. B's go back to shared memory, by the producer's spare warps.
Infinite and huge values give sums that are not finite, which `mend` computes again.
"""

from __future__ import annotations

import math
from itertools import islice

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
from gemmsmith.cuda.codegen.hopper.wgmma import Slab
from gemmsmith.cuda.codegen.warps import WARP
from gemmsmith.graph.products import Turn
from gemmsmith.ir import F32, I32, U32, AlignedPointer, Value, gpu

SCALE = 2.0**16


def of_pair(low: Value, high: Value) -> list[Value]:
    """Each piece of two neighbours, in one register."""
    low, high = low * SCALE, high * SCALE
    pieces = [BFLOAT16.encode(ir.join([low, high])).view(U32)]
    for _ in range(2):
        low, high = low - (pieces[-1] << 16).view(F32), high - (pieces[-1] & 0xFFFF0000).view(F32)
        pieces.append(BFLOAT16.encode(ir.join([low, high])).view(U32))
    return pieces


def fragments(
    a: StagedOperand, stage: Value, top: Value, slab: int, k: int, turn: Turn | None
) -> list[list[Value]]:
    """For each piece, the four registers of A's 16 steps of K from `k` on."""
    row, lane = _first_row(top, slab), warps.quad_place()[1]

    def pair(row: Value, k: Value) -> list[Value]:
        if a.is_along_k or a.has_pairs:
            both = _element(a, stage, row, k).load(F32.vector(2))
            return [both[0], both[1]]
        return [_element(a, stage, row, k + step).load(F32) for step in (0, 1)]

    pairs = (pair(row + 8 * i, 2 * lane + (k + half)) for half in (0, 8) for i in (0, 1))
    split = (of_pair(*_turned(x, turn)) for x in pairs)
    return [list(registers) for registers in zip(*split, strict=True)]


def _turned(pair: list[Value], turn: Turn | None) -> list[Value]:
    if turn is None:
        return pair
    ordered = pair[::-1] if turn.swaps else pair
    return [-x if negates else x for x, negates in zip(ordered, turn.negates, strict=True)]


def split_b(product: Pass, stage: Value) -> None:
    """A thread takes 8 values at a time, and loads its next 8 meanwhile.

    Their line is half as long in each piece's copy, or a complex one becomes parts of two.
    """
    (b,), source = product.bs, stage + product.a.nbytes
    first, count, step = warps.thread_number() - WARP, b.nbytes // 32, SPLITTERS * WARP

    def loaded(number: Value) -> list[Value]:
        line, byte = ir.lesser(number >> 2, count // 4 - 1), (number & 3) * 32
        return [_at(source + _swizzled(line, byte + x)).load(F32.vector(4)) for x in (0, 16)]

    upcoming = [ir.Variable(x) for x in loaded(first)]
    with ir.loop(first, count, step=step) as number:
        line, part = number.to(I32) >> 2, number.to(I32) & 3
        values = [x.value[i] for x in upcoming for i in range(4)]
        is_planar = b.is_along_k or not b.has_pairs
        runs = [(line, 16 * part, values)] if is_planar else _unzipped(line, part, values)
        split = [list(map(of_pair, own[::2], own[1::2])) for _, _, own in runs]
        for half, later in zip(upcoming, loaded(number.to(I32) + step), strict=True):
            half.value = later
        for (row, byte, _), pairs in zip(runs, split, strict=True):
            target = source + b.nbytes + row * (LINE_BYTES // 2) + (byte ^ (row >> 1 & 3) << 4)
            for piece, registers in enumerate(
                islice(zip(*pairs, strict=True), product.atom.pieces)
            ):
                _at(target + piece * b.piece.nbytes).store(ir.join(registers))


def _unzipped(
    line: Value, part: Value, values: list[Value]
) -> list[tuple[Value, Value, list[Value]]]:
    """Four complex neighbours as two runs, each with its line and its byte in a piece.

    An odd line starts with its imaginary parts, so that a warp's stores meet no bank twice.
    """
    row, byte = (line >> 5) * 32 + (line & 15) * 2, (line & 16) * 2 + part * 8
    planes = list(zip(values[::2], values[1::2], strict=True))
    return [
        (row + ((line & 1) ^ i), byte, [ir.select(line & 1 == i, *x) for x in planes])
        for i in (0, 1)
    ]


def mend(
    product: Pass,
    stage: Value,
    top: Value,
    slab: int,
    recent: Slab,
    totals: Slab,
    turn: Turn | None,
) -> None:
    """Where a stage's `recent` sum is not finite, add plain products to the total instead."""
    zeros = [ir.constant(0, F32)] * 4
    for number, each in enumerate(recent):
        zeros[number % 4] = ir.multiply_add(each.value, ir.constant(0, F32), zeros[number % 4])
    with ir.rarely(warps.any_lane((zeros[0] + zeros[1]) + (zeros[2] + zeros[3]) != 0)):
        a, (b,), row = product.a, product.bs, _first_row(top, slab)
        first = 2 * warps.opaque_copy(warps.quad_place()[1])  # or its addresses would be hoisted
        spoilt = [ir.constant(0, U32)] * -(-len(recent) // 32)  # a bit for each
        for number, each in enumerate(recent):
            is_finite = ir.absolute(each.value) < math.inf
            spoilt[number // 32] |= (~is_finite).to(U32) << number % 32
            each.value = ir.select(is_finite, each.value, 0)
        with ir.loop(product.atom.depth) as k:
            bits = [warps.opaque_copy(x) for x in spoilt]
            left = [_one_of_a(a, stage, row + 8 * i, k.to(I32), turn) for i in (0, 1)]
            for number, total in enumerate(totals):
                column = first + (number // 4 * 8 + number % 2)
                right = _element(b, stage + a.nbytes, column, k.to(I32)).load(F32)
                added = ir.multiply_add(left[number // 2 % 2], right, total.value)
                is_spoilt = bits[number // 32] & (1 << number % 32) != 0
                total.value = ir.select(is_spoilt, added, total.value)
        warps.sync_warp()


def _one_of_a(a: StagedOperand, stage: Value, row: Value, k: Value, turn: Turn | None) -> Value:
    if turn is None:
        return _element(a, stage, row, k).load(F32)
    value = _element(a, stage, row, k ^ int(turn.swaps)).load(F32)
    return ir.select(k & 1 == 0, *_turned([value, value], turn))


def _first_row(top: Value, slab: int) -> Value:
    warp = warps.thread_number() >> 5 & 3
    return top + warp * WARP_ROWS + warps.quad_place()[0] + slab * SLAB_ROWS


def _element(operand: StagedOperand, start: Value, line: Value, k: Value) -> AlignedPointer:
    """`line` is a row of A, or a column of B."""
    if operand.is_along_k:
        return _at(start + _swizzled(line, k * 4))
    if operand.has_pairs:
        box, byte = (line >> 4) * (operand.lines * LINE_BYTES), (line & 15) * 8 + (k & 1) * 4
        return _at(start + box + _swizzled(k >> 1, byte))
    return _at(start + (line >> 5) * (operand.lines * LINE_BYTES) + _swizzled(k, (line & 31) * 4))


def _swizzled(line: Value, byte: Value) -> Value:
    return line * LINE_BYTES + (byte ^ (line & 7) << 4)


def _at(address: Value) -> AlignedPointer:
    return AlignedPointer(gpu.in_shared(address).address)
