"""The ring of stages between the producer and the consumers, with its barriers and phases."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.hopper import tma
from gemmsmith.cuda.codegen.hopper.barriers import Barrier
from gemmsmith.cuda.codegen.hopper.config import SharedStorage, Tiling
from gemmsmith.cuda.codegen.hopper.rings import WARPS, Ring, Turns
from gemmsmith.ir import I32, U32, Int, Value, gpu


class Pipeline(Ring):
    """A stage is full once its bytes have landed, and empty once every consumer in the cluster
    has finished with it, since a producer may write into all of their blocks.

    Each thread keeps its own place in the ring.
    """

    def __init__(self, shared: Value, plan: SharedStorage, tiling: Tiling) -> None:
        barriers = Barrier(shared + plan.barriers_at)
        super().__init__(shared, plan.stage_bytes, plan.stages, barriers)
        self._plan, self._tiling = plan, tiling
        self._accumulators = barriers[2 * plan.stages]
        self._prepared = self._accumulators[plan.accumulator_barriers]
        self.turns = Turns(self._accumulators)

    def initialise(self, takes_turns: bool) -> None:
        """Initialise the block's barriers, and then wait for the whole cluster.

        The producer's first warp takes the pipeline's, and each of the consumers' takes its own.
        """
        plan, tiling, warp = self._plan, self._tiling, warps.warp_number()
        with ir.when(warp == 0), ir.when(warps.is_elected()):
            for number in range(plan.stages):
                self._full[number].initialise(1 + plan.gatherers * warps.WARP)
                self._empty[number].initialise(self._releasers)
                if plan.preparers:
                    self._prepared[number].initialise(plan.preparers)
            self._initialise_accumulators(takes_turns)
        if plan.warp_barriers:
            own = self._full[plan.pipeline_barriers + (warp - WARPS) * plan.warp_barriers]
            with ir.when(warp >= WARPS), ir.when(warps.is_elected()):
                for number in range(plan.warp_barriers):
                    own[number].initialise(1)
        if tiling.cluster_size > 1:
            gpu.instruction("fence.mbarrier_init.release.cluster")
        warps.barrier()
        if tiling.cluster_size > 1:
            gpu.instruction("barrier.cluster.arrive.relaxed")
            gpu.instruction("barrier.cluster.wait")

    def drain(self) -> None:
        """A block must outlive the last releases that the others of its cluster send it."""
        if self._tiling.cluster_size > 1:
            with ir.loop(self._plan.stages):
                self._empty[self._index.value].wait(self._phase.value ^ 1)
                self._advance()

    @contextmanager
    def stage_to_prepare(self) -> Iterator[Value]:
        """The address of the next stage, once it is full. The body may add to it."""
        self._stage.full.wait(self._phase.value)
        yield self._stage.address
        tma.fence()
        warps.sync_warp()
        self._mark_prepared(self._prepared[self._index.value])
        self._advance()

    @property
    def place(self) -> Value:
        """The number of the stage that this thread is at."""
        return self._index.value

    def release_previous(self) -> None:
        """Lane r tells block r of the cluster."""
        if (size := self._tiling.cluster_size) == 1:
            super().release_previous()
            return
        empty, lane = self._empty[self._previous.value], warps.lane_number()
        empty.arrive_in(ir.lesser(lane, size - 1), lane < size)

    def skip(self, steps: Value) -> None:
        """Skip the stages that the other consumer takes."""
        place = (self._index.value + steps.to(I32)).view(U32)
        self._index.value = (place % self._plan.stages).view(I32)
        self._phase.value ^= (place // self._plan.stages).view(I32) & 1

    def _initialise_accumulators(self, takes_turns: bool) -> None:
        if takes_turns:
            self.turns.initialise()

    def _wait_until_full(self) -> None:
        super()._wait_until_full()
        if self._plan.gatherers:  # `cp.async` writes as threads do, and `wgmma` reads as TMA does
            tma.fence()
        if self._plan.preparers:
            self._prepared[self._index.value].wait(self._phase.value, self._remote_order)

    @property
    def _releasers(self) -> Int:
        return WARPS * self._tiling.sharing * self._tiling.cluster_size

    @property
    def _remote_order(self) -> str:
        """For a wait on what another block may have prepared."""
        return ""

    def _mark_prepared(self, barrier: Barrier) -> None:
        barrier.arrive(warps.lane_number() == 0)
