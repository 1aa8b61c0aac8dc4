"""Scans a block of one line as stripes side by side, each in a lane of its own.

A step is then the sequential loop's, for any operator, and a new segment is only a mask. A first
pass finds the state of each stripe's last segment, which give the stripes' carries. The second
scans. Both read a copy of the block, laid out so that four steps are one small transposition.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from gemmsmith import ir
from gemmsmith.cpu.codegen import prefixes
from gemmsmith.cpu.codegen.prefixes import LANES
from gemmsmith.cpu.scans.planner import BLOCK
from gemmsmith.cpu.scans.results import SIDE, Results
from gemmsmith.cpu.scans.scanners import Scanner, States, read
from gemmsmith.ir import F32, I32, I64, Int, Span, Type, Value, Variable, blocks, loop, when
from gemmsmith.kernel.scan_operators import Running, State, chosen
from gemmsmith.kernel.scans import Segments


class _Copy:
    """A block's values, on the stack. It has four steps of every stripe, and then the next four."""

    def __init__(self, type: Type) -> None:
        self.type, self._origin = type, ir.stack(BLOCK * type.itemsize)

    def put(self, stripe: Value, step: Value, x: Value) -> None:
        """Write `LANES` steps of one stripe."""
        place, size = (stripe & 3) * LANES + (stripe & -SIDE), self.type.itemsize
        first = self._origin + place * size + step * (LANES * size)
        for i in range(0, LANES, SIDE):
            (first + i * LANES * size).store(ir.part(x, i, SIDE))

    def steps(self, first: Value) -> list[Value]:
        """Four steps, each with a lane for each stripe."""
        type, size = self.type.vector(LANES), LANES * self.type.itemsize
        rows = [(self._origin + first * size + i * size).load(type) for i in range(SIDE)]
        return ir.transpose_squares(rows)


class Cuts:
    """Where segments end in a block. Blocks that are cut alike share the work of finding out."""

    def __init__(self, type: Type) -> None:
        self._type, self._row_bytes = type.signed, LANES * type.itemsize
        self._masks = ir.stack(BLOCK * type.itemsize)  # a lane for each step and stripe
        self._last = ir.stack(LANES * I32.itemsize)  # the step of each stripe's last end, or -1
        self._phase, self._size = Variable(-1), Variable(0)

    def mark(self, segments: Segments, block: Span, segment: Variable) -> None:
        """Ragged segments are numbered by `segment`, which is moved past the block."""
        if segments.ends is not None:
            self._mark(segments, block, segment)
            return
        first = segments.number_at(block.start)
        phase = first * segments.size - segments.shortfall - block.start + segments.size
        phase = ir.lesser(phase, block.size + 1)
        with when((phase != self._phase.value) | (block.size != self._size.value)):
            self._phase.value, self._size.value, segment.value = phase, block.size, first
            self._mark(segments, block, segment)

    def _mark(self, segments: Segments, block: Span, segment: Variable) -> None:
        length = _stripe_length(block)
        with loop(length) as step:
            (self._masks + step * self._row_bytes).store(ir.constant(0, self._type.vector(LANES)))
        self._last.store(ir.constant(-1, I32.vector(LANES)))
        inverse = (1 << 20) // length + 1  # which divides every offset in a block exactly
        with ir.repeat() as leave_if:
            leave_if(segment.value >= segments.count)
            offset = ir.as_value(segments.stop(segment.value) - 1 - block.start)
            leave_if(offset >= block.size)
            with when(offset >= 0):  # an empty segment may end where the block starts
                stripe = offset * inverse >> 20
                step = offset - stripe * length
                place = (step * LANES + stripe) * self._type.itemsize
                (self._masks + place).store(ir.constant(-1, self._type))
                (self._last + stripe * I32.itemsize).store(step.to(I32))
            segment.value += 1

    def after(self, step: Value) -> Value:
        """The stripes in which a segment ends with this step."""
        return (self._masks + step * self._row_bytes).load(self._type.vector(LANES)) < 0

    def within(self, stripe: Value) -> Value:
        return (self._last + stripe * I32.itemsize).load(I32) >= 0

    @property
    def first_needed(self) -> Value:
        """No earlier step affects the state at the end of any stripe."""
        earliest = ir.fold(self._last.load(I32.vector(LANES)), ir.lesser)
        return ir.greater(earliest, 0).to(I64) & -SIDE


