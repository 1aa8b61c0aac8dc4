"""A block's tensor memory, which checks every access against its allocations and earlier ones."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from gemmsmith.cuda.simulator.memory import Array
from gemmsmith.cuda.simulator.ordering import Clock, Queue
from gemmsmith.cuda.simulator.parser import SimulationError

LANES, COLUMNS = 128, 512
_BAND = 16
"""The fewest lanes that an instruction touches."""


class Region(NamedTuple):
    lanes: slice
    columns: slice

    @classmethod
    def at(cls, address: int, lanes: int, columns: int) -> Region:
        lane, column = divmod(address, 1 << 16)
        return cls(slice(lane, lane + lanes), slice(column, column + columns))


class Access(NamedTuple):
    """The latest operation of a queue, with what its warp has heard of and has fenced."""

    queue: Queue
    heard: Clock
    fenced: Clock


class TensorMemory:
    def __init__(self) -> None:
        self._cells = np.empty((LANES, COLUMNS), np.uint32)
        self._allocations: dict[int, int] = {}
        self._is_allocated = np.zeros(COLUMNS, np.bool_)
        self._most_columns = COLUMNS
        self.may_allocate = True
        # For each queue, the number of its last operation to read, or to write, each band's cells.
        self._latest: dict[tuple[Queue, bool], Array] = defaultdict(
            lambda: np.zeros((LANES // _BAND, COLUMNS), np.int32)
        )

    def allocate(self, columns: int) -> int:
        """The last free columns, so that a kernel cannot count on getting the first."""
        if columns not in (32, 64, 128, 256, 512):
            raise SimulationError(f"{columns} columns are not a power of two from 32 to 512")
        if not self.may_allocate:
            raise SimulationError("tensor memory is allocated after the permit was relinquished")
        if columns > self._most_columns:
            raise SimulationError("an allocation of tensor memory is larger than an earlier one")
        free = np.flatnonzero(~self._is_allocated.reshape(-1, columns).any(axis=1))
        if not free.size:
            raise SimulationError(f"deadlock: {columns} columns of tensor memory are never free")
        start, self._most_columns = int(free[-1]) * columns, columns
        self._allocations[start], self._is_allocated[start : start + columns] = columns, True
        self._cells[:, start : start + columns] = 0xFFFFFFFF
        return start

    def deallocate(self, address: int, columns: int) -> None:
        if self._allocations.pop(address, None) != columns:
            raise SimulationError(f"no allocation of {columns} columns starts at {address:#x}")
        self._is_allocated[address : address + columns] = False

    def check_unused(self, address: int, columns: int, known: Clock) -> None:
        for (queue, _), latest in self._latest.items():
            if latest[:, address : address + columns].max(initial=0) > known[queue]:
                raise SimulationError(
                    f"tensor memory is deallocated before a {queue.kind} is known to have ended"
                )

    def check_free(self) -> None:
        if self._allocations:
            raise SimulationError("a block ends without deallocating its tensor memory")

    def cells(self, region: Region, access: Access, writes: bool) -> Array:
        """A view, for an operation that reads it, or writes it."""
        lanes, columns = region
        if lanes.stop > LANES or columns.stop > COLUMNS or not self._is_allocated[columns].all():
            raise SimulationError(
                f"out-of-bounds access to lanes {lanes.start} to {lanes.stop - 1} and columns "
                f"{columns.start} to {columns.stop - 1}, which are not all allocated"
            )
        bands, own = (slice(lanes.start // _BAND, lanes.stop // _BAND), columns), access.queue
        for (queue, wrote), latest in self._latest.items():
            is_pipelined = queue is own and own.kind == "product"
            if is_pipelined or not (writes or wrote) or access.fenced[queue] == queue.issued:
                continue
            if (last := latest[bands].max()) > access.fenced[queue]:
                raise SimulationError(_race(queue, writes, is_heard=last <= access.heard[queue]))
        self._latest[own, writes][bands] = own.issued
        return self._cells[region]


def _race(earlier: Queue, writes: bool, is_heard: bool) -> str:
    what = f"tensor memory is {'written' if writes else 'read'}"
    if is_heard:
        return f"{what} with no `tcgen05.fence::after_thread_sync` since a {earlier.kind} ended"
    return f"{what} before a {earlier.kind} is known to have ended"
