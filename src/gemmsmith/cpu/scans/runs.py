"""Scans a line by runs: each lane of a vector takes the next few values, one step after another.

A first pass gives each run's own state. A scan across the lanes turns those into the runs' carries,
from which a second pass is the sequential loop. The start of a segment is only a mask, so every
load and store is a whole vector however the segments fall.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.cpu.codegen import prefixes
from gemmsmith.cpu.codegen.prefixes import LANES
from gemmsmith.cpu.scans.planner import CHUNK, RUN
from gemmsmith.cpu.scans.scanners import Shifts, States, read
from gemmsmith.cpu.scans.starts import Mask, Masks, Starts, lower_halves
from gemmsmith.ir import F32, Int, Span, Value, Variable, blocks, loop, when
from gemmsmith.kernel.matrices import Matrix
from gemmsmith.kernel.scan_operators import (
    SUM,
    Affine,
    LogSumExp,
    Maximum,
    Operator,
    Running,
    State,
    chosen,
)
from gemmsmith.kernel.scans import Segments, store_sums

_PEAK, _REST = Maximum((-math.inf,), (-math.inf,)), Affine((0, 1), (1, 0))


class _Scanned(NamedTuple):
    """The states before and after each step. `ends` is what the lanes' scan makes of the last."""

    before: list[State]
    after: list[State]
    ends: State


class _Group(NamedTuple):
    """Generates the scan of a vector of runs. Segments begin from `start`."""

    operator: Operator
    start: State
    masks: Masks | None

    def scan(self, steps: Sequence[State], carry: State) -> _Scanned:
        """`steps` are the values' own states, and `carry` is the same in every lane."""
        own, lanes = steps[0], carry[0].type.lanes
        if self.masks and len(own) > 1:
            started = self.operator.combine(self.start, own)
            own = _selected(self.masks.of_step(0), own, started)
        for number in range(1, RUN):
            own = self._step(own, steps, number)
        for half in (1 << level for level in range(lanes.bit_length() - 1)):
            totals = tuple(ir.shuffle(x, x, lower_halves(half, lanes)) for x in own)
            if self.masks:
                own = self._combined(totals, own, self.masks.of_half(half))
            else:
                is_upper = ir.lane_numbers(lanes) & half != 0
                own = chosen(is_upper, self.operator.combine(totals, own), own)
        ends = self._combined(carry, own, self.masks and self.masks.of_carry())

        pairs = zip(carry, ends, strict=True)
        states = [tuple(ir.shuffle(*pair, range(lanes - 1, 2 * lanes - 1)) for pair in pairs)]
        for number in range(RUN):
            states.append(self._step(states[-1], steps, number))
        before = [self._restarted(states[number], number) for number in range(RUN)]
        return _Scanned(before, states[1:], ends)

    def _step(self, state: State, steps: Sequence[State], number: int) -> State:
        if len(state) > 1:
            return self.operator.combine(self._restarted(state, number), steps[number])
        return self._combined(state, steps[number], self.masks and self.masks.of_step(number))

    def _restarted(self, state: State, step: int) -> State:
        return _selected(self.masks.of_step(step), state, self.start) if self.masks else state

    def _combined(self, earlier: State, later: State, mask: Mask | None) -> State:
        if mask is None:
            return self.operator.combine(earlier, later)
        if self.operator is SUM and mask.is_bytes:
            return (mask.or_zero(earlier[0]) + later[0],)
        return _selected(mask, self.operator.combine(earlier, later), later)


def _selected(mask: Mask, continued: State, otherwise: State) -> State:
    return tuple(map(mask.select, continued, otherwise))


def _log_sum_exp(values: Sequence[Value], carry: State, masks: Masks | None) -> _Scanned:
    """Once the peaks are known, the rest is a linear recurrence with one `exp` for each value."""
    type = values[0].type
    peaks = _Group(_PEAK, _PEAK.empty(type), masks).scan([(x,) for x in values], carry[:1])
    steps = []
    for x, (peak,) in zip(values, peaks.before, strict=True):
        share = LogSumExp.share(peak, x)
        steps.append(_REST.lift(ir.select(x > peak, share, 1), share))
    rests = _Group(_REST, _REST.empty(type), masks).scan(steps, _REST.start(type, carry[1]))

    def paired(own: list[State], others: list[State]) -> list[State]:
        return [(peak, rest) for (peak,), (rest, _) in zip(own, others, strict=True)]

    ends = peaks.ends[0], rests.ends[0]
    return _Scanned(paired(peaks.before, rests.before), paired(peaks.after, rests.after), ends)


