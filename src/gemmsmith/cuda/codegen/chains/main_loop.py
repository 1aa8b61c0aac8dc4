"""A block's first warpgroup is the producer. Each of the others takes 64 rows along the keys.

The first products' accumulators go through the middle, are rounded where they are, and are then
the As of the second products.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.chains.cells import Arrays, Cell, told_cells
from gemmsmith.cuda.codegen.chains.config import ChainConfig
from gemmsmith.cuda.codegen.chains.epilogues import Epilogues
from gemmsmith.cuda.codegen.chains.loads import produce
from gemmsmith.cuda.codegen.chains.matrices import WarpMatrix
from gemmsmith.cuda.codegen.chains.middle import Middle
from gemmsmith.cuda.codegen.chains.products import FirstProducts, SecondProducts
from gemmsmith.cuda.codegen.chains.rings import Rings
from gemmsmith.cuda.codegen.chains.totals import Softmax, Totals
from gemmsmith.cuda.codegen.hopper import tma
from gemmsmith.cuda.codegen.hopper.config import WARP_ROWS
from gemmsmith.cuda.codegen.hopper.rings import WARPS
from gemmsmith.ir import I32, Value, Variable, gpu
from gemmsmith.kernel.chains import UNCHANGED


def chain_loop(config: ChainConfig, maps: Sequence[Value], words: Sequence[Value]) -> None:
    shared, warp = gpu.shared_memory(), warps.warp_number()
    with ir.when(warp == 3), ir.when(warps.is_elected()):
        for map in maps:
            tma.prefetch_map(map)
    rings = Rings(config, shared)
    rings.initialise()
    warps.follow_previous_kernel()
    registers = config.tiling.consumers > 1 and config.registers
    with ir.branch(warp >= WARPS) as (consumer, producer):
        with consumer:
            if registers:
                gpu.instruction("setmaxnreg.inc.sync.aligned.u32", str(registers[1]))
            _Consumer(config, shared, rings, warp - WARPS).run(maps, words)
        with producer:
            if registers:
                gpu.instruction("setmaxnreg.dec.sync.aligned.u32", str(registers[0]))
            with ir.when(warp == 0), ir.when(warps.is_elected()):
                produce(config, maps, words, rings)


class _Consumer:
    """`warp` counts from the first consumer's first."""

    def __init__(self, config: ChainConfig, shared: Value, rings: Rings, warp: Value) -> None:
        self._config, self._rings, self._warp, self._number = config, rings, warp, warp >> 2
        self._firsts = FirstProducts(config, rings, self._number)
        self._seconds = SecondProducts(config, rings, self._number)
        self._turns_taken = Variable(ir.constant(0, I32))
        plan = config.shared
        self._subtiles = shared + plan.subtiles_at + warp * (plan.subtiles * plan.subtile_bytes)
        own = shared + plan.matrices_at + warp * plan.matrix_bytes, rings.warp_barriers[warp]
        self._matrix = WarpMatrix(config.matrix, *own) if config.matrix else None

    def run(self, maps: Sequence[Value], words: Sequence[Value]) -> None:
        config = self._config
        with told_cells(self._rings.cells) as cell:
            arrays = Arrays(config, maps, words, cell.matrix)
            top = cell.row + self._warp * WARP_ROWS
            totals = (Softmax if config.problem.is_online else Totals)(config.problem)
            self._seconds.clear()
            with ir.when(cell.first < cell.stop):
                middle = Middle(config, arrays, cell, top, self._matrix)
                self._firsts.await_rows()
                go_along = self._overlapped if config.tiling.overlaps else self._in_order
                go_along(cell, middle, totals)
            with ir.when(cell.stop != UNCHANGED) if config.problem.is_repeated else nullcontext():
                statistics = totals.finish(self._seconds.sums[0])
                Epilogues(config, arrays, top, self._subtiles, statistics).take(self._seconds.sums)
            warps.sync_warp()  # or ptxas may take the whole loop for divergent
        tma.wait_for_stores(but=0)

    def _overlapped(self, cell: Cell, middle: Middle, totals: Totals) -> None:
        """A step's middle runs while the tensor cores have the second products of the step before.

        Two consumers also take turns, so that one's middle meets all of the other's products.
        """
        firsts, seconds, step = self._firsts, self._seconds, self._config.tiling.keys
        middle.prefetch(cell.first)
        firsts.start(cell.first)
        firsts.finish(is_last=cell.first + step >= cell.stop)
        middle.run(cell.first, firsts.slabs)
        totals.absorb(middle.tiles[0])
        seconds.take(middle.tiles)
        with ir.loop(cell.first + step, cell.stop, step=step) as key:
            middle.prefetch(key)
            with self._turn():
                firsts.start(key)
                seconds.start()
            firsts.finish(is_last=key + step >= cell.stop, pending=1)
            middle.run(key, firsts.slabs)
            totals.absorb(middle.tiles[0])
            seconds.finish(after=middle.tiles)
            totals.rescale(seconds.sums[0])
            seconds.take(middle.tiles)
        seconds.start()
        seconds.finish()

    def _in_order(self, cell: Cell, middle: Middle, totals: Totals) -> None:
        """With registers for one step only. Turns keep two consumers' middles apart."""
        firsts, seconds, step = self._firsts, self._seconds, self._config.tiling.keys
        with ir.loop(cell.first, cell.stop, step=step) as key:
            middle.prefetch(key)
            with self._turn():
                firsts.start(key)
            firsts.finish(is_last=key + step >= cell.stop)
            middle.run(key, firsts.slabs)
            totals.absorb(middle.tiles[0])
            totals.rescale(seconds.sums[0])
            seconds.take(middle.tiles)
            seconds.start()
            seconds.finish()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Four consumers fill each other's gaps by themselves."""
        if self._config.tiling.consumers != 2:
            yield
            return
        self._rings.turns.wait(self._number, self._turns_taken.value)
        yield
        self._rings.turns.pass_on(self._number)
        self._turns_taken.value += 1
