"""The loop of every scan: over cells, and in each cell over its segments.

A long segment is shared among threads in one trip through memory. Each adds up its chunk, takes
the total so far from the chunk before, passes the new one on, and only then scans, from the cache.
If the operator needs it, each then checks that total against where the chunk before really ended.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import numpy as np

from gemmsmith import ir, platforms
from gemmsmith.cpu.codegen.atoms import Atom
from gemmsmith.cpu.codegen.prefixes import LANES, Ahead
from gemmsmith.cpu.scans.abreast import scan_abreast, total_abreast
from gemmsmith.cpu.scans.planner import STATES, ScanConfig
from gemmsmith.cpu.scans.runs import Runs
from gemmsmith.cpu.scans.scanners import Scanner, Shifts, SideBySide, States
from gemmsmith.cpu.scans.starts import Starts
from gemmsmith.cpu.scans.triangles import Tiles, Triangles
from gemmsmith.cpu.threads.protocol import Worker
from gemmsmith.ir import Int, Pointer, Span, Value, loop, when
from gemmsmith.kernel.matrices import Streamed, coordinates
from gemmsmith.kernel.scan_operators import chosen
from gemmsmith.kernel.scans import Segments

_SPINS = 2000
"""After so many, the thread that is waited for has probably lost its core."""


def scan_loop(config: ScanConfig, worker: Worker, first: Value, stop: Value) -> None:
    """Compute the cells from `first` to `stop`."""
    cells = _Cells(config, worker)
    *batch, lines, _ = config.problem.shape
    groups = (lines + (config.width - 1)) // config.width
    with loop(first, stop) as cell:
        *matrix, chunk, group = coordinates(cell, (*batch, config.chunks, groups))
        slot = cell // (groups * config.chunks) * groups + group
        cells.compute(cells.scanner(matrix, group * config.width), chunk, slot)


class _Cells:
    """Generates the work on a cell."""

    def __init__(self, config: ScanConfig, worker: Worker) -> None:
        problem, how, type = config.problem, config.problem.how, config.accumulator
        self.config, self.worker, self.operator = config, worker, problem.operator
        ends = problem.ends.matrix(worker.buffer, ()) if problem.ends else None
        self.segments = Segments(problem.length, problem.segments, how.size, ends, how.reverse)
        self.atom = Atom.widest(config.target, np.dtype(f"{'if'[type.is_float]}{type.itemsize}"))
        self.tiles = Tiles(self.atom, how.exclusive) if config.method == "matmul" else None
        self.starts = Starts(config.lanes) if config.method == "masked runs" else None
        words, is_wide = len(self.operator.identity), config.method == "side by side"
        self.carry, self.total, self.predicted = (
            States(worker.scratch.pointer() + i * words * pitch, type, words, pitch)
            if is_wide
            else States(ir.stack(words * pitch), type, words, pitch)
            for i in range(STATES)
            for pitch in [config.row_bytes if is_wide else ir.WORD]
        )

    def scanner(self, batch: list[Value], line: Int) -> Scanner:
        config, problem, poll = self.config, self.config.problem, self.worker.poll
        arrays = (view.matrix(self.worker.buffer, batch).at(line, 0) for view in problem.arrays)
        sources, target = tuple(next(arrays) for _ in problem.sources), next(arrays)
        fields = (
            sources,
            Streamed(**vars(target)) if config.streams else target,
            next(arrays, None),
            ir.lesser(problem.shape[-2] - line, config.width),
            self.operator,
            config.accumulator,
            problem.how.exclusive,
            Ahead(config.ahead, level=1 if config.carry_buffer is None else 2),
        )
        if self.tiles:
            return Triangles(*fields, self.atom, self.tiles)
        if config.lanes:
            return Runs(*fields, config.lanes, problem.is_checked, self.starts, poll)
        return Shifts(*fields) if config.method == "simd" else SideBySide(*fields, poll)

    def compute(self, scanner: Scanner, number: Value, slot: Int) -> None:
        config, segments, how = self.config, self.segments, self.config.problem.how
        chunk = segments.chunk(number, config.chunk, is_in_step=config.carry_buffer is None)
        start = chunk.start
        first = ir.select(start == 0, 0, segments.number_at(start))
        unfinished = segments.number_at(chunk.stop)

        scanner.restart(self.carry)
        checking = None
        if config.carry_buffer is not None:
            begun = ir.greater(segments.start(unfinished), start)
            scanner.clear(self.total)
            # The scan prefetches the next chunk, so that reading overlaps writing.
            adder = scanner if how.totals else replace(scanner, ahead=None)
            adder.add(Span(begun, chunk.stop - begun), self.total)
            carries = self.worker.buffer(config.carry_buffer) + slot * config.slot_bytes
            self._pass_on(carries, number, scanner.lines, begun == start)
            if config.problem.is_checked:
                checking = self._until_confirmed(carries, number, scanner.lines)

        stop = unfinished if how.totals else ir.lesser(unfinished + 1, segments.count)
        with checking or nullcontext():
            if config.is_abreast:
                self._abreast(scanner, chunk, first, unfinished, stop)
            elif isinstance(scanner, Runs) and scanner.starts:
                scanner.scan_all(segments, chunk, first, self.carry)
                with when(segments.start(unfinished) == chunk.stop):
                    scanner.restart(self.carry)
            else:
                if type(scanner) is Shifts and isinstance(how.size, int) and how.size:
                    first = self._short_segments(scanner, chunk, first, unfinished)
                self._each_segment(scanner, chunk, first, stop)
        self.worker.poll(16 * (chunk.size * scanner.lines + stop - first))

    def _abreast(self, scanner: Scanner, chunk: Span, first: Value, last: Value, stop: Int) -> None:
        """Segments before `last` end in the chunk. The scanner takes the ends of the line."""
        segments, size = self.segments, self.segments.size
        inner = ir.lesser(last, (segments.length + segments.shortfall - LANES) // size)
        begin = ir.greater(first, LANES)
        end = begin + (ir.greater(inner - begin, 0) & -LANES)
        span = Span(segments.start(begin), (end - begin) * size)
        if self.config.problem.how.totals:
            total_abreast(scanner, span, size, begin, len(self.config.pieces))
        else:
            scan_abreast(scanner, span, size, self.config.pieces)
        with loop(2) as side:
            low, high = ir.select(side == 0, first, end), ir.select(side == 0, begin, stop)
            start = segments.start(low)
            scanner.restart(self.carry)
            self._each_segment(
                scanner, Span(start, ir.lesser(segments.start(high), chunk.stop) - start), low, high
            )

    def _each_segment(self, scanner: Scanner, chunk: Span, first: Int, stop: Int) -> None:
        with loop(first, stop) as segment:
            with when(segment > first):
                scanner.restart(self.carry)
            part = self.segments.part_in(segment, chunk)
            if self.config.problem.how.totals:
                scanner.add(part, self.carry)
                scanner.store_totals(self.carry, segment)
            else:
                scanner.scan(part, self.carry)

    def _short_segments(self, scanner: Shifts, chunk: Span, first: Value, stop: Value) -> Value:
        """Take whole segments `LANES` at a time, and tell the first that is left."""
        segments, how = self.segments, self.config.problem.how
        if how.reverse:
            whole = ir.greater(first, ir.as_value(segments.shortfall > 0).to(ir.I64))
            self._each_segment(scanner, chunk, first, whole)
            scanner.restart(self.carry)
            first = whole
        else:
            stop = ir.lesser(stop, segments.length // how.size)
        done = first + (ir.greater(stop - first, 0) & -LANES)
        with loop(first, done, step=LANES) as segment:
            start = segment * how.size - segments.shortfall
            if how.totals:
                scanner.add_short(start, how.size, segment)
            else:
                scanner.scan_short(start, how.size)
        return done

    def _pass_on(self, slot: Pointer, number: Value, lines: Int, continues: Value | bool) -> None:
        """Take the states that the chunk before has left in the slot, and leave this chunk's."""
        wide = self.config.problem.wide
        kept = States(slot + ir.CACHE_LINE, wide, self.carry.words, self.config.row_bytes)
        self._wait(ir.Cell(slot), number)
        with loop(lines) as line:
            start, own = (tuple(x.to(wide) for x in y.get(line)) for y in (self.carry, self.total))
            before = chosen(number == 0, start, kept.get(line))
            self.carry.set(before, line)
            self.predicted.set(before, line)
            kept.set(self.operator.combine(chosen(continues, before, start), own), line)
        ir.Cell(slot).exchange(number + 1)

    @contextmanager
    def _until_confirmed(self, slot: Pointer, number: Value, lines: Int) -> Iterator[None]:
        """If the chunk before did not end as predicted, run the body again from where it did."""
        turn, rows = ir.Cell(slot + ir.WORD), self.carry.words * self.config.row_bytes
        found = States(slot + ir.CACHE_LINE + rows, ir.F64, 1, 0)
        with ir.repeat() as leave_if:
            yield
            self._wait(turn, number)
            is_right = ir.Variable(True)
            with loop(lines) as line:
                is_right.value &= self.operator.agrees(
                    self.predicted.get(line)[0], *found.get(line)
                )
            leave_if(is_right.value | (number == 0))
            with loop(lines) as line:
                state = self.operator.start(ir.F64, *found.get(line))
                self.carry.set(state, line)
                self.predicted.set(state, line)
        with loop(lines) as line:
            found.set(self.carry.get(line)[:1], line)
        turn.exchange(number + 1)

    def _wait(self, turn: ir.Cell, number: Value) -> None:
        spins = ir.Variable(0)
        with ir.repeat() as leave_if:
            leave_if(turn.atomic_get() == number)
            spins.value += 1
            with when(spins.value > _SPINS):
                ir.call(platforms.YIELD_FUNCTION, ir.I32)
                self.worker.poll(1 << 16)
