"""Scans a chunk of one line as several stripes side by side, each in a lane of its own.

A step is then one addition, and a new segment only a mask, so short ragged ones cost no branch.
"""

from __future__ import annotations

from gemmsmith import ir
from gemmsmith.cpu.scans.planner import CHUNK
from gemmsmith.cpu.scans.walks import Shifts
from gemmsmith.ir import I8, Pointer, Span, Type, Value, Variable, loop, when
from gemmsmith.kernel import prefixes
from gemmsmith.kernel.matrices import Matrix
from gemmsmith.kernel.prefixes import LANES
from gemmsmith.kernel.scans import Segments

_STRIPES = 8
_SIDE = 4  # of the squares that are transposed


def scan_stripes(walk: Shifts, segments: Segments, chunk: Span, carry: Matrix) -> Span:
    """Scan most of a chunk, and give the rest, whose sum so far is left in `carry`."""
    lines = chunk.size // (_STRIPES * LANES)
    length = ir.greater((lines - 1) | 1, 0) * LANES  # odd, so that stripes differ in cache sets
    with when(length > 0):
        masks, starts = _prepared(walk, segments, Span(chunk.start, length), carry)
        running = {
            first: Variable((starts + first * walk.type.itemsize).load(walk.type.vector(_SIDE)))
            for first in range(0, _STRIPES, _SIDE)
        }
        with loop(length, step=LANES) as offset:
            for i in range(_STRIPES):
                later = chunk.start + offset * _STRIPES + i * LANES
                prefixes.prefetch(walk.source, later, walk.ahead)
            for first, sums in running.items():
                positions = [chunk.start + offset + (first + i) * length for i in range(_SIDE)]
                _advance(walk, positions, masks + offset * _STRIPES + first, sums)
        carry.store(0, 0, running[_STRIPES - _SIDE].value[_SIDE - 1])
    return Span(chunk.start + _STRIPES * length, chunk.size - _STRIPES * length)


def _prepared(
    walk: Shifts, segments: Segments, first: Span, carry: Matrix
) -> tuple[Pointer, Pointer]:
    """A mask for each step and stripe, 0 where a segment ends; and each stripe's starting sum."""
    length, size = first.size, walk.type.itemsize
    masks, starts = ir.stack(CHUNK + ir.CACHE_LINE), ir.stack(_STRIPES * size)
    with loop(_STRIPES * length, step=ir.CACHE_LINE) as offset:
        (masks + offset).store(ir.constant(-1, I8.vector(ir.CACHE_LINE)))
    segment = Variable(segments.number_at(first.start))
    with loop(_STRIPES) as stripe:
        start = first.start + stripe * length
        (starts + stripe * size).store(carry.load(0, 0))
        following = segments.number_at(start + length)
        with loop(segment.value + 1, following + 1) as later:
            # The clamp guards the stack against another thread that is changing the ends.
            last = ir.as_value(segments.start(later) - 1 - start).view(ir.U64)
            step = ir.lesser(last, ir.as_value(length - 1).view(ir.U64)).view(ir.I64)
            (masks + step * _STRIPES + stripe).store(ir.constant(0, I8))
        with when(following != segment.value):
            walk.clear(carry)
        segment.value = following
        walk.add(segments.part_in(following, Span(start, length)), carry)
    return masks, starts


def _advance(walk: Shifts, positions: list[Value], masks: Pointer, running: Variable) -> None:
    """Take `LANES` steps of `_SIDE` stripes. Values are transposed while they are narrow."""
    source, target, bits = walk.source, walk.target, Type("i", walk.type.bits).vector(_SIDE)
    taken = source.format.carried if source.format.carried.is_float else walk.type
    given = target.format.carried if target.format.carried == target.format.stored else walk.type
    for step in range(0, LANES, _SIDE):
        pieces = [source.read(taken.vector(_SIDE), 0, at + step).splat(_SIDE) for at in positions]
        sums = []
        for i, x in enumerate(ir.transpose_squares(pieces), step):
            after = running.value + x.to(walk.type)
            sums.append((running.value if walk.exclusive else after).to(given))
            mask = (masks + i * _STRIPES).load(I8.vector(_SIDE)).to(bits)
            running.value = (after.view(bits) & mask).view(walk.type)
        for at, piece in zip(positions, ir.transpose_squares(sums), strict=True):
            prefixes.store(target, at + step, piece)
