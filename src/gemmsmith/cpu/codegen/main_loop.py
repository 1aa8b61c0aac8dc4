"""The main loop: every product, of every kind, runs through this one nest of blocks.

A work item is cut into blocks of the output, and K into segments. For each segment, a block of B
stays in L2 while strips of A, each small enough for L1, are multiplied across it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import repeat

from gemmsmith import ir
from gemmsmith.cpu.codegen import depthwise, scaling
from gemmsmith.cpu.codegen.atoms import WordAtom
from gemmsmith.cpu.codegen.config import KernelConfig, Region
from gemmsmith.cpu.codegen.heads import drain_heads
from gemmsmith.cpu.codegen.packing import pack, pack_strip
from gemmsmith.cpu.codegen.prefetching import UNROLL, NextBlock, NextColumns
from gemmsmith.cpu.codegen.scaling import Scaling
from gemmsmith.cpu.codegen.sinks import Place, Sink, Split, drain
from gemmsmith.cpu.codegen.strips import Strip, multiply_strip, strips, tall_rows
from gemmsmith.cpu.codegen.tiles import DepthwiseTiling, DotTiling
from gemmsmith.cpu.threads.protocol import Worker
from gemmsmith.ir import Int, Span, Value, blocks, when
from gemmsmith.kernel.epilogue import constant
from gemmsmith.kernel.formats import Format, format_of
from gemmsmith.kernel.matrices import Matrix
from gemmsmith.kernel.patches import Patches
from gemmsmith.kernel.views import View
from gemmsmith.kernel.work import Group, Item, groups

_LEAST_WORK = 16
"""Multiply-adds to count for each element, however shallow: its epilogue takes time too."""


def main_loop(config: KernelConfig, worker: Worker, first: Value, stop: Value) -> None:
    """Compute the cells from `first` to `stop`."""
    if config.prologues:
        with when(worker.is_prepared.get() == 0):
            worker.is_prepared.set(1)
            for prologue in config.prologues:
                main_loop(prologue, worker, ir.as_value(0), ir.as_value(prologue.grid.cells))
                worker.packed_stop.set(0)
    problem, cut = config.problem, config.problem.cut
    ends = cut and cut.ends.matrix(worker.buffer, ())
    with config.grid.items(first, stop) as item:
        with _splits(item.rows, problem.splits.rows) as down:
            with groups(problem, ends, item, down.span) as group:
                work = _ItemWork(config, worker, item, group)
                with _splits(item.columns, problem.splits.columns) as across:
                    with blocks(group.rows, config.blocks.rows) as rows:
                        with blocks(across.span, config.blocks.columns) as columns:
                            with when(not config.is_triangular or columns.start < rows.stop):
                                work.compute(Place(rows, columns, down, across))


@contextmanager
def _splits(whole: Span, length: Int | None) -> Iterator[Split]:
    if length is None:
        yield Split(whole, 0)
        return
    with blocks(whole, length) as span:
        yield Split(span, span.start // length)


class _ItemWork:
    """Generates the work on blocks of one item."""

    def __init__(self, config: KernelConfig, worker: Worker, item: Item, group: Group) -> None:
        def matrix(view: View) -> Matrix:
            return view.matrix(worker.buffer, item.batch, group.number)

        problem = config.problem
        self.config = config
        self.worker = worker
        self.batch = item.batch
        spans = [_within(group.depth or Span(0, term.depth), term.depth) for term in problem.terms]
        self.a: list[Matrix] = []
        self.b: list[Matrix] = []
        self.scalings: list[Scaling | None] = []
        for term, span in zip(problem.terms, spans, strict=True):
            a, b, rest = matrix(term.a).at(0, span.start), matrix(term.b).at(span.start, 0), None
            if scaling.scales_accumulators(problem):
                period = scaling.period_of(term)
                a, b, rest = scaling.split_off_scales(config.tiling.atom, period, a, b)
            self.a.append(a)
            self.b.append(b)
            self.scalings.append(rest)
        bits = problem.first_scale
        self.first_scale = None if bits is None else constant(bits, problem.dtype)
        self.depths = [span.size for span in spans]
        format = format_of(problem.dtype)
        self.acc = [self._in_scratch(x, format) for x in config.scratch.accumulators]
        self.b_blocks = _BlocksOfB(config, worker)
        self.column_states = tuple(map(matrix, problem.column_states))
        matrices = tuple(map(matrix, problem.views))
        vectors = config.tiling.atom.lanes, config.target.vector_bytes
        self.sink = Sink(problem.epilogue, matrices, *vectors, config.from_registers)

    def compute(self, place: Place) -> None:
        if isinstance(self.config.tiling, DepthwiseTiling):
            self._convolve(place, self.config.tiling)
        else:
            self._multiply(place)

    def _convolve(self, place: Place, tiling: DepthwiseTiling) -> None:
        rows, columns = place.rows, place.columns
        with depthwise.strips(self.a[0], rows, tiling.height) as these:
            self.worker.poll(these.size * columns.size * (self.depths[0] + _LEAST_WORK))
            for a, b, plane, depth in zip(self.a, self.b, self.acc, self.depths, strict=True):
                sink = self.sink.at(these.start, columns.start)
                depthwise.convolve_strip(tiling, a, b, plane, sink, these, columns, depth)
            self._finish(place, Span(these.start - rows.start, these.size), tuple(self.acc))

    def _multiply(self, place: Place) -> None:
        config, rows, columns = self.config, place.rows, place.columns
        depth: Int = 1  # an empty K still has one segment, which gives zeros
        for own in self.depths:
            depth = ir.greater(depth, own)

        tall = tall_rows(config.tiling, rows.size)
        with blocks(Span(0, depth), config.blocks.depth) as segment:
            segments = [_within(segment, own) for own in self.depths]
            by_strips = config.scratch.packs_strips
            a = [] if by_strips else self._stage_all(0, repeat(rows), segments)
            is_last = ir.as_value(segment.stop == depth)

            with blocks(columns, config.blocks.b_columns) as part:
                self.worker.poll(rows.size * part.size * ir.greater(segment.size, _LEAST_WORK))
                b = self._stage_all(1, segments, repeat(part), self.b_blocks.enter(segment, part))
                upcoming = self.b_blocks.following(segment, part, columns, is_last)

                with strips(config.tiling, rows.size, tall) as strip:
                    planes = tuple(self._strip_of(plane, strip) for plane in self.acc)
                    sink = self.sink.at(rows.start + strip.start, part.start)
                    corner = rows.start + strip.start, segment.start, part.start
                    these = Span(corner[0], strip.size)
                    a_here = (
                        self._stage_all(0, repeat(these), segments)
                        if by_strips
                        else [block.at(strip.start, 0) for block in a]
                    )
                    for i, rest in enumerate(self.scalings):
                        shares = config.problem.sums_terms
                        plane, is_final = planes[0 if shares else i], not shares or i == len(b) - 1
                        work = Strip(
                            a=a_here[i],
                            b=b[i],
                            acc=plane.at(0, part.start - columns.start),
                            next_block=self._next_block(i, upcoming, segment, strip.stop, tall),
                            scaling=rest and rest.at(*corner),
                            rows=strip.size,
                            columns=self._columns_wanted(part, rows.start + strip.stop),
                            depth=segments[i].size,
                            resumed=ir.as_value(segment.start > 0) | (shares and i > 0),
                            streamed=config.streamed,
                            factor=None if i else self.first_scale,
                        )
                        with when(is_final or ~work.resumed | (work.depth > 0)):
                            multiply_strip(config.tiling, ir.opaque(work), sink, is_last & is_final)
                    with when(is_last & (part.stop == columns.stop)):
                        self._finish(place, strip, planes)

    def _columns_wanted(self, part: Span, row_stop: Int) -> Int:
        """Of a triangle, a strip needs only the tiles that reach the diagonal."""
        if not self.config.is_triangular:
            return part.size
        width = self.config.tiling.width
        reach = (ir.greater(row_stop - part.start, 0) + (width - 1)) // width * width
        return ir.lesser(reach, part.size)

    def _stage_all(
        self, side: int, rows: Iterable[Span], columns: Iterable[Span], is_new: Value | bool = True
    ) -> list[Matrix]:
        """Each term's block of A, or with `side` 1 of B, where tiles will read it."""
        scratch, format = self.config.scratch, self.config.tiling.atom.formats[side]
        sources, regions = (self.b, scratch.b) if side else (self.a, scratch.a)
        staged: list[Matrix] = []
        for source, region, down, across in zip(sources, regions, rows, columns, strict=False):
            if isinstance(region, int):
                staged.append(staged[region])
            elif region is None:
                staged.append(source.at(down.start, across.start))
            else:
                staged.append(self._in_scratch(region, format))
                with when(is_new):
                    self._pack(source, staged[-1], down, across)
        return staged

    def _next_block(
        self, term: int, upcoming: tuple[Int, Int], segment: Span, next_row: Int, tall: Int
    ) -> NextBlock | None:
        """The last few tall strips prefetch the next block. Sooner, it would evict this one."""
        if not self.config.looks_ahead:
            return None
        (row, column), height = upcoming, self.config.tiling.height
        b = replace(self.b[term], scales=None, zeros=None)
        if isinstance(self.config.tiling, DotTiling):
            return NextColumns(b.at(row, column), ir.as_value(True))
        turn = ir.as_value(UNROLL - 1 - (tall - next_row + (height - 1)) // height)
        share = ir.greater(turn, 0) * segment.size // UNROLL
        block = b.at(row + share, column)
        return NextBlock(block, (turn >= 0) & self.b_blocks.are_several(self.depths[term]))

    def _pack(self, source: Matrix, packed: Matrix, rows: Span, columns: Span) -> None:
        atom, block = self.config.tiling.atom, source.at(rows.start, columns.start)
        is_image = isinstance(source, Patches)
        if source.panel_width:  # its panels may be wider, so the block may start inside one
            with blocks(columns, packed.panel_width) as panel:
                there = packed.at(0, panel.start - columns.start)
                pack(atom, source.at(rows.start, panel.start), there, rows.size, panel.size)
        elif self.config.scratch.packs_strips and not (packed.panel_width or is_image):
            pack_strip(atom, block, packed, rows.size, columns.size)
        elif packed.has_contiguous_rows or packed.panel_width:
            pack(atom, block, packed, rows.size, columns.size)
        else:
            pack(atom, block.T, packed.T, columns.size, rows.size)

    def _finish(self, block: Place, strip: Span, planes: tuple[Matrix, ...]) -> None:
        """Run the epilogue on a strip, but for what its tiles did from their registers."""
        config, columns = self.config, block.columns.size
        program, tiling = config.problem.epilogue, config.tiling
        rows = Span(block.rows.start + strip.start, strip.size)
        if config.problem.sections:
            drain_heads(config, self.worker, self.batch, block._replace(rows=rows), planes)
            return
        buffers = [
            self._in_scratch(region, format_of(buffer.dtype)).at(strip.start, 0)
            for region, buffer in zip(config.scratch.buffers, program.buffers, strict=True)
        ]
        place = Place(
            rows,
            block.columns,
            block.down if self.column_states else None,
            block.across if program.reductions else None,
            config.is_triangular,
        )
        done = columns - columns % tiling.width if config.from_registers else 0
        with when(bool(program.reductions) or done < columns):
            drain(self.sink, (*planes, *buffers), self.column_states, place, done)

    def _in_scratch(self, region: Region, format: Format) -> Matrix:
        is_folded = bool(region.panel_width) and isinstance(self.config.tiling.atom, WordAtom)
        return region.matrix(self.worker.scratch.pointer(), format, is_folded)

    def _strip_of(self, plane: Matrix, strip: Span) -> Matrix:
        origin = plane.origin + strip.start * self.config.scratch.strip_stride
        return Matrix(origin, plane.format, plane.row_stride, plane.column_stride)


class _BlocksOfB:
    """Follows the loops from one block of B to the next, for packing and for prefetching."""

    def __init__(self, config: KernelConfig, worker: Worker) -> None:
        self._problem, self._sizes = config.problem, config.blocks
        self._packed = worker.packed_row, worker.packed_column, worker.packed_stop
        with when(bool(self._problem.cut) or self._problem.matrices > 1):  # B may be another
            worker.packed_stop.set(0)

    def enter(self, segment: Span, part: Span) -> Value:
        """Move to a block. Gives whether it needs packing: the last one is still in scratch."""
        is_other = ir.as_value(False)
        for kept, new in zip(self._packed, (segment.start, part.start, part.stop), strict=True):
            is_other |= kept.get() != new
            kept.set(new)
        return is_other

    def following(
        self, segment: Span, part: Span, columns: Span, is_last: Value
    ) -> tuple[Int, Int]:
        """The corner of the block after this one.

        After the last, that is a guess: the next matrix or slice, if it follows on in memory.
        """
        across = part.stop < columns.stop
        onwards = across | (is_last & (part.stop < self._problem.columns))
        row = ir.select(across, segment.start, ir.select(onwards, 0, segment.stop))
        return row, ir.select(onwards, part.stop, ir.select(is_last, 0, columns.start))

    def are_several(self, depth: Int) -> Value:
        """Whether there is any block to prefetch, in this work item or in another."""
        problem, sizes = self._problem, self._sizes
        is_cut = ir.as_value(depth > sizes.depth) | (problem.columns > sizes.b_columns)
        return is_cut | bool(problem.cut) | (problem.matrices > 1)


def _within(span: Span, depth: Int) -> Span:
    """The part of a span of K that a product of this depth has."""
    start = ir.greater(span.start, 0)
    return Span(start, ir.greater(ir.lesser(span.size, depth - start), 0))
