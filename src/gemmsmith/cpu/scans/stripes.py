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
from gemmsmith.cpu.scans.scanners import Scanner, States, read
from gemmsmith.ir import F32, I8, Int, Pointer, Span, Type, Value, Variable, blocks, loop, when
from gemmsmith.kernel.matrices import Matrix
from gemmsmith.kernel.scan_operators import Running, State, chosen
from gemmsmith.kernel.scans import Segments, store_sums

_SIDE = 4  # of the squares that are transposed


class _Copy:
    """A block on the stack. It has four steps of every stripe, and then the next four."""

    def __init__(self, type: Type) -> None:
        self.type, self._origin = type, ir.stack(BLOCK * type.itemsize)

    def put(self, stripe: Value, step: Value, x: Value) -> None:
        """Write `LANES` steps of one stripe."""
        for i, at in enumerate(self._pieces(stripe, step)):
            at.store(ir.part(x, i * _SIDE, _SIDE))

    def take(self, stripe: Value, step: Value) -> Value:
        return ir.join([at.load(self.type.vector(_SIDE)) for at in self._pieces(stripe, step)])

    def load_steps(self, first: Value) -> list[Value]:
        """Four steps, each with a lane for each stripe."""
        return ir.transpose_squares([at.load(self.type.vector(LANES)) for at in self._rows(first)])

    def store_steps(self, first: Value, steps: list[Value]) -> None:
        for at, row in zip(self._rows(first), ir.transpose_squares(steps), strict=True):
            at.store(row)

    def _rows(self, step: Value) -> list[Pointer]:
        first, size = self._origin + step * (LANES * self.type.itemsize), self.type.itemsize
        return [first + i * LANES * size for i in range(_SIDE)]

    def _pieces(self, stripe: Value, step: Value) -> list[Pointer]:
        place, size = (stripe & 3) * LANES + (stripe & -_SIDE), self.type.itemsize
        first = self._origin + place * size + step * (LANES * size)
        return [first + i * LANES * size for i in range(0, LANES, _SIDE)]


class Cuts:
    """Where segments end in a block. Blocks that are cut alike share the work of finding out."""

    def __init__(self) -> None:
        self._masks = ir.stack(BLOCK)  # a byte for each step and stripe
        self._stripes, self._since = Variable(0), Variable(0)
        self._phase, self._size = Variable(-1), Variable(0)

    def mark(self, segments: Segments, block: Span, segment: Variable) -> None:
        """Ragged segments are numbered by `segment`, which is moved past the block."""
        if segments.ends is not None:
            self._mark(segments, block, segment)
            return
        first = segments.number_at(block.start)
        phase = first * segments.size - segments.shortfall - block.start + segments.size
        with when((phase != self._phase.value) | (block.size != self._size.value)):
            self._phase.value, self._size.value, segment.value = phase, block.size, first
            self._mark(segments, block, segment)

    def _mark(self, segments: Segments, block: Span, segment: Variable) -> None:
        length = _stripe_length(block)
        with loop(LANES * length, step=ir.CACHE_LINE) as offset:
            (self._masks + offset).store(ir.constant(0, I8.vector(ir.CACHE_LINE)))
        self._stripes.value, self._since.value = 0, length
        with loop(LANES) as stripe:
            start, last = block.start + stripe * length, Variable(0)
            stop = ir.lesser(start + length, block.stop)
            with ir.repeat() as leave_if:
                leave_if(segment.value >= segments.count)
                end = ir.as_value(segments.stop(segment.value))
                leave_if(end > stop)
                with when(end > start):  # an empty segment may end where the block starts
                    last.value = end - 1 - start
                    (self._masks + last.value * LANES + stripe).store(ir.constant(-1, I8))
                    self._stripes.value |= 1 << stripe
                segment.value += 1
            self._since.value = ir.lesser(self._since.value, last.value)

    def after(self, step: Value) -> Value:
        """The stripes in which a segment ends with this step."""
        return (self._masks + step * LANES).load(I8.vector(LANES)) < 0

    def within(self, stripe: Value) -> Value:
        return self._stripes.value >> stripe & 1 != 0

    @property
    def first_needed(self) -> Value:
        """No earlier step affects the state at the end of any stripe."""
        return self._since.value & -_SIDE


