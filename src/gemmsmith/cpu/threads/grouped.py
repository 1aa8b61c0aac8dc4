"""A launch made of other launches, so that many small problems share one trip to the pool.

Its cells are equal shares of the estimated work, and each member's own cells are spread evenly
over its shares. Threads then balance across members just as they do within one.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gemmsmith.cpu.threads import pool
from gemmsmith.cpu.threads.protocol import Entry

_CYCLES_IN_A_SHARE = 1024


def grouped_record(members: Sequence[tuple[float, int]], threads: int, scratch: int) -> pool.Array:
    """From each member's cycles and its number of buffers, the first of which is its own record."""
    shares = [int(cycles) // _CYCLES_IN_A_SHARE + 1 for cycles, _ in members]
    counts = [count for _, count in members]
    columns = {"stop": np.cumsum(shares), "shares": shares, "buffer": np.cumsum(counts) - counts}
    table = np.stack([columns[name] for name in Entry.names], axis=1).ravel()
    return pool.record(pool.the_pool().run_group, sum(shares), threads, scratch, table)
