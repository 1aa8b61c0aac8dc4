"""One thread multiplies a tile into tensor memory, while the consumers drain the tile before."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.blackwell import atoms, tcgen05
from gemmsmith.cuda.codegen.blackwell.memory import BUFFERS, LANE, WORD_COLUMNS, scale_columns
from gemmsmith.cuda.codegen.blackwell.pipeline import TensorMemoryPipeline
from gemmsmith.cuda.codegen.blackwell.scales import ScaleGather
from gemmsmith.cuda.codegen.hopper import wgmma
from gemmsmith.cuda.codegen.hopper.accumulators import Errands
from gemmsmith.cuda.codegen.hopper.atoms import STEP_BYTES
from gemmsmith.cuda.codegen.hopper.config import SCALE_WORD_BYTES, HopperConfig, Pass
from gemmsmith.cuda.codegen.hopper.cores import Cores, Planes
from gemmsmith.cuda.codegen.hopper.scheduler import Scheduler, Tile
from gemmsmith.cuda.codegen.sinks import Source
from gemmsmith.cuda.codegen.warps import WARP
from gemmsmith.ir import F32, I32, AlignedPointer, Value, Variable, gpu

_ISSUER = 1
"""The warp that owns tensor memory and starts the products. The next two prepare stages."""


class Tcgen05Cores(Cores):
    pipeline: TensorMemoryPipeline

    def __init__(
        self, config: HopperConfig, words: Sequence[Value], shared: Value, scheduler: Scheduler
    ) -> None:
        super().__init__(config, words, shared, scheduler)
        self._tiling, self._group = config.tiling, config.tiling.blocks
        self._width = config.tiling.columns * config.problem.accumulators
        self.pipeline = TensorMemoryPipeline(shared, config.shared, config.tiling)
        self.pipeline.initialise(takes_turns=False)
        with ir.when(warps.warp_number() == _ISSUER):
            tcgen05.allocate(self._group, self.pipeline.mailbox)
        self._meet()

    def close(self) -> None:
        self._meet(self._tiling.is_paired)
        with ir.when(warps.warp_number() == _ISSUER):
            tcgen05.free(self._group, self._memory)

    def assist(self, warp: Value) -> None:
        is_even = (warps.cluster_rank() & (self._group - 1)) == 0
        with ir.when((warp == _ISSUER) & is_even), ir.when(warps.is_elected()):
            self._issue()
        for side in range(self._config.shared.preparers // self._group):
            with ir.when(warp == _ISSUER + 1 + side):
                self._prepare(side)

    @contextmanager
    def tiles(self, warp: Value) -> Iterator[tuple[Tile, Value]]:
        """A warp can only read the 32 lanes of its place in a warpgroup, so two share those.

        They take half the rows each, or else half the columns.
        """
        own, half = self._config.warp_tile, warp >> 2
        self._top = (warp & 3) * WARP + half * (WARP - own.rows)
        self._left = half * (self._tiling.columns - own.columns)
        with self._scheduler.tiles() as first:
            yield first, first.row + self._top

    def own_part(self, tile: Tile) -> Tile:
        return tile._replace(column=tile.column + self._left)

    def product(self, tile: Tile, first_row: Value, errands: Errands) -> Planes:
        """The buffer is free again before the epilogue starts."""
        own, loaded = self._config.warp_tile, dict[int, list[Variable]]()
        with self.pipeline.ready_buffer(tile.round) as buffer:
            start = self._memory + self._top * LANE + buffer * self._width
            for product in self._config.passes:
                type, size = I32 if product.atom.is_integer else F32, product.bs[0].size
                for term, plane in enumerate(product.planes):
                    loaded[plane] = []
                    for first in range(0, own.columns, size):
                        column = self._column(product, term, self._left + first)
                        count = min(size, own.columns)
                        loaded[plane] += tcgen05.load(own, start + column, count, type)
                start += product.columns * self._group
            tcgen05.wait_for_loads(list(loaded.values()))
        sources: list[Source] = [partial(self._fragment, loaded[x]) for x in sorted(loaded)]
        return lambda _: sources

    def _column(self, product: Pass, term: int, column: Value) -> Value:
        """Where a column of the tile is. In a pair, all that one block has staged comes first."""
        size = product.bs[0].size
        return term * size + column + (column >= size).to(I32) * (product.columns - size)

    def _fragment(self, registers: list[Variable], i: int, j: int) -> Value:
        own = self._config.warp_tile
        first = (j * len(own.row_offsets) + i) * own.lanes
        return ir.join([x.value for x in registers[first : first + own.lanes]])

    def _issue(self) -> None:
        pipeline, memory = self.pipeline, self._memory
        with self._scheduler.every_tile() as tile, pipeline.drained_buffer(tile.round) as buffer:
            to = memory + buffer * self._width
            for product in self._config.passes:
                with ir.loop(tile.steps(product)) as step:
                    with pipeline.filled_stage() as stage:
                        tcgen05.fence("after")
                        self._multiply(product, stage, to, memory, adds=step > 0)
                    pipeline.release_previous()
                to += product.columns * self._group

    def _multiply(self, product: Pass, stage: Value, to: Value, memory: Value, adds: Value) -> None:
        atom, left, right = product.atom, product.a, product.bs[0]
        a, b = tcgen05.descriptor(left, stage), tcgen05.descriptor(right, stage + left.nbytes)
        scales = self._copy_scales(product, stage, memory) if atom.scales else []
        for number, k in enumerate(range(0, left.depth, STEP_BYTES // left.itemsize)):
            word, byte = divmod(atom.block and number * atom.step // atom.block, 4)
            tcgen05.multiply(
                atoms.opcode(atom, self._tiling),
                *(to, wgmma.advanced(a, left, k), wgmma.advanced(b, right, k)),
                how=atoms.instruction_descriptor(product, self._tiling, byte),
                scales=[first + word * WORD_COLUMNS for first in scales],
                adds=adds | (number > 0),
            )

    def _copy_scales(self, product: Pass, stage: Value, memory: Value) -> list[Value]:
        """From the stage to tensor memory. Returns where A's start there, and B's."""
        words = product.atom.scale_words
        first = memory + BUFFERS * self._width + self.pipeline.place * scale_columns(product)
        for number in range(2 * words):
            source = stage + product.offsets[-1] + number * SCALE_WORD_BYTES
            tcgen05.copy_scales(self._group, first + number * WORD_COLUMNS, source)
        return [first, first + words * WORD_COLUMNS]

    def _prepare(self, side: int) -> None:
        """With no scales to add, this only tells the issuer that a stage is full."""
        with self._scheduler.every_tile() as tile:
            for product in self._config.passes:
                scaled = product.atom.scales
                gather = scaled and ScaleGather(self._config, product, self._words, tile, side)
                with ir.loop(tile.steps(product)) as step:
                    loaded = gather.load(step) if gather else []
                    with self.pipeline.stage_to_prepare() as stage:
                        if gather:
                            gather.store(stage, loaded)

    @property
    def _memory(self) -> Value:
        return AlignedPointer(gpu.in_shared(self.pipeline.mailbox).address).load(I32)

    def _meet(self, as_cluster: bool = False) -> None:
        tcgen05.fence("before")
        warps.sync_warp()
        if as_cluster:
            gpu.instruction("barrier.cluster.arrive")
            gpu.instruction("barrier.cluster.wait")
        else:
            warps.barrier()
        tcgen05.fence("after")
