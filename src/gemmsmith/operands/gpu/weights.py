"""Lays weights out on a GPU, once, as its kernels read them fastest."""

from __future__ import annotations

import importlib
import re
import sys
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.cuda.runtime import driver
from gemmsmith.cuda.runtime.devices import Device
from gemmsmith.kernel.layout import Layout
from gemmsmith.operands.gpu.arrays import OURS, DeviceArray, Library, Role

_LINE = 128
"""A line along K starts at a multiple of this: a line of L2, and the width of TMA's swizzle."""

_VECTOR = 16
"""Any other line starts at a multiple of this, which TMA and the widest loads need."""


class Home(NamedTuple):
    """A device, and the library whose allocator serves it."""

    device: Device
    library: Library

    def along_k(self, values: Any, is_packed: bool) -> DeviceArray:
        """A (K, N) matrix or a stack of them, stored as (N, K)."""
        return self._in_lines(values.mT, _LINE, Role.PACKED if is_packed else Role.LAID_OUT).mT

    def along_n(self, values: Any) -> DeviceArray:
        """Scales or zero points, in C order."""
        is_column = not values.ndim or values.shape[-1] == 1
        return self._in_lines(values, 1 if is_column else _VECTOR, Role.LAID_OUT)

    def dense(self, values: Any) -> DeviceArray:
        return self._in_lines(values, 1, Role.LAID_OUT)

    def as_it_is(self, values: Any) -> DeviceArray:
        """With its axes in the same order in memory, and ready only on the current stream."""
        order = sorted(range(values.ndim), key=lambda axis: -abs(values.strides[axis]))
        layout = Layout.in_order(0, values.dtype, values.shape, order)
        array = self.library.like(self.device, layout, self.library.stream(self.device))
        array.upload(values)
        return array.in_role(Role.WRAPPED)

    def _in_lines(self, values: Any, alignment: int, role: Role) -> DeviceArray:
        """The last axis is padded with zeros. An array that is already so is shared."""
        dtype, shape = values.dtype, values.shape
        each = max(alignment // dtype.itemsize, 1)
        padded = (*shape[:-1], -(-shape[-1] // each) * each) if shape else ()
        layout = Layout.contiguous(0, dtype, padded)
        if type(values) is DeviceArray:
            found = values.device, values.role, values.strides, values.address % alignment
            if found == (self.device, role, layout.strides, 0):
                return values
        data = np.zeros(padded, dtype)
        data[tuple(map(slice, shape))] = np.asarray(values)
        stream = self.library.stream(self.device)
        memory = self.library.bytes(self.device, data.nbytes, stream)
        if data.size:
            self.device.upload(memory.address, data.reshape(-1).view(np.uint8), stream)
            memory.wait()
        fields = self.device, memory.address, shape, layout.strides, dtype, stream
        return DeviceArray(*fields, memory.owner, self.library, is_writable=False, role=role)


def home_named(name: str) -> Home:
    """In a program that uses PyTorch, the memory is PyTorch's, and "cuda" is its current device."""
    if name == "cuda-sim":
        from gemmsmith.cuda.simulator import shared_simulator

        return Home(shared_simulator(), OURS)
    if not re.fullmatch(r"cuda(:\d+)?", name):
        raise ValueError(f"device is {name!r}; choose 'cpu', 'cuda', 'cuda:N' or 'cuda-sim'")
    torch, library, ordinal = sys.modules.get("torch"), OURS, 0
    if torch is not None and torch.cuda.is_available():
        library = importlib.import_module("gemmsmith.interop.torch.gpu").TORCH
        ordinal = torch.cuda.current_device()
    return Home(driver.gpu(int(name.partition(":")[2] or ordinal)), library)
