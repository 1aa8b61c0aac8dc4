"""Notices other processes on our cores. A pool that spins can be many times slower beside one."""

from __future__ import annotations

import os
import time
from pathlib import Path

QUIET_CORES = 0.15


class Interference:
    """Watches from the moment that it is made. It sees something only on Linux."""

    def __init__(self) -> None:
        self._start, self._others = time.perf_counter(), _others_cpu_seconds()

    def cores(self) -> float:
        """How many cores other processes have kept busy, on average."""
        return (_others_cpu_seconds() - self._others) / (time.perf_counter() - self._start)


def _others_cpu_seconds() -> float:
    source = Path("/proc/stat")
    if not source.exists():
        return 0.0
    ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    lines = [line.split() for line in source.read_text().splitlines()]
    ticks = sum(int(busy) for name, *counts in lines if name in ours for busy in counts[:3])
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()
