"""A matrix, or a stack of them, in the panels that tiles read."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gemmsmith.cpu import targets
from gemmsmith.cpu.backend import CpuBackend
from gemmsmith.graph import dtypes
from gemmsmith.graph.nodes import Shape
from gemmsmith.ir import CACHE_LINE
from gemmsmith.kernel.formats import Format, format_of
from gemmsmith.kernel.layout import Layout
from gemmsmith.operands.arrays import Array
from gemmsmith.operands.packing import PackedArray


class Panels(PackedArray):
    """A copy of some values. With a `format`, they are its codes, one to a byte."""

    def __init__(self, values: Array, format: Format | None = None) -> None:
        self._describe(values.shape, values.dtype, format)
        *batch, depth, _ = values.shape
        part = dtypes.real_part(values.dtype)
        fold, width = self.format.fold, _host_width(part)
        self.memory = _aligned_zeros(self._stored_shape(width), part)
        for plain, packed in self._pieces(values):
            padding = (0, -depth % fold), (0, width - plain.shape[-1])
            whole = np.pad(plain, [*[(0, 0)] * len(batch), *padding]) if np.any(padding) else plain
            packed[...] = self.format.repack(whole.view(packed.dtype))
        self.memory.flags.writeable = False

    def _describe(self, shape: Shape, dtype: dtypes.DType, format: Format | None) -> None:
        self.shape, self.dtype, self.size = shape, dtype, math.prod(shape)
        self.format = format or format_of(dtypes.real_part(dtype))

    def _stored_shape(self, width: int) -> Shape:
        (*batch, depth, columns), fold = self.shape, self.format.fold
        word = fold * self.format.bits // (8 * dtypes.real_part(self.dtype).itemsize)
        planes = 1 + (self.dtype.kind == "c")
        return planes, *batch, -(-columns // width), -(-depth // fold), width, word

    @classmethod
    def around(cls, memory: Array, shape: Shape, dtype: dtypes.DType, format: Format) -> Panels:
        """From the `memory` of other panels. Those of another machine's width are packed anew."""
        self, part = object.__new__(cls), dtypes.real_part(dtype)
        self._describe(shape, dtype, format)
        width = memory.shape[-2] if memory.ndim > 1 else 0
        if not width or (memory.shape, memory.dtype) != (self._stored_shape(width), part):
            raise ValueError(
                f"{memory.dtype} values of shape {memory.shape} are not the panels of {self}"
            )
        self.memory = memory
        is_usable = width == _host_width(part) and memory.flags.c_contiguous
        return self if is_usable else cls(self.unpack(), format)

    def unpack(self) -> Array:
        """The original values, in a new array."""
        values = np.empty(self.shape, self.dtype)
        for plain, packed in self._pieces(values):
            plain[...] = self.format.unpack(packed)[..., : plain.shape[-2], : plain.shape[-1]]
        return values

    def _pieces(self, values: Array) -> Iterator[tuple[Array, Array]]:
        """Each panel's columns of the plain form, and the panel."""
        width = self.memory.shape[-2]
        for plane, panels in zip(_planes(values), self.memory, strict=True):
            for number, start in enumerate(range(0, self.shape[-1] if self.size else 0, width)):
                yield plane[..., start : start + width], panels[..., number, :, :, :]

    def layout(self, buffer: int, width: int) -> Layout:
        """How kernels see the panels. For another width than the host's, how they would."""
        bits = self.format.bits
        plane_stride, *batch, panel_stride, _, _, _ = self.memory.strides
        strides = (*batch, width * bits // 8, self.format.fold * bits // 8)
        return Layout(buffer, self.dtype, self.shape, strides, 0, width, panel_stride, plane_stride)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self.unpack()

    def __repr__(self) -> str:
        return f"Packed(shape={self.shape}, dtype={self.dtype})"


def _planes(values: Array) -> list[Array]:
    return [values.real, values.imag] if values.dtype.kind == "c" else [values]


def _host_width(dtype: dtypes.DType) -> int:
    return CpuBackend(targets.host()).panel_width(dtype)


def _aligned_zeros(shape: Shape, dtype: dtypes.DType) -> Array:
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % CACHE_LINE)
