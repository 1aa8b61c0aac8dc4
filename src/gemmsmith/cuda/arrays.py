"""Arrays in a device's memory: ours, and other libraries' seen through either protocol."""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from gemmsmith.cuda import dlpack, driver
from gemmsmith.cuda.devices import Bytes, Device
from gemmsmith.graph import dtypes
from gemmsmith.graph.nodes import Shape
from gemmsmith.kernel.layout import Layout

Array = np.ndarray[Any, Any]


class Allocation:
    """Memory that is given back, in its stream's order, once nothing refers to it."""

    def __init__(self, device: Device, size: int, stream: int) -> None:
        self.address = device.allocate(size, stream)
        weakref.finalize(self, device.free, self.address, stream).atexit = False


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """Pass it to another library by DLPack or `__cuda_array_interface__`, or to `np.asarray`.

    Its values are ready in the order of `stream`.
    """

    device: Device
    address: int
    shape: Shape
    strides: tuple[int, ...]
    dtype: dtypes.DType
    stream: int
    owner: object
    is_writable: bool = True

    @classmethod
    def empty(cls, device: Device, layout: Layout, stream: int, remainder: int = 0) -> DeviceArray:
        """Its first element is `remainder` bytes past a multiple of 16."""
        array = cls(device, 0, layout.shape, layout.strides, layout.dtype, stream, None)
        low, high = array._reach
        margin = (remainder + low) % 16
        memory = Allocation(device, margin + high - low, stream)
        return replace(array, address=memory.address + margin - low, owner=memory)

    @classmethod
    def uploaded(cls, device: Device, values: Array, stream: int) -> DeviceArray:
        """With the same strides and alignment, so that what runs does not depend on the copying."""
        layout = Layout(0, values.dtype, values.shape, values.strides)
        array = cls.empty(device, layout, stream, remainder_of(values))
        if values.size:
            low, high = array._reach
            data = np.zeros(high - low, np.uint8)
            array._among(data)[...] = values
            device.upload(array.address + low, data, stream)
        return array

    @classmethod
    def constant(cls, device: Device, values: Array, stream: int) -> DeviceArray:
        """A contiguous array of our own, fully aligned."""
        array = cls.empty(device, Layout.contiguous(0, values.dtype, values.shape), stream)
        device.upload(array.address, values.reshape(-1).view(np.uint8), stream)
        return array

    def copied(self, stream: int) -> DeviceArray:
        layout, (low, high) = Layout(0, self.dtype, self.shape, self.strides), self._reach
        other = self.empty(self.device, layout, stream, self.address % 16)
        self.device.copy(other.address + low, self.address + low, high - low, stream)
        return other

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def shadow(self) -> Array:
        """A NumPy array at the same addresses, for finding overlaps. It must never be read."""
        fields = {
            "typestr": f"|V{self.dtype.itemsize}",
            "data": (self.address or 1, not self.is_writable),
        }
        interface = {"version": 3, "shape": self.shape, "strides": self.strides, **fields}
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    @property
    def _reach(self) -> tuple[int, int]:
        """The bytes that it covers, from its first element."""
        spans = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        low, high = sum(x for x in spans if x < 0), sum(x for x in spans if x > 0)
        return (low, high + self.dtype.itemsize) if self.size else (0, 0)

    def _among(self, data: Bytes) -> Array:
        return np.ndarray(self.shape, self.dtype, data, -self._reach[0], self.strides)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError(f"an array on {self.device.name} cannot be read without a copy")
        if not self.size:
            return np.empty(self.shape, dtype or self.dtype)
        low, high = self._reach
        data = self.device.download(self.address + low, high - low, self.stream)
        return np.asarray(self._among(data), dtype)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        where = {
            "data": (self.address if self.size else 0, not self.is_writable),
            "stream": self.stream or 1,
        }
        return {
            "version": 3,
            "shape": self.shape,
            "strides": self.strides,
            "typestr": self.dtype.str,
            **where,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self.device.ordinal

    def __dlpack__(self, *, stream: int | None = None, **_: Any) -> Any:
        if stream != -1:
            self.device.follow(self.stream, stream or 0)
        tensor = dlpack.Tensor(self.address, self.shape, self.strides, self.dtype)
        return dlpack.export(tensor, self.__dlpack_device__(), self)

    def __repr__(self) -> str:
        return f"<{self.dtype} array of shape {self.shape} on {self.device.name}>"


def remainder_of(array: Array | DeviceArray) -> int:
    """How far past a multiple of 16 it starts, or once it is uploaded, will start."""
    address = array.address if isinstance(array, DeviceArray) else array.ctypes.data
    return int(address % 16 & -array.dtype.itemsize)


def borrowed(value: Any, stream: int, what: str) -> DeviceArray:
    """Another library's array, with no copy, ready in the order of this stream."""
    if isinstance(value, DeviceArray):
        value.device.follow(value.stream, stream)
        return replace(value, stream=stream)
    if hasattr(value, "__dlpack__"):
        device, capsule = (
            driver.gpu(value.__dlpack_device__()[1]),
            value.__dlpack__(stream=stream or 1),
        )
        array = DeviceArray(device, *dlpack.read(capsule), stream, capsule)
    else:
        array = _by_interface(value, stream, what)
    dtype = dtypes.supported(array.dtype, what)
    size = dtypes.real_part(dtype).itemsize
    if dtype != array.dtype or any(x % size for x in (array.address, *array.strides)):
        raise ValueError(f"{what} is on a GPU, where elements must be aligned and in native order")
    return array


def _by_interface(value: Any, stream: int, what: str) -> DeviceArray:
    interface = value.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError(f"{what} is a masked array, whose mask would be lost")
    (address, is_read_only), shape = interface["data"], tuple(interface["shape"])
    device, dtype = driver.gpu_holding(address), np.dtype(interface["typestr"])
    if interface.get("stream") is not None:
        device.follow(interface["stream"], stream)
    strides = tuple(interface.get("strides") or Layout.contiguous(0, dtype, shape).strides)
    return DeviceArray(device, address, shape, strides, dtype, stream, value, not is_read_only)
