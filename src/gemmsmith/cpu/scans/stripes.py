"""Scans a chunk of one line as several stripes side by side, each in a lane of its own.

A step is then one addition, and a new segment only a mask, so short ragged ones cost no branch.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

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
        stripe = Span(chunk.start, length)
        masks, starts = _masks(segments, stripe), _starting_sums(walk, segments, stripe, carry)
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


def _masks(segments: Segments, first: Span) -> Pointer:
    """A byte for each step and stripe: 0 at a segment's last value, and otherwise all ones."""
    length, masks = first.size, ir.stack(CHUNK + ir.CACHE_LINE)
    with loop(_STRIPES * length, step=ir.CACHE_LINE) as offset:
        (masks + offset).store(ir.constant(-1, I8.vector(ir.CACHE_LINE)))
    with _each_stripe(segments, first) as (stripe, span, ending):
        with loop(ending.start, ending.stop) as segment:
            # The clamp guards the stack against another thread that is changing the ends.
            last = ir.as_value(segments.start(segment + 1) - 1 - span.start).view(ir.U64)
            step = ir.lesser(last, ir.as_value(length - 1).view(ir.U64)).view(ir.I64)
            (masks + step * _STRIPES + stripe).store(ir.constant(0, I8))
    return masks


def _starting_sums(walk: Shifts, segments: Segments, first: Span, carry: Matrix) -> Pointer:
    """For each stripe, the sum so far of the segment that it starts in."""
    starts = ir.stack(_STRIPES * walk.type.itemsize)
    with _each_stripe(segments, first) as (stripe, span, ending):
        (starts + stripe * walk.type.itemsize).store(carry.load(0, 0))
        with when(stripe < _STRIPES - 1):
            with when(ending.size > 0):
                walk.clear(carry)
            walk.add(segments.part_in(ending.stop, span), carry)
    return starts


@contextmanager
def _each_stripe(segments: Segments, first: Span) -> Iterator[tuple[Value, Span, Span]]:
    """Its number, its positions, and the numbers of the segments that end in it."""
    segment = Variable(segments.number_at(first.start))
    with loop(_STRIPES) as stripe:
        span = Span(first.start + stripe * first.size, first.size)
        following = segments.number_at(span.stop)
        yield stripe, span, Span(segment.value, following - segment.value)
        segment.value = following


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
