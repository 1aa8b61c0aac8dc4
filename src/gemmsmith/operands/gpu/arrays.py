"""Arrays in a device's memory, and the libraries whose streams and allocators serve them."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from types import SimpleNamespace
from typing import Any, SupportsIndex

import numpy as np

from gemmsmith.cuda.runtime.devices import Bytes, Device
from gemmsmith.graph import dtypes
from gemmsmith.graph.nodes import Shape
from gemmsmith.kernel.layout import Layout
from gemmsmith.operands.gpu import dlpack
from gemmsmith.operands.packing import PackedArray

Array = np.ndarray[Any, Any]

_BYTE = np.dtype(np.uint8)
_BASIC = (int, slice, type(None), type(...))


class Role(IntEnum):
    """Why we hold an array. Each promises what those before it do."""

    ARGUMENT = 0  # for one call, or as its result
    WRAPPED = 1  # as part of a `Quantized` or a `Planar`, for many calls
    LAID_OUT = 2  # by `to`. Its values have arrived, and it has no say in the kind of a result
    PACKED = 3  # as a `Packed`, so a row's bits must not depend on how many rows there are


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
        if array.role < Role.LAID_OUT:
            array.device.follow(array.ready_on, stream)

    def shown(self, array: DeviceArray) -> Any:
        """One of its own arrays, in the same memory as any view of one that it made or lent."""
        return array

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

    Its values are ready in the order of the stream `ready_on`. `owner` keeps its memory.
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
    role: Role = Role.ARGUMENT

    @property
    def stands_for(self) -> type:
        return PackedArray.stands_for if self.is_packed else self.library.kind()

    @property
    def is_packed(self) -> bool:
        return self.role is Role.PACKED

    @property
    def ready_on(self) -> int:
        """One that outlives a call follows its library's current stream, as its own arrays do."""
        is_fixed = self.role is Role.ARGUMENT or self.library is OURS
        return self.stream if is_fixed else self.library.stream(self.device)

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
        layout = self.shape, self.strides, self.dtype, self.address % 16
        return self.device, self.library, self.role, *layout

    @property
    def T(self) -> DeviceArray:
        return self._viewed(self.shadow.T)

    @property
    def mT(self) -> DeviceArray:
        return self._viewed(self.shadow.mT)

    def __getitem__(self, key: Any) -> DeviceArray:
        """Only a view can be taken, since the shadow must never be read."""
        keys = key if type(key) is tuple else (key,)
        if not all(type(x) in _BASIC or isinstance(x, np.integer) for x in keys):
            raise TypeError(f"an array on {self.device} takes only integers and slices as indices")
        return self._viewed(self.shadow[keys if ... in keys else (*keys, ...)])

    def reshape(self, shape: Shape) -> DeviceArray:
        layout = Layout(0, self.dtype, self.shape, self.strides).reshaped(shape)
        if layout is None or math.prod(shape) != self.size:
            raise ValueError(f"{self} has no view of shape {shape}")
        return replace(self, shape=shape, strides=layout.strides)

    def broadcast_to(self, shape: Shape) -> DeviceArray:
        return self._viewed(np.broadcast_to(self.shadow, shape))

    def _viewed(self, view: Array) -> DeviceArray:
        offset = view.ctypes.data - (self.address or 1) if view.size else 0
        return replace(self, address=self.address + offset, shape=view.shape, strides=view.strides)

    def in_role(self, role: Role) -> DeviceArray:
        return replace(self, role=role)

    @property
    def is_ready_for_torch(self) -> bool:
        """Whether a kernel on PyTorch's current stream may read it, with nothing done first."""
        is_torchs = hasattr(self.owner, "record_stream")
        return self.role >= Role.LAID_OUT or (self.role is Role.WRAPPED and is_torchs)

    def packed(self) -> DeviceArray:
        return self.in_role(Role.PACKED)

    def kept(self) -> DeviceArray:
        return self if self.role else self.in_role(Role.WRAPPED)

    def wait(self) -> None:
        """Until its values have arrived."""
        if self.size:
            self.device.download(self.address, 1, self.ready_on)

    def upload(self, values: Array) -> None:
        """Fill a new array. Any gaps between its elements are written too."""
        if self.size:
            low, high = self.reach
            data = np.zeros(high - low, np.uint8)
            self._among(data)[...] = values
            self.device.upload(self.address + low, data, self.stream)

    def copy(self) -> DeviceArray:
        """With the same strides. A part of an operand stays one, but is no longer packed."""
        layout, (low, high) = Layout(0, self.dtype, self.shape, self.strides), self.reach
        stream, library = self.ready_on, self.library if self.role else OURS
        other = library.like(self.device, layout, stream)
        if self.size:
            self.device.copy(other.address + low, self.address + low, high - low, stream)
        if self.role >= Role.LAID_OUT:
            other.wait()
        other.role = min(self.role, Role.LAID_OUT)
        other.is_writable = self.role < Role.LAID_OUT
        return other

    def __copy__(self) -> DeviceArray:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> DeviceArray:
        return self.copy()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """It loads as a NumPy array."""
        return np.asarray(self).copy(order="K").__reduce_ex__(protocol)

    def _among(self, data: Bytes) -> Array:
        return np.ndarray(self.shape, self.dtype, data, -self.reach[0], self.strides)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError(f"an array on {self.device} cannot be read without a copy")
        if not self.size:
            return np.empty(self.shape, dtype or self.dtype)
        low, high = self.reach
        data = self.device.download(self.address + low, high - low, self.ready_on)
        return np.asarray(self._among(data), dtype)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": self.shape,
            "strides": self.strides,
            "typestr": self.dtype.str,
            "data": (self.address if self.size else 0, not self.is_writable),
            "stream": int(self.ready_on) or 1,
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
        if stream != -1 and self.role < Role.LAID_OUT:
            self.device.follow(self.ready_on, stream or 0)
        return dlpack.export(array.shadow, self.dtype, here, max_version, is_copy=bool(copy))

    def __repr__(self) -> str:
        return f"<{self.dtype} array of shape {self.shape} on {self.device}>"


def _reach(array: Layout | DeviceArray) -> tuple[int, int]:
    spans = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    low, high = sum(x for x in spans if x < 0), sum(x for x in spans if x > 0)
    return (low, high + array.dtype.itemsize) if all(array.shape) else (0, 0)
