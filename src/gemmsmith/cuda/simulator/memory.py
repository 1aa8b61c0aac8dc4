"""Global memory, which checks every access."""

from __future__ import annotations

from typing import Any

import numpy as np

from gemmsmith.cuda.runtime.devices import Bytes
from gemmsmith.cuda.simulator.parser import SimulationError

Array = np.ndarray[Any, Any]

UNWRITTEN = 0xFF  # a NaN in every float format
_SPACING = 40
"""Each allocation has so many bits of addresses to itself, so no stray access lands in another."""


class GlobalMemory:
    def __init__(self) -> None:
        self._allocations: dict[int, Bytes] = {}
        self._count = 0
        self.posted: list[tuple[Array, Array]] = []  # relaxed stores that no load can see yet

    def allocate(self, size: int) -> int:
        self._count = self._count % (1 << 22) + 1
        self._allocations[self._count] = np.full(size, UNWRITTEN, np.uint8)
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
        """A row of bytes for each address. LLVM may load a `select` of two arrays in one step."""
        if (is_first := addresses >> _SPACING == addresses[0] >> _SPACING).sum() < addresses.size:
            rows = np.empty((addresses.size, size), np.uint8)
            for lanes in (is_first, ~is_first):
                rows[lanes] = self.read(addresses[lanes], size)
            return rows
        data, places = self._locate(addresses, size)
        return data[places]

    def write(self, addresses: Array, rows: Array) -> None:
        data, places = self._locate(addresses, rows.shape[1])
        data[places] = rows

    def post(self, addresses: Array, rows: Array) -> None:
        """Bits to set, which wait to be delivered."""
        self._locate(addresses, rows.shape[1])
        self.posted.append((addresses, rows))

    def deliver(self, number: int) -> None:
        addresses, rows = self.posted.pop(number)
        self.write(addresses, self.read(addresses, rows.shape[1]) | rows)

    def _locate(self, addresses: Array, size: int) -> tuple[Array, Array]:
        low = int(addresses.min())
        data = self.span(low, int(addresses.max()) + size - low)
        return data, (addresses - low).astype(np.intp)[:, None] + np.arange(size)


def check_alignment(addresses: Array, size: int) -> None:
    if (wrong := addresses % size != 0).any():
        raise SimulationError(f"misaligned access to {size} bytes at {int(addresses[wrong][0]):#x}")
