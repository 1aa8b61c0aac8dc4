"""This machine's multiply-add peak and memory bandwidth, measured with tiny generated kernels."""

import ctypes
import operator
import platform
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from benchmarks.data import Array, aligned
from benchmarks.machine import CORES
from benchmarks.row import Entry
from benchmarks.timing import best_times
from gemmsmith import ir
from gemmsmith.jit import compiler, loader

FEATURES = compiler.host_features()
VECTOR_BYTES = 64 if "avx512f" in FEATURES else 32 if "avx" in FEATURES else 16
REGISTERS = 32 if "avx512f" in FEATURES or platform.machine() in ("aarch64", "arm64") else 16
ACCUMULATORS = REGISTERS * 3 // 4  # more than latency times ports, and few enough not to spill
STEPS = 10_000_000  # long enough to hide the start of Python's threads
BUFFER_BYTES = max(256, 32 * CORES) * 2**20  # well beyond the caches
STREAMS = 4  # one sequential stream does not keep enough of a core's cache misses in flight
DTYPES = [np.dtype(np.float32), np.dtype(np.float64)]


class Work(NamedTuple):
    """What no implementation of a row can avoid."""

    flops: int
    dtype: np.dtype[Any]
    bytes_read: int
    bytes_written: int


@dataclass(frozen=True)
class Limits:
    """Rates for all cores together, in each second. A copy counts both bytes read and written."""

    flops: dict[np.dtype[Any], float]
    read_bytes: float
    copy_bytes: float

    def least_seconds(self, work: Work) -> float:
        """The time that the tighter limit allows. Data that stays in a cache can beat it."""
        copied = 2 * min(work.bytes_read, work.bytes_written)
        rest = work.bytes_read + work.bytes_written - copied
        moving = copied / self.copy_bytes + rest / self.read_bytes
        return max(work.flops / self.flops[work.dtype], moving)


def vector_of(dtype: np.dtype[Any]) -> ir.Type:
    return ir.Type.of(dtype).vector(VECTOR_BYTES // dtype.itemsize)


def multiply_adds(type: ir.Type, source: ir.Pointer, out: ir.Pointer, steps: ir.Value) -> None:
    x = source.load(type)
    sums = [ir.Variable(x + i) for i in range(ACCUMULATORS)]  # distinct, or LLVM merges them
    with ir.loop(steps):
        for total in sums:
            total.value = ir.multiply_add(x, x, total.value)
    out.store(reduce(operator.add, [total.value for total in sums]))


def read(source: ir.Pointer, out: ir.Pointer, size: ir.Value) -> None:
    type, length = vector_of(np.dtype(np.int32)), size // STREAMS
    sums = [ir.Variable(ir.constant(0, type)) for _ in range(STREAMS)]
    with ir.loop(length, step=VECTOR_BYTES) as offset:
        for stream, total in enumerate(sums):
            total.value += (source + (stream * length + offset)).load(type)
    out.store(reduce(operator.add, [total.value for total in sums]))


def copy(source: ir.Pointer, out: ir.Pointer, size: ir.Value) -> None:
    with ir.loop(size, step=VECTOR_BYTES) as offset:
        (out + offset).store((source + offset).load(vector_of(np.dtype(np.int32))))


def compiled(generate: Callable[..., None]) -> Callable[[Array, Array, int], None]:
    """`generate(source, out, count)` as a function that runs without the GIL."""
    features = ",".join(f"+{name}" for name in sorted(FEATURES))
    module = ir.Module(ir.Machine(compiler.host_triple(), "generic", features))
    with ir.function(module, "main", [ir.PTR, ir.PTR, ir.I64]) as (source, out, count):
        generate(ir.Pointer(source), ir.Pointer(out), count)
    address = loader.load(compiler.object_code(module), ["main"])["main"]
    native = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)(address)
    return lambda source, out, count: native(source.ctypes.data, out.ctypes.data, count)


def measure(rounds: int) -> Limits:
    share = BUFFER_BYTES // CORES // 4096 * 4096
    sources = [aligned(np.ones(share, np.uint8)) for _ in range(CORES)]
    outs = [aligned(source) for source in sources]

    with ThreadPoolExecutor(CORES) as pool:

        def on_all_cores(generate: Callable[..., None], data: Sequence[Array], count: int) -> Entry:
            kernel = compiled(generate)
            return Entry(lambda: list(pool.map(kernel, data, outs, [count] * CORES)))

        entries: dict[Any, Entry] = {
            read: on_all_cores(read, sources, share),
            copy: on_all_cores(copy, sources, share),
        }
        for dtype in DTYPES:
            ones = [np.ones(vector_of(dtype).lanes, dtype)] * CORES
            entries[dtype] = on_all_cores(partial(multiply_adds, vector_of(dtype)), ones, STEPS)
        seconds = best_times(entries, rounds)

    vector_flops = 2 * ACCUMULATORS * STEPS * CORES
    return Limits(
        flops={dtype: vector_flops * vector_of(dtype).lanes / seconds[dtype] for dtype in DTYPES},
        read_bytes=share * CORES / seconds[read],
        copy_bytes=2 * share * CORES / seconds[copy],
    )
