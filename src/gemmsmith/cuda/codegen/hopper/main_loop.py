"""A block's first warpgroup is the producer, which only loads. The others multiply and finish.

The producer runs ahead through the ring of stages, on into the next tile while the consumers are
in their epilogue.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.hopper import tma
from gemmsmith.cuda.codegen.hopper.config import (
    ITEMSIZE,
    LINE_BYTES,
    SLAB_ROWS,
    STAGE_DEPTH,
    WARP_ROWS,
    HopperConfig,
    StagedOperand,
)
from gemmsmith.cuda.codegen.hopper.epilogue import TileEpilogue, WarpMemory
from gemmsmith.cuda.codegen.hopper.pipeline import Pipeline, Stage
from gemmsmith.cuda.codegen.hopper.scheduler import Scheduler, Tile
from gemmsmith.cuda.codegen.hopper.wgmma import Accumulator
from gemmsmith.cuda.codegen.sinks import Source
from gemmsmith.ir import I32, Value, gpu

_REGISTERS = {2: (24, 240), 3: (32, 160)}
"""For so many consumers, those of a producer's thread and of a consumer's. One alone has plenty."""


def main_loop(config: HopperConfig, maps: Sequence[Value], words: Sequence[Value]) -> None:
    shared, warp, scheduler = gpu.shared_memory(), warps.warp_number(), Scheduler(config)
    with ir.when(warps.thread_number() == config.tiling.threads - 1):
        for map in maps:
            tma.prefetch_map(map)
    pipeline = Pipeline(shared, config.shared, config.tiling)
    pipeline.initialise()
    warps.follow_previous_kernel()
    registers = _REGISTERS.get(config.tiling.consumers)
    with ir.branch(warp < 4) as (producer, consumer):
        with producer:
            if registers:
                gpu.instruction("setmaxnreg.dec.sync.aligned.u32", str(registers[0]))
            with ir.when(warp == 0), ir.when(warps.is_elected()):
                _produce(config, maps, pipeline, scheduler)
        with consumer:
            if registers:
                gpu.instruction("setmaxnreg.inc.sync.aligned.u32", str(registers[1]))
            memory = WarpMemory(config, shared, warp - 4, scheduler.place[1])
            epilogue = partial(TileEpilogue, config, maps, words, memory)
            _consume(config, pipeline, scheduler, warp - 4, epilogue)


def _produce(
    config: HopperConfig, maps: Sequence[Value], pipeline: Pipeline, scheduler: Scheduler
) -> None:
    """Blocks in one row of the cluster share A, and those in one column share B."""
    (down, across), (row, column) = config.tiling.cluster, scheduler.place
    same_row = sum(1 << i * down for i in range(across)) << row
    same_column = ((1 << down) - 1) << column * down
    with scheduler.tiles() as tile:
        for product in config.passes:
            operands = [(product.a, tile.row, column, same_row)]
            operands += [(b, tile.column, row, same_column) for b in product.bs]
            planes = [tma.Plane.of(operand.array, maps, tile.batch) for operand, *_ in operands]
            with pipeline.empty_stages(product.steps, product.nbytes) as stage:
                for plane, (operand, *where) in zip(planes, operands, strict=True):
                    _load(operand, plane, stage, tile.k + stage.step * STAGE_DEPTH, *where)
                    stage = stage._replace(address=stage.address + operand.nbytes)
    pipeline.drain()


def _load(
    operand: StagedOperand,
    plane: tma.Plane,
    stage: Stage,
    k: Value,
    first: Value,
    share: Value,
    sharers: Value,
) -> None:
    """This block's `share` of the lines of an operand's tile, from row or column `first` on."""
    length, lines = operand.box
    blocks = sharers if operand.sharers > 1 else None
    guard = share < operand.shares if operand.shares < operand.sharers else None
    target = stage.address + share * (lines * length * ITEMSIZE)
    if operand.is_along_k:
        plane.load(target, k, first + share * lines, stage.full, blocks, guard)
        return
    for i in range(0, operand.size, length):
        plane.load(target + i * LINE_BYTES, first + i, k + share * lines, stage.full, blocks, guard)


def _consume(
    config: HopperConfig,
    pipeline: Pipeline,
    scheduler: Scheduler,
    warp: Value,
    begin_epilogue: Callable[[Tile, Value], TileEpilogue],
) -> None:
    tiling, consumer = config.tiling, warp >> 2
    takes_turns = tiling.is_pingpong
    top = ir.constant(0, I32) if takes_turns else consumer * (tiling.slabs * SLAB_ROWS)
    steps = ir.as_value(sum(product.steps for product in config.passes)).to(I32)
    if takes_turns:
        pipeline.skip(consumer * steps)
    with scheduler.tiles(consumer, 2) if takes_turns else scheduler.tiles() as tile:
        epilogue = begin_epilogue(tile, tile.row + top + (warp & 3) * WARP_ROWS)
        accumulators = [Accumulator(product, tiling.slabs) for product in config.passes]
        if takes_turns:
            pipeline.wait_for_turn(consumer, tile.round)
        for product, accumulator in zip(config.passes, accumulators, strict=True):
            with pipeline.filled_stages(product.steps) as stage:
                a, b = stage.address + top * LINE_BYTES, stage.address + product.a.nbytes
                accumulator.multiply_add(a, b)
                accumulator.wait(pending=1)
                pipeline.release_previous(exists=stage.step > 0)
            if takes_turns and accumulator is accumulators[-1]:
                pipeline.pass_turn(consumer)
            accumulator.wait(pending=0)
            pipeline.release_previous()
        if takes_turns:
            pipeline.skip(steps)
        epilogue.take(partial(_planes, config, accumulators))
    tma.wait_for_stores(but=0)


def _planes(config: HopperConfig, accumulators: Sequence[Accumulator], slab: int) -> list[Source]:
    sources = {
        plane: partial(accumulator.fragment, slab, term)
        for product, accumulator in zip(config.passes, accumulators, strict=True)
        for term, plane in enumerate(product.planes)
    }
    return [sources[plane] for plane in sorted(sources)]
