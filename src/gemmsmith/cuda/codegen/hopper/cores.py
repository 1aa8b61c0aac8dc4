"""The seam between the main loop and a generation of tensor cores, and Hopper's side of it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from gemmsmith import ir
from gemmsmith.cuda.codegen.hopper import gathers, pieces
from gemmsmith.cuda.codegen.hopper.accumulators import Accumulator, Errands, accumulator_for
from gemmsmith.cuda.codegen.hopper.config import SLAB_ROWS, WARP_ROWS, HopperConfig
from gemmsmith.cuda.codegen.hopper.pipeline import Pipeline
from gemmsmith.cuda.codegen.hopper.scales import TileScales
from gemmsmith.cuda.codegen.hopper.scheduler import Scheduler, Tile
from gemmsmith.cuda.codegen.sinks import Source
from gemmsmith.ir import I32, Value
from gemmsmith.kernel.epilogue import constant

Planes = Callable[[int], Sequence[Source]]
"""Gives the accumulators of a slab, term by term."""


class Cores(ABC):
    """Whatever takes stages from the `pipeline` and leaves their product in consumers' registers.

    Making one initialises that pipeline, so every thread of the cluster must do so.
    """

    pipeline: Pipeline

    def __init__(
        self, config: HopperConfig, words: Sequence[Value], shared: Value, scheduler: Scheduler
    ) -> None:
        self._config, self._words, self._scheduler = config, words, scheduler

    @abstractmethod
    def assist(self, warp: Value) -> None:
        """The work of the producer's warpgroup, apart from loading. That is warp 0's."""

    @abstractmethod
    def tiles(self, warp: Value) -> AbstractContextManager[tuple[Tile, Value]]:
        """Run the body for each tile, or run of tiles, of a consumer warp, with its first row."""

    def own_part(self, tile: Tile) -> Tile:
        """The tile from that warp's first column on."""
        return tile

    @abstractmethod
    def product(self, tile: Tile, first_row: Value, errands: Errands) -> Planes:
        """It may run the `errands` on the way."""

    def close(self) -> None:
        """Every thread ends here."""
        return


class WgmmaCores(Cores):
    """Consumers issue the products themselves.

    Staggered ones stay two stages apart, so that one's epilogue meets the other's products.
    """

    def __init__(
        self, config: HopperConfig, words: Sequence[Value], shared: Value, scheduler: Scheduler
    ) -> None:
        super().__init__(config, words, shared, scheduler)
        self.pipeline = Pipeline(shared, config.shared, config.tiling)
        self.pipeline.initialise(config.tiling.is_pingpong or config.is_staggered)

    def assist(self, warp: Value) -> None:
        if self._config.shared.gatherers:
            with ir.when(warp > 0):
                gathers.gather_tiles(self._config, self._words, self.pipeline, self._scheduler)
        if self._config.shared.preparers:
            with ir.when(warp > 0), self._scheduler.every_tile() as tile:
                for product in self._config.passes:
                    with ir.loop(tile.steps(product)), self.pipeline.stage_to_prepare() as stage:
                        pieces.split_b(product, stage)

    @contextmanager
    def tiles(self, warp: Value) -> Iterator[tuple[Tile, Value]]:
        tiling, consumer, scheduler = self._config.tiling, warp >> 2, self._scheduler
        takes_turns, self._consumer = tiling.is_pingpong, consumer
        self._top = ir.constant(0, I32) if takes_turns else consumer * (tiling.slabs * SLAB_ROWS)
        self._steps = ir.as_value(sum(product.steps for product in self._config.passes)).to(I32)
        if takes_turns:
            self.pipeline.skip(consumer * self._steps)
        with scheduler.tiles(consumer, 2) if takes_turns else scheduler.tiles() as first:
            yield first, first.row + self._top + (warp & 3) * WARP_ROWS

    def product(self, tile: Tile, first_row: Value, errands: Errands) -> Planes:
        config, pipeline, tiling = self._config, self.pipeline, self._config.tiling
        pass_turn = partial(pipeline.turns.pass_on, self._consumer)
        scales = (
            partial(TileScales, config, x, self._words, tile, first_row) for x in config.passes
        )
        accumulators = [
            accumulator_for(product, tiling.slabs, self._top, own)
            for product, own in zip(config.passes, scales, strict=True)
        ]
        for accumulator, turn in zip(accumulators, config.problem.turns, strict=False):
            accumulator.turn = turn
        for accumulator in accumulators[1:] if config.problem.sums_terms else ():
            accumulator.continue_from(accumulators[0])
        if tiling.is_pingpong or config.is_staggered:
            pipeline.turns.wait(self._consumer, tile.round)
        accumulators[-1].errands = errands
        if config.is_staggered:
            accumulators[0].under_way = pass_turn
        for product, accumulator in zip(config.passes, accumulators, strict=True):
            is_last = tiling.is_pingpong and accumulator is accumulators[-1]
            issued = pass_turn if is_last else lambda: None
            accumulator.run(pipeline, partial(tile.steps, product), issued)
            if config.problem.first_scale is not None and accumulator is accumulators[0]:
                accumulator.scale(constant(config.problem.first_scale, config.problem.dtype))
        if tiling.is_pingpong:
            pipeline.skip(self._steps)
        return partial(_planes, config, accumulators)


def _planes(config: HopperConfig, accumulators: Sequence[Accumulator], slab: int) -> list[Source]:
    sources = {
        plane: partial(accumulator.fragment, slab, term)
        for product, accumulator in zip(config.passes, accumulators, strict=True)
        for term, plane in enumerate(product.planes)
    }
    return [sources[plane] for plane in ([0] if config.problem.sums_terms else sorted(sources))]
