"""Global and shared memory, which check every access."""

from __future__ import annotations

from typing import Any

import numpy as np

from gemmsmith.cuda.devices import Bytes
from gemmsmith.cuda.simulator.parser import SimulationError

Array = np.ndarray[Any, Any]

_UNWRITTEN = 0xFF  # a NaN in every float format
_NOBODY, _SEVERAL = -1, -2
_BANKS = 32
_SPACING = 40
"""Each allocation has so many bits of addresses to itself, so no stray access lands in another."""


class GlobalMemory:
    def __init__(self) -> None:
        self._allocations: dict[int, Bytes] = {}
        self._count = 0

    def allocate(self, size: int) -> int:
        self._count = self._count % (1 << 22) + 1
        self._allocations[self._count] = np.full(size, _UNWRITTEN, np.uint8)
        return self._count << _SPACING

    def free(self, address: int) -> None:
        del self._allocations[address >> _SPACING]

    def span(self, address: int, size: int) -> Bytes:
        number, start = divmod(address, 1 << _SPACING)
        data = self._allocations.get(number, np.empty(0, np.uint8))
        if start + size > data.size:
            raise SimulationError(
                f"out-of-bounds access to {size} bytes at {address:#x}, "
                f"in an allocation of {data.size} bytes"
            )
        return data[start : start + size]

    def read(self, addresses: Array, size: int) -> Array:
        """A row of bytes for each address."""
        data, places = self._locate(addresses, size)
        return data[places]

    def write(self, addresses: Array, rows: Array) -> None:
        data, places = self._locate(addresses, rows.shape[1])
        data[places] = rows

    def _locate(self, addresses: Array, size: int) -> tuple[Array, Array]:
        low = int(addresses.min())
        data = self.span(low, int(addresses.max()) + size - low)
        return data, (addresses - low).astype(np.intp)[:, None] + np.arange(size)


def check_alignment(addresses: Array, size: int) -> None:
    if (wrong := addresses % size != 0).any():
        raise SimulationError(f"misaligned access to {size} bytes at {int(addresses[wrong][0]):#x}")


class SharedMemory:
    """Since the last barrier, who has read and written each byte, and which are on their way."""

    def __init__(self, size: int, threads: int) -> None:
        self.bank_conflicts = 0
        self._data = np.full(size, _UNWRITTEN, np.uint8)
        self._reader, self._writer = np.full((2, size), _NOBODY)
        self._is_awaited = np.zeros(size, np.bool_)
        self._groups = np.zeros(threads, np.intp)
        self._copies: list[tuple[Array, Array, Array, Array]] = []

    def barrier(self) -> None:
        self._reader[:] = self._writer[:] = _NOBODY

    def read(self, threads: Array, addresses: Array, size: int, is_for_warp: bool = False) -> Array:
        places = self._locate(threads, addresses, size)
        who = np.full((len(threads), 1), _SEVERAL) if is_for_warp else threads[:, None]
        if self._is_awaited[places].any():
            raise SimulationError("shared memory is read before its asynchronous copy is awaited")
        _check_race(self._writer[places], who, "reads what another has written")
        earlier = self._reader[places]
        self._reader[places] = who
        is_shared = (self._reader[places] != who) | ((earlier != _NOBODY) & (earlier != who))
        self._reader[places[is_shared]] = _SEVERAL
        return self._data[places]

    def write(self, threads: Array, addresses: Array, rows: Array) -> None:
        self._data[self._claim(threads, addresses, rows.shape[1])] = rows

    def start_copy(self, threads: Array, addresses: Array, rows: Array) -> None:
        places = self._claim(threads, addresses, rows.shape[1])
        self._is_awaited[places] = True
        self._copies.append((threads, self._groups[threads], places, rows))

    def commit(self, threads: Array) -> None:
        self._groups[threads] += 1

    def wait(self, waiting: Array, but: int) -> None:
        """A copy arrives as late as it may, and then counts as its thread's write."""
        copies, self._copies = self._copies, []
        for threads, groups, places, rows in copies:
            is_due = np.isin(threads, waiting) & (groups < self._groups[threads] - but)
            self._data[places[is_due]], self._is_awaited[places[is_due]] = rows[is_due], False
            self._writer[places[is_due]] = threads[is_due, None]
            if not is_due.all():
                self._copies.append(
                    (threads[~is_due], groups[~is_due], places[~is_due], rows[~is_due])
                )

    def _claim(self, threads: Array, addresses: Array, size: int) -> Array:
        places, who = self._locate(threads, addresses, size), threads[:, None]
        if self._is_awaited[places].any():
            raise SimulationError("shared memory is written while a copy to it is on its way")
        _check_race(self._reader[places], who, "writes what another has read")
        _check_race(self._writer[places], who, "writes what another has written")
        self._writer[places] = who
        _check_race(self._writer[places], who, "writes what another is writing")
        return places

    def _locate(self, threads: Array, addresses: Array, size: int) -> Array:
        if int(addresses.max()) + size > self._data.size:
            raise SimulationError(
                f"out-of-bounds access at {int(addresses.max())} "
                f"in {self._data.size} bytes of shared memory"
            )
        starts = addresses.astype(np.intp)
        self._count_conflicts(threads, starts, size)
        return starts[:, None] + np.arange(size)

    def _count_conflicts(self, threads: Array, starts: Array, size: int) -> None:
        """A warp is served 128 bytes at a time. Different words of one bank take further turns."""
        words = max(size // 4, 1)
        phases = threads // (_BANKS // words)
        phase, word = np.divmod(np.unique(phases << 32 | starts // 4), 1 << 32)
        loads = np.bincount(phase * _BANKS + word % _BANKS, minlength=(phase[-1] + 1) * _BANKS)
        self.bank_conflicts += int(np.maximum(loads.reshape(-1, _BANKS).max(axis=1) - 1, 0).sum())


def _check_race(earlier: Array, who: Array, what: str) -> None:
    if ((earlier != _NOBODY) & (earlier != who)).any():
        raise SimulationError(f"race in shared memory: a thread {what}, with no barrier between")
