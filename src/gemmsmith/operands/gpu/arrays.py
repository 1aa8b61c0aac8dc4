"""Arrays in a device's memory, and the libraries whose streams and allocators serve them."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from gemmsmith.cuda.runtime.devices import Bytes, Device
from gemmsmith.graph import dtypes
from gemmsmith.graph.nodes import Shape
from gemmsmith.kernel.layout import Layout
from gemmsmith.operands.gpu import dlpack

Array = np.ndarray[Any, Any]

_BYTE = np.dtype(np.uint8)


class Library:
    """Whoever made a call's operands gives it a stream and memory, and gets results of its kind.

    This one is ours: it serves NumPy's arrays, and those of libraries that we do not know.
    """

    keeps_strides = True
    """Whether its arrays can have any order in memory."""

    def kind(self) -> type:
        """The class of its arrays."""
        return DeviceArray

    def stream(self, device: Device) -> int:
        """The current one."""
        return 0

    def empty(self, device: Device, layout: Layout, stream: int) -> DeviceArray:
        """Dense, at a multiple of 256, and given back in the stream's order."""
        memory = _Allocation(device, math.prod(layout.shape) * layout.dtype.itemsize, stream)
        return self.array(device, memory.address, layout, stream, memory)

    def lend(self, array: DeviceArray, stream: int) -> None:
        """One of its arrays is about to be used on another stream than its own."""
        array.device.follow(array.stream, stream)

    def results(self, arrays: Sequence[DeviceArray]) -> list[Any]:
        """What the caller gets for some that `empty` made, once their kernels are launched."""
        return list(arrays)

    def array(
        self, device: Device, address: int, layout: Layout, stream: int, owner: object
    ) -> DeviceArray:
        shape, strides, dtype = layout.shape, layout.strides, layout.dtype
        return DeviceArray(device, address, shape, strides, dtype, stream, owner, self)

    def bytes(self, device: Device, size: int, stream: int) -> DeviceArray:
        return self.empty(device, Layout(0, _BYTE, (size,), (1,)), stream)

    def like(self, device: Device, layout: Layout, stream: int) -> DeviceArray:
        """With any strides, even ones with gaps. Its first element is at a multiple of 16."""
        low, high = _reach(layout)
        margin = low % 16
        memory = self.bytes(device, margin + high - low, stream)
        return self.array(device, memory.address + margin - low, layout, stream, memory.owner)


OURS = Library()


class _Allocation:
    def __init__(self, device: Device, size: int, stream: int) -> None:
        self.address = device.allocate(size, stream)
        weakref.finalize(self, device.free, self.address, stream).atexit = False


@dataclass(eq=False, slots=True)
class DeviceArray:
    """Pass it to another library by DLPack or `__cuda_array_interface__`, or to `np.asarray`.

    Its values are ready in the order of `stream`. `owner` keeps its memory.
    """

    device: Device
    address: int
    shape: Shape
    strides: tuple[int, ...]
    dtype: dtypes.DType
    stream: int
    owner: object
    library: Library = OURS
    is_writable: bool = True

    @property
    def stands_for(self) -> type:
        return self.library.kind()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def reach(self) -> tuple[int, int]:
        """The bytes that it covers, from its first element."""
        return _reach(self)

    @property
    def shadow(self) -> Array:
        """A NumPy array at the same addresses, which keeps this one alive. Never read it."""
        interface = {
            "version": 3,
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|V{self.dtype.itemsize}",
            "data": (self.address or 1, not self.is_writable),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self))

    @property
    def description(self) -> object:
        """All of it that a plan depends on."""
        return self.device, self.library, self.shape, self.strides, self.dtype, self.address % 16

    def upload(self, values: Array) -> None:
        """Fill a new array. Any gaps between its elements are written too."""
        if self.size:
            low, high = self.reach
            data = np.zeros(high - low, np.uint8)
            self._among(data)[...] = values
            self.device.upload(self.address + low, data, self.stream)

    def copy(self) -> DeviceArray:
        layout, (low, high) = Layout(0, self.dtype, self.shape, self.strides), self.reach
        other = OURS.like(self.device, layout, self.stream)
        if self.size:
            self.device.copy(other.address + low, self.address + low, high - low, self.stream)
        return other

    def _among(self, data: Bytes) -> Array:
        return np.ndarray(self.shape, self.dtype, data, -self.reach[0], self.strides)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError(f"an array on {self.device} cannot be read without a copy")
        if not self.size:
            return np.empty(self.shape, dtype or self.dtype)
        low, high = self.reach
        data = self.device.download(self.address + low, high - low, self.stream)
        return np.asarray(self._among(data), dtype)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": self.shape,
            "strides": self.strides,
            "typestr": self.dtype.str,
            "data": (self.address if self.size else 0, not self.is_writable),
            "stream": int(self.stream) or 1,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self.device.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        here, host = self.__dlpack_device__(), (dlpack.CPU, 0)
        wanted = tuple(dl_device or here)
        if wanted == host and copy is not False:
            return dlpack.export(np.asarray(self), self.dtype, host, max_version, is_copy=True)
        if wanted != here:
            how = "without a copy" if wanted == host else "at all"
            raise BufferError(f"an array on {self.device} cannot go to DLPack's {wanted} {how}")
        array = self.copy() if copy else self
        if stream != -1:
            self.device.follow(self.stream, stream or 0)
        return dlpack.export(array.shadow, self.dtype, here, max_version, is_copy=bool(copy))

    def __repr__(self) -> str:
        return f"<{self.dtype} array of shape {self.shape} on {self.device}>"


def _reach(array: Layout | DeviceArray) -> tuple[int, int]:
    spans = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    low, high = sum(x for x in spans if x < 0), sum(x for x in spans if x > 0)
    return (low, high + array.dtype.itemsize) if all(array.shape) else (0, 0)
