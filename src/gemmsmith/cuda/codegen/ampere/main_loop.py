"""A block computes one tile of the result, and each of its warps a part of that.

K goes by in stages of shared memory. While the warps multiply one, the next ones are on their way.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.ampere import depthwise, loaders
from gemmsmith.cuda.codegen.ampere.atoms import Accumulator, StagedTile
from gemmsmith.cuda.codegen.ampere.config import AmpereConfig, BlockTile, TermConfig
from gemmsmith.cuda.codegen.ampere.loaders import TileLoader
from gemmsmith.cuda.codegen.fragments import Fragments
from gemmsmith.cuda.codegen.sinks import Sink, Source, begin_run
from gemmsmith.cuda.codegen.states import ColumnStates, Output, RowStates, Split
from gemmsmith.ir import F32, I32, I64, Int, Span, Type, Value, Variable, gpu, loop, when
from gemmsmith.kernel.matrices import Matrix
from gemmsmith.kernel.work import Group, Item, group_bounds

_ALL_OF_K = 1 << 62


def main_loop(config: AmpereConfig, words: Sequence[Value], cell: Value) -> None:
    if config.architecture.overlaps_launches:
        warps.follow_previous_kernel()
    problem, tile, item = config.problem, config.tile, config.grid.item(cell)
    output = Output(problem, config.accesses, words, item.batch)
    shared = gpu.shared_memory() if config.terms else None
    row, column = _warp_corner(tile)
    top, left = item.rows.start + row.to(I64), item.columns.start + column.to(I64)
    split = Split(top // (tile.warp.rows * tile.repeats), top)
    columns = ColumnStates(output, tile.warp, split, left, is_carried=True)
    with (
        _groups(output, item) as group,
        loop(tile.repeats) as repeat,
        _run(tile, output, item, group, (top + repeat * tile.warp.rows, left)) as current,
    ):
        item, fragments, run = current
        planes = []
        for i, (a, b, depth) in enumerate(_operands(output, group)):
            if shared is None:
                planes.append(depthwise.source(a, b, depth, Type.of(problem.dtype), fragments))
                continue
            a, b = a.at(item.rows.start, 0), b.at(0, item.columns.start).T
            tile_loaders = (
                TileLoader(config.terms[i].a, a, item.rows.size, depth, tile.threads),
                TileLoader(config.terms[i].b, b, item.columns.size, depth, tile.threads),
            )
            planes.append(_from_registers(_multiply(config, config.terms[i], tile_loaders, shared)))
        spare_registers = 8 if config.terms else 64
        sink = Sink(output, tile.warp, fragments, columns, spare_registers, group.number, run=run)
        sink.take(planes)
    columns.store()


@contextmanager
def _run(
    tile: BlockTile, output: Output, item: Item, group: Group, corner: tuple[Value, Value]
) -> Iterator[tuple[Item, Fragments, RowStates | None]]:
    """Run the body for each tile of a warp's split of the rows, and then finish the split."""
    problem, (top, left) = output.problem, corner
    fragments = Fragments.of(tile.warp, corner, group.rows, problem.columns)
    if problem.splits.columns is None or not problem.epilogue.reductions:
        yield item, fragments, None
        return
    split = Split(left // (problem.splits.columns if tile.runs else tile.warp.columns), left)
    run = begin_run(output, tile.warp, fragments, split, is_long=tile.runs)
    if tile.runs:
        with ir.blocks(item.columns, tile.columns) as columns:
            own = Fragments.of(tile.warp, (top, columns.start), group.rows, problem.columns)
            yield item._replace(columns=columns), own, run
    else:
        yield item, fragments, run
    Sink(output, tile.warp, fragments, None, 0, group.number, run=run).finish_run()


@contextmanager
def _groups(output: Output, item: Item) -> Iterator[Group]:
    """Run the body for each group that has any of these rows. No host has checked their ends.

    Rows past the last end form one more group, which has none of K.
    """
    if (cut := output.problem.cut) is None:
        yield Group(0, item.rows, None)
        return
    ends = cut.ends.matrix(output.buffer, ())
    if cut.axis == "depth":
        start, stop = (ir.greater(x, 0) for x in group_bounds(ends, item.batch[0]))
        yield Group(0, item.rows, Span(start, ir.greater(stop - start, 0)))
        return
    with loop(cut.groups + 1) as place:
        number, is_padding = ir.lesser(place, cut.groups - 1), place == cut.groups
        start, stop = group_bounds(ends, number)
        start = ir.greater(ir.select(is_padding, stop, start), item.rows.start)
        stop = ir.select(is_padding, item.rows.stop, ir.lesser(stop, item.rows.stop))
        with when(start < stop):
            depth = Span(0, ir.select(is_padding, 0, _ALL_OF_K))
            yield Group(number, Span(start, stop - start), depth)


def _operands(output: Output, group: Group) -> Iterator[tuple[Matrix, Matrix, Int]]:
    """Each term's A and B from the group's part of K on, and how long that part is."""
    for a, b, whole in output.problem.terms:
        part = group.depth or Span(0, whole)
        start = ir.lesser(part.start, whole) if group.depth else 0
        left, right = (x.matrix(output.buffer, output.batch, group.number) for x in (a, b))
        yield left.at(0, start), right.at(start, 0), ir.lesser(part.size, whole - start)


def _multiply(
    config: AmpereConfig,
    term: TermConfig,
    tile_loaders: tuple[TileLoader, TileLoader],
    shared: Value,
) -> Accumulator:
    (a, b), stages, tile = tile_loaders, config.stages, config.tile.warp
    zero, period = ir.constant(0, term.atom.accumulator), term.atom.period
    accumulator, promoted = (
        [[[Variable(zero), Variable(zero)] for _ in tile.column_offsets] for _ in tile.row_offsets]
        for _ in range(2)
    )
    pairs = list(zip(*(chain(*chain(*x)) for x in (accumulator, promoted)), strict=True))
    step, corner = term.a.layout.depth, _warp_corner(config.tile)
    turns = (a.depth + (step - 1)) // step

    def stage(turn: Value) -> tuple[Value, Value]:
        start = shared + turn.to(I32) % stages * (term.a.layout.nbytes + term.b.layout.nbytes)
        return start, start + term.a.layout.nbytes

    with loop(1 - stages, turns) as turn:  # the first turns only fill the pipeline
        loaders.wait(but=stages - 2)
        warps.barrier()  # this turn's stage is whole, and everyone has finished with the last
        upcoming = turn + (stages - 1)
        with when(upcoming < turns):
            for loader, address in zip(tile_loaders, stage(upcoming), strict=True):
                loader.run(address, upcoming * step)
        loaders.commit()
        with when(turn >= 0):
            layouts = a.loading.layout, b.loading.layout
            left, right = map(StagedTile, stage(turn), layouts, corner)
            term.atom.multiply(left, right, accumulator)
        if period:
            with when(turn & (period - 1) == period - 1):
                for recent, total in pairs:
                    _promote(recent, total)
    warps.barrier()  # another term or group may reuse the stages
    for recent, total in pairs if period else ():
        # Pinned here, or both would stay in registers through the next term.
        (recent.value,) = gpu.instruction("add.rn.f32", "$, $, $", [F32], recent.value, total.value)
    return accumulator


def _promote(recent: Variable, total: Variable) -> None:
    """Kahan's step: what rounding drops stays behind, so a long sum is as good as a short one."""
    before, total.value = total.value, total.value + recent.value
    lost = recent.value - (total.value - before)
    recent.value = ir.select(ir.absolute(lost) < math.inf, lost, 0)


def _warp_corner(tile: BlockTile) -> tuple[Value, Value]:
    warp, height = warps.thread_number() // warps.WARP, tile.warp.rows * tile.repeats
    return warp // tile.across * height, warp % tile.across * tile.warp.columns


def _from_registers(accumulator: Accumulator) -> Source:
    return lambda i, j: ir.join([register.value for register in accumulator[i][j]])
