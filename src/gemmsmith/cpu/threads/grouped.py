"""A launch made of other launches, so that many small problems share one trip to the pool.

Its cells are equal shares of the estimated work, and each member's own cells are spread evenly
over its shares. Threads then balance across members just as they do within one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.cpu.threads import pool
from gemmsmith.cpu.threads.protocol import Entry

_CYCLES_IN_A_SHARE = 1024


class Member(NamedTuple):
    record: pool.Array
    cycles: float
    buffers: list[Any]


def grouped_launch(
    members: Sequence[Member], threads: int, scratch: int
) -> tuple[pool.Array, list[Any]]:
    """A record for `launch`, and its buffers. A member's own record goes ahead of its buffers."""
    shares = [int(member.cycles) // _CYCLES_IN_A_SHARE + 1 for member in members]
    counts = [1 + len(member.buffers) for member in members]
    columns = {"stop": np.cumsum(shares), "shares": shares, "buffer": np.cumsum(counts) - counts}
    table = np.stack([columns[name] for name in Entry.names], axis=1).ravel()
    record = pool.record(pool.the_pool().run_group, sum(shares), threads, scratch, table)
    return record, [array for member in members for array in (member.record, *member.buffers)]
