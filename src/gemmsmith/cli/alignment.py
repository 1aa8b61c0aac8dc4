"""Arrays whose place in memory does not vary from one measurement to the next."""

from __future__ import annotations

import numpy as np

from gemmsmith.ir import CACHE_LINE
from gemmsmith.operands.arrays import Array


def aligned(x: Array) -> Array:
    """A row-major copy on a cache line's boundary, as the frameworks' own allocators give."""
    memory = np.empty(x.nbytes + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    copy = memory[start : start + x.nbytes].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy
