"""A real GPU, through NVIDIA's driver."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any

import numpy as np

from gemmsmith.cuda import targets
from gemmsmith.cuda.codegen import writer
from gemmsmith.cuda.launches import SHARED_BYTES, AnyMap, Launch
from gemmsmith.cuda.runtime import bindings
from gemmsmith.cuda.runtime.bindings import call
from gemmsmith.cuda.runtime.devices import Bytes, Device, Encoder, Launcher
from gemmsmith.cuda.runtime.launcher import EncodedMaps, GpuLauncher, Parameters, configured
from gemmsmith.ir.gpu import KERNEL

_SMALL_UPLOAD = 4 * writer.MOST_BYTES


@cache
def gpu(ordinal: int) -> Gpu:
    if ordinal >= (count := call("cuDeviceGetCount")):
        raise ValueError(f"there is no device cuda:{ordinal}: this machine has {count}")
    return Gpu(ordinal)


def gpu_holding(address: int) -> Gpu:
    attribute = bindings.driver().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return gpu(int(call("cuPointerGetAttribute", attribute, address)) if address else 0)


class Gpu(Device):
    """It works in the primary context, which PyTorch, CuPy and JAX use too."""

    def __init__(self, ordinal: int) -> None:
        self.name, self.ordinal = f"cuda:{ordinal}", ordinal
        device, names = call("cuDeviceGet", ordinal), bindings.driver().CUdevice_attribute
        major, minor, processors = (
            call("cuDeviceGetAttribute", getattr(names, f"CU_DEVICE_ATTRIBUTE_{name}"), device)
            for name in (
                "COMPUTE_CAPABILITY_MAJOR",
                "COMPUTE_CAPABILITY_MINOR",
                "MULTIPROCESSOR_COUNT",
            )
        )
        self._context = call("cuDevicePrimaryCtxRetain", device)
        self._functions: dict[tuple[str, int], Any] = {}
        self._parameters: dict[tuple[Any, ...], Parameters | None] = {}
        self._architecture = architecture = targets.best_for(10 * major + minor)
        has_own_kernel = (major, minor) in ((9, 0), (10, 0))
        sizes = range(2, targets.LARGEST_CLUSTER + 1) if has_own_kernel else ()
        probes = (Launch(size, writer.THREADS, SHARED_BYTES, size) for size in sizes)
        clusters = [self._room_for(writer.ptx(architecture), probe) for probe in probes]
        self.target = targets.Target(architecture, (processors, *clusters))

    def allocate(self, size: int, stream: int) -> int:
        """In whole vectors: memcheck counts all 16 bytes of a `cp.async` that reads fewer."""
        with self._current():
            return int(call("cuMemAllocAsync", -(-max(size, 1) // 16) * 16, stream))

    def free(self, address: int, stream: int) -> None:
        with self._current():
            call("cuMemFreeAsync", address, stream)

    def upload(self, address: int, data: Bytes, stream: int) -> None:
        if data.size > _SMALL_UPLOAD and not self.is_capturing(stream):
            pageable = data.copy()  # which the driver has staged when it returns
            with self._current():
                call("cuMemcpyHtoDAsync", address, pageable.ctypes.data, data.size, stream)
            return
        with self._current():
            function, sizes = self._writer, (1, 1, 1, writer.THREADS, 1, 1, 0)
            for start in range(0, data.size, writer.MOST_BYTES):
                part = data[start : start + writer.MOST_BYTES].tobytes()
                record = ctypes.create_string_buffer(part, writer.MOST_BYTES)
                own = record, ctypes.c_uint64(address + start), ctypes.c_uint64(len(part))
                pointers = (ctypes.c_void_p * len(own))(*map(ctypes.addressof, own))
                call("cuLaunchKernel", function, *sizes, stream, ctypes.addressof(pointers), 0)

    def download(self, address: int, size: int, stream: int) -> Bytes:
        data = np.empty(size, np.uint8)
        with self._current():
            call("cuMemcpyDtoHAsync", data.ctypes.data, address, size, stream)
            call("cuStreamSynchronize", stream)
        return data

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        with self._current():
            call("cuMemcpyDtoDAsync", target, source, size, stream)

    def clear(self, address: int, size: int, stream: int) -> None:
        with self._current():
            call("cuMemsetD8Async", address, 0, size, stream)

    def load(self, ptx: str, launch: Launch) -> Launcher | None:
        clusters = launch.cluster_size, launch.preferred_cluster_size
        key = ptx, launch.threads, launch.shared_bytes, launch.buffers, clusters
        if key not in self._parameters:
            self._parameters[key] = self._loaded(ptx, launch)
        shared = self._parameters[key]
        return None if shared is None else GpuLauncher(shared, launch)

    def _loaded(self, ptx: str, launch: Launch) -> Parameters | None:
        if launch.cluster_size > 1 and not self._room_for(ptx, launch):
            return None
        function, overlaps = self._function(ptx, launch), self._architecture.overlaps_launches
        return Parameters(self._context, function, launch, overlaps)

    def encoder(self, maps: Sequence[AnyMap]) -> Encoder:
        encoded, lock = EncodedMaps(len(maps)), threading.Lock()
        with self._current():
            encoded.describe(maps)

        def encode(addresses: Sequence[int]) -> bytes:
            with lock, self._current():
                encoded.point_at(addresses)
                return bytes(encoded)

        return encode

    def follow(self, earlier: int, stream: int) -> None:
        if (earlier or 1) == (stream or 1):  # both 0 and 1 stand for the legacy default stream
            return
        with self._current(), _event("DISABLE_TIMING") as event:
            call("cuEventRecord", event, earlier)
            call("cuStreamWaitEvent", stream, event, 0)

    def is_capturing(self, stream: int) -> bool:
        with self._current():
            return bool(call("cuStreamIsCapturing", stream))

    def seconds(self, work: Callable[[], object], stream: int) -> float:
        """How long the device takes over what `work` gives the stream. This waits for it."""
        with self._current(), _event("DEFAULT") as start, _event("DEFAULT") as stop:
            call("cuEventRecord", start, stream)
            work()
            call("cuEventRecord", stop, stream)
            call("cuEventSynchronize", stop)
            return float(call("cuEventElapsedTime", start, stop)) / 1e3

    @cached_property
    def _writer(self) -> Any:
        return self._function(writer.ptx(self._architecture), Launch(1, writer.THREADS))

    def _function(self, ptx: str, launch: Launch) -> Any:
        """The limit on shared memory is set for a function, so each size has its own."""
        if (key := (ptx, launch.shared_bytes)) not in self._functions:
            names = bindings.driver().CUfunction_attribute
            most_shared = names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            with self._current():
                module = call("cuModuleLoadData", ptx.encode() + b"\0")
                function = call("cuModuleGetFunction", module, KERNEL.encode())
                call("cuFuncSetAttribute", function, most_shared, launch.shared_bytes)
            self._functions[key] = function
        return self._functions[key]

    def _room_for(self, ptx: str, launch: Launch) -> int:
        config = configured(launch._replace(preferred_cluster_size=0), overlaps=False)
        with self._current():
            return int(call("cuOccupancyMaxActiveClusters", self._function(ptx, launch), config))

    @contextmanager
    def _current(self) -> Iterator[None]:
        call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            call("cuCtxPopCurrent")


@contextmanager
def _event(flag: str) -> Iterator[Any]:
    event = call("cuEventCreate", int(getattr(bindings.driver().CUevent_flags, f"CU_EVENT_{flag}")))
    try:
        yield event
    finally:
        call("cuEventDestroy", event)
