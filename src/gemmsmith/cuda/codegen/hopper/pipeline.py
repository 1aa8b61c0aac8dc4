"""The ring of stages between the producer and the consumers, with its barriers and phases."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.hopper.barriers import Barrier
from gemmsmith.cuda.codegen.hopper.config import SharedPlan, Tiling
from gemmsmith.ir import I32, U32, Int, Value, Variable, gpu

_WARPS = 4
"""Of a warpgroup. One lane of each arrives for it."""


class Stage(NamedTuple):
    """Its `step` counts from the start of a pass."""

    address: Value
    full: Barrier
    step: Value


class Pipeline:
    """A stage is full once its bytes have landed, and empty once every consumer in the cluster
    has finished with it, since a producer may write into all of their blocks.

    Each thread keeps its own place in the ring.
    """

    def __init__(self, shared: Value, plan: SharedPlan, tiling: Tiling) -> None:
        self._shared, self._plan, self._tiling = shared, plan, tiling
        self._full = Barrier(shared + plan.barriers_at)
        self._empty, self._turns = self._full[plan.stages], self._full[2 * plan.stages]
        self._index, self._phase, self._previous = (Variable(ir.constant(0, I32)) for _ in range(3))

    def initialise(self) -> None:
        """Every barrier of the block, and then wait for the whole cluster."""
        plan, tiling = self._plan, self._tiling
        number = warps.thread_number()
        readers = ir.constant(_WARPS * tiling.sharing * tiling.cluster_size, I32)
        arrivals = ir.select(number < 2 * plan.stages, readers, _WARPS)
        is_counted = (number >= plan.stages) & (number < plan.pipeline_barriers)
        with ir.when(number < plan.barriers):
            self._full[number].initialise(ir.select(is_counted, arrivals, 1))
            gpu.instruction("fence.mbarrier_init.release.cluster")
        warps.barrier()
        if tiling.cluster_size > 1:
            gpu.instruction("barrier.cluster.arrive.relaxed")
            gpu.instruction("barrier.cluster.wait")

    @contextmanager
    def empty_stages(self, steps: Int, nbytes: int) -> Iterator[Stage]:
        """Run the body for each stage as it is released. It must start loading so many bytes."""
        with self._steps(steps) as stage:
            self._empty[self._index.value].wait(self._phase.value ^ 1)
            stage.full.expect(nbytes)
            yield stage

    def drain(self) -> None:
        """A block must outlive the last releases that the others of its cluster send it."""
        if self._tiling.cluster_size > 1:
            with self._steps(self._plan.stages):
                self._empty[self._index.value].wait(self._phase.value ^ 1)

    @contextmanager
    def filled_stages(self, steps: Int) -> Iterator[Stage]:
        with self._steps(steps) as stage:
            stage.full.wait(self._phase.value)
            yield stage
            self._previous.value = self._index.value

    def release_previous(self, exists: Value | bool = True) -> None:
        """Lane r tells block r of the cluster."""
        empty, lane = self._empty[self._previous.value], warps.lane_number()
        if (size := self._tiling.cluster_size) == 1:
            empty.arrive((lane == 0) & exists)
        else:
            empty.arrive_in(ir.lesser(lane, size - 1), (lane < size) & exists)

    def skip(self, steps: Value) -> None:
        """The stages that the other consumer takes."""
        place = (self._index.value + steps.to(I32)).view(U32)
        self._index.value = (place % self._plan.stages).view(I32)
        self._phase.value ^= (place // self._plan.stages).view(I32) & 1

    def wait_for_turn(self, consumer: Value, round: Value) -> None:
        """Consumers that take tiles in turn have the tensor cores one at a time."""
        self._turns[consumer].wait((round ^ consumer ^ 1) & 1)

    def pass_turn(self, consumer: Value) -> None:
        self._turns[consumer ^ 1].arrive(warps.lane_number() == 0)

    @contextmanager
    def _steps(self, count: Int) -> Iterator[Stage]:
        """There is at least one."""
        step, stop = Variable(ir.constant(0, I32)), ir.as_value(count).to(I32)
        with ir.repeat() as leave_if:
            index = self._index.value
            yield Stage(
                self._shared + index * self._plan.stage_bytes, self._full[index], step.value
            )
            wraps = index == self._plan.stages - 1
            self._index.value = ir.select(wraps, 0, index + 1)
            self._phase.value ^= wraps.to(I32)
            step.value += 1
            leave_if(step.value >= stop)
