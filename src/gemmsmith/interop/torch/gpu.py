"""PyTorch's streams and allocator, for calls on CUDA tensors."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch

from gemmsmith.cuda.runtime import driver
from gemmsmith.cuda.runtime.devices import Device
from gemmsmith.interop.torch.dtypes import numpy_dtype, torch_dtype
from gemmsmith.kernel.layout import Layout
from gemmsmith.operands.gpu.arrays import DeviceArray, Library

_ONLY_OURS = "float4_e2m1fn", "float8_e8m0fnu"


class _Torch(Library):
    def stream(self, device: Device) -> int:
        """Making a `Stream` would take 50 times longer."""
        return torch._C._cuda_getCurrentRawStream(device.ordinal)

    def borrowed(self, tensor: torch.Tensor) -> DeviceArray:
        device, dtype = driver.gpu(tensor.get_device()), numpy_dtype(tensor.dtype)
        if not (address := tensor.data_ptr()) and tensor.numel():
            raise TypeError(f"a {type(tensor).__name__} on {tensor.device} has no memory to read")
        shape, strides = tuple(tensor.shape), tuple([x * dtype.itemsize for x in tensor.stride()])
        return DeviceArray(
            device, address, shape, strides, dtype, self.stream(device), tensor, self
        )

    def empty(self, device: Device, layout: Layout, stream: int) -> DeviceArray:
        """Its allocator keeps each stream's memory apart, by the stream that is current."""
        strides = [step // layout.dtype.itemsize for step in layout.strides]
        options: Any = {"dtype": torch_dtype(layout.dtype), "device": device.ordinal}
        is_current = stream == self.stream(device)
        with nullcontext() if is_current else torch.cuda.stream(_as_torchs(device, stream)):
            tensor = torch.empty_strided(layout.shape, strides, **options)
        return self.array(device, tensor.data_ptr(), layout, stream, tensor)

    def lend(self, array: DeviceArray, stream: int) -> None:
        """The allocator may use the stream much later, which only its own are sure to allow."""
        super().lend(array, stream)
        if type(owner := getattr(stream, "owner", None)) is torch.cuda.Stream:
            assert isinstance(array.owner, torch.Tensor)
            array.owner.record_stream(owner)

    def results(self, arrays: Sequence[DeviceArray]) -> list[Any]:
        return [array.owner for array in arrays]

    def shown(self, array: DeviceArray) -> Any:
        """An array stays ours if it has negative strides, or a dtype that we take in no tensor."""
        if min(array.strides, default=0) < 0 or array.dtype.name in _ONLY_OURS:
            return array
        owner: Any = array.owner
        storage, size = owner.untyped_storage(), array.dtype.itemsize
        offset = (array.address - storage.data_ptr()) // size if array.size else 0
        blank = torch.empty(0, dtype=torch_dtype(array.dtype), device=owner.device)
        return blank.set_(storage, offset, array.shape, [step // size for step in array.strides])


def _as_torchs(device: Device, stream: int) -> torch.cuda.Stream:
    if isinstance(owner := getattr(stream, "owner", None), torch.cuda.Stream):
        return owner
    if stream in (0, 1):
        return torch.cuda.default_stream(device.ordinal)
    return torch.cuda.ExternalStream(int(stream), device.ordinal)  # type: ignore[no-untyped-call]


TORCH = _Torch()
