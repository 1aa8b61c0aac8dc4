"""A GPU's memory, as the library of a call's operands hands it out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gemmsmith.cuda.runtime.devices import Device
from gemmsmith.kernel.layout import Layout
from gemmsmith.operands.gpu.arrays import OURS, DeviceArray, Library, Role
from gemmsmith.operands.memory import Memory, Streams


@dataclass(frozen=True)
class GpuMemory(Memory):
    """Arrays on the host are copied to the device and, if they are written, back again.

    New results stay on the device if the call `is_resident` there: if any operand is, but for a
    weight that was laid out there and meets arrays from the host.
    """

    device: Device
    library: Library
    is_resident: bool = False

    @classmethod
    def of(cls, device: Any, operands: Sequence[Any]) -> GpuMemory:
        """There is no `device` if only a plan is wanted."""
        resident = [array for array in operands if type(array) is DeviceArray]
        libraries = [array.library for array in resident if array.role < Role.LAID_OUT]
        if not libraries and not any(map(_is_data_on_host, operands)):
            libraries = [array.library for array in resident]
        return cls(device, next((x for x in libraries if x is not OURS), OURS), bool(libraries))

    def holds(self, array: Any) -> bool:
        return type(array) is DeviceArray

    def layout(self, buffer: int, array: Any) -> Layout:
        return super().layout(buffer, array) if self.holds(array) else _uploaded(buffer, array)

    def remainder(self, array: Any) -> int:
        return array.address % 16 if self.holds(array) else 0

    def result_layout(self, preferred: Layout) -> Layout:
        plain = Layout.contiguous(preferred.buffer, preferred.dtype, preferred.shape)
        return preferred if self.library.keeps_strides else plain

    def stream(self, streams: Streams) -> int:
        return self.library.stream(self.device) if streams.gpu is None else streams.gpu

    def new(self, layouts: Sequence[Layout], stream: int) -> list[Any]:
        if not self.is_resident:
            return super().new(layouts, stream)
        return [self.library.empty(self.device, layout, stream) for layout in layouts]

    def bind(
        self, arrays: list[Any], written: Sequence[int], workspace_bytes: int, stream: int
    ) -> tuple[list[int], int, Any]:
        placed, returning, is_written = list(arrays), [], set(written)
        for position, array in enumerate(arrays):
            if type(array) is DeviceArray:
                if array.ready_on != stream:
                    array.library.lend(array, stream)
            elif type(array) is not int:  # the bits of a number that is passed by value
                copy = placed[position] = self.library.like(
                    self.device, _uploaded(0, array), stream
                )
                if position in is_written:
                    returning.append((array, copy))
                else:
                    copy.upload(array)
        addresses = [x if type(x) is int else x.address for x in placed]
        if not workspace_bytes:
            return addresses, 0, (returning, placed)
        placed.append(workspace := self.library.bytes(self.device, workspace_bytes, stream))
        return addresses, workspace.address, (returning, placed)

    def release(self, held: Any) -> None:
        for array, copy in held[0]:
            array[...] = np.asarray(copy)

    def results(self, arrays: list[Any]) -> list[Any]:
        return self.library.results(arrays) if self.is_resident else arrays


@dataclass(frozen=True)
class RoundTrip(Memory):
    """For a back end that runs on the host. It reads arrays on a GPU, and its results go there."""

    gpu: GpuMemory

    def __post_init__(self) -> None:
        object.__setattr__(self, "is_resident", self.gpu.is_resident)

    def holds(self, array: Any) -> bool:
        return not self.gpu.holds(array)

    def result_layout(self, preferred: Layout) -> Layout:
        return self.gpu.result_layout(preferred)

    def results(self, arrays: list[Any]) -> list[Any]:
        if not self.is_resident:
            return arrays
        layouts = [self.layout(0, array) for array in arrays]
        copies = self.gpu.new(layouts, self.gpu.library.stream(self.gpu.device))
        for copy, array in zip(copies, arrays, strict=True):
            copy.upload(array)
        return self.gpu.results(copies)


def _is_data_on_host(array: Any) -> bool:
    """Numbers and `ends` go with any device, and so say nothing of where results are wanted."""
    return type(array) is np.ndarray and array.ndim > (array.dtype.kind in "iu")


def _uploaded(buffer: int, array: Any) -> Layout:
    """A host array keeps its strides on the device, unless they are odd or mostly gaps."""
    size, strides = array.dtype.itemsize, array.strides
    reach = sum(abs(step) * (n - 1) for step, n in zip(strides, array.shape, strict=True))
    dtype = array.dtype.newbyteorder("=")
    if any(step % size for step in strides) or reach > 4 * array.size * size + (1 << 20):
        order = sorted(range(array.ndim), key=lambda axis: -abs(strides[axis]))
        return Layout.in_order(buffer, dtype, array.shape, order)
    return Layout(buffer, dtype, array.shape, strides)
