"""A plan's kernels as machine code, and the scratch memory that their threads work in."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gemmsmith.backend.interface import Executable
from gemmsmith.backend.plans import Launch, Plan
from gemmsmith.cpu import kernels
from gemmsmith.cpu.threads import pool
from gemmsmith.cpu.threads.grouped import grouped_record
from gemmsmith.graph import tapes
from gemmsmith.schedule.steps import IndexCheck

_MOST_AT_ONCE = 8192
"""The entry point keeps a launch's pointers on the stack."""

_NOTHING = np.empty(0, np.uint8)


class Stream:
    """A handle's scratch memory for the threads. It grows to the largest need, and is kept."""

    def __init__(self) -> None:
        self.scratch = pool.workspace(0)

    def with_room(self, size: int) -> pool.Array:
        """New scratch, for a launch that found this stream's too small or in another's use."""
        scratch = pool.workspace(size)
        if pool.capacity(self.scratch) < size:
            self.scratch = scratch
        return scratch


class CpuExecutable(Executable):
    """Its buffers are NumPy arrays or addresses, and its workspace is an array of bytes."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._pool = plan, pool.the_pool()
        self.workspace_bytes = plan.workspace.nbytes
        allocations, offsets, *_ = plan.workspace
        self._spans = [slice(at, at + x.nbytes) for at, x in zip(offsets, allocations, strict=True)]
        self._zeros = [at for at, x in zip(self._spans, allocations, strict=True) if x.is_zeroed]
        self._constants = [
            (number, tapes.again(np.frombuffer, x.contents, np.uint8))
            for number, x in enumerate(allocations, plan.arrays)
            if x.contents is not None
        ]
        self._records: list[pool.Array] = []  # a grouped launch takes its members' as buffers
        self._steps = [step for launches in plan.rounds for step in self._steps_of(launches)]
        self._has_own_buffers = bool(self._spans or self._records)

    def launch(self, buffers: Sequence[Any], workspace: Any, stream: Stream) -> Plan:
        plan = self._plan
        if self._has_own_buffers:
            buffers = self._with_own_buffers(buffers, workspace)
        if plan.threads > 1:
            self._pool.provide(plan.threads)
        for record, numbers in self._steps:
            own = [buffers[number] for number in numbers]
            if type(record) is IndexCheck:
                record.run(_as_array(own[0], record.indices.dtype))
                continue
            scratch = stream.scratch
            while not self._pool.launch(record, scratch, *own):
                scratch = stream.with_room(plan.thread_bytes)
        return plan

    def entry_point(self) -> tuple[Callable[..., bool], Any] | None:
        if [numbers for _, numbers in self._steps] != [tuple(range(self._plan.arrays))]:
            return None
        launch = self._pool.launch if self._plan.threads == 1 else self._launch_on_threads
        return launch, self._steps[0][0]

    def _launch_on_threads(self, *arguments: pool.Array) -> bool:
        self._pool.provide(self._plan.threads)
        return self._pool.launch(*arguments)

    def _with_own_buffers(self, given: Sequence[Any], workspace: Any) -> list[Any]:
        workspace = _NOTHING if workspace is None else workspace
        buffers = [*given, *[workspace[span] for span in self._spans], *self._records]
        for number, values in self._constants:
            buffers[number] = values
        for span in self._zeros:
            workspace[span] = 0
        return buffers

    def _steps_of(self, launches: Sequence[Launch]) -> Iterator[tuple[Any, Sequence[int]]]:
        """What to run for a round, each with the numbers of its buffers."""
        yield from (x for x in launches if type(x.kernel) is IndexCheck)
        launches = [x for x in launches if type(x.kernel) is not IndexCheck]
        if self._plan.schedule is not None:
            yield from ((kernels.launch_record(kernel), buffers) for kernel, buffers in launches)
            return
        threads, first = self._plan.threads, self._plan.arrays + len(self._spans)
        for start in range(0, len(launches), _MOST_AT_ONCE):
            members, numbers = launches[start : start + _MOST_AT_ONCE], list[int]()
            for kernel, buffers in members:
                numbers += (first + len(self._records), *buffers)
                self._records.append(kernels.launch_record(kernel))
            sizes = [(kernel.cycles, 1 + len(buffers)) for kernel, buffers in members]
            yield grouped_record(sizes, threads, self._plan.thread_bytes // threads), numbers


def _as_array(buffer: Any, dtype: np.dtype[Any]) -> pool.Array:
    """An array that starts at this buffer. A check reads it through a layout of its own."""
    address = buffer if type(buffer) is int else buffer.ctypes.data
    memory: Any = (ctypes.c_char * dtype.itemsize).from_address(address)
    return np.frombuffer(memory, dtype)
