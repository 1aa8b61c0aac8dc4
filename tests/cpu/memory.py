"""Arrays beside unreadable pages, so that a stray access is a crash."""

import ctypes
import mmap

import numpy as np

PAGE = mmap.PAGESIZE
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def fenced(values, side="end"):
    """A copy, in the same order of axes, whose "start" or "end" touches an unreadable page."""
    if values.flags.f_contiguous and not values.flags.c_contiguous:
        return fenced(values.T, side).T
    room = -(-values.nbytes // PAGE) * PAGE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * PAGE), np.uint8)
    for fence in (0, PAGE + room):
        assert _protect(memory.ctypes.data + fence, PAGE, 0) == 0
    offset = PAGE + (room - values.nbytes if side == "end" else 0)
    copy = np.ndarray(values.shape, values.dtype, memory, offset)
    copy[...] = values
    return copy