@dataclass(frozen=True)
class Runs(Shifts):
    """With `starts`, it scans straight through the ends of segments."""

    lanes: int
    is_checked: bool
    starts: Starts | None
    poll: Callable[[Int], None]

    def add(self, span: Span, states: States) -> None:
        if len(self.operator.identity) == 1:  # it commutes
            super().add(span, states)
            return
        running = Running(self._splat(states.get()))

        def advance(offset: Int, count: Int | None) -> None:
            scanned = self._scanned(span.start + offset, count, running.state, None)
            running.state = self._last(scanned.ends)

        self._by_groups(span.size, advance)
        states.set(tuple(x[0] for x in running.state))

    def scan(self, span: Span, states: States) -> None:
        with blocks(span, CHUNK) as block:
            self._scan(block, states)

    def scan_all(self, segments: Segments, chunk: Span, first: Value, states: States) -> None:
        """The chunk starts in segment `first`. `states` go from its start to its end."""
        assert self.starts
        segment = Variable(first)
        with blocks(chunk, self.starts.block_size(segments)) as block:
            self.starts.mark(segments, block, segment)
            self._scan(block, states)

    def _scan(self, block: Span, states: States) -> None:
        operator, running = self.operator, Running(self._splat(states.get()))

        def advance(offset: Int, count: Int | None) -> None:
            position, carry = block.start + offset, running.state
            masks = self.starts.masks(offset) if self.starts else None
            before, after, ends = self._scanned(position, count, carry, masks)
            found = after[-1][0]
            if len(ends) == 1 and not self.is_checked:
                after[-1] = ends
            results = [operator.result(x) for x in (before if self.exclusive else after)]
            self._store(position, count, results)
            running.state = self._last(ends)
            if isinstance(operator, Affine):  # only the first word is carried on
                running.state = operator.start(found.type, running.state[0])
            if self.is_checked:
                with ir.rarely(ir.any_lane(~operator.is_near(ends[0], found))):
                    with when(ir.any_lane(~operator.agrees(ends[0], found))):
                        part = Span(offset, RUN * self.lanes if count is None else count)
                        running.state = self._splat(self._loop(block.start, part, carry))

        self._by_groups(block.size, advance)
        states.set(tuple(x[0] for x in running.state))
        self.poll(16 * block.size)

    def _loop(self, start: Int, part: Span, carry: State) -> State:
        """Value by value."""
        running = Running(tuple(x[0] for x in carry))
        with loop(part.start, part.stop) as offset:
            state = running.state
            if self.starts:
                state = chosen(self.starts.continues(offset), state, self.start(self.type))
            values = (x.read(self.type, 0, start + offset) for x in self.sources)
            running.state = self.operator.start(self.type, self.operator.step(state, *values)[0])
            store_sums(self.target, start + offset, (state if self.exclusive else running.state)[0])
        return running.state

    def _scanned(
        self, position: Int, count: Int | None, carry: State, masks: Masks | None
    ) -> _Scanned:
        pairs = zip(self.sources, self.operator.padding, strict=True)
        columns = [self._steps(source, position, count, padding) for source, padding in pairs]
        if isinstance(self.operator, LogSumExp):
            return _log_sum_exp(columns[0], carry, masks)
        steps = [self.operator.lift(*values) for values in zip(*columns, strict=True)]
        return _Group(self.operator, self.start(carry[0].type), masks).scan(steps, carry)

    def _steps(
        self, source: Matrix, position: Int, count: Int | None, padding: float
    ) -> list[Value]:
        """A vector for each step. They are transposed before they are widened."""
        type, pieces = F32 if source.format.carried == F32 else self.type, []
        for offset in range(0, RUN * self.lanes, LANES):
            prefixes.prefetch(source, position + offset, self.ahead)
            pieces.append(read(source, type, 0, position + offset, _rest(count, offset), padding))
        return [x.to(self.type) for x in _dealt(ir.join(pieces))]

    def _store(self, position: Int, count: Int | None, steps: list[Value]) -> None:
        type = F32 if self.target.format.stored == F32 else self.type  # rounded only once
        values = _gathered([x.to(type) for x in steps])
        for offset in range(0, RUN * self.lanes, LANES):
            piece, rest = ir.part(values, offset, LANES), _rest(count, offset)
            with when(rest is None or rest > 0):
                store_sums(self.target, position + offset, piece, rest)

    def _by_groups(self, size: Int, generate: Callable[[Int, Int | None], None]) -> None:
        if not isinstance(self.operator, LogSumExp):
            prefixes.by_vectors(size, generate, RUN * self.lanes)
            return
        with blocks(Span(0, size), RUN * self.lanes) as group:  # too long to compile twice
            generate(*group)

    def _splat(self, state: State) -> State:
        return tuple(x.splat(self.lanes) for x in state)

    def _last(self, state: State) -> State:
        return self._splat(tuple(x[self.lanes - 1] for x in state))


def _rest(count: Int | None, offset: int) -> Int | None:
    return None if count is None else ir.lesser(ir.greater(count - offset, 0), LANES)


def _dealt(x: Value) -> list[Value]:
    """The first value of each run, then the second, and so on."""
    size = x.type.lanes
    if not ir.machine_has("lookup"):  # only shuffles within 128 bits are cheap
        runs = [ir.part(x, first, RUN) for first in range(0, size, RUN)]
        return ir.transpose_squares([ir.join(runs[i::RUN]) for i in range(RUN)])
    if size == 2 * LANES:
        return [ir.shuffle(x, x, range(i, size, RUN)) for i in range(RUN)]
    halves = [ir.fenced(ir.shuffle(x, x, range(i, size, 2))) for i in (0, 1)]
    return [ir.shuffle(y, y, range(i, size // 2, 2)) for i in (0, 1) for y in halves]


def _gathered(steps: list[Value]) -> Value:
    """The inverse of `_dealt`."""
    lanes = steps[0].type.lanes
    if not ir.machine_has("lookup"):
        rows = ir.transpose_squares(steps)
        return ir.join([ir.part(rows[run % RUN], run & -RUN, RUN) for run in range(lanes)])
    if RUN * lanes == 2 * LANES:
        low, high = (ir.fenced(ir.join(steps[i : i + 2])) for i in (0, 2))
        return ir.shuffle(low, high, [i // RUN + i % RUN * lanes for i in range(RUN * lanes)])
    return _interleaved(*(ir.fenced(_interleaved(*steps[i::2])) for i in (0, 1)))


def _interleaved(x: Value, y: Value) -> Value:
    return ir.shuffle(x, y, [i // 2 + i % 2 * x.type.lanes for i in range(2 * x.type.lanes)])
