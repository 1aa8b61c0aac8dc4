"""The main loop of Hopper and Blackwell. A block's first warpgroup is the producer, which loads.

It runs ahead through the ring of stages, on into the next tile while the other warpgroups, the
consumers, are in their epilogue. Who multiplies in between is a matter for the `Cores`.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.hopper import tma
from gemmsmith.cuda.codegen.hopper.config import HopperConfig
from gemmsmith.cuda.codegen.hopper.cores import Cores
from gemmsmith.cuda.codegen.hopper.epilogue import TileEpilogue, WarpMemory, run_states
from gemmsmith.cuda.codegen.hopper.loads import TileLoad
from gemmsmith.cuda.codegen.hopper.pipeline import Pipeline
from gemmsmith.cuda.codegen.hopper.scheduler import Scheduler
from gemmsmith.ir import I32, Value, gpu

_ONLY_THE_FIRST = 1 << 20


def main_loop(
    kind: type[Cores],
    config: HopperConfig,
    maps: Sequence[Value],
    words: Sequence[Value],
    only: Value | None,
) -> None:
    """A block of a list takes `only` one tile. Its maps are in global memory."""
    shared, warp = gpu.shared_memory(), warps.warp_number()
    scheduler = Scheduler(config, words, only)
    with ir.when(warp == 3), ir.when(warps.is_elected()):
        for map in maps:
            (tma.prefetch_map if only is None else tma.acquire_map)(map)
    if config.prefetches_weights:
        with ir.when(warp == 2), ir.when(warps.is_elected()):
            _prefetch_weights(config, maps, scheduler)
    cores = kind(config, words, shared, scheduler)
    warps.follow_previous_kernel()
    # With one consumer all have plenty. In a list, the producer needs registers for its words.
    registers = config.tiling.consumers > 1 and only is None and config.registers
    # In this order ptxas puts the producer first, so the first load waits for no distant code.
    with ir.branch(warp >= 4) as (consumer, producer):
        with consumer:
            if registers:
                gpu.instruction("setmaxnreg.inc.sync.aligned.u32", str(registers[1]))
            memory = WarpMemory(config, shared, warp - 4, scheduler.place[1])
            _consume(config, maps, words, cores, scheduler, memory, warp - 4)
        with producer:
            if registers:
                gpu.instruction("setmaxnreg.dec.sync.aligned.u32", str(registers[0]))
            with ir.when(warp == 0), ir.when(warps.is_elected()):
                _produce(config, maps, cores.pipeline, scheduler)
            cores.assist(warp)
    cores.close()


def _prefetch_weights(config: HopperConfig, maps: Sequence[Value], scheduler: Scheduler) -> None:
    """L2 is coherent, so this need not wait for any writer.

    It takes half as many stages as the ring holds. More would hold up the kernel before.
    """
    product = config.passes[-1]
    with scheduler.tiles(every=_ONLY_THE_FIRST) as tile:
        operands = [product.a] if config.is_transposed else product.bs
        first = tile.row if config.is_transposed else tile.column
        loads = [TileLoad(operand, maps, tile, first) for operand in operands]
        with ir.loop(ir.lesser(tile.steps(product), config.shared.stages // 2)) as step:
            for load in loads:
                load.prefetch(step)


def _produce(
    config: HopperConfig, maps: Sequence[Value], pipeline: Pipeline, scheduler: Scheduler
) -> None:
    if config.may_split_cluster:
        with ir.branch(warps.cluster_size() == config.tiling.cluster_size) as (whole, split):
            with whole:
                _load_tiles(config, maps, pipeline, scheduler, multicasts=True)
            with split:
                _load_tiles(config, maps, pipeline, scheduler, multicasts=False)
    else:
        _load_tiles(config, maps, pipeline, scheduler, multicasts=True)
    warps.let_next_kernel_start(ir.as_value(config.overlaps_next) != 0)
    pipeline.drain()


def _load_tiles(
    config: HopperConfig,
    maps: Sequence[Value],
    pipeline: Pipeline,
    scheduler: Scheduler,
    multicasts: bool,
) -> None:
    """Blocks in one row of the cluster share A. Those in one column share B, or else halve it."""
    (down, across), (row, column) = config.tiling.cluster, scheduler.place
    same_row = sum(1 << i * down for i in range(across)) << row
    same_column = ((1 << down) - 1) << column * down
    of_a, of_b = ((column, same_row), (row, same_column)) if multicasts else ((), ())
    with scheduler.every_tile() as tile:
        for product in config.passes:
            left = tile.column
            if config.tiling.is_paired:
                left, of_b = left + row * product.bs[0].size, ()
            operands = (product.a, tile.row, of_a), *((b, left, of_b) for b in product.bs)
            loads = {
                offset: TileLoad(operand, maps, tile, first, *shared)
                for (operand, first, shared), offset in zip(operands, product.offsets, strict=False)
                if not operand.gathered
            }
            nbytes = reduce(operator.add, [load.nbytes for load in loads.values()] or [0])
            with ir.loop(tile.steps(product)) as step, pipeline.empty_stage(nbytes) as stage:
                for offset, load in loads.items():
                    load.start(stage.address + offset, step, stage.full)


def _consume(
    config: HopperConfig,
    maps: Sequence[Value],
    words: Sequence[Value],
    cores: Cores,
    scheduler: Scheduler,
    memory: WarpMemory,
    warp: Value,
) -> None:
    round = ir.Variable(ir.constant(0, I32))
    with (
        cores.tiles(warp) as (first, top),
        run_states(config, words, first, top) as states,
        scheduler.run_from(first, round) as tile,
    ):
        epilogue = TileEpilogue(config, maps, words, memory, cores.own_part(tile), top, states)
        epilogue.take(cores.product(tile, top, epilogue.errands))
    tma.wait_for_stores(but=0)
