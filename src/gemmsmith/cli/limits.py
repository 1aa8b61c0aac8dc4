"""This machine's multiply-add peak and memory bandwidth, measured with tiny generated kernels."""

from __future__ import annotations

import ctypes
import operator
import platform
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from gemmsmith import ir
from gemmsmith.cli.alignment import aligned
from gemmsmith.cli.timing import Entry, best_times
from gemmsmith.graph.dtypes import FLOAT32, FLOAT64, DType
from gemmsmith.jit import compiler, loader
from gemmsmith.operands.arrays import Array

FEATURES = compiler.host_features()
VECTOR_BYTES = 64 if "avx512f" in FEATURES else 32 if "avx" in FEATURES else 16
REGISTERS = 32 if "avx512f" in FEATURES or platform.machine() in ("aarch64", "arm64") else 16
ACCUMULATORS = REGISTERS * 3 // 4  # more than latency times ports, and few enough not to spill
STEPS = 10_000_000  # long enough to hide the start of Python's threads
BUFFER_BYTES, BYTES_PER_CORE = 256 << 20, 32 << 20  # the larger is well beyond the caches
STREAMS = 4  # one sequential stream does not keep enough of a core's cache misses in flight
DTYPES = [FLOAT32, FLOAT64]


class Work(NamedTuple):
    """What no implementation of a problem can avoid."""

    flops: int
    dtype: DType
    bytes_read: int
    bytes_written: int

    @property
    def bytes_moved(self) -> int:
        return self.bytes_read + self.bytes_written


@dataclass(frozen=True)
class Limits:
    """Rates for the cores together, in each second. A copy counts both bytes read and written."""

    cores: int
    flops: dict[DType, float]
    read_bytes: float
    copy_bytes: float

    def least_seconds(self, work: Work) -> float:
        """The time that the tighter limit allows. Data that stays in a cache can beat it."""
        copied = 2 * min(work.bytes_read, work.bytes_written)
        rest = work.bytes_moved - copied
        moving = copied / self.copy_bytes + rest / self.read_bytes
        return max(work.flops / self.flops[peak_dtype(work.dtype)], moving)

    def __str__(self) -> str:
        peaks = ", ".join(f"{rate / 1e9:.0f} GFLOP/s in {x}" for x, rate in self.flops.items())
        return (
            f"Limits of {self.cores} core{'s' * (self.cores != 1)}: {peaks}, "
            f"{self.read_bytes / 1e9:.1f} GB/s reading, {self.copy_bytes / 1e9:.1f} GB/s copying"
        )


def peak_dtype(dtype: DType) -> DType:
    """The measured type whose peak stands for `dtype`'s."""
    return FLOAT64 if dtype in (np.float64, np.complex128) else FLOAT32


def vector_of(dtype: DType) -> ir.Type:
    return ir.Type.of(dtype).vector(VECTOR_BYTES // dtype.itemsize)


def multiply_adds(type: ir.Type, source: ir.Pointer, out: ir.Pointer, steps: ir.Value) -> None:
    x = source.load(type)
    accumulators = [
        ir.Variable(x + i) for i in range(ACCUMULATORS)
    ]  # distinct, or LLVM merges them
    with ir.loop(steps):
        for total in accumulators:
            total.value = ir.multiply_add(x, x, total.value)
    out.store(reduce(operator.add, [total.value for total in accumulators]))


def read(source: ir.Pointer, out: ir.Pointer, size: ir.Value) -> None:
    type, length = vector_of(np.dtype(np.int32)), size // STREAMS
    accumulators = [ir.Variable(ir.constant(0, type)) for _ in range(STREAMS)]
    with ir.loop(length, step=VECTOR_BYTES) as offset:
        for stream, total in enumerate(accumulators):
            total.value += (source + (stream * length + offset)).load(type)
    out.store(reduce(operator.add, [total.value for total in accumulators]))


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


def measure(cores: int, rounds: int) -> Limits:
    share = max(BUFFER_BYTES // cores, BYTES_PER_CORE) // 4096 * 4096
    sources = [aligned(np.ones(share, np.uint8)) for _ in range(cores)]
    outs = [aligned(source) for source in sources]

    with ThreadPoolExecutor(cores) as pool:

        def on_all_cores(generate: Callable[..., None], data: Sequence[Array], count: int) -> Entry:
            kernel = compiled(generate)
            return Entry(lambda: list(pool.map(kernel, data, outs, [count] * cores)))

        entries: dict[Any, Entry] = {
            read: on_all_cores(read, sources, share),
            copy: on_all_cores(copy, sources, share),
        }
        for dtype in DTYPES:
            ones = [np.ones(vector_of(dtype).lanes, dtype)] * cores
            entries[dtype] = on_all_cores(partial(multiply_adds, vector_of(dtype)), ones, STEPS)
        seconds = best_times(entries, rounds)

    vector_flops = 2 * ACCUMULATORS * STEPS * cores
    return Limits(
        cores=cores,
        flops={dtype: vector_flops * vector_of(dtype).lanes / seconds[dtype] for dtype in DTYPES},
        read_bytes=share * cores / seconds[read],
        copy_bytes=2 * share * cores / seconds[copy],
    )
