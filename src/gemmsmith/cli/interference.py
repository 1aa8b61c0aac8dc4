"""Notices other processes on our cores. A pool that spins can be many times slower beside one."""

from __future__ import annotations

import time

from gemmsmith.platforms import others_cpu_seconds

QUIET_CORES = 0.15


class Interference:
    """Watches from the moment that it is made. Only Linux reports anything."""

    def __init__(self) -> None:
        self._start, self._others = time.perf_counter(), others_cpu_seconds()

    def cores(self) -> float:
        """How many cores other processes have kept busy, on average."""
        return (others_cpu_seconds() - self._others) / (time.perf_counter() - self._start)
