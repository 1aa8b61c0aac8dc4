"""A right operand laid out once, in the panels that tiles read."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from gemmsmith.api.arrays import Array, as_array
from gemmsmith.api.planar import Planar
from gemmsmith.cpu import targets
from gemmsmith.cpu.candidates import panel_width
from gemmsmith.graph import dtypes
from gemmsmith.graph.nodes import Shape
from gemmsmith.graph.traced import Traced
from gemmsmith.ir import CACHE_LINE
from gemmsmith.kernel.layout import Layout

_FORMAT_VERSION = 1


class Packed(NDArrayOperatorsMixin):
    """A snapshot of a matrix, or of a stack of them, made by `pack`.

    It stands wherever the original does. Anywhere but on the right of a product, it is unpacked
    for each use.
    """

    __module__ = "gemmsmith"

    def __init__(self, b: Any) -> None:
        values = as_array(b, "the array to pack")
        if values.ndim < 2:
            raise ValueError(f"pack takes shape (K, N) or (G, K, N), not {values.shape}")
        *batch, depth, columns = values.shape
        part = dtypes.real_part(values.dtype)
        width, planes = _width_for(part, targets.host()), len(_planes(values))
        self._shape: Shape = values.shape
        self._dtype: dtypes.DType = values.dtype
        self._panels = _aligned_zeros((planes, *batch, -(-columns // width), depth, width), part)
        for plain, packed in self._pieces(values):
            packed[...] = plain
        self._panels.flags.writeable = False

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def dtype(self) -> dtypes.DType:
        return self._dtype

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    def __len__(self) -> int:
        return self._shape[0]

    def __getitem__(self, key: Any) -> Any:
        return self.unpack()[key]

    def __iter__(self) -> Iterator[Array]:
        return iter(self.unpack())

    def __getattr__(self, name: str) -> Any:
        """An array's other attributes. They see a read-only copy, so that no write is lost."""
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a packed array has no attribute {name!r}")
        values = self.unpack()
        values.flags.writeable = False
        return getattr(values, name)

    def unpack(self) -> Array:
        """The original values, in a new array."""
        values = np.empty(self.shape, self.dtype)
        for plain, packed in self._pieces(values):
            plain[...] = packed
        return values

    def _pieces(self, values: Array) -> Iterator[tuple[Array, Array]]:
        """Matching views of the plain and packed forms: the whole panels, then the ragged one."""
        width = self._panels.shape[-1]
        whole, rest = divmod(self.shape[-1], width)
        for plane, panels in zip(_planes(values), self._panels, strict=True):
            split = plane[..., : whole * width].reshape(*self.shape[:-1], whole, width)
            yield split.swapaxes(-2, -3), panels[..., :whole, :, :]
            if rest:
                yield plane[..., -rest:], panels[..., -1, :, :rest]

    def _layout(self, buffer: int, target: targets.Target) -> Layout:
        """How kernels see the panels. For another target than the host's, how they would."""
        width, size = _width_for(self._panels.dtype, target), self._panels.itemsize
        plane_stride, *batch, panel_stride, _, _ = self._panels.strides
        strides = (*batch, width * size, size)
        return Layout(buffer, self.dtype, self.shape, strides, 0, width, panel_stride, plane_stride)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a packed array cannot be read without a copy")
        return self.unpack().astype(dtype or self.dtype, copy=False)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        from gemmsmith.api.products import matmul

        if any(isinstance(out, Packed) for out in options.get("out", ())):
            raise ValueError("a packed array is read-only")
        if any(isinstance(x, Traced | Planar) for x in inputs):
            return NotImplemented
        if ufunc is np.matmul and options.keys() <= {"out"}:
            return matmul(*inputs, out=options.get("out", (None,))[0])
        plain = (x.unpack() if isinstance(x, Packed) else x for x in inputs)
        return getattr(ufunc, method)(*plain, **options)

    def __getstate__(self) -> dict[str, Any]:
        """The values and not the panels, whose width depends on the machine."""
        return {"version": _FORMAT_VERSION, "values": self.unpack()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] != _FORMAT_VERSION:
            raise ValueError(
                f"this packed array has format version {state['version']}; "
                "a newer gemmsmith is needed to load it"
            )
        Packed.__init__(self, state["values"])

    def __repr__(self) -> str:
        return f"Packed(shape={self.shape}, dtype={self.dtype})"


def pack(b: Any) -> Packed:
    """Lay out a right operand of shape (K, N) or (G, K, N) once, for many products."""
    return b if isinstance(b, Packed | Traced) else Packed(b)  # type: ignore[return-value]


def _planes(values: Array) -> list[Array]:
    return [values.real, values.imag] if values.dtype.kind == "c" else [values]


def _width_for(dtype: dtypes.DType, target: targets.Target) -> int:
    is_float = dtypes.is_float(dtype)
    summed = dtypes.carried(dtype) if is_float else dtypes.promoted(dtype, dtypes.INT32)
    # No vector may straddle two panels, even in a product that is summed in this very dtype.
    return max(panel_width(target, summed), target.vector_bytes // dtype.itemsize)


def _aligned_zeros(shape: Shape, dtype: dtypes.DType) -> Array:
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % CACHE_LINE)
