"""Blackwell's barriers: the tensor cores release stages, and fill two buffers of accumulators."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.blackwell import tcgen05
from gemmsmith.cuda.codegen.blackwell.memory import BUFFERS
from gemmsmith.cuda.codegen.hopper.barriers import Barrier
from gemmsmith.cuda.codegen.hopper.pipeline import Pipeline
from gemmsmith.ir import Int, Value


class TensorMemoryPipeline(Pipeline):
    """The even block of a pair multiplies for both. So it is told when the odd one has a stage.

    Ranks and the cluster's size come from the device, which may have split the cluster.
    """

    @property
    def mailbox(self) -> Value:
        return self._accumulators[2 * BUFFERS].address

    def release_previous(self) -> None:
        """Once the products that were started have read it."""
        everyone = (1 << warps.cluster_size()) - 1 if self._tiling.cluster_size > 1 else None
        tcgen05.commit(self._tiling.blocks, self._empty[self._previous.value], everyone)

    @contextmanager
    def drained_buffer(self, round: Value) -> Iterator[Value]:
        """The number of the buffer for this round's tile. The body must start its products."""
        number, phase = round & 1, round >> 1 & 1
        self._drained(number).wait(phase ^ 1, self._remote_order)
        tcgen05.fence("after")
        yield number
        pair = 3 << warps.cluster_rank() if self._tiling.is_paired else None
        tcgen05.commit(self._tiling.blocks, self._ready(number), pair)

    @contextmanager
    def ready_buffer(self, round: Value) -> Iterator[Value]:
        """The number of the buffer with this round's tile. The body must load it, and wait."""
        number, phase = round & 1, round >> 1 & 1
        self._ready(number).wait(phase)
        tcgen05.fence("after")
        warps.sync_warp()
        yield number
        tcgen05.fence("before")
        warps.sync_warp()
        self._tell_issuer(self._drained(number), ".relaxed.cluster")

    def _initialise_accumulators(self, takes_turns: bool) -> None:
        for number in range(BUFFERS):
            self._ready(number).initialise(1)
            self._drained(number).initialise(self._plan.warps * self._tiling.blocks)

    @property
    def _releasers(self) -> Int:
        return warps.cluster_size() >> self._tiling.is_paired

    @property
    def _remote_order(self) -> str:
        return ".acquire.cluster" * self._tiling.is_paired

    def _mark_prepared(self, barrier: Barrier) -> None:
        self._tell_issuer(barrier, ".release.cluster")

    def _tell_issuer(self, barrier: Barrier, order: str) -> None:
        if self._tiling.is_paired:
            barrier.arrive_in(warps.cluster_rank() & -2, warps.lane_number() == 0, order)
        else:
            barrier.arrive(warps.lane_number() == 0)

    def _ready(self, number: Int) -> Barrier:
        return self._accumulators[number]

    def _drained(self, number: Int) -> Barrier:
        return self._accumulators[BUFFERS + number]
