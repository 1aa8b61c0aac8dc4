"""Finds an OpenMP runtime that the process already has.

Its threads spin for a while after each of PyTorch's operations. Using them for our work is much
faster than competing with them for the same cores.
"""

from __future__ import annotations

import ctypes
import os
import re
from functools import cache
from pathlib import Path

import numpy as np

from gemmsmith.cpu.threads.protocol import OpenMP
from gemmsmith.jit.loader import immortal

_RUNTIME = re.compile(r"/\S.*/lib(?:gomp|iomp5|omp)\b[^/\n]*\.so[.\d]*$", re.MULTILINE)
_FORKED_WITHOUT_EXEC = 0x40
_PAUSE_SOFT = 1


class Runtime:
    def __init__(self, path: str) -> None:
        library = ctypes.CDLL(path, mode=os.RTLD_NOLOAD)
        parallel, number = (
            ctypes.cast(function, ctypes.c_void_p).value or 0
            for function in (library.GOMP_parallel, library.omp_get_thread_num)
        )
        functions = OpenMP.laid_out(parallel=parallel, thread_number=number)
        self.address = immortal(np.array(functions, np.int64)).ctypes.data
        self._pause = library.omp_pause_resource_all

    def dismiss_team(self) -> None:
        """End this thread's team. A forked child would wait for ever for its missing members."""
        self._pause(_PAUSE_SOFT)


_runtime = cache(Runtime)


def find() -> Runtime | None:
    """The loaded runtime, PyTorch's for choice. None after a fork, which leaves it broken."""
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
        paths = _RUNTIME.findall("\n".join(line for line in maps.split("\n") if "omp" in line))
        if not paths or flags & _FORKED_WITHOUT_EXEC:
            return None
        return _runtime(max(paths, key=lambda path: "torch" in path))
    except (OSError, AttributeError):  # not Linux, or a runtime from before OpenMP 5
        return None
