"""Ways to add up and to scan part of a segment, with vectors along a line or across several."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from gemmsmith import ir
from gemmsmith.cpu.codegen import prefixes
from gemmsmith.cpu.codegen.prefixes import LANES, Ahead, by_vectors
from gemmsmith.cpu.codegen.tiles import lane_totals
from gemmsmith.ir import Int, Pointer, Span, Type, Value, Variable, blocks, loop
from gemmsmith.kernel.matrices import Matrix, times
from gemmsmith.kernel.scan_operators import Operator, Running, State
from gemmsmith.kernel.scans import store_sums

_ROWS_AT_ONCE = 8


@dataclass(frozen=True)
class States:
    """A state for each of some lines, in memory. Its words are rows, `pitch` bytes apart."""

    origin: Pointer
    type: Type
    words: int
    pitch: Int

    def get(self, line: Int = 0, lanes: int = 1) -> State:
        return tuple(at.load(self.type.vector(lanes)) for at in self._places(line))

    def set(self, state: State, line: Int = 0) -> None:
        for at, word in zip(self._places(line), state, strict=True):
            at.store(word.to(self.type))

    def _places(self, line: Int) -> list[Pointer]:
        first = self.origin + line * self.type.itemsize
        return [first + times(word, self.pitch) for word in range(self.words)]


@dataclass(frozen=True)
class Scanner(ABC):
    """Each matrix has a row for each of the `lines`."""

    sources: tuple[Matrix, ...]
    target: Matrix
    initial: Matrix | None
    lines: Int
    operator: Operator
    type: Type
    exclusive: bool
    ahead: Ahead | None

    def clear(self, states: States) -> None:
        states.set(self.operator.empty(self.type))

    def restart(self, states: States) -> None:
        """Set the states that a segment starts from."""
        states.set(self.start(self.type))

    def start(self, type: Type) -> State:
        initial = self.initial.read(type.scalar, 0, 0) if self.initial else None
        return self.operator.start(type, initial)

    @abstractmethod
    def add(self, span: Span, states: States) -> None:
        """Take in part of a segment, and store no result."""

    @abstractmethod
    def scan(self, span: Span, states: States) -> None:
        """Store the results, starting from `states`, which may be overwritten."""

    @abstractmethod
    def store_totals(self, sums: States, segment: Int) -> None:
        """Store a segment's totals."""


class Shifts(Scanner):
    """Along one line, inside vector registers. The operator has one word, and commutes."""

    def add(self, span: Span, states: States) -> None:
        merge, whole = self.operator.merge, span.size & -2 * LANES
        total = Variable(*self.operator.empty(self.type.vector(2 * LANES)))
        with loop(span.start, span.start + whole, step=2 * LANES) as position:
            both = ir.join([self._load(position + i, None) for i in (0, LANES)])
            total.value = merge(total.value, both)
        total = Variable(ir.fold(total.value, merge, LANES))
        with blocks(Span(span.start + whole, span.size - whole), LANES) as edge:
            total.value = merge(total.value, self._load(*edge))
        states.set(self.operator.step(states.get(), ir.fold(total.value, merge)))

    def scan(self, span: Span, states: States) -> None:
        (source,), (carry,) = self.sources, states.get()
        prefixes.scan(source, self.target, span, carry, self.exclusive, self.ahead, self.operator)

    def store_totals(self, sums: States, segment: Int) -> None:
        store_sums(self.target, segment, *sums.get())

    def scan_short(self, start: Int, size: int) -> None:
        """Sum `LANES` segments of a size up to `LANES`, as many in a vector as fit."""
        step = size << (LANES // size).bit_length() - 1
        count = None if step == LANES else step
        with loop(start, start + LANES * size, step=step) as position:
            sums = prefixes.prefixes(self._load(position, count), size)
            sums = prefixes.delayed(sums, size) if self.exclusive else sums
            store_sums(self.target, position, sums, count)

    def add_short(self, start: Int, size: int, segment: Int) -> None:
        """Store the totals of `LANES` segments of a size up to `LANES`."""
        if size & (size - 1):
            vectors = [self._load(start + i * size, size) for i in range(LANES)]
        else:
            vectors = [self._load(start + i * LANES, None) for i in range(size)]
        if len(vectors) == LANES:
            totals = lane_totals([ir.fold(x, operator.add, 4) for x in vectors])
        else:
            totals = _add_neighbours(vectors)
        store_sums(self.target, segment, totals)

    def _load(self, position: Int, count: Int | None) -> Value:
        prefixes.prefetch(self.sources[0], position, self.ahead)
        return read(self.sources[0], self.type, 0, position, count, *self.operator.padding)


def read(
    source: Matrix, type: Type, row: Int, column: Int, count: Int | None, padding: float = 0
) -> Value:
    """Always a vector, with `padding` past `count`."""
    x = source.read(type.vector(LANES), row, column, count)
    if count is not None and (x.type.lanes == 1 or padding):
        return ir.select(ir.first_lanes(count, LANES), x, padding)
    return x.splat(LANES)


def _add_neighbours(vectors: list[Value]) -> Value:
    """Each run of as many lanes as there are vectors becomes one lane."""
    while len(vectors) > 1:
        vectors = [
            ir.shuffle(x, y, range(0, 2 * LANES, 2)) + ir.shuffle(x, y, range(1, 2 * LANES, 2))
            for x, y in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    return vectors[0]


@dataclass(frozen=True)
class SideBySide(Scanner):
    """Each lane has a line of its own, and runs the sequential loop. Its cells can be long."""

    poll: Callable[[Int], None]

    def clear(self, states: States) -> None:
        with loop(self.lines, step=LANES) as line:
            states.set(self.operator.empty(self.type.vector(LANES)), line)

    def restart(self, states: States) -> None:
        if not (initial := self.initial):
            self.clear(states)
            return
        with loop(self.lines) as line:
            states.set(self.operator.start(self.type, initial.read(self.type, line, 0)), line)

    def add(self, span: Span, states: States) -> None:
        self._run(span, states, stores=False)

    def scan(self, span: Span, states: States) -> None:
        self._run(span, states, stores=True)

    def store_totals(self, sums: States, segment: Int) -> None:
        def move(line: Int, count: Int | None) -> None:
            store_sums(self.target.T.at(segment, 0), line, sums.get(line, LANES)[0], count)

        by_vectors(self.lines, move)

    def _run(self, span: Span, states: States, stores: bool) -> None:
        """A few positions at a time, which memory can deliver as so many streams."""

        def advance(line: Int, count: Int | None) -> None:
            running = Running(states.get(line, LANES))
            with loop(few.start, few.stop) as position:
                before = running.state
                if self.ahead is not None:
                    for source in self.sources:
                        later = source.T.at(position + self.ahead.values, 0)
                        prefixes.prefetch(later, line, Ahead(0, level=2))
                values = [read(x.T, self.type, position, line, count) for x in self.sources]
                running.state = self.operator.step(before, *values)
                if stores:
                    value = self.operator.result(before if self.exclusive else running.state)
                    store_sums(self.target.T.at(position, 0), line, value, count)
            states.set(running.state, line)

        with blocks(span, ir.select(self.lines > LANES, _ROWS_AT_ONCE, 1024)) as few:
            self.poll(16 * few.size * self.lines)
            by_vectors(self.lines, advance)
