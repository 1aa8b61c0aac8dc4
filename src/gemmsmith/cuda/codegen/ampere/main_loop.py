"""A block computes one tile of the result, and each of its warps a part of that.

K goes by in stages of shared memory. While the warps multiply one, the next ones are on their way.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain, islice
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.cuda.codegen import overflows, warps
from gemmsmith.cuda.codegen.ampere import depthwise, loaders
from gemmsmith.cuda.codegen.ampere.atoms import Accumulator, Atom, DoubleAtom, StagedTile
from gemmsmith.cuda.codegen.ampere.config import AmpereConfig, BlockTile, TermConfig
from gemmsmith.cuda.codegen.ampere.exchange import exchange
from gemmsmith.cuda.codegen.ampere.loaders import TileLoader
from gemmsmith.cuda.codegen.fragments import Fragments
from gemmsmith.cuda.codegen.sinks import Sink, Source, begin_run
from gemmsmith.cuda.codegen.states import ColumnStates, Output, RowStates, Split
from gemmsmith.ir import F32, I32, I64, Int, Span, Type, Value, Variable, gpu, loop, when
from gemmsmith.kernel.matrices import Matrix
from gemmsmith.kernel.work import Grid, Group, Item, group_bounds, groups_of_rows


class _Product(NamedTuple):
    term: TermConfig
    a: TileLoader
    b: TileLoader


def main_loop(config: AmpereConfig, words: Sequence[Value], cell: Value) -> None:
    if config.architecture.overlaps_launches:
        warps.follow_previous_kernel()
    if config.starts_next:
        warps.let_next_kernel_start(ir.as_value(True))
    problem, tile = config.problem, config.tile
    item = config.grid.item(cell if config.band == 1 else _in_bands(config.grid, cell, config.band))
    output = Output(problem, config.accesses, words, item.batch)
    shared = gpu.shared_memory() if config.terms else None
    row, column = _warp_corner(tile)
    top, left = item.rows.start + row.to(I64), item.columns.start + column.to(I64)
    split = Split(top // (tile.warp.rows * tile.repeats), top)
    columns = ColumnStates(output, tile.warp, split, left, problem.rows, is_carried=True)
    with (
        _groups(output, item) as group,
        loop(tile.repeats) as repeat,
        _run(tile, output, item, group, (top + repeat * tile.warp.rows, left)) as current,
    ):
        item, fragments, run = current
        planes, products = [], []
        for i, (a, b, depth) in enumerate(_operands(output, group)):
            if shared is None:
                planes.append(depthwise.source(a, b, depth, Type.of(problem.dtype), fragments))
                continue
            term, common = config.terms[i], (depth, tile.threads, not config.interleaves)
            x, y = (replace(x, scales=None) if term.scales_last else x for x in (a, b))
            left_loader = TileLoader(term.a, x.at(item.rows.start, 0), item.rows.size, *common)
            y = y.at(0, item.columns.start).T
            right_loader = TileLoader(term.b, y, item.columns.size, *common)
            products.append(_Product(term, left_loader, right_loader))
            if not config.share_stages or len(products) == len(config.terms):
                sums, products = _multiply(config, products, shared), []
                if term.scales_last:
                    _scale(sums[0], fragments.opaque_copy(), a, b, depth)
                planes += map(_from_registers, sums)
        spare_registers = 8 if config.terms else 64
        sink = Sink(output, tile.warp, fragments, columns, spare_registers, group.number, run=run)
        if config.shares_rows:
            sink.exchange = partial(exchange, gpu.shared_memory(), tile.across)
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


def _in_bands(grid: Grid, block: Value, band: int) -> Value:
    """The block's cell. Those that run together then make a square, and share more through L2."""
    within = block % (grid.down * grid.across)
    top = within // (band * grid.across) * band
    height, place = ir.lesser(grid.down - top, band), within - top * grid.across
    return block - place + place % height * grid.across + place // height


@contextmanager
def _groups(output: Output, item: Item) -> Iterator[Group]:
    """Run the body for each group that has any of these rows. No host has checked their ends."""
    if (cut := output.problem.cut) is None:
        yield Group(0, item.rows, None)
        return
    ends = cut.ends.matrix(output.buffer, ())
    if cut.axis == "depth":
        start, stop = (ir.greater(x, 0) for x in group_bounds(ends, item.batch[0]))
        yield Group(0, item.rows, Span(start, ir.greater(stop - start, 0)))
        return
    with groups_of_rows(output.problem, ends, item.rows) as group:
        yield group


