"""Python's side of the pool: starts its threads, and launches kernels through the entry point."""

from __future__ import annotations

import ctypes
import sys
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gemmsmith import ir, platforms
from gemmsmith.cpu import targets
from gemmsmith.cpu.threads import entry, openmp
from gemmsmith.cpu.threads.protocol import MOST_THREADS, THREAD_BYTES, Launch, Pool, PoolThread
from gemmsmith.jit import cache as code
from gemmsmith.jit.loader import immortal, python_api

Array = np.ndarray[Any, Any]

_METH_FASTCALL = 0x80


class ThreadPool:
    """The one pool of the process. `launch` and `layouts` are generated; see `entry`."""

    _started: int  # threads started
    _ready: int  # threads provided for
    _modules: int  # how many there were at the last search for OpenMP
    _openmp: openmp.Runtime | None

    def __init__(self) -> None:
        machine = targets.PORTABLE.machine
        key = "entry", machine, entry.OBJECT_HEADER
        generate = partial(entry.generate, machine)
        exports = code.addresses(key, generate, entry.EXPORTS, entry.PYTHON_API)
        self._serve = exports["serve"]
        self.run_group = exports["run_group"]
        self._words = immortal(np.zeros((MOST_THREADS, THREAD_BYTES // ir.WORD), np.int64))
        self.launch: Callable[..., bool] = _python_function(exports["launch"], self._words)
        self.layouts: Callable[[Any, Any], bytes] = _python_function(exports["layouts"], np.ndarray)
        self._forget_threads()
        platforms.register_at_fork(before=self._before_fork, after_in_child=self._forget_threads)

    def provide(self, threads: int) -> None:
        """See that this many threads can work at once, the caller among them."""
        if threads <= self._ready and len(sys.modules) == self._modules:
            return
        with code.lock:
            if len(sys.modules) != self._modules:  # an import may have loaded OpenMP
                self._modules = len(sys.modules)
                self._openmp = openmp.find()
            self._ready = max(self._ready, threads)
            self._set("openmp_team", self._ready)
            self._set("openmp", self._openmp.address if self._openmp else 0)
            while not self._openmp and self._started < self._ready - 1 and self._start_thread():
                self._started += 1
                self._set("threads", self._started)

    def _start_thread(self) -> bool:
        pointer, thread = ctypes.c_void_p, self._words[self._started + 1]
        lock = python_api("PyThread_allocate_lock", pointer)()
        if not lock:
            return False
        python_api("PyThread_acquire_lock", ctypes.c_int, pointer, ctypes.c_int)(lock, 1)
        thread[: len(PoolThread.names)] = PoolThread.laid_out(lock=lock, number=self._started + 1)
        start = python_api("PyThread_start_new_thread", ctypes.c_long, pointer, pointer)
        return bool(start(self._serve, thread.ctypes.data) != -1)

    def _set(self, field: str, value: int) -> None:
        self._words[0, Pool.names.index(field)] = value

    def _before_fork(self) -> None:
        if self._openmp:
            self._openmp.dismiss_team()

    def _forget_threads(self) -> None:
        self._words[:] = 0
        self._set("main_thread", threading.main_thread().ident or 0)
        self._set("int_type", id(int))
        self._started = self._ready = self._modules = 0
        self._openmp = None


@cache
def _the_pool() -> ThreadPool:
    return ThreadPool()


def the_pool() -> ThreadPool:
    with code.lock:
        return _the_pool()


def record(
    kernel: int,
    cells: int,
    threads: int,
    scratch: int,
    words: ArrayLike,
    largest_claim: int = 0,
    in_order: bool = False,
) -> Array:
    """The first argument of `launch`."""
    header = Launch.laid_out(
        kernel=kernel,
        cells=cells,
        threads=threads,
        scratch_bytes=scratch,
        largest_claim=largest_claim or cells,
        partitions=1 if in_order else threads,
    )
    return np.concatenate([header, np.asarray(words, np.int64)])


def workspace(size: int) -> Array:
    """The second argument of `launch`, with `size` bytes for the threads to share out."""
    memory = np.empty(size + entry.WORKSPACE_HEADER, np.uint8)
    memory[: ir.WORD] = 0
    return memory


def capacity(workspace: Array) -> int:
    return len(workspace) - entry.WORKSPACE_HEADER


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def _python_function(address: int, bound: object) -> Any:
    definition = immortal(_MethodDefinition(b"gemmsmith", address, _METH_FASTCALL, None))
    pointer, thing = ctypes.c_void_p, ctypes.py_object
    create = python_api("PyCFunction_NewEx", thing, pointer, thing, pointer)
    return create(ctypes.addressof(definition), bound, None)
