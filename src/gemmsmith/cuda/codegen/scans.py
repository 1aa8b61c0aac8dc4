"""Scans on a GPU: triangular products on tensor cores for 16-bit floats, and otherwise shuffles.

A block is one warp, and takes a chunk of a line. As on the CPU, it adds up the segment that runs on
into the next chunk, passes that total forward, and only then scans. So any scan is one launch.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.ampere.atoms import Atom, TensorAtom
from gemmsmith.cuda.codegen.warps import MOST_POLLS, WARP
from gemmsmith.cuda.targets import Architecture
from gemmsmith.ir import F32, I64, U16, U32, Int, Pointer, Span, Type, Value, Variable, gpu, when
from gemmsmith.kernel.matrices import Matrix, coordinates
from gemmsmith.kernel.scans import ScanProblem, Segments, store_sums

SIDE = 16
CARRY_BYTES = 16
_ALL_LANES = (1, 2, 4, 8, 16)


@dataclass(frozen=True)
class ScanConfig:
    """A block takes a `chunk` of a line, and passes its total on through the `carry_buffer`."""

    architecture: Architecture
    problem: ScanProblem
    atom: Atom | None
    chunk: int
    chunks: int
    carry_buffer: int | None


class _Unchecked(Segments):
    """Segments that stay within the line and cover it, whatever their `ends` hold."""

    def start(self, number: Int) -> Int:
        inside = ir.lesser(ir.greater(super().start(number), 0), self.length)
        return ir.select(number >= self.count, self.length, ir.select(number == 0, 0, inside))


def scan_loop(config: ScanConfig, words: Sequence[Value], cell: Value) -> None:
    def buffer(number: Int) -> Pointer:
        assert isinstance(number, int)
        return gpu.in_global(words[number])

    if config.architecture.overlaps_launches:
        warps.follow_previous_kernel()
    problem, how = config.problem, config.problem.how
    if config.carry_buffer is not None:
        cell = _ticket(buffer(config.carry_buffer))
    *batch, line, number = coordinates(cell, (0, *problem.shape[:-1], config.chunks))[1:]
    source, target = (view.matrix(buffer, batch).at(line, 0) for view in problem.all_views[:2])
    wide = ir.F64 if target.format.carried.is_float else I64
    scanner = Shuffles(source, target, wide, how.exclusive)
    if isinstance(config.atom, TensorAtom):
        scanner = Triangles(source, target, F32, how.exclusive, config.atom)

    ends = problem.ends.matrix(buffer, ()) if problem.ends else None
    kind = _Unchecked if ends else Segments
    segments = kind(problem.length, problem.segments, how.size, ends, how.reverse)
    chunk = segments.chunk(number, config.chunk, is_in_step=config.carry_buffer is None)
    first = ir.select(chunk.start == 0, 0, segments.number_at(chunk.start))
    unfinished, carry = segments.number_at(chunk.stop), Variable(ir.constant(0, scanner.type))
    if config.carry_buffer is not None:
        begun = ir.greater(segments.start(unfinished), chunk.start)
        total = scanner.total(Span(begun, chunk.stop - begun)).to(wide)
        slot = buffer(config.carry_buffer) + (cell // config.chunks + 1) * CARRY_BYTES
        carry.value = _pass_on(slot, number, total, begun == chunk.start).to(scanner.type)

    stop = unfinished if how.totals else ir.lesser(unfinished + 1, segments.count)
    if (
        isinstance(scanner, Triangles)
        and isinstance(how.size, int)
        and how.size
        and config.carry_buffer is None
    ):
        with ir.loop(first, unfinished, step=SIDE) as top:
            scanner.short_segments(segments, chunk, top, how.totals)
        return
    with ir.loop(first, stop) as segment:
        part = segments.part_in(segment, chunk)
        if how.totals:
            scanner.keep(segment, carry.value + scanner.total(part), warps.thread_number() == 0)
        else:
            scanner.scan(part, carry.value)
        carry.value = 0


def _ticket(counter: Pointer) -> Value:
    """Blocks are numbered as they start, so that none waits for one that cannot start."""
    number = Variable(0)
    with when(warps.thread_number() == 0):
        (number.value,) = gpu.instruction(
            "atom.global.add.u64", "$, [$], 1", [I64], counter - ir.null()
        )
    return warps.shuffled(number.value, "idx", 0)


def _pass_on(slot: Pointer, number: Value, total: Value, continues: Value | bool) -> Value:
    """Give the total that the chunk before has left in the slot, and leave this chunk's."""
    taken, turn, kept = Variable(total), slot - ir.null(), slot + ir.WORD
    with when(warps.thread_number() == 0):
        polls = Variable(0)
        with ir.repeat() as leave_if:
            (current,) = gpu.instruction("ld.acquire.gpu.global.u64", "$, [$]", [I64], turn)
            leave_if(current == number)
            polls.value += 1
            gpu.instruction("trap", guard=polls.value > MOST_POLLS)
        taken.value = kept.load(total.type)
        kept.store(ir.select(continues, taken.value, 0) + total)
        gpu.instruction("st.release.gpu.global.u64", "[$], $", (), turn, number + 1)
    return warps.shuffled(taken.value, "idx", 0)


