"""A block's first warpgroup is the producer, which only loads. The others multiply and finish.

The producer runs ahead through the ring of stages, on into the next tile while the consumers are
in their epilogue.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial, reduce

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.hopper import pieces, tma
from gemmsmith.cuda.codegen.hopper.accumulators import Accumulator, accumulator_for
from gemmsmith.cuda.codegen.hopper.config import (
    SLAB_ROWS,
    WARP_ROWS,
    HopperConfig,
)
from gemmsmith.cuda.codegen.hopper.epilogue import TileEpilogue, WarpMemory, run_states
from gemmsmith.cuda.codegen.hopper.loads import TileLoad
from gemmsmith.cuda.codegen.hopper.pipeline import Pipeline
from gemmsmith.cuda.codegen.hopper.scales import TileScales
from gemmsmith.cuda.codegen.hopper.scheduler import Scheduler, Tile
from gemmsmith.cuda.codegen.sinks import Source
from gemmsmith.cuda.codegen.states import RowStates
from gemmsmith.ir import I32, Value, gpu


def main_loop(
    config: HopperConfig, maps: Sequence[Value], words: Sequence[Value], only: Value | None
) -> None:
    """A block of a list takes `only` one tile. Its maps are in global memory."""
    shared, warp, scheduler = (
        gpu.shared_memory(),
        warps.warp_number(),
        Scheduler(config, words, only),
    )
    with ir.when(warp == 3), ir.when(warps.is_elected()):
        for map in maps:
            (tma.prefetch_map if only is None else tma.acquire_map)(map)
    pipeline = Pipeline(shared, config.shared, config.tiling)
    pipeline.initialise(config.tiling.is_pingpong or config.is_staggered)
    warps.follow_previous_kernel()
    # With one consumer all have plenty. In a list, the producer needs registers for its words.
    registers = config.tiling.consumers > 1 and only is None and config.registers
    # In this order ptxas puts the producer first, so the first load waits for no distant code.
    with ir.branch(warp >= 4) as (consumer, producer):
        with consumer:
            if registers:
                gpu.instruction("setmaxnreg.inc.sync.aligned.u32", str(registers[1]))
            memory = WarpMemory(config, shared, warp - 4, scheduler.place[1])
            epilogue = partial(TileEpilogue, config, maps, words, memory)
            _consume(config, words, pipeline, scheduler, warp - 4, epilogue)
        with producer:
            if registers:
                gpu.instruction("setmaxnreg.dec.sync.aligned.u32", str(registers[0]))
            with ir.when(warp == 0), ir.when(warps.is_elected()):
                _produce(config, maps, pipeline, scheduler)
            if config.shared.splits:
                with ir.when(warp > 0):
                    _split(config, pipeline, scheduler)


def _produce(
    config: HopperConfig, maps: Sequence[Value], pipeline: Pipeline, scheduler: Scheduler
) -> None:
    """Blocks in one row of the cluster share A, and those in one column share B."""
    (down, across), (row, column) = config.tiling.cluster, scheduler.place
    same_row = sum(1 << i * down for i in range(across)) << row
    same_column = ((1 << down) - 1) << column * down
    round = ir.Variable(ir.constant(0, I32))
    with scheduler.tiles() as first, scheduler.run_from(first, round) as tile:
        for product in config.passes:
            loads = [TileLoad(product.a, maps, tile, tile.row, column, same_row)]
            loads += [TileLoad(b, maps, tile, tile.column, row, same_column) for b in product.bs]
            nbytes = reduce(operator.add, (load.nbytes for load in loads))
            with ir.loop(tile.steps(product)) as step, pipeline.empty_stage(nbytes) as stage:
                for load, offset in zip(loads, product.offsets, strict=False):
                    load.start(stage.address + offset, step, stage.full)
    warps.let_next_kernel_start(ir.as_value(config.overlaps_next) != 0)
    pipeline.drain()


def _split(config: HopperConfig, pipeline: Pipeline, scheduler: Scheduler) -> None:
    round = ir.Variable(ir.constant(0, I32))
    with scheduler.tiles() as first, scheduler.run_from(first, round) as tile:
        for product in config.passes:
            with ir.loop(tile.steps(product)), pipeline.stage_to_split() as stage:
                pieces.split_b(product, stage)


def _consume(
    config: HopperConfig,
    words: Sequence[Value],
    pipeline: Pipeline,
    scheduler: Scheduler,
    warp: Value,
    begin_epilogue: Callable[[Tile, Value, Sequence[RowStates]], TileEpilogue],
) -> None:
    """Staggered consumers stay two stages apart, so one's epilogue meets the other's products."""
    tiling, consumer = config.tiling, warp >> 2
    takes_turns = tiling.is_pingpong
    top = ir.constant(0, I32) if takes_turns else consumer * (tiling.slabs * SLAB_ROWS)
    steps = ir.as_value(sum(product.steps for product in config.passes)).to(I32)
    if takes_turns:
        pipeline.skip(consumer * steps)
    round = ir.Variable(ir.constant(0, I32))
    with (
        scheduler.tiles(consumer, 2) if takes_turns else scheduler.tiles() as first,
        ExitStack() as run,
    ):
        first_row = first.row + top + (warp & 3) * WARP_ROWS
        states = run.enter_context(run_states(config, words, first, first_row))
        tile = run.enter_context(scheduler.run_from(first, round))
        epilogue = begin_epilogue(tile, first_row, states)
        accumulators = [
            accumulator_for(
                x, tiling.slabs, top, partial(TileScales, config, x, words, tile, first_row)
            )
            for x in config.passes
        ]
        if takes_turns or config.is_staggered:
            pipeline.wait_for_turn(consumer, tile.round)
        if config.is_staggered:
            accumulators[0].under_way = partial(pipeline.pass_turn, consumer)
        for product, accumulator in zip(config.passes, accumulators, strict=True):
            is_last = takes_turns and accumulator is accumulators[-1]
            issued = partial(pipeline.pass_turn, consumer) if is_last else lambda: None
            accumulator.run(pipeline, partial(tile.steps, product), issued)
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
