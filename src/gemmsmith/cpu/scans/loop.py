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
from gemmsmith.cpu.scans.stripes import scan_stripes
from gemmsmith.cpu.scans.triangles import Tiles, Triangles
from gemmsmith.cpu.scans.walks import Shifts, SideBySide, Walk
from gemmsmith.cpu.threads.protocol import Worker
from gemmsmith.ir import Int, Pointer, Span, Value, loop, when
from gemmsmith.kernel.formats import format_of
from gemmsmith.kernel.matrices import Matrix, Streamed, coordinates
from gemmsmith.kernel.scans import Segments

_SPINS = 2000
"""After so many, the thread that is waited for has probably lost its core."""


def scan_loop(plan: ScanConfig, worker: Worker, first: Value, stop: Value) -> None:
    """Compute the cells from `first` to `stop`."""
    cells = _Cells(plan, worker)
    *batch, lines, _ = plan.problem.shape
    groups = (lines + (plan.width - 1)) // plan.width
    with loop(first, stop) as cell:
        *matrix, chunk, group = coordinates(cell, (*batch, plan.chunks, groups))
        slot = cell // (groups * plan.chunks) * groups + group
        cells.compute(cells.walk(matrix, group * plan.width), chunk, slot)


class _Cells:
    """Generates the work on a cell."""

    def __init__(self, plan: ScanConfig, worker: Worker) -> None:
        problem, how = plan.problem, plan.problem.how
        self.plan, self.worker = plan, worker
        ends = problem.ends.matrix(worker.buffer, ()) if problem.ends else None
        self.segments = Segments(problem.length, problem.segments, how.size, ends, how.reverse)
        self.atom = Atom.widest(plan.target, np.dtype(f"{plan.sums.kind}{plan.sums.itemsize}"))
        self.tiles = Tiles(self.atom, how.exclusive) if plan.walk == "matmul" else None
        scratch, is_wide = worker.scratch.pointer(), plan.walk == "side by side"
        self.carry, self.total = (
            Matrix(memory, format_of(self.atom.dtype), 0, plan.sums.itemsize)
            for i in range(2)
            for memory in [scratch + i * plan.slot_bytes if is_wide else ir.stack(ir.WORD)]
        )

    def walk(self, batch: list[Value], line: Int) -> Walk:
        plan, problem = self.plan, self.plan.problem
        source, target = (
            view.matrix(self.worker.buffer, batch).at(line, 0) for view in problem.all_views[:2]
        )
        if plan.streams:
            target = Streamed(**vars(target))
        lines = ir.lesser(problem.shape[-2] - line, plan.width)
        fields = source, target, lines, plan.sums, problem.how.exclusive, plan.ahead
        if self.tiles:
            return Triangles(*fields, self.atom, self.tiles)
        return Shifts(*fields) if plan.walk == "simd" else SideBySide(*fields, self.worker.check_in)

    def compute(self, walk: Walk, number: Value, slot: Int) -> None:
        plan, segments, how = self.plan, self.segments, self.plan.problem.how
        chunk = segments.chunk(number, plan.chunk, is_in_step=plan.relay is None)
        start = chunk.start
        first = ir.select(start == 0, 0, segments.number_at(start))
        unfinished = segments.number_at(chunk.stop)

        walk.clear(self.carry)
        if plan.relay is not None:
            begun = ir.greater(segments.start(unfinished), start)
            walk.clear(self.total)
            # The scan prefetches the next chunk, so that reading overlaps writing.
            adder = walk if how.totals else replace(walk, ahead=None)
            adder.add(Span(begun, chunk.stop - begun), self.total)
            relay = self.worker.buffer(plan.relay) + slot * plan.slot_bytes
            self._pass_on(relay, number, walk.lines, begun == start)

        stop = unfinished if how.totals else ir.lesser(unfinished + 1, segments.count)
        if isinstance(walk, Shifts) and isinstance(how.size, int) and how.size:
            first = self._short_segments(walk, chunk, first, unfinished)
        rest = chunk
        if type(walk) is Shifts and segments.ends and not how.totals:
            rest, first = scan_stripes(walk, segments, chunk, first, self.carry)
        self._each_segment(walk, rest, first, stop)
        self.worker.check_in(16 * (chunk.size * walk.lines + stop - first))

    def _each_segment(self, walk: Walk, chunk: Span, first: Int, stop: Int) -> None:
        with loop(first, stop) as segment:
            part = self.segments.part_in(segment, chunk)
            if self.plan.problem.how.totals:
                walk.add(part, self.carry)
                walk.keep(self.carry, segment)
            else:
                walk.scan(part, self.carry)
            walk.clear(self.carry)

    def _short_segments(self, walk: Shifts, chunk: Span, first: Value, stop: Value) -> Value:
        """Take whole segments `LANES` at a time, and tell the first that is left."""
        segments, how = self.segments, self.plan.problem.how
        if how.reverse:
            whole = ir.greater(first, ir.as_value(segments.shortfall > 0).to(ir.I64))
            self._each_segment(walk, chunk, first, whole)
            first = whole
        else:
            stop = ir.lesser(stop, segments.length // how.size)
        done = first + (ir.greater(stop - first, 0) & -LANES)
        with loop(first, done, step=LANES) as segment:
            start = segment * how.size - segments.shortfall
            if how.totals:
                walk.add_short(start, how.size, segment)
            else:
                walk.scan_short(start, how.size)
        return done

    def _pass_on(self, slot: Pointer, number: Value, lines: Int, continues: Value | bool) -> None:
        """Take the totals that the chunk before has left in the slot, and leave this chunk's."""
        turn, spins = ir.Cell(slot), ir.Variable(0)
        with ir.repeat() as leave_if:
            leave_if(turn.atomic_get() == number)
            spins.value += 1
            with when(spins.value > _SPINS):
                ir.call(platforms.YIELD_FUNCTION, ir.I32)
                self.worker.check_in(1 << 16)
        wide = ir.F64 if self.plan.sums.is_float else ir.I64
        with loop(lines) as line:
            kept = slot + ir.CACHE_LINE + line * ir.WORD
            self.carry.store(0, line, kept.load(wide).to(self.plan.sums))
            kept.store(ir.select(continues, kept.load(wide), 0) + self.total.load(0, line).to(wide))
        turn.exchange(number + 1)