@dataclass(frozen=True)
class Stripes(Scanner):
    block: Int
    is_checked: bool
    cuts: Cuts
    poll: Callable[[Int], None]

    def add(self, span: Span, states: States) -> None:
        with blocks(span, BLOCK) as block:
            states.set(self._carries(block, self._copied(block), states.get(), None).get(LANES))

    def scan(self, segments: Segments, chunk: Span, first: Value, states: States) -> None:
        """The chunk starts in segment `first`. `states` go from its start to its end."""
        segment, results = Variable(first), _Copy(self._held_as(self.target))
        with blocks(chunk, self.block) as block:
            self.cuts.mark(segments, block, segment)
            copies = self._copied(block)
            carries = self._carries(block, copies, states.get(), self.cuts)
            # Each round puts at least one more stripe's carry right.
            with ir.repeat() as leave_if:
                ends = self._second_pass(block, copies, carries.get(0, LANES), results)
                predicted = carries.get(1, LANES)
                carries.set(ends, 1)
                if self.is_checked:
                    is_last = ir.lane_numbers(LANES) == LANES - 1
                    is_right = self.operator.agrees(predicted[0], ends[0]) | is_last
                leave_if(~ir.any_lane(~is_right) if self.is_checked else True)
            states.set(carries.get(LANES))
            self._store(block, results)
            self.poll(16 * block.size)

    def _carries(self, block: Span, copies: list[_Copy], carry: State, cuts: Cuts | None) -> States:
        """The state before each stripe, and after the last."""
        type, size = self.type.vector(LANES), 2 * LANES * self.type.itemsize
        running, start = Running(self.operator.empty(type)), self.start(type)
        with loop(cuts.first_needed if cuts else 0, _stripe_length(block), step=_SIDE) as first:
            for i, values in enumerate(self._steps(copies, first)):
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
        self, block: Span, copies: list[_Copy], carries: State, results: _Copy
    ) -> State:
        running, start = Running(carries), self.start(self.type.vector(LANES))
        with loop(_stripe_length(block), step=_SIDE) as first:
            steps = []
            for i, values in enumerate(self._steps(copies, first)):
                for source in self.sources:
                    prefixes.prefetch(source, block.start + (first + i) * LANES, self.ahead)
                before, after = running.state, self.operator.step(running.state, *values)
                steps.append(self.operator.result(before if self.exclusive else after))
                running.state = chosen(self.cuts.after(first + i), start, after)
            results.store_steps(first, [x.to(results.type) for x in steps])
        return running.state

    def _steps(self, copies: list[_Copy], first: Value) -> list[list[Value]]:
        columns = zip(*(copy.load_steps(first) for copy in copies), strict=True)
        return [[x.to(self.type) for x in values] for values in columns]

    def _copied(self, block: Span) -> list[_Copy]:
        copies = [_Copy(self._held_as(source)) for source in self.sources]
        each = list(zip(self.sources, copies, self.operator.padding, strict=True))

        def move(stripe: Value, step: Value, position: Value, count: Int | None) -> None:
            for source, copy, padding in each:
                copy.put(stripe, step, read(source, copy.type, 0, position, count, padding))

        _each_vector(block, move, pads=True)
        return copies

    def _store(self, block: Span, results: _Copy) -> None:
        def move(stripe: Value, step: Value, position: Value, count: Int | None) -> None:
            store_sums(self.target, position, results.take(stripe, step), count)

        _each_vector(block, move, pads=False)

    def _held_as(self, array: Matrix) -> Type:
        """Values are transposed while they are narrow, but rounded only once."""
        is_exact = array is not self.target or array.format.stored == F32
        return F32 if is_exact and array.format.carried == F32 else self.type


def _stripe_length(block: Span) -> Value:
    return (ir.as_value(block.size) + (LANES * LANES - 1)) >> 8 << 4


def _each_vector(
    block: Span, move: Callable[[Value, Value, Value, Int | None], None], pads: bool
) -> None:
    """In the order of memory. If it `pads`, also the vectors past the block, with a count of 0."""
    length = _stripe_length(block)
    with loop(LANES) as stripe:
        start = block.start + stripe * length
        size = ir.greater(ir.lesser(block.stop - start, length), 0)
        with loop(size & -LANES, step=LANES) as step:
            move(stripe, step, start + step, None)
        with loop(size & -LANES, length if pads else size, step=LANES) as step:
            move(stripe, step, start + step, ir.greater(size - step, 0))
