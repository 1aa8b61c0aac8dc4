"""Runs NEON kernels under QEMU, behind the library's own loader and entry point.

Loading AArch64 code links it into a small program instead. Launching it copies the buffers into a
file, which that program maps. Each buffer keeps its place within a page and lies between
unreadable pages, so a stray access faults as it would on real hardware.
"""

import itertools
import mmap
import os
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

from gemmsmith.cpu.threads import pool
from gemmsmith.cpu.threads.protocol import Launch, Worker
from gemmsmith.jit import loader

QEMU, ASSEMBLER, LINKER = "qemu-aarch64-static", "aarch64-linux-gnu-as", "aarch64-linux-gnu-ld"
PAGE = mmap.PAGESIZE
_ELF_AARCH64 = 183
_BASE = 0x200_0000_0000
_DENSE = 64 << 20  # up to this extent, the gaps between a buffer's elements are copied too

# The file is standard input. It starts with two lists, each ending in a zero: the pages to make
# unreadable, and the three arguments of each call.
_HARNESS = f"""
    .global _start
_start:
    mov x0, 0; mov x1, 0; mov x2, 2; mov x8, 62; svc 0                  // lseek to the end
    mov x1, x0; mov x0, {_BASE}; mov x2, 3; mov x3, 0x11; mov x4, 0; mov x5, 0
    mov x8, 222; svc 0                                                  // mmap, shared and fixed
    mov x19, x0
protect:
    ldr x0, [x19], 8; cbz x0, call
    mov x1, {PAGE}; mov x2, 0; mov x8, 226; svc 0                       // mprotect
    cbz x0, protect; b exit
call:
    ldr x0, [x19], 8; cbz x0, exit
    ldp x1, x2, [x19], 16; bl kernel; b call
exit:
    mov x8, 93; svc 0
    .global sched_yield
sched_yield:
    ret
"""

_programs = {}  # by the negative numbers that stand for their addresses


def require_tools():
    if missing := [tool for tool in (QEMU, ASSEMBLER, LINKER) if not shutil.which(tool)]:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"needs {', '.join(missing)}, from qemu-user-static and binutils-aarch64-linux-gnu")


def install(monkeypatch):
    """Send AArch64 kernels to the emulator. Kernels for this machine still run natively."""
    require_tools()
    the_pool = pool.the_pool()
    native_load, native_launch = loader.load, the_pool.launch

    def load(code, exports, *others):
        if int.from_bytes(code[18:20], "little") != _ELF_AARCH64:
            return native_load(code, exports, *others)
        return {name: _link(code, name) for name in exports}

    def launch(record, workspace, *buffers):
        if record[Launch.names.index("kernel")] not in _programs:
            return native_launch(record, workspace, *buffers)
        _emulate(record, buffers)
        return True

    monkeypatch.setattr(loader, "load", load)
    monkeypatch.setattr(the_pool, "launch", launch)


@cache
def _folder():
    folder = tempfile.TemporaryDirectory(prefix="gemmsmith-neon-")
    _run(ASSEMBLER, "-o", Path(folder.name, "harness.o"), input=_HARNESS)
    return folder


def _link(code, name):
    address = -1 - len(_programs)
    program = Path(_folder().name, f"kernel{address}")
    compiled = program.with_suffix(".o")
    compiled.write_bytes(code)
    alias = [] if name == "kernel" else [f"--defsym=kernel={name}"]
    _run(LINKER, "-static", *alias, "-o", program, program.with_name("harness.o"), compiled)
    _programs[address] = program
    return address


def _emulate(record, buffers):
    """Run each thread's share of the cells in turn, the last share first."""
    launch = dict(zip(Launch.names, record.tolist(), strict=False))
    threads, cells = launch["threads"], launch["cells"]
    words = record[len(Launch.names) :]
    table = np.zeros(len(buffers), np.int64)
    workers = np.zeros((threads, len(Worker.names)), np.int64)
    scratch = [_dirty_scratch(launch["scratch_bytes"]) for _ in range(threads)]
    arrays = [words, table, workers, *scratch, *buffers]
    image = _Image(arrays)

    table[:] = [image.address(buffer) for buffer in buffers]
    shared = {"words": image.address(words), "buffers": image.address(table)}
    shared["countdown"] = 1 << 62
    workers[:] = [Worker.laid_out(scratch=image.address(own), **shared) for own in scratch]
    calls = [
        (image.address(workers[i]), cells * i // threads, cells * (i + 1) // threads)
        for i in reversed(range(threads))
    ]
    script = np.array([*image.guards, 0, *itertools.chain(*calls), 0], np.int64)

    with tempfile.TemporaryFile() as file:
        file.truncate(image.size)
        memory = mmap.mmap(file.fileno(), image.size)
        memory[: script.nbytes] = script.tobytes()
        pairs = [image.twins(array, memory) for array in arrays if array.size]
        for ours, theirs in pairs:
            theirs[...] = ours
        _run(QEMU, _programs[launch["kernel"]], stdin=file)
        for ours, theirs in pairs:
            if ours.flags.writeable and ours.tobytes() != theirs.tobytes():
                ours[...] = theirs


def _dirty_scratch(size):
    """NaNs that end at the end of a page."""
    pages = np.frombuffer(mmap.mmap(-1, (size // PAGE + 1) * PAGE), np.uint8)
    pages[:] = 0xFF
    return pages[len(pages) - max(size, 1) :]


class _Image:
    """Where the pages of some arrays go in the file. Arrays that share a page still do there."""

    def __init__(self, arrays):
        self._runs = []
        for low, high in sorted(byte_bounds(array) for array in arrays if array.size):
            low, high = low & -PAGE, (high + PAGE - 1) & -PAGE
            if self._runs and low < self._runs[-1][1]:
                self._runs[-1][1] = max(self._runs[-1][1], high)
            else:
                self._runs.append([low, high])
        self.size = 16 * PAGE  # for the harness's lists
        self.guards = [_BASE + self.size - PAGE]
        for run in self._runs:
            run.append(self.size)
            self.size += run[1] - run[0] + PAGE
            self.guards.append(_BASE + self.size - PAGE)

    def address(self, array):
        if not array.size:
            return self.guards[0]
        here = array.ctypes.data
        return next(_BASE + at + here - low for low, high, at in self._runs if low <= here < high)

    def twins(self, array, memory):
        """The array, or every byte of its extent, and the same in the file."""
        low, high = byte_bounds(array)
        if high - low <= _DENSE:
            array = np.asarray(_Bytes(low, high, array.flags.writeable))
        offset = self.address(array) - _BASE
        return array, np.ndarray(array.shape, array.dtype, memory, offset, array.strides)


class _Bytes:
    def __init__(self, low, high, writeable):
        data = low, not writeable
        self.__array_interface__ = {"data": data, "shape": (high - low,), "typestr": "|u1"}


def _run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, f"{command[0]} gave {done.returncode}: {done.stderr}"
