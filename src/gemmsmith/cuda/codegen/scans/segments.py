"""Finds the segments that meet a tile, and where they start in each thread's run."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.scans.threads import Threads
from gemmsmith.cuda.codegen.warps import WARP
from gemmsmith.ir import I64, U32, U64, Int, Pointer, Value, Variable
from gemmsmith.kernel.scans import ScanProblem, Segments

_LANE_BITS = 5


class Unchecked(Segments):
    """Segments that stay within the line and cover it, whatever their `ends` hold."""

    def start(self, number: Int) -> Int:
        inside = ir.lesser(ir.greater(super().start(number), 0), self.length)
        return ir.select(number >= self.count, self.length, ir.select(number == 0, 0, inside))


def segments_of(problem: ScanProblem, buffer: Callable[[Int], Pointer]) -> Segments:
    ends = problem.ends.matrix(buffer, ()) if problem.ends else None
    kind = Unchecked if ends else Segments
    return kind(problem.length, problem.segments, problem.how.size, ends, problem.how.reverse)


class Found(NamedTuple):
    """The tile starts in segment `first`, and finishes those before `last`.

    `heads` has a bit for each value of this thread's run at which a segment starts. It is None if
    the line is one segment.
    """

    first: Int
    last: Int
    heads: Value | None


def find(threads: Threads, segments: Segments, origin: Value, inside: ir.Span) -> Found:
    """For the tile that starts at `origin`, and has the positions `inside` of its lines."""
    config, run = threads.config, threads.tile.run
    if config.cuts.is_whole:
        return Found(0, ir.as_value(inside.stop == segments.length).to(I64), None)
    own = origin + (threads.part * run).to(I64)
    if segments.ends is None:
        size = ir.as_value(segments.size).view(U64)
        past = (own + config.walk.lead + config.cuts.phase).view(U64) % size
        ahead = ir.select(past == 0, 0, size - past)
        pattern = ir.as_value(config.cuts.pattern).view(U64)
        heads = ir.select(ahead < run, pattern << (ahead & 63), 0) & (1 << run) - 1
        return Found(segments.number_at(inside.start), segments.number_at(inside.stop), heads)
    with threads.broadcast() as numbers:
        numbers += _numbers_at(threads, segments, [inside.start, inside.stop])
    first, last = numbers
    return Found(first, last, _ragged_heads(segments, first, last, own, run))


def _numbers_at(threads: Threads, segments: Segments, positions: list[Int]) -> list[Value]:
    """`Segments.number_at`, by a warp. Each trip to memory narrows the search 32 times."""
    step = Variable(1)
    with ir.repeat() as leave_if:
        leave_if(step.value * WARP > segments.count)
        step.value <<= _LANE_BITS
    passed = [Variable(0) for _ in positions]
    with ir.repeat() as leave_if:
        votes = ir.constant(0, U32)  # a byte for each position
        for i, (number, position) in enumerate(zip(passed, positions, strict=True)):
            probe = number.value + (threads.lane.to(I64) + 1) * step.value
            has_begun = segments.start(ir.lesser(probe, segments.count)) <= position
            votes |= ((probe <= segments.count) & has_begun).to(U32) << 8 * i
        votes = warps.all_reduce(votes, operator.add, (1 << i for i in range(_LANE_BITS)))
        for i, number in enumerate(passed):
            number.value += (votes >> 8 * i & 255).to(I64) * step.value
        leave_if(step.value == 1)
        step.value >>= _LANE_BITS
    return [number.value for number in passed]


def _ragged_heads(segments: Segments, first: Value, last: Value, own: Value, run: int) -> Value:
    """It takes at most `run` turns, however many segments are empty or out of order."""
    heads, number, position = Variable(ir.constant(0, U64)), Variable(first), Variable(own)
    stop = ir.lesser(last + 1, segments.count)

    def start_of(number: Value) -> Value:
        return ir.as_value(segments.start(ir.lesser(number, segments.count)))

    with ir.repeat() as leave_if:
        low = number.value
        start = Variable(start_of(low))
        with ir.when(start.value < position.value):
            number.value += ir.first_where(
                stop - low, lambda i: start_of(low + i) >= position.value
            )
            start.value = start_of(number.value)
        leave_if((number.value >= stop) | (start.value >= own + run))
        heads.value |= ir.constant(1, U64) << ((start.value - own) & 63).view(U64)
        number.value, position.value = number.value + 1, start.value + 1
    return heads.value
