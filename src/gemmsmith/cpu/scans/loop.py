"""The loop of every scan: over cells, and in each cell over its segments.

A long segment is shared among threads in one trip through memory. Each adds up its chunk, takes
the total so far from the chunk before, passes the new one on, and only then scans, from the cache.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gemmsmith import ir, platforms
from gemmsmith.cpu.codegen.atoms import Atom
from gemmsmith.cpu.codegen.prefixes import LANES
from gemmsmith.cpu.scans.planner import ScanConfig
from gemmsmith.cpu.scans.scanners import Scanner, Shifts, SideBySide
from gemmsmith.cpu.scans.stripes import scan_stripes
from gemmsmith.cpu.scans.triangles import Tiles, Triangles
from gemmsmith.cpu.threads.protocol import Worker
from gemmsmith.ir import Int, Pointer, Span, Value, loop, when
from gemmsmith.kernel.formats import format_of
from gemmsmith.kernel.matrices import Matrix, Streamed, coordinates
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
        problem, how = config.problem, config.problem.how
        self.config, self.worker = config, worker
        ends = problem.ends.matrix(worker.buffer, ()) if problem.ends else None
        self.segments = Segments(problem.length, problem.segments, how.size, ends, how.reverse)
        self.atom = Atom.widest(
            config.target, np.dtype(f"{config.accumulator.kind}{config.accumulator.itemsize}")
        )
        self.tiles = Tiles(self.atom, how.exclusive) if config.method == "matmul" else None
        scratch, is_wide = worker.scratch.pointer(), config.method == "side by side"
        self.carry, self.total = (
            Matrix(memory, format_of(self.atom.dtype), 0, config.accumulator.itemsize)
            for i in range(2)
            for memory in [scratch + i * config.slot_bytes if is_wide else ir.stack(ir.WORD)]
        )

    def scanner(self, batch: list[Value], line: Int) -> Scanner:
        config, problem = self.config, self.config.problem
        source, target = (
            view.matrix(self.worker.buffer, batch).at(line, 0) for view in problem.all_views[:2]
        )
        if config.streams:
            target = Streamed(**vars(target))
        lines = ir.lesser(problem.shape[-2] - line, config.width)
        fields = source, target, lines, config.accumulator, problem.how.exclusive, config.ahead
        if self.tiles:
            return Triangles(*fields, self.atom, self.tiles)
        return Shifts(*fields) if config.method == "simd" else SideBySide(*fields, self.worker.poll)

    def compute(self, scanner: Scanner, number: Value, slot: Int) -> None:
        config, segments, how = self.config, self.segments, self.config.problem.how
        chunk = segments.chunk(number, config.chunk, is_in_step=config.carry_buffer is None)
        start = chunk.start
        first = ir.select(start == 0, 0, segments.number_at(start))
        unfinished = segments.number_at(chunk.stop)

        scanner.clear(self.carry)
        if config.carry_buffer is not None:
            begun = ir.greater(segments.start(unfinished), start)
            scanner.clear(self.total)
            # The scan prefetches the next chunk, so that reading overlaps writing.
            adder = scanner if how.totals else replace(scanner, ahead=None)
            adder.add(Span(begun, chunk.stop - begun), self.total)
            carries = self.worker.buffer(config.carry_buffer) + slot * config.slot_bytes
            self._pass_on(carries, number, scanner.lines, begun == start)

        stop = unfinished if how.totals else ir.lesser(unfinished + 1, segments.count)
        if isinstance(scanner, Shifts) and isinstance(how.size, int) and how.size:
            first = self._short_segments(scanner, chunk, first, unfinished)
        rest = chunk
        if type(scanner) is Shifts and segments.ends and not how.totals:
            rest, first = scan_stripes(scanner, segments, chunk, first, self.carry)
        self._each_segment(scanner, rest, first, stop)
        self.worker.poll(16 * (chunk.size * scanner.lines + stop - first))

    def _each_segment(self, scanner: Scanner, chunk: Span, first: Int, stop: Int) -> None:
        with loop(first, stop) as segment:
            part = self.segments.part_in(segment, chunk)
            if self.config.problem.how.totals:
                scanner.add(part, self.carry)
                scanner.store_totals(self.carry, segment)
            else:
                scanner.scan(part, self.carry)
            scanner.clear(self.carry)

    def _short_segments(self, scanner: Shifts, chunk: Span, first: Value, stop: Value) -> Value:
        """Take whole segments `LANES` at a time, and tell the first that is left."""
        segments, how = self.segments, self.config.problem.how
        if how.reverse:
            whole = ir.greater(first, ir.as_value(segments.shortfall > 0).to(ir.I64))
            self._each_segment(scanner, chunk, first, whole)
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
        """Take the totals that the chunk before has left in the slot, and leave this chunk's."""
        turn, spins = ir.Cell(slot), ir.Variable(0)
        with ir.repeat() as leave_if:
            leave_if(turn.atomic_get() == number)
            spins.value += 1
            with when(spins.value > _SPINS):
                ir.call(platforms.YIELD_FUNCTION, ir.I32)
                self.worker.poll(1 << 16)
        wide = ir.F64 if self.config.accumulator.is_float else ir.I64
        with loop(lines) as line:
            kept = slot + ir.CACHE_LINE + line * ir.WORD
            self.carry.store(0, line, kept.load(wide).to(self.config.accumulator))
            kept.store(ir.select(continues, kept.load(wide), 0) + self.total.load(0, line).to(wide))
        turn.exchange(number + 1)
