"""A real GPU, through NVIDIA's cuda-bindings. This has run only against a fake driver."""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np

from gemmsmith.cuda import targets
from gemmsmith.cuda.devices import Bytes, Device


@cache
def bindings() -> Any:
    try:
        driver = importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        raise RuntimeError(
            "running on a GPU needs NVIDIA's cuda-bindings: `pip install cuda-bindings`. "
            "Without a GPU, use Handle(device='cuda-sim')"
        ) from error
    try:
        _checked("cuInit", driver.cuInit(0))
    except RuntimeError as error:
        raise RuntimeError(
            f"no NVIDIA GPU can be used ({error}). Install NVIDIA's display driver, "
            "or without a GPU use Handle(device='cuda-sim')"
        ) from error
    return driver


def _call(name: str, *arguments: Any) -> Any:
    return _call_in(bindings(), name, *arguments)


def _call_in(driver: Any, name: str, *arguments: Any) -> Any:
    return _checked(name, getattr(driver, name)(*arguments))


def _checked(name: str, returned: tuple[Any, ...]) -> Any:
    """Every function gives its status, and then its result if it has one."""
    status, *results = returned
    if int(status):
        kind = MemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else RuntimeError
        raise kind(f"{name} failed with {status.name}")
    return results[0] if results else None


@cache
def gpu(ordinal: int) -> Gpu:
    if ordinal >= (count := _call("cuDeviceGetCount")):
        raise ValueError(f"there is no device cuda:{ordinal}: this machine has {count}")
    return Gpu(ordinal)


def gpu_holding(address: int) -> Gpu:
    attribute = bindings().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return gpu(int(_call("cuPointerGetAttribute", attribute, address)) if address else 0)


class Gpu(Device):
    """It works in the primary context, which PyTorch, CuPy and JAX use too."""

    def __init__(self, ordinal: int) -> None:
        self.name, self.ordinal = f"cuda:{ordinal}", ordinal
        device, names = _call("cuDeviceGet", ordinal), bindings().CUdevice_attribute
        major, minor = (
            _call("cuDeviceGetAttribute", attribute, device)
            for attribute in (
                names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self.target = targets.best_for(10 * major + minor)
        self._context = _call("cuDevicePrimaryCtxRetain", device)
        self._functions: dict[str, Any] = {}
        self._call = partial(_call_in, bindings())

    def allocate(self, size: int, stream: int) -> int:
        with self._current():
            return int(self._call("cuMemAllocAsync", max(size, 1), stream))

    def free(self, address: int, stream: int) -> None:
        with self._current():
            self._call("cuMemFreeAsync", address, stream)

    def upload(self, address: int, data: Bytes, stream: int) -> None:
        """The driver has staged pageable memory when it returns. The user's may be pinned."""
        pageable = data.copy()
        with self._current():
            self._call("cuMemcpyHtoDAsync", address, pageable.ctypes.data, data.size, stream)

    def download(self, address: int, size: int, stream: int) -> Bytes:
        data = np.empty(size, np.uint8)
        with self._current():
            self._call("cuMemcpyDtoHAsync", data.ctypes.data, address, size, stream)
            self._call("cuStreamSynchronize", stream)
        return data

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        with self._current():
            self._call("cuMemcpyDtoDAsync", target, source, size, stream)

    def launch(
        self, ptx: str, blocks: int, threads: int, words: Sequence[int], stream: int
    ) -> None:
        values = np.array(words, np.int64)
        pointers = values.ctypes.data + values.itemsize * np.arange(len(words), dtype=np.uint64)
        with self._current():
            if ptx not in self._functions:
                module = self._call("cuModuleLoadData", ptx.encode() + b"\0")
                self._functions[ptx] = self._call("cuModuleGetFunction", module, b"kernel")
            sizes = blocks, 1, 1, threads, 1, 1
            self._call(
                "cuLaunchKernel", self._functions[ptx], *sizes, 0, stream, pointers.ctypes.data, 0
            )

    def follow(self, earlier: int, stream: int) -> None:
        if (earlier or 1) == (stream or 1):  # both 0 and 1 stand for the legacy default stream
            return
        with self._current():
            event = self._call(
                "cuEventCreate", int(bindings().CUevent_flags.CU_EVENT_DISABLE_TIMING)
            )
            self._call("cuEventRecord", event, earlier)
            self._call("cuStreamWaitEvent", stream, event, 0)
            self._call("cuEventDestroy", event)

    @contextmanager
    def _current(self) -> Iterator[None]:
        self._call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent")
