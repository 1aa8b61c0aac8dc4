"""A thread's place in a ring of stages, and the turns that two consumers take."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.hopper.barriers import Barrier
from gemmsmith.ir import I32, Int, Value, Variable

WARPS = 4
"""In a warpgroup. One lane of each arrives at a barrier for its warp."""


class Stage(NamedTuple):
    address: Value
    full: Barrier


class Ring:
    """The `barriers` tell when each stage is full, and those after them when each is empty."""

    def __init__(self, address: Value, stage_bytes: int, stages: int, barriers: Barrier) -> None:
        self._address, self._stage_bytes, self._stages = address, stage_bytes, stages
        self._full, self._empty = barriers, barriers[stages]
        self._index, self._phase, self._previous = (Variable(ir.constant(0, I32)) for _ in range(3))

    def initialise_stage(self, number: int, consumers: int) -> None:
        self._full[number].initialise(1)
        self._empty[number].initialise(WARPS * consumers)

    @contextmanager
    def empty_stage(self, nbytes: Int | None) -> Iterator[Stage]:
        """The next stage, once it is released. The body must start loading `nbytes` into it.

        With None, the body writes the stage itself, and then arrives at its barrier.
        """
        stage = self._stage
        self._empty[self._index.value].wait(self._phase.value ^ 1)
        if nbytes is not None:
            stage.full.expect(nbytes)
        yield stage
        self._advance()

    @contextmanager
    def filled_stage(self) -> Iterator[Value]:
        """The address of the next stage, once it is full."""
        self._wait_until_full()
        yield self._stage.address
        self._previous.value = self._index.value
        self._advance()

    def release_previous(self) -> None:
        self._empty[self._previous.value].arrive(warps.lane_number() == 0)

    def _wait_until_full(self) -> None:
        self._stage.full.wait(self._phase.value)

    @property
    def _stage(self) -> Stage:
        index = self._index.value
        return Stage(self._address + index * self._stage_bytes, self._full[index])

    def _advance(self) -> None:
        wraps = self._index.value == self._stages - 1
        self._index.value = ir.select(wraps, 0, self._index.value + 1)
        self._phase.value ^= wraps.to(I32)


class Turns(NamedTuple):
    """Two consumers have the tensor cores one at a time. Each has one of the `barriers`."""

    barriers: Barrier

    def initialise(self) -> None:
        for consumer in range(2):
            self.barriers[consumer].initialise(WARPS)

    def wait(self, consumer: Value, round: Value) -> None:
        """`round` counts this consumer's earlier turns."""
        self.barriers[consumer].wait((round ^ consumer ^ 1) & 1)

    def pass_on(self, consumer: Value, guard: Value | None = None) -> None:
        is_first = warps.lane_number() == 0
        self.barriers[consumer ^ 1].arrive(is_first if guard is None else is_first & guard)
