"""Ways to add up and to scan part of a segment, with vectors along a line or across several."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from gemmsmith import ir
from gemmsmith.cpu.codegen import prefixes
from gemmsmith.cpu.codegen.prefixes import LANES, by_vectors
from gemmsmith.cpu.codegen.tiles import lane_totals
from gemmsmith.ir import Int, Span, Type, Value, Variable, blocks, loop
from gemmsmith.kernel.matrices import Matrix
from gemmsmith.kernel.scans import store_sums

_ROWS_AT_ONCE = 8


@dataclass(frozen=True)
class Scanner(ABC):
    """`source` and `target` have a row for each line. `sums` are rows with a value for each."""

    source: Matrix
    target: Matrix
    lines: Int
    type: Type
    exclusive: bool
    ahead: Int | None  # how many bytes further on to prefetch

    @abstractmethod
    def clear(self, sums: Matrix) -> None: ...

    @abstractmethod
    def add(self, span: Span, sums: Matrix) -> None: ...

    @abstractmethod
    def scan(self, span: Span, sums: Matrix) -> None:
        """Store the running sums, starting from `sums`, which may be overwritten."""

    @abstractmethod
    def store_totals(self, sums: Matrix, segment: Int) -> None:
        """Store a segment's totals."""


@dataclass(frozen=True)
class Shifts(Scanner):
    """Along one line, inside vector registers."""

    def clear(self, sums: Matrix) -> None:
        sums.store(0, 0, ir.constant(0, self.type))

    def add(self, span: Span, sums: Matrix) -> None:
        total, whole = Variable(ir.constant(0, self.type.vector(2 * LANES))), span.size & -2 * LANES
        with loop(span.start, span.start + whole, step=2 * LANES) as position:
            total.value += ir.join([self._load(position + i, None) for i in (0, LANES)])
        total = Variable(ir.fold(total.value, operator.add, LANES))
        with blocks(Span(span.start + whole, span.size - whole), LANES) as edge:
            total.value += self._load(*edge)
        sums.store(0, 0, sums.load(0, 0) + ir.fold(total.value, operator.add))

    def scan(self, span: Span, sums: Matrix) -> None:
        prefixes.scan(self.source, self.target, span, sums.load(0, 0), self.exclusive, self.ahead)

    def store_totals(self, sums: Matrix, segment: Int) -> None:
        store_sums(self.target, segment, sums.load(0, 0))

    def scan_short(self, start: Int, size: int) -> None:
        """Scan `LANES` segments of a size up to `LANES`, as many in a vector as fit."""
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
        prefixes.prefetch(self.source, position, self.ahead)
        return read(self.source, self.type, 0, position, count)


def read(source: Matrix, type: Type, row: Int, column: Int, count: Int | None) -> Value:
    """Always a vector, with zeros past `count`."""
    x = source.read(type.vector(LANES), row, column, count)
    if x.type.lanes == 1 and count is not None:
        return ir.select(ir.first_lanes(count, LANES), x, 0)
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
    """Each lane has a line of its own, so a scan is plain addition. Its cells can be long."""

    poll: Callable[[Int], None]

    def clear(self, sums: Matrix) -> None:
        with loop(self.lines, step=LANES) as line:
            sums.store(0, line, ir.constant(0, self.type.vector(LANES)))

    def add(self, span: Span, sums: Matrix) -> None:
        self._run(span, sums, stores=False)

    def scan(self, span: Span, sums: Matrix) -> None:
        self._run(span, sums, stores=True)

    def store_totals(self, sums: Matrix, segment: Int) -> None:
        def move(line: Int, count: Int | None) -> None:
            store_sums(self.target.T.at(segment, 0), line, sums.load(0, line, LANES), count)

        by_vectors(self.lines, move)

    def _run(self, span: Span, sums: Matrix, stores: bool) -> None:
        """A few positions at a time, which memory can deliver as so many streams."""

        def advance(line: Int, count: Int | None) -> None:
            running = Variable(sums.load(0, line, LANES))
            with loop(few.start, few.stop) as position:
                before = running.value
                prefixes.prefetch(self.source.T.at(position, 0), line, self.ahead)
                running.value += read(self.source.T, self.type, position, line, count)
                if stores:
                    value = before if self.exclusive else running.value
                    store_sums(self.target.T.at(position, 0), line, value, count)
            sums.store(0, line, running.value)

        with blocks(span, ir.select(self.lines > LANES, _ROWS_AT_ONCE, 1024)) as few:
            self.poll(16 * few.size * self.lines)
            by_vectors(self.lines, advance)
