"""The cache sizes and the number of threads that plans are made for."""

from __future__ import annotations

import os
from functools import cache
from typing import NamedTuple

from gemmsmith import platforms


class Caches(NamedTuple):
    """Bytes of data cache for each core. The defaults are small enough for any recent CPU."""

    l1: int = 32 << 10
    l2: int = 512 << 10


@cache
def caches() -> Caches:
    sizes = platforms.data_caches()
    return Caches(**{f"l{x}": max(sizes[x], 16 << 10) for x in (1, 2) if x in sizes})


def default_threads() -> int:
    if ours := os.environ.get("GEMMSMITH_NUM_THREADS", "").strip():
        if not ours.isdecimal() or int(ours) < 1:
            raise ValueError(f"GEMMSMITH_NUM_THREADS is {ours!r}, not a positive whole number")
        return int(ours)
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if outermost.isdecimal() and int(outermost) > 0:
        return int(outermost)
    return platforms.usable_cores()
