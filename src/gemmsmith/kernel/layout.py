"""Where an array's elements are in memory, as a record that holds no array."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gemmsmith.graph.dtypes import DType, real_part
from gemmsmith.graph.nodes import Node, Shape

Axes = tuple[int | None, ...]
"""For each axis of an array, the axis of a kernel's domain that it runs along; None for size 1."""


@dataclass(frozen=True)
class Layout:
    """A strided array in one of a call's buffers. Offsets and strides are in bytes.

    A packed array keeps its last axis in panels of `panel_width`, `panel_stride` apart.
    """

    buffer: int
    dtype: DType
    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0
    panel_width: int = 0
    panel_stride: int = 0
    plane_stride: int = 0  # from a packed complex array's real parts to its imaginary ones

    @classmethod
    def contiguous(cls, buffer: int, dtype: DType, shape: Shape) -> Layout:
        strides = (dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(buffer, dtype, shape, tuple(strides))

    @classmethod
    def in_order(cls, buffer: int, dtype: DType, shape: Shape, order: Sequence[int]) -> Layout:
        """A dense array with these axes from the outermost in."""
        strides = cls.contiguous(buffer, dtype, tuple(shape[axis] for axis in order)).strides
        return cls(buffer, dtype, shape, tuple(strides[order.index(i)] for i in range(len(shape))))

    def planes(self) -> tuple[Layout, Layout]:
        """The real and imaginary parts of a complex array."""
        real = replace(self, dtype=real_part(self.dtype))
        distance = self.plane_stride if self.panel_width else real.dtype.itemsize
        return real, replace(real, offset=self.offset + distance)

    def strides_over(self, axes: Axes, ndim: int) -> tuple[int, ...]:
        """The stride along each axis of a domain, with 0 where this array is broadcast."""
        along = dict(zip(axes, self.strides, strict=True))
        return tuple(along.get(axis, 0) for axis in range(ndim))

    def array_in(self, buffer: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        """These elements as an array, given the array that their buffer is."""
        steps = as_strided(buffer, (2, *self.shape), (self.offset, *self.strides), writeable=False)
        return steps[1, ...]

    def viewed(self, view: Node) -> Layout | None:
        """The layout of a view of this array, or None if only a copy can have that shape."""
        if view.op == "reshape":
            return self.reshaped(view.shape)
        if view.op == "axes":
            strides = [
                0 if axis is None or self.shape[axis] == 1 else self.strides[axis]
                for axis in view.detail
            ]
            return replace(self, shape=view.shape, strides=tuple(strides))
        return self.sliced(view.shape, view.detail)

    def sliced(self, shape: Shape, steps: Sequence[tuple[int, int]]) -> Layout:
        """The slice of this shape that has a start and a step along each axis."""
        axes = list(zip(steps, self.strides, strict=True))
        strides = tuple(step * stride for (_, step), stride in axes)
        offset = self.offset + sum(start * stride for (start, _), stride in axes)
        return replace(self, shape=shape, strides=strides, offset=offset)

    def before(self, view: Node) -> Layout | None:
        """The inverse of `viewed`: the source's layout that gives the view this one, if any."""
        (source,) = view.args
        if view.op == "reshape":
            return self.reshaped(source.shape)
        if view.op != "axes" or view.size != source.size:
            return None
        return replace(
            self, shape=source.shape, strides=self.strides_over(view.detail, source.ndim)
        )

    def reshaped(self, shape: Shape) -> Layout | None:
        runs = _even_runs(self.shape, self.strides) if math.prod(shape) else []
        strides: list[int] = []
        left, stride = 1, 0
        for size in reversed(shape):
            if left == 1 and size != 1 and runs:
                left, stride = runs.pop()
            if left > 1 and left % size:
                return None
            strides.insert(0, stride)
            left, stride = max(left // max(size, 1), 1), stride * size
        return replace(self, shape=shape, strides=tuple(strides))


def _even_runs(shape: Shape, strides: Sequence[int]) -> list[tuple[int, int]]:
    """The size and stride of each run of axes that steps through memory as one axis would."""
    runs: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if runs and runs[-1][1] == size * stride:
            runs[-1] = (runs[-1][0] * size, stride)
        elif size != 1:
            runs.append((size, stride))
    return runs
