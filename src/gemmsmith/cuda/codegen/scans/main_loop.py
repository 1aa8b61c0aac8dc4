"""A scan's kernel.

A block loads a tile into shared memory, and each thread totals its run. The block scans those
totals, and looks back for what came before the tile. Then each thread scans its run from its
carry. While a block waits, its tile takes no registers, so an SM has several others under way.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.scans.config import ScanConfig
from gemmsmith.cuda.codegen.scans.look_back import look_back, ticket
from gemmsmith.cuda.codegen.scans.repairs import Checker, repair
from gemmsmith.cuda.codegen.scans.runs import Runs
from gemmsmith.cuda.codegen.scans.segments import Found, find, segments_of
from gemmsmith.cuda.codegen.scans.threads import Partial, Threads
from gemmsmith.cuda.codegen.scans.transfers import (
    Transfer,
    Window,
    bits_of,
    finish_loading,
    store_if,
)
from gemmsmith.cuda.codegen.scans.triangles import Triangles
from gemmsmith.ir import I64, U32, Int, Pointer, Span, Value, Variable, gpu
from gemmsmith.kernel.matrices import coordinates
from gemmsmith.kernel.scan_operators import Running


def scan_loop(config: ScanConfig, words: Sequence[Value], cell: Value) -> None:
    def buffer(number: Int) -> Pointer:
        assert isinstance(number, int)
        return gpu.in_global(words[number])

    if config.architecture.overlaps_launches:
        warps.follow_previous_kernel()
    if config.repairers is not None:
        repair(config, buffer, cell)
        return
    threads = Threads(config)
    states = None if config.state_buffer is None else words[config.state_buffer]
    if states is not None:
        cell = ticket(threads, states)
        if config.problem.ends:
            warps.barrier()  # before the mailbox is used again
    checker = None if config.flag_buffer is None else Checker(threads, words[config.flag_buffer])
    chunk = _Chunk(threads, buffer, cell, checker)
    if config.walk.repeats is None:
        chunk.scan_one_tile(states)
    else:
        chunk.scan_many_tiles(states)
    if checker and states is not None:
        checker.check_neighbour(chunk.strip, chunk.number)


class _Loaded(NamedTuple):
    """A tile in shared memory, whose corner is at `origin` along its lines."""

    origin: Value
    window: Window
    found: Found
    runs: Runs


class _Chunk:
    """A block's work. Neighbouring blocks take neighbouring strips, and then later chunks."""

    def __init__(
        self,
        threads: Threads,
        buffer: Callable[[Int], Pointer],
        cell: Value,
        checker: Checker | None,
    ) -> None:
        self._threads, self._config, self._checker = threads, threads.config, checker
        problem, walk, lines = self._config.problem, self._config.walk, threads.tile.lines
        batch: list[Int] = []
        self.strip: Int = 0
        self.number, top = cell, ir.as_value(0)
        if len(problem.shape) > 2:
            sizes = *problem.shape[1:-2], walk.chunks, walk.strips
            *outer, self.number, strip = coordinates(cell, sizes)
            batch, top = [0, *outer], strip * lines
            matrix = cell // (walk.chunks * walk.strips) if outer else 0
            self.strip = matrix * walk.strips + strip
        self._lines = ir.lesser(problem.shape[-2] - top, lines)
        arrays = (view.matrix(buffer, batch).at(top, 0) for view in problem.arrays)
        self._sources, self._target = [next(arrays) for _ in problem.sources], next(arrays)
        line, initial = ir.lesser(threads.line.to(I64), self._lines - 1), next(arrays, None)
        self._initial = initial.read(problem.wide, line, 0) if initial else None
        self._segments = segments_of(problem, buffer)

    def scan_one_tile(self, states: Value | None) -> None:
        threads, reach = self._threads, self._config.cuts.reach
        tile = self._load(self.number)
        if reach == "thread":
            self._finish(tile, threads.nothing, None)
            return
        own = self._total(tile)
        before, total = threads.scan_warp(own) if reach == "warp" else threads.scan(own)
        if states is not None:
            first, last, _ = tile.found
            is_wanted = last > first if self._config.problem.how.totals else True
            carry = look_back(threads, states, self.strip, self._since(first), total, is_wanted)
            before = threads.joined(Partial(carry), before)
        self._finish(tile, before, own)

    def scan_many_tiles(self, states: Value | None) -> None:
        """A chunk that is not the whole line is read twice: first for its total."""
        threads = self._threads
        carry = Running(threads.nothing.value)
        if states is not None:
            first, restarts = Variable(self._segments.count), Variable(False)
            with self._each_tile() as tile:
                total = threads.scan(self._total(tile))[1]
                carry.state, restarts.value = threads.joined(
                    Partial(carry.state, restarts.value), total
                )
                first.value = ir.lesser(first.value, tile.found.first)
            total = Partial(carry.state, restarts.value)
            carry.state = look_back(threads, states, self.strip, self._since(first.value), total)
            warps.barrier()
        with self._each_tile() as tile:
            own, earlier = self._total(tile), Partial(carry.state)
            before, total = threads.scan(own)
            carry.state = threads.joined(earlier, total).value
            self._finish(tile, threads.joined(earlier, before), own)

    @contextmanager
    def _each_tile(self) -> Iterator[_Loaded]:
        walk = self._config.walk
        assert walk.repeats is not None
        first = self.number * walk.repeats
        with ir.loop(first, ir.lesser(first + walk.repeats, walk.tiles)) as number:
            yield self._load(number)
            warps.barrier()

    def _since(self, segment: Int) -> Span:
        """The chunks before this one, from that in which a segment starts."""
        walk = self._config.walk
        if self._config.cuts.is_whole:
            return Span(0, self.number)
        size = walk.step if walk.repeats is None else walk.step * walk.repeats
        first = (self._segments.start(segment) + walk.lead) // size
        return Span(first, self.number - first)

    def _load(self, number: Value) -> _Loaded:
        """Its segments are found while its values are on their way."""
        threads, config, walk = self._threads, self._config, self._config.walk
        origin = number * walk.step - walk.lead
        start = ir.greater(origin, 0) if config.problem.how.reverse else origin
        inside = Span(start, ir.lesser(origin + walk.step, config.problem.length) - start)
        window = Window(self._lines, Span(start - origin, inside.size))
        each = self._sources, config.loads, config.source_offsets, config.operator.padding
        for source, access, offset, padding in zip(*each, strict=True):
            Transfer(threads, source.at(0, origin), window, access, offset).start_loading(padding)
        found = find(threads, self._segments, origin, inside)
        finish_loading(config.loads)
        atom, heads = config.atom, found.heads
        runs = Triangles(threads, heads, atom) if atom else Runs(threads, heads)
        return _Loaded(origin, window, found, runs)

    def _total(self, tile: _Loaded) -> Partial:
        heads = tile.found.heads
        return Partial(tile.runs.total(), False if heads is None else heads != 0)

    def _finish(self, tile: _Loaded, before: Partial, own: Partial | None) -> None:
        threads, config = self._threads, self._config
        carry, end = before.value, before.value
        if self._initial is not None:  # no total has it
            carry = config.operator.combine(
                config.operator.start(config.wide, self._initial), carry
            )
        if own is not None and config.kept == threads.tile.run:  # one result, which is known
            warps.sync_warp()
            tile.runs.keep(tile.runs.row, 0, *threads.joined(before, own).value)
        else:
            tile.runs.forget_tests()
            end = tile.runs.scan(carry, self._initial)
        if config.problem.how.totals:
            warps.barrier()
            self._store_totals(tile)
        else:
            target = self._target.at(0, tile.origin)
            Transfer(threads, target, tile.window, config.stores, 0).store()
        if self._checker:
            self._checker.check_tile(carry[0], end[0], tile.found.heads)

    def _store_totals(self, tile: _Loaded) -> None:
        """Each is the result at its segment's last value."""
        threads, config, segments = self._threads, self._config, self._segments
        (_, lines, run), format, line = threads.tile, self._target.format, threads.line.to(I64)
        first = ir.select(tile.origin == 0, 0, tile.found.first)  # with any empty ones before it
        with ir.loop(first + threads.part.to(I64), tile.found.last, step=threads.tile.parts) as i:
            stop = segments.start(i + 1)
            place = ir.lesser(ir.greater(stop - tile.origin - 1, 0), threads.tile.span - 1)
            place = ir.as_value(place).to(U32)
            row = (place // run * lines + threads.line) * config.pitch
            result = threads.shared(row + place % run // config.kept * format.itemsize)
            bits = result.load(format.stored.unsigned)
            if segments.ends is not None:
                bits = ir.select(stop > segments.start(i), bits, bits_of(0, format))
            store_if(line < self._lines, self._target.address(line, i) - ir.null(), bits)
