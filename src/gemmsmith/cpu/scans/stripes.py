"""Scans a chunk of one line as several stripes side by side, each in a lane of its own.

A step is then one addition, and a new segment only a mask, so short ragged ones cost no branch.
"""

from __future__ import annotations

from gemmsmith import ir
from gemmsmith.cpu.codegen import prefixes
from gemmsmith.cpu.codegen.prefixes import LANES
from gemmsmith.cpu.scans.planner import CHUNK
from gemmsmith.cpu.scans.scanners import Shifts
from gemmsmith.ir import I8, Pointer, Span, Type, Value, Variable, loop, when
from gemmsmith.kernel.matrices import Matrix
from gemmsmith.kernel.scans import Segments, store_sums, type_to_store

_STRIPES = 8
_SIDE = 4  # of the squares that are transposed


def scan_stripes(
    scanner: Shifts, segments: Segments, chunk: Span, first: Value, carry: Matrix
) -> tuple[Span, Value]:
    """Scan most of a chunk, which starts in segment `first`.

    Gives the rest, and the segment that this starts in. The sum so far is left in `carry`.
    """
    lines = chunk.size // (_STRIPES * LANES)
    length = ir.greater((lines - 1) | 1, 0) * LANES  # odd, so that stripes differ in cache sets
    segment = Variable(first)
    with when(length > 0):
        masks, starts = _segment_tables(
            scanner, segments, Span(chunk.start, length), segment, carry
        )
        running = {
            group: Variable(
                (starts + group * scanner.type.itemsize).load(scanner.type.vector(_SIDE))
            )
            for group in range(0, _STRIPES, _SIDE)
        }
        with loop(length, step=LANES) as offset:
            for i in range(_STRIPES):
                later = chunk.start + offset * _STRIPES + i * LANES
                prefixes.prefetch(scanner.source, later, scanner.ahead)
            for group, sums in running.items():
                positions = [chunk.start + offset + (group + i) * length for i in range(_SIDE)]
                _advance(scanner, positions, masks + offset * _STRIPES + group, sums)
        carry.store(0, 0, running[_STRIPES - _SIDE].value[_SIDE - 1])
    return Span(chunk.start + _STRIPES * length, chunk.size - _STRIPES * length), segment.value


def _segment_tables(
    scanner: Shifts, segments: Segments, top: Span, segment: Variable, carry: Matrix
) -> tuple[Pointer, Pointer]:
    """Move `segment` past those that end in the stripes, and give two tables.

    One has a byte for each step and stripe: 0 at a segment's last value, and otherwise all ones.
    The other has, for each stripe, the sum so far of the segment that it starts in.
    """
    masks, starts = ir.stack(CHUNK + ir.CACHE_LINE), ir.stack(_STRIPES * scanner.type.itemsize)
    with loop(_STRIPES * top.size, step=ir.CACHE_LINE) as offset:
        (masks + offset).store(ir.constant(-1, I8.vector(ir.CACHE_LINE)))
    with loop(_STRIPES) as stripe:
        span, begun = Span(top.start + stripe * top.size, top.size), segment.value
        with ir.repeat() as leave_if:
            leave_if(segment.value >= segments.count)
            step = ir.as_value(segments.start(segment.value + 1) - 1 - span.start)
            leave_if(step >= span.size)
            with when(step >= 0):  # an empty segment may end where the line starts
                (masks + step * _STRIPES + stripe).store(ir.constant(0, I8))
            segment.value += 1
        (starts + stripe * scanner.type.itemsize).store(carry.load(0, 0))
        with when((stripe < _STRIPES - 1) & (segment.value < segments.count)):
            with when(segment.value > begun):
                scanner.clear(carry)
            scanner.add(segments.part_in(segment.value, span), carry)
    return masks, starts


def _advance(scanner: Shifts, positions: list[Value], masks: Pointer, running: Variable) -> None:
    """Take `LANES` steps of `_SIDE` stripes. Values are transposed while they are narrow."""
    source, target, bits = (
        scanner.source,
        scanner.target,
        Type("i", scanner.type.bits).vector(_SIDE),
    )
    taken = source.format.carried if source.format.carried.is_float else scanner.type
    given = type_to_store(target, scanner.type)
    for step in range(0, LANES, _SIDE):
        pieces = [source.read(taken.vector(_SIDE), 0, at + step).splat(_SIDE) for at in positions]
        sums = []
        for i, x in enumerate(ir.transpose_squares(pieces), step):
            after = running.value + x.to(scanner.type)
            sums.append((running.value if scanner.exclusive else after).to(given))
            mask = (masks + i * _STRIPES).load(I8.vector(_SIDE)).to(bits)
            running.value = (after.view(bits) & mask).view(scanner.type)
        for at, piece in zip(positions, ir.transpose_squares(sums), strict=True):
            store_sums(target, at + step, piece)
