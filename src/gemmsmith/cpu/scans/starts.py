"""Where segments start in a block of a line, as the masks that a scan by runs takes."""

from __future__ import annotations

import operator
from functools import reduce
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.cpu.scans.planner import BLOCK, RUN
from gemmsmith.ir import BOOL, I8, U64, Int, Pointer, Span, Type, Value, Variable, loop, when
from gemmsmith.kernel.scans import Segments

_PITCH = BLOCK // RUN * 9 // 8 + ir.CACHE_LINE
_AT_ONCE = 32  # runs whose masks are worked out together


def lower_halves(half: int, lanes: int) -> list[int]:
    """For each lane, the last of the lower half of its block of `2 * half` lanes."""
    return [(lane | half - 1) & ~half for lane in range(lanes)]


def _has_mask_registers() -> bool:
    return ir.machine_has("masked stores")


class Mask(NamedTuple):
    """The lanes that continue a segment: booleans, or else bytes of -1."""

    lanes: Value

    @property
    def is_bytes(self) -> bool:
        return self.lanes.type.scalar == I8

    def select(self, continued: Value, otherwise: Value) -> Value:
        return ir.select(self.lanes < 0 if self.is_bytes else self.lanes, continued, otherwise)

    def or_zero(self, x: Value) -> Value:
        """For bytes, this is cheaper than `select`."""
        return (x.view(x.type.signed) & self.lanes.to(x.type.signed)).view(x.type)


class Masks(NamedTuple):
    """Of so many `lanes` from a `run` on. Each kind has a row of bytes, and then one of bits."""

    origin: Pointer
    run: Int
    lanes: int

    def of_step(self, step: int) -> Mask:
        """No segment starts with this value of the run."""
        if not _has_mask_registers():
            return Mask(self.bytes(step).load(I8.vector(self.lanes)))
        return Mask(self.bits(step).load(Type("u", self.lanes)).view(BOOL))

    def of_half(self, half: int) -> Mask:
        """The run is in the upper half of its block, and that half has no start up to its end."""
        return self.of_step(RUN + half.bit_length() - 1)

    def of_carry(self) -> Mask:
        """No segment starts up to the end of the run."""
        return self.of_half(self.lanes)

    def bytes(self, row: Int) -> Pointer:
        return self.origin + row * _PITCH + self.run

    def bits(self, row: int) -> Pointer:
        return self.origin + (row * _PITCH + BLOCK // RUN) + (self.run >> 3)


class Starts:
    """Blocks that are cut alike share the work of finding out."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self._origin = ir.stack((RUN + lanes.bit_length()) * _PITCH)
        self._phase, self._size = Variable(-1), Variable(0)

    def block_size(self, segments: Segments) -> Int:
        """If possible, one that all blocks are cut alike in."""
        if segments.ends is not None:
            return BLOCK // 4  # memory is idle while a block is marked
        period = ir.as_value(segments.size * (RUN * self.lanes))
        return ir.select(period <= BLOCK, BLOCK - BLOCK % period, BLOCK)

    def mark(self, segments: Segments, block: Span, segment: Variable) -> None:
        """Ragged segments are numbered by `segment`, which is moved past the block."""
        if segments.ends is not None:
            self._clear(block)
            with ir.repeat() as leave_if:
                leave_if(segment.value >= segments.count)
                offset = ir.as_value(segments.stop(segment.value) - block.start)
                leave_if(offset.view(U64) >= ir.as_value(block.size).view(U64))
                self._start_at(offset)
                segment.value += 1
            self._spread(block)
            return
        last = segments.size - 1
        phase = last - (block.start + segments.shortfall + last) % segments.size
        with when((phase != self._phase.value) | (block.size != self._size.value)):
            self._phase.value, self._size.value = phase, block.size
            self._clear(block)
            with loop(phase, block.size, step=segments.size) as offset:
                self._start_at(offset)
            self._spread(block)

    def masks(self, offset: Int) -> Masks:
        return Masks(self._origin, offset >> 2, self.lanes)

    def continues(self, offset: Value) -> Value:
        return self._place(offset).load(I8) < 0

    def _place(self, offset: Value) -> Pointer:
        return self.masks(offset).bytes(offset & (RUN - 1))

    def _start_at(self, offset: Value) -> None:
        self._place(offset).store(ir.constant(0, I8))

    def _clear(self, block: Span) -> None:
        with loop(block.size, step=RUN * _AT_ONCE) as offset:
            for step in range(RUN):
                self.masks(offset).bytes(step).store(ir.constant(-1, I8.vector(_AT_ONCE)))

    def _spread(self, block: Span) -> None:
        """Work out the masks of the scan across the lanes, from those of the steps."""
        with loop(block.size, step=RUN * _AT_ONCE) as offset:
            masks = self.masks(offset)
            rows = [masks.bytes(step).load(I8.vector(_AT_ONCE)) for step in range(RUN)]
            is_open = reduce(operator.and_, rows)
            for level in range(self.lanes.bit_length() - 1):
                is_upper = ir.constants([-(i >> level & 1) for i in range(_AT_ONCE)], I8)
                rows.append(is_open & is_upper)
                lower = ir.shuffle(is_open, is_open, lower_halves(1 << level, _AT_ONCE))
                is_open &= lower | ~is_upper
            for number, row in enumerate([*rows, is_open]):
                if _has_mask_registers():
                    masks.bits(number).store((row < 0).view(Type("u", _AT_ONCE)))
                elif number >= RUN:
                    masks.bytes(number).store(row)