@dataclass(frozen=True)
class Shuffles:
    """Scans by warp shuffles, with a value in each lane. Every lane gets these methods' results."""

    source: Matrix
    target: Matrix
    type: Type
    exclusive: bool

    def total(self, span: Span) -> Value:
        total = Variable(ir.constant(0, self.type))
        with ir.loop(span.start + warps.thread_number().to(I64), span.stop, step=WARP) as position:
            total.value += self.source.read(self.type, 0, position)
        return warps.all_reduce(total.value, operator.add, _ALL_LANES)

    def scan(self, span: Span, carry: Value) -> Value:
        running, lane = Variable(carry), warps.thread_number().to(I64)
        with ir.blocks(span, WARP) as part:
            x = Variable(ir.constant(0, self.type))
            with when(lane < part.size):
                x.value = self.source.read(self.type, 0, part.start + lane)
            sums = x.value
            for distance in _ALL_LANES:
                sums = ir.select(
                    lane >= distance, sums + warps.shuffled(sums, "up", distance), sums
                )
            shown = (
                ir.select(lane > 0, warps.shuffled(sums, "up", 1), 0) if self.exclusive else sums
            )
            self.keep(part.start + lane, running.value + shown, lane < part.size)
            running.value += warps.shuffled(sums, "idx", WARP - 1)
        return running.value

    def keep(self, position: Int, value: Value, exists: Value) -> None:
        with when(exists):
            store_sums(self.target, position, value)


Lines = Callable[[Value], Span]
"""Where each row of a tile has its values."""