def _operands(output: Output, group: Group) -> Iterator[tuple[Matrix, Matrix, Int]]:
    """Each term's A and B from the group's part of K on, and how long that part is."""
    for a, b, whole in output.problem.terms:
        part = group.depth or Span(0, whole)
        start = ir.lesser(part.start, whole) if group.depth else 0
        left, right = (x.matrix(output.buffer, output.batch, group.number) for x in (a, b))
        yield left.at(0, start), right.at(start, 0), ir.lesser(part.size, whole - start)


def _multiply(
    config: AmpereConfig, products: Sequence[_Product], shared: Value
) -> list[Accumulator]:
    """These have one K and one kind of atom. A stage holds each one's A and then its B."""
    (term, a, _), stages, tile = products[0], config.stages, config.tile.warp
    zero, period = ir.constant(0, term.atom.accumulator), term.atom.period

    def zeros() -> Accumulator:
        columns = tile.column_offsets
        return [[[Variable(zero), Variable(zero)] for _ in columns] for _ in tile.row_offsets]

    accumulators, promoted = ([zeros() for _ in products] for _ in range(2))
    pairs = list(zip(*(chain(*chain(*chain(*x))) for x in (accumulators, promoted)), strict=True))
    step, corner = term.a.layout.depth, _warp_corner(config.tile)
    turns = (a.depth + (step - 1)) // step
    tile_loaders = [loader for product in products for loader in (product.a, product.b)]
    *offsets, stage_bytes = accumulate(loader.loading.layout.nbytes for loader in tile_loaders)

    def stage(turn: Value) -> Iterator[tuple[TileLoader, Value]]:
        start = shared + turn.to(I32) % stages * stage_bytes
        return zip(tile_loaders, [start, *(start + offset for offset in offsets)], strict=True)

    with loop(1 - stages, turns) as turn:  # the first turns only fill the pipeline
        loaders.wait(but=stages - 2)
        warps.barrier()  # this turn's stage is whole, and everyone has finished with the last
        upcoming = turn + (stages - 1)
        is_due = upcoming < turns
        if config.interleaves:  # but for the first stages, and a last one that needs zeros
            is_interleaved = (turn >= 0) & ((upcoming + 1) * step <= a.depth)
            is_due &= ~is_interleaved
        with when(is_due):
            for loader, address in stage(upcoming):
                loader.run(address, upcoming * step)
        if not config.interleaves:
            loaders.commit()
        with when(turn >= 0):
            staged = [
                StagedTile(address, loader.loading.layout, corner[i % 2])
                for i, (loader, address) in enumerate(stage(turn))
            ]
            operands = list(zip(staged[::2], staged[1::2], accumulators, strict=True))
            if config.interleaves:
                k = upcoming * step
                copies = (x.steps(address, k, is_interleaved) for x, address in stage(upcoming))
                _interleave(term.atom, operands, chain(*copies), sum(x.tasks for x in tile_loaders))
            else:
                for left, right, accumulator in operands:
                    term.atom.multiply(left, right, accumulator)
        if config.interleaves:
            loaders.commit()
        if period:
            with when(turn & (period - 1) == period - 1):
                for recent, total in pairs:
                    _promote(recent, total)
    warps.barrier()  # another term or group may reuse the stages
    for recent, total in pairs if period else ():
        # Pinned here, or both would stay in registers through the next term.
        (recent.value,) = gpu.instruction("add.rn.f32", "$, $, $", [F32], recent.value, total.value)
    return accumulators


def _scale(sums: Accumulator, fragments: Fragments, a: Matrix, b: Matrix, depth: Int) -> None:
    """With none of K, as past the last group, the sums are zeros whatever the scales are."""
    with when(depth > 0):
        for scales in filter(None, (a.scales, b.scales)):
            overflows.scale(sums, fragments, scales)
        overflows.mend(sums, fragments, a, b, Span(0, depth))


def _interleave(
    atom: Atom,
    operands: Sequence[tuple[StagedTile, StagedTile, Accumulator]],
    copies: Iterator[None],
    count: int,
) -> None:
    """Multiply one stage, and spread another's copies evenly among those instructions.

    A multiprocessor holds one such block, so after a barrier no other warp could keep the tensor
    cores busy while addresses were worked out.
    """
    assert isinstance(atom, DoubleAtom)
    pauses = sum(atom.count_steps(a.layout, 8 * len(rows)) for a, _, rows in operands)
    each = -(-count // pauses)
    for own in operands:
        for _ in atom.steps(*own):
            list(islice(copies, each))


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
