"""Linking object code into the process."""

import sys
from pathlib import Path

import pytest

from tests import processes

SCATTER_FREE_PAGES = """
import ctypes, mmap

libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_size_t

def reserve(size):
    return libc.mmap(None, ctypes.c_size_t(size), 0, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, None)

def scatter(holes=32, gap=5 << 30):
    "Leave single free pages, too far apart for x86 or ARM, as the next that mmap hands out."
    start = reserve(holes * gap)
    while reserve(mmap.PAGESIZE) > start:
        pass
    for address in range(start + gap // 2, start + holes * gap, gap):
        assert libc.munmap(ctypes.c_size_t(address), mmap.PAGESIZE) == 0
"""


@pytest.mark.skipif(sys.platform != "linux", reason="relies on the order in which mmap fills gaps")
def test_code_reaches_its_constants_and_the_c_library_wherever_pages_are_free():
    processes.run(
        SCATTER_FREE_PAGES,
        """
        from gemmsmith import ir
        from gemmsmith.jit import loader
        from tests.ir.running import procedure

        load = loader.load
        loader.load = lambda *arguments: scatter() or load(*arguments)

        def generate(numbers, process):
            numbers.store(numbers.load(ir.F32.vector(4)) * ir.constants([2, 3, 5, 7], ir.F32))
            process.store(ir.call("getpid", ir.I32))

        numbers, process = np.ones(4, np.float32), np.zeros(1, np.int32)
        procedure(generate, 2)(numbers, process)
        assert (numbers.tolist(), process.item()) == ([2, 3, 5, 7], os.getpid())
        check()
        """,
        before=f"import sys; sys.path.append({str(Path(__file__).parents[2])!r})",
    )