@dataclass(frozen=True)
class Triangles(Shuffles):
    """`cpu.scans.triangles` has the formulation. Tensor cores take only narrow inputs, so the
    rows of L A are added up outside them, in float32, and so is the carry.
    """

    atom: TensorAtom

    def total(self, span: Span) -> Value:
        total = Variable(ir.constant(0, F32))
        with ir.blocks(span, SIDE * SIDE) as part:
            total.value += self._tile_total(self._tile(_rows_of(part), is_left=True))
        return total.value

    def scan(self, span: Span, carry: Value) -> Value:
        running = Variable(carry)
        with ir.blocks(span, SIDE * SIDE) as part:
            lines = _rows_of(part)
            tile = self._tile(lines, is_left=True)
            total = self._tile_total(tile)
            with ir.branch(total - total == 0) as (finite, otherwise):
                with finite:
                    lower = self._constant(lambda row, k: k < row, is_left=True)
                    earlier = _row_sums(self._product(lower, self._tile(lines, is_left=False)))
                    self._scan_rows(tile, lines, [running.value + x for x in earlier])
                with otherwise:  # 0 times a NaN or an infinity would reach earlier values
                    Shuffles.scan(self, part, running.value)
            running.value += total
        return running.value

    def short_segments(self, segments: Segments, chunk: Span, top: Value, totals: bool) -> None:
        """Each of 16 segments is a row, so A U is all that it takes."""

        def lines(row: Value) -> Span:
            return segments.part_in(ir.lesser(top + row, segments.count), chunk)

        tile, (g, t), zero = self._tile(lines, is_left=True), _place(), ir.constant(0, F32)
        if totals:
            for row, total in zip((g, g + 8), self._row_totals(tile), strict=True):
                self.keep(top + row, total, (t == 0) & (lines(row).size > 0))
            return
        total = self._tile_total(tile)
        with ir.branch(total - total == 0) as (finite, otherwise):
            with finite:
                self._scan_rows(tile, lines, [zero, zero])
            with otherwise, ir.loop(SIDE) as row:
                Shuffles.scan(self, lines(row), zero)

    def _scan_rows(self, tile: list[Value], lines: Lines, carries: list[Value]) -> None:
        upper = self._constant(lambda k, column: k + int(self.exclusive) <= column, is_left=False)
        g, t = _place()
        for half, sums in enumerate(self._product(tile, upper)):
            for i, value in enumerate(sums):
                line, column = lines(g + 8 * (i // 2)), 8 * half + 2 * t + i % 2
                self.keep(line.start + column, carries[i // 2] + value, column < line.size)

    def _row_totals(self, tile: list[Value]) -> list[Value]:
        """A J, for this thread's two rows."""
        ones = self._constant(lambda k, column: k >= 0, is_left=False)
        return self.atom.multiply_add(tile, ones[::2], [ir.constant(0, F32)] * 4)[::2]

    def _tile_total(self, tile: list[Value]) -> Value:
        upper, lower = self._row_totals(tile)
        return warps.all_reduce(upper + lower, operator.add, _ALL_LANES[2:])

    def _product(self, a: list[Value], b: list[Value]) -> list[list[Value]]:
        """Its left half and its right half."""
        return [self.atom.multiply_add(a, b[half::2], [ir.constant(0, F32)] * 4) for half in (0, 1)]

    def _tile(self, lines: Lines, is_left: bool) -> list[Value]:
        def element(row: Value, column: Value) -> Value:
            bits, line = Variable(ir.constant(0, U16)), lines(row)
            with when(column < line.size):
                bits.value = self.source.recoded(self.atom.a, 0, line.start + column, 1)
            return bits.value

        return _fragment(element, is_left)

    def _constant(self, is_one: Callable[[Value, Value], Value], is_left: bool) -> list[Value]:
        one = self.atom.a.encode_exact(ir.constant(1, F32))
        return _fragment(lambda row, column: ir.select(is_one(row, column), one, 0), is_left)


def _fragment(element: Callable[[Value, Value], Value], is_left: bool) -> list[Value]:
    """A thread's registers of a 16 x 16 operand, in the order in which `ldmatrix` gives them."""
    g, t = _place()
    places = [[(g + row, k + 2 * t + i) for i in (0, 1)] for k in (0, 8) for row in (0, 8)]
    step = 1 if is_left else -1
    return [ir.join([element(*place[::step]) for place in pair]).view(U32) for pair in places]


def _place() -> list[Value]:
    return [x.to(I64) for x in warps.quad_place()]


def _rows_of(part: Span) -> Lines:
    return lambda row: Span(part.start + SIDE * row, part.size - SIDE * row)


def _row_sums(halves: list[list[Value]]) -> list[Value]:
    own = [reduce(operator.add, halves[0][i : i + 2] + halves[1][i : i + 2]) for i in (0, 2)]
    return [warps.all_reduce(x, operator.add, _ALL_LANES[:2]) for x in own]
