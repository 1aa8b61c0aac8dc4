"""A block's shared memory, which checks every access against all that may be going on beside it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gemmsmith.cuda.simulator.memory import UNWRITTEN, Array
from gemmsmith.cuda.simulator.parser import SimulationError

_NOBODY, _SEVERAL, _SYNCHRONISED = -1, -2, -3
_OF_ANOTHER_BLOCK = 1 << 14
_BANKS = 32


class _Accessors:
    """Which warp, and which of its threads, has touched each byte since the last barrier.

    All such bytes lie in `_span`, which saves searching the rest.
    """

    def __init__(self, size: int) -> None:
        self._warp, self._thread = np.full((2, size), _NOBODY, np.int16)
        self._span = slice(size, 0)

    def forget(self, places: Array | slice) -> None:
        self._warp[places] = self._thread[places] = _NOBODY

    def clear(self) -> None:
        self.forget(self._span)
        self._span = slice(self._warp.size, 0)

    def synchronise(self, warps: Array) -> None:
        for warp in warps.tolist():
            self._thread[self._span][self._warp[self._span] == warp] = _SYNCHRONISED

    def owned(self, warp: int, thread: int) -> Array:
        """The bytes that this thread has touched, its synchronised warp, or several warps."""
        warps, threads = self._warp[self._span], self._thread[self._span]
        is_ordered = (threads == thread) | (threads == _SYNCHRONISED)
        found: Array = np.flatnonzero((warps == warp) & is_ordered | (warps == _SEVERAL))
        return found + int(self._span.start)

    def check(self, places: Array, threads: Array, what: str) -> None:
        if not self._span.stop:
            return
        warp, thread = self._warp[places], self._thread[places]
        is_ordered = (thread == threads) | ((thread == _SYNCHRONISED) & (warp == threads >> 5))
        if ((warp != _NOBODY) & ~is_ordered).any():
            raise SimulationError(
                f"race in shared memory: a thread {what}, with no barrier between"
            )

    def replace(self, places: Array, threads: Array) -> None:
        self._warp[places], self._thread[places] = threads >> 5, threads
        start, stop = places.min(initial=self._span.start), places.max(initial=self._span.stop - 1)
        self._span = slice(int(start), int(stop) + 1)

    def add(self, places: Array, threads: Array, is_for_warp: bool) -> None:
        warp, thread = self._warp[places], self._thread[places]
        self.replace(places, threads)
        has_other = (thread != _NOBODY) & (thread != _SYNCHRONISED) & (thread != threads)
        is_shared = is_for_warp | has_other | (self._thread[places] != threads)
        is_across = ((warp != _NOBODY) & (warp != threads >> 5)) | (
            self._warp[places] != threads >> 5
        )
        self._thread[places[is_shared]] = _SEVERAL
        self._warp[places[is_across]] = _SEVERAL


class _Copies(NamedTuple):
    """Those of one `cp.async`, with a row for each thread."""

    threads: Array
    groups: Array
    places: Array
    values: Array
    is_on_its_way: Array


class SharedMemory:
    """Asynchronous work takes as long as it may: it ends only when something waits for it."""

    def __init__(self, size: int, threads: int) -> None:
        self.bank_conflicts = 0
        self._data = np.full(size, UNWRITTEN, np.uint8)
        self._readers, self._writers = _Accessors(size), _Accessors(size)
        self._is_awaited = np.zeros(size, np.bool_)
        self._holds = np.zeros(size, np.int16)  # how many asynchronous reads have yet to end
        self._unfenced = np.full(size, _NOBODY, np.int16)  # who wrote it, until that thread's fence
        self._read_unfenced = np.full(size, _NOBODY, np.int16)
        self._groups = np.zeros(threads, np.intp)
        self._copies: list[_Copies] = []

    def barrier(self) -> None:
        self._readers.clear()
        self._writers.clear()

    def warp_barrier(self, threads: Array) -> None:
        for accessors in (self._readers, self._writers):
            accessors.synchronise(threads[::32] >> 5)

    def finish_reads(self, threads: Array) -> None:
        """These warps have used, in one instruction, all that their threads have read."""
        self._readers.synchronise(threads[::32] >> 5)

    def handover(self, thread: int) -> Callable[[], None]:
        """What orders a thread's accesses so far before others', once they see its arrival."""
        own = [(x, x.owned(thread >> 5, thread)) for x in (self._readers, self._writers)]

        def complete() -> None:
            for accessors, places in own:
                accessors.forget(places)

        return complete

    def fence(self, threads: Array) -> None:
        for accessors in (self._unfenced, self._read_unfenced):
            accessors[np.isin(accessors, threads, kind="table")] = _NOBODY

    def read(self, threads: Array, addresses: Array, size: int, is_for_warp: bool = False) -> Array:
        places, who = self._locate(threads, addresses, size), threads[:, None]
        self._check_arrived(places)
        self._writers.check(places, who, "reads what another has written")
        if is_for_warp:  # any of its lanes may get these values
            self._writers.check(places, who ^ 1, "reads what another has written")
        self._readers.add(places, who, is_for_warp)
        self._read_unfenced[places] = who
        return self._data[places]

    def write(self, threads: Array, addresses: Array, rows: Array) -> None:
        places = self._claim(threads, addresses, rows.shape[1])
        self._data[places] = rows
        self._unfenced[places] = threads[:, None]

    def start_copy(self, threads: Array, addresses: Array, rows: Array) -> None:
        places = self._claim(threads, addresses, rows.shape[1])
        self._is_awaited[places] = True
        self._copies.append(
            _Copies(threads, self._groups[threads], places, rows, np.ones(len(threads), np.bool_))
        )

    def commit(self, threads: Array) -> None:
        self._groups[threads] += 1

    def wait(self, waiting: Array, but: int) -> None:
        """A thread's copy then counts as its own write."""
        for copies in self._copies:
            threads, is_old = copies.threads, copies.groups < self._groups[copies.threads] - but
            is_due = self._land_copies(copies, np.isin(threads, waiting) & is_old)
            self._writers.replace(copies.places[is_due], threads[is_due, None])

    def landing(self, threads: Array) -> Callable[[], None]:
        """What ends these threads' copies so far, and lets all threads see them."""
        own = [(copies, np.isin(copies.threads, threads)) for copies in self._copies]

        def complete() -> None:
            for copies, is_theirs in own:
                self._land_copies(copies, is_theirs)
                self._writers.forget(copies.places[is_theirs])

        return complete

    def expect(self, places: Array, thread: int | None) -> None:
        """Bytes are on their way, which one of this block's threads asked for, or another block."""
        self._check_bounds(places)
        self._check_free(places)
        if thread is not None:
            self._readers.check(
                places, np.array(thread), "has a copy overwrite what another has read"
            )
            if (self._read_unfenced[places] >> 5 == thread >> 5).any():
                raise SimulationError("a warp has a copy overwrite its reads, with no proxy fence")
        self._is_awaited[places] = True

    def land(self, places: Array, values: Array) -> None:
        self._data[places], self._is_awaited[places] = values, False
        self._readers.forget(places)
        self._writers.forget(places)

    def hold(self, places: Array, thread: int | None) -> Array:
        """What TMA or the tensor cores start to read. It must not change until its `release`."""
        self._check_bounds(places)
        self._check_arrived(places)
        if (self._unfenced[places] != _NOBODY).any():
            raise SimulationError("shared memory is read asynchronously with no proxy fence")
        reader = np.array(_OF_ANOTHER_BLOCK if thread is None else thread)
        self._writers.check(places, reader, "has a copy read what another has written")
        self._holds[places] += 1
        return self._data[places]

    def release(self, places: Array) -> None:
        self._holds[places] -= 1

    def check_idle(self) -> None:
        if self._holds.any() or self._is_awaited.any():
            raise SimulationError("a block ends while its shared memory is in asynchronous use")

    def _land_copies(self, copies: _Copies, chosen: Array) -> Array:
        """Tells which of them had yet to land."""
        is_due: Array = chosen & copies.is_on_its_way
        if is_due.any():
            self.land(copies.places[is_due], copies.values[is_due])
            copies.is_on_its_way[is_due] = False
            if not copies.is_on_its_way.any():
                self._copies = [x for x in self._copies if x is not copies]
        return is_due

    def _claim(self, threads: Array, addresses: Array, size: int) -> Array:
        places, who = self._locate(threads, addresses, size), threads[:, None]
        self._check_free(places)
        self._readers.check(places, who, "writes what another has read")
        self._writers.check(places, who, "writes what another has written")
        self._writers.replace(places, who)
        self._writers.check(places, who, "writes what another is writing")
        return places

    def _check_arrived(self, places: Array) -> None:
        if self._is_awaited[places].any():
            raise SimulationError("shared memory is read before its asynchronous copy is awaited")

    def _check_free(self, places: Array) -> None:
        if self._is_awaited[places].any():
            raise SimulationError("shared memory is written while a copy to it is on its way")
        if self._holds[places].any():
            raise SimulationError("shared memory is written while it is being read asynchronously")

    def _check_bounds(self, places: Array) -> None:
        if (last := int(places.max())) >= self._data.size:
            raise SimulationError(
                f"out-of-bounds access at {last} in {self._data.size} bytes of shared memory"
            )

    def _locate(self, threads: Array, addresses: Array, size: int) -> Array:
        starts = addresses.astype(np.intp)
        self._check_bounds(starts + (size - 1))
        self._count_conflicts(threads, starts, size)
        return starts[:, None] + np.arange(size)

    def _count_conflicts(self, threads: Array, starts: Array, size: int) -> None:
        """A warp is served 128 bytes at a time. Different words of one bank take further turns."""
        words = max(size // 4, 1)
        phases = threads // (_BANKS // words)
        phase, word = np.divmod(np.unique(phases << 32 | starts // 4), 1 << 32)
        loads = np.bincount(phase * _BANKS + word % _BANKS, minlength=(phase[-1] + 1) * _BANKS)
        self.bank_conflicts += int(np.maximum(loads.reshape(-1, _BANKS).max(axis=1) - 1, 0).sum())


def swizzled(addresses: Array, line_bytes: int) -> Array:
    """Where lines of 32, 64 or 128 bytes keep each byte. Bits 4 and up are flipped by 7 and up."""
    return addresses ^ ((addresses >> 7) & (line_bytes // 16 - 1)) << 4  # type: ignore[no-any-return]
