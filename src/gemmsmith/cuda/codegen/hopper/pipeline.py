"""The ring of stages between the producer and the consumers, with its barriers and phases."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.hopper import tma
from gemmsmith.cuda.codegen.hopper.barriers import Barrier
from gemmsmith.cuda.codegen.hopper.config import SharedStorage, Tiling
from gemmsmith.ir import I32, U32, Int, Value, Variable, gpu

_WARPS = 4
"""In a warpgroup. One lane of each arrives at a barrier for its warp."""


class Stage(NamedTuple):
    address: Value
    full: Barrier


class Pipeline:
    """A stage is full once its bytes have landed, and empty once every consumer in the cluster
    has finished with it, since a producer may write into all of their blocks.

    Each thread keeps its own place in the ring.
    """

    _prepared_order = ""

    def __init__(self, shared: Value, plan: SharedStorage, tiling: Tiling) -> None:
        self._shared, self._plan, self._tiling = shared, plan, tiling
        self._full = Barrier(shared + plan.barriers_at)
        self._empty, self._turns = self._full[plan.stages], self._full[2 * plan.stages]
        self._prepared = self._turns[plan.accumulator_barriers]
        self._index, self._phase, self._previous = (Variable(ir.constant(0, I32)) for _ in range(3))

    def initialise(self, takes_turns: bool) -> None:
        """Initialise the block's barriers, and then wait for the whole cluster.

        The producer's first warp takes the pipeline's, and each of the consumers' takes its own.
        """
        plan, tiling, warp = self._plan, self._tiling, warps.warp_number()
        with ir.when(warp == 0), ir.when(warps.is_elected()):
            for number in range(plan.stages):
                self._full[number].initialise(1)
                self._empty[number].initialise(self._releasers)
                if plan.preparers:
                    self._prepared[number].initialise(plan.preparers)
            for number in range(2 * takes_turns):
                self._turns[number].initialise(_WARPS)
        if plan.warp_barriers:
            own = self._full[plan.pipeline_barriers + (warp - _WARPS) * plan.warp_barriers]
            with ir.when(warp >= _WARPS), ir.when(warps.is_elected()):
                for number in range(plan.warp_barriers):
                    own[number].initialise(1)
        if tiling.cluster_size > 1:
            gpu.instruction("fence.mbarrier_init.release.cluster")
        warps.barrier()
        if tiling.cluster_size > 1:
            gpu.instruction("barrier.cluster.arrive.relaxed")
            gpu.instruction("barrier.cluster.wait")

    @contextmanager
    def empty_stage(self, nbytes: Int) -> Iterator[Stage]:
        """The next stage, once it is released. The body must start loading `nbytes` into it."""
        stage = self._stage
        self._empty[self._index.value].wait(self._phase.value ^ 1)
        stage.full.expect(nbytes)
        yield stage
        self._advance()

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

    @contextmanager
    def filled_stage(self) -> Iterator[Value]:
        """The address of the next stage, once it is full."""
        self._stage.full.wait(self._phase.value)
        if self._plan.preparers:
            self._prepared[self._index.value].wait(self._phase.value, self._prepared_order)
        yield self._stage.address
        self._previous.value = self._index.value
        self._advance()

    def release_previous(self) -> None:
        """Lane r tells block r of the cluster."""
        empty, lane = self._empty[self._previous.value], warps.lane_number()
        if (size := self._tiling.cluster_size) == 1:
            empty.arrive(lane == 0)
        else:
            empty.arrive_in(ir.lesser(lane, size - 1), lane < size)

    def skip(self, steps: Value) -> None:
        """Skip the stages that the other consumer takes."""
        place = (self._index.value + steps.to(I32)).view(U32)
        self._index.value = (place % self._plan.stages).view(I32)
        self._phase.value ^= (place // self._plan.stages).view(I32) & 1

    def wait_for_turn(self, consumer: Value, round: Value) -> None:
        """Consumers that take tiles in turn have the tensor cores one at a time."""
        self._turns[consumer].wait((round ^ consumer ^ 1) & 1)

    def pass_turn(self, consumer: Value, guard: Value | None = None) -> None:
        is_first = warps.lane_number() == 0
        self._turns[consumer ^ 1].arrive(is_first if guard is None else is_first & guard)

    @property
    def _releasers(self) -> Int:
        return _WARPS * self._tiling.sharing * self._tiling.cluster_size

    def _mark_prepared(self, barrier: Barrier) -> None:
        barrier.arrive(warps.lane_number() == 0)

    @property
    def _stage(self) -> Stage:
        index = self._index.value
        return Stage(self._shared + index * self._plan.stage_bytes, self._full[index])

    def _advance(self) -> None:
        wraps = self._index.value == self._plan.stages - 1
        self._index.value = ir.select(wraps, 0, self._index.value + 1)
        self._phase.value ^= wraps.to(I32)