@dataclass(frozen=True)
class Stripes(Scanner):
    is_checked: bool
    cuts: Cuts
    poll: Callable[[Int], None]

    def add(self, span: Span, states: States) -> None:
        with blocks(span, BLOCK) as block:
            states.set(self._carries(block, self._copied(block), states.get(), None).get(LANES))

    def scan(self, segments: Segments, chunk: Span, first: Value, states: States) -> None:
        """The chunk starts in segment `first`. `states` go from its start to its end."""
        segment, results = Variable(first), Results(self.target, self.type)
        with blocks(chunk, BLOCK) as block:
            self.cuts.mark(segments, block, segment)
            copies = self._copied(block)
            carries = self._carries(block, copies, states.get(), self.cuts)
            # Each round puts at least one more stripe's carry right.
            with ir.repeat() as leave_if:
                ends = self._second_pass(block, copies, carries.get(0, LANES), results)
                predicted, is_right = carries.get(1, LANES)[0], ir.as_value(True)
                if self.is_checked:  # only the first word is carried on
                    ends = self.operator.start(predicted.type, ends[0])
                    is_right = self.operator.agrees(predicted, ends[0])
                    is_right |= ir.lane_numbers(LANES) == LANES - 1
                carries.set(ends, 1)
                leave_if(~ir.any_lane(~is_right))
            states.set(carries.get(LANES))
            results.finish(block)
            self.poll(16 * block.size)
        results.flush()

    def _carries(self, block: Span, copies: list[_Copy], carry: State, cuts: Cuts | None) -> States:
        """The state before each stripe, and after the last."""
        type, size = self.type.vector(LANES), 2 * LANES * self.type.itemsize
        running, start = Running(self.operator.empty(type)), self.start(type)
        with loop(cuts.first_needed if cuts else 0, _stripe_length(block), step=SIDE) as first:
            for i, values in enumerate(self._steps(copies, first)):
                prefixes.prefetch(self.sources[0], block.start + (first + i) * LANES, self.ahead)
                state = self.operator.step(running.state, *values)
                running.state = chosen(cuts.after(first + i), start, state) if cuts else state
        table = States(ir.stack(len(carry) * size), self.type, len(carry), size)
        table.set(carry)
        table.set(running.state, 1)
        running = Running(carry)
        with loop(LANES) as stripe:
            own = table.get(stripe + 1)
            both = self.operator.combine(running.state, own)
            running.state = chosen(cuts.within(stripe), own, both) if cuts else both
            table.set(running.state, stripe + 1)
        return table

    def _second_pass(
        self, block: Span, copies: list[_Copy], carries: State, results: Results
    ) -> State:
        running, start = Running(carries), self.start(self.type.vector(LANES))
        with loop(_stripe_length(block), step=SIDE) as first:
            steps = []
            for i, values in enumerate(self._steps(copies, first)):
                for source in self.sources:
                    prefixes.prefetch(source, block.start + (first + i) * LANES, self.ahead)
                before, after = running.state, self.operator.step(running.state, *values)
                steps.append(self.operator.result(before if self.exclusive else after))
                running.state = chosen(self.cuts.after(first + i), start, after)
            results.put_steps(first, _stripe_length(block), steps)
        return running.state

    def _steps(self, copies: list[_Copy], first: Value) -> list[list[Value]]:
        columns = zip(*(copy.steps(first) for copy in copies), strict=True)
        return [[x.to(self.type) for x in values] for values in columns]

    def _copied(self, block: Span) -> list[_Copy]:
        copies = [_Copy(F32 if x.format.carried == F32 else self.type) for x in self.sources]
        each = list(zip(self.sources, copies, self.operator.padding, strict=True))

        def move(step: Value, count: Int | None) -> None:
            for source, copy, padding in each:
                copy.put(stripe, step, read(source, copy.type, 0, start + step, count, padding))

        length = _stripe_length(block)
        with loop(LANES) as stripe:
            start = block.start + stripe * length
            size = ir.greater(ir.lesser(block.stop - start, length), 0)
            with loop(size & -LANES, step=LANES) as step:
                move(step, None)
            with loop(size & -LANES, length, step=LANES) as step:
                move(step, ir.greater(size - step, 0))
        return copies


def _stripe_length(block: Span) -> Value:
    return (ir.as_value(block.size) + (LANES * LANES - 1)) >> 8 << 4
