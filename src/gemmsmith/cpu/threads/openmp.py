"""Finds an OpenMP runtime that the process already has.

Its threads spin for a while after each of PyTorch's operations. Using them for our work is much
faster than competing with them for the same cores.
"""

from __future__ import annotations

import ctypes
import re
from functools import cache

import numpy as np

from gemmsmith import platforms
from gemmsmith.cpu.threads.protocol import OpenMP
from gemmsmith.jit.loader import immortal

_RUNTIME = re.compile(r"/lib(?:gomp|iomp5|omp)\b[^/]*$")
_PAUSE_SOFT = 1


class Runtime:
    def __init__(self, path: str) -> None:
        library = platforms.loaded_library(path)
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
    """The loaded runtime, preferring PyTorch's. None after a fork, which leaves it broken."""
    paths = [path for path in platforms.loaded_libraries("omp") if _RUNTIME.search(path)]
    if not paths or platforms.is_forked():
        return None
    try:
        return _runtime(max(paths, key=lambda path: "torch" in path))
    except (OSError, AttributeError):  # no longer loaded, or a runtime from before OpenMP 5
        return None
