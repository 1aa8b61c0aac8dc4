"""Other libraries' arrays on a GPU, with no copy. PyTorch's have an adapter of their own."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from gemmsmith.cuda.runtime import driver
from gemmsmith.cuda.runtime.devices import Device, Stream
from gemmsmith.graph import dtypes
from gemmsmith.kernel.layout import Layout
from gemmsmith.operands.gpu import dlpack
from gemmsmith.operands.gpu.arrays import OURS, DeviceArray, Library


class _CuPy(Library):
    def kind(self) -> type:
        return sys.modules["cupy"].ndarray  # type: ignore[no-any-return]

    def stream(self, device: Device) -> int:
        current = sys.modules["cupy"].cuda.get_current_stream(device.ordinal)
        return Stream(current.ptr, current)

    def empty(self, device: Device, layout: Layout, stream: int) -> DeviceArray:
        """Its pool keeps each stream's memory apart, by the stream that is current."""
        cupy = sys.modules["cupy"]
        with cupy.cuda.Device(device.ordinal):
            current = cupy.cuda.get_current_stream()
            with current if current.ptr == stream else _as_cupys(stream):
                memory = cupy.cuda.alloc(math.prod(layout.shape) * layout.dtype.itemsize)
            array = cupy.ndarray(layout.shape, layout.dtype, memory, layout.strides)
        return self.array(device, memory.ptr, layout, stream, array)

    def results(self, arrays: Sequence[DeviceArray]) -> list[Any]:
        return [array.owner for array in arrays]

    def shown(self, array: DeviceArray) -> Any:
        return sys.modules["cupy"].from_dlpack(replace(array, is_writable=True))


def _as_cupys(stream: int) -> Any:
    kind, owner = sys.modules["cupy"].cuda.Stream, getattr(stream, "owner", None)
    return owner if isinstance(owner, kind) else kind.from_external(Stream(stream, owner))


class _Jax(Library):
    """It shows no stream. So work goes to the default one, and each side waits for the other."""

    keeps_strides = False

    def kind(self) -> type:
        return sys.modules["jax"].Array  # type: ignore[no-any-return]

    def empty(self, device: Device, layout: Layout, stream: int) -> DeviceArray:
        jax, size = sys.modules["jax"], math.prod(layout.shape) * layout.dtype.itemsize
        home = next(
            x for x in jax.local_devices(backend="gpu") if x.local_hardware_id == device.ordinal
        )
        with jax.ensure_compile_time_eval():
            capsule = dlpack.capsule_of(
                jax.numpy.empty(max(size, 1), np.uint8, device=home), stream
            )
        return self.array(device, dlpack.read(capsule).address, layout, stream, capsule)

    def results(self, arrays: Sequence[DeviceArray]) -> list[Any]:
        """Reading one makes JAX's own stream wait, before it can reuse the operands' memory."""
        jax = sys.modules["jax"]
        with jax.ensure_compile_time_eval():
            results = [jax.dlpack.from_dlpack(array) for array in arrays]
            self._read([result for result in results if result.size][:1])
        return results

    @cached_property
    def _read(self) -> Any:
        return sys.modules["jax"].jit(lambda arrays: [x.ravel()[0] for x in arrays])


_CUPY, _JAX = _CuPy(), _Jax()
_BY_PACKAGE = {"cupy": _CUPY, "jax": _JAX, "jaxlib": _JAX}


def borrowed(value: Any, what: str) -> DeviceArray:
    """Ready in the order of its library's current stream, or of the one that it names."""
    if isinstance(value, DeviceArray):
        return value
    packages = (kind.__module__.partition(".")[0] for kind in type(value).__mro__)
    library = next((_BY_PACKAGE[name] for name in packages if name in _BY_PACKAGE), OURS)
    array = (
        _by_dlpack(value, library) if hasattr(value, "__dlpack__") else _by_interface(value, what)
    )
    dtype = dtypes.supported(array.dtype, what)
    size = dtypes.real_part(dtype).itemsize
    if dtype != array.dtype or any(x % size for x in (array.address, *array.strides)):
        raise ValueError(f"{what} is on a GPU, where elements must be aligned and in native order")
    return replace(array, is_writable=False) if library is _JAX else array


def _by_dlpack(value: Any, library: Library) -> DeviceArray:
    device = driver.gpu(value.__dlpack_device__()[1])
    stream = library.stream(device)
    capsule = dlpack.capsule_of(value, int(stream))
    address, shape, strides, dtype, is_writable = dlpack.read(capsule)
    return DeviceArray(
        device, address, shape, strides, dtype, stream, capsule, library, is_writable
    )


def _by_interface(value: Any, what: str) -> DeviceArray:
    interface = value.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError(f"{what} is a masked array, whose mask would be lost")
    (address, is_read_only), shape = interface["data"], tuple(interface["shape"])
    device, dtype = driver.gpu_holding(address), np.dtype(interface["typestr"])
    strides = tuple(interface.get("strides") or Layout.contiguous(0, dtype, shape).strides)
    stream = Stream(interface.get("stream") or 0, value)
    return DeviceArray(
        device, address, shape, strides, dtype, stream, value, OURS, not is_read_only
    )
