"""A right operand laid out once, for many products."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import numpy as np

from gemmsmith.graph import dtypes
from gemmsmith.graph.nodes import Shape
from gemmsmith.graph.traced import Traced
from gemmsmith.operands import devices, dynamo, pickles
from gemmsmith.operands.arrays import as_array_anywhere
from gemmsmith.operands.base import OPERATIONS, Operand
from gemmsmith.operands.devices import is_resident, on_host
from gemmsmith.operands.filters import Filter
from gemmsmith.operands.packing import PackedArray
from gemmsmith.operands.panels import Panels
from gemmsmith.operands.planar import Planar
from gemmsmith.operands.quantized import Quantized
from gemmsmith.operands.schemes import Parts
from gemmsmith.operands.wrapping import paired

if TYPE_CHECKING:
    from gemmsmith.operands.gpu.weights import Home

_STAY_ON_DEVICE = ("T", "mT", "dequantize", "values", "scales", "zero_points")


class Packed(Operand):
    """A snapshot of a matrix, or of a stack of them, made by `pack`; or of a filter.

    It stands wherever the original does. Anywhere but on the right of a product, it is unpacked
    for each use, unless it is on a GPU.
    """

    __module__ = "gemmsmith"
    _CALLED = "a packed array"
    _description: tuple[object, list[Any]] | None = None  # its part of a call's key, once known

    def __init__(self, b: Any) -> None:
        values = b if isinstance(b, Quantized) else as_array_anywhere(b, "the array to pack")
        if values.ndim < 2:
            raise ValueError(f"pack takes shape (K, N) or (G, K, N), not {values.shape}")
        self._content: Any = _laid_out(values, devices.home_of([_first_array(values)], ""))

    @classmethod
    def _of(cls, content: Any) -> Packed:
        """Of `Panels`, an array on a GPU, a `Quantized` whose codes are either, or a `Filter`."""
        packed = object.__new__(cls)
        packed._content = content
        return packed

    @property
    def shape(self) -> Shape:
        return self._content.shape  # type: ignore[no-any-return]

    @property
    def dtype(self) -> dtypes.DType:
        return self._content.dtype  # type: ignore[no-any-return]

    @property
    def device(self) -> str:
        return devices.device_of(_first_array(self._content))

    @dynamo.eager
    def to(self, device: Any) -> Packed:
        """The same values, laid out once for a device.

        `device` is "cpu", "cuda", "cuda:N", "cuda-sim" or a `torch.device`.
        """
        home, content = devices.home_named(device), self._content
        is_there = self.device == (str(home.device) if home else "cpu")
        if isinstance(content, Filter):
            return self if is_there else self._of(Filter(content.unpack(), content.groups, home))
        if is_there and home is None:
            return self
        return self._of(_laid_out(content if is_there else self._plain(), home))

    @property
    def _has_views(self) -> bool:
        """On a GPU, a packed matrix is a strided one."""
        return is_resident(_first_array(self._content)) and not isinstance(self._content, Filter)

    def __getattr__(self, name: str) -> Any:
        if name in ("T", "mT") and self._has_views:
            return self._of(getattr(self._content, name))
        if name in _STAY_ON_DEVICE and self._has(name) and self.device != "cpu":
            return getattr(self.unpack(), name)
        return super().__getattr__(name)

    def __getitem__(self, key: Any) -> Any:
        """On a GPU, matrices picked from a stack stay packed, and share its memory."""
        picks_matrices = self.ndim > 2 and (
            type(key) in (int, slice) or isinstance(key, np.integer)
        )
        if picks_matrices and self._has_views:
            return self._of(self._content[key])
        return self.unpack()[key]

    def __iter__(self) -> Iterator[Any]:
        whole = self if self._has_views and self.ndim > 2 else self.unpack()
        yield from (whole[i] for i in range(len(self)))

    def _has(self, name: str) -> bool:
        is_quantized = isinstance(self._content, Quantized)
        return super()._has(name) or (is_quantized and hasattr(Quantized, name))

    def unpack(self) -> Any:
        """The original values, in a new array or a new `Quantized` on the same device."""
        content = self._content
        if not is_resident(array := _first_array(content)):
            return self._plain()
        return deepcopy(content) if isinstance(content, Quantized) else OPERATIONS["unpack"](array)

    def _plain(self) -> Any:
        content = self._content
        if isinstance(content, Quantized):
            return content._on_host() if self._has_views else _with_plain_codes(content)
        return on_host(content) if is_resident(content) else content.unpack()

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(out, Packed) for out in options.get("out", ())):
            raise ValueError("a packed array is read-only")
        if any(isinstance(x, Traced | Planar) for x in inputs):
            return NotImplemented
        if ufunc is np.matmul and options.keys() <= {"out"}:
            return OPERATIONS["matmul"](*inputs, out=options.get("out", (None,))[0])
        plain = (x._plain() if isinstance(x, Packed) else x for x in inputs)
        return getattr(ufunc, method)(*plain, **options)

    def __copy__(self) -> Packed:
        """Nothing can change it, so a copy shares its memory."""
        return self._of(self._content)

    def __deepcopy__(self, memo: Any) -> Packed:
        return self._of(self._content)

    def __getstate__(self) -> dict[str, Any]:
        """The values and not the panels, whose width depends on the machine."""
        extra = {"groups": self._content.groups} if isinstance(self._content, Filter) else {}
        return {"version": pickles.VERSION, "values": self._plain(), **extra}

    def __setstate__(self, state: dict[str, Any]) -> None:
        with pickles.reading("packed", state, {"values"}, optional={"groups"}):
            if "groups" in state:
                groups = operator.index(state["groups"])
                self._content = Filter(pickles.array(state, "values"), groups)
            elif isinstance(state["values"], Quantized):
                Packed.__init__(self, state["values"])
            else:
                Packed.__init__(self, pickles.array(state, "values"))

    def __repr__(self) -> str:
        content = self._content
        if isinstance(content, Quantized):
            return f"Packed({content})"
        groups = f", groups={content.groups}" if isinstance(content, Filter) else ""
        where = f", device={self.device!r}" * (self.device != "cpu")
        return f"Packed(shape={self.shape}, dtype={self.dtype}{groups}{where})"


PackedArray.stands_for = Packed


@dynamo.eager
def pack(b: Any) -> Packed:
    """Lay out a right operand of shape (K, N) or (G, K, N) once, for many products."""
    is_traced = isinstance(b, Traced) or getattr(b, "_is_traced", False)
    return b if isinstance(b, Packed) or is_traced else Packed(b)


@dynamo.eager
def pack_filter(w: Any, *, groups: int = 1) -> Packed:
    """Lay out a filter once, for many convolutions in this many groups."""
    if isinstance(w, Traced) or getattr(w, "_is_traced", False):
        return w  # type: ignore[no-any-return]
    values = as_array_anywhere(w, "the filter to pack")
    return Packed._of(Filter(on_host(values), groups, devices.home_of([values], "")))


def _first_array(content: Any) -> Any:
    if isinstance(content, Quantized):
        return content._parts.codes
    return content.values if isinstance(content, Filter) else content


def _laid_out(values: Any, home: Home | None) -> Any:
    if not isinstance(values, Quantized):
        return home.along_k(values, is_packed=True) if home else Panels(values)
    if home is None:
        return _with_packed_codes(values)
    is_packed = getattr(values._parts.codes, "is_packed", False)  # else its scales may be written
    return (values if is_packed else values._on_host())._laid_out(home, is_packed=True)


def _with_packed_codes(b: Quantized) -> Quantized:
    element = b._scheme.element
    panels = Panels(b._codes_in_bytes(), element if element.bits == 4 else None)
    return _with_codes(b, panels, None)


def _with_plain_codes(b: Quantized) -> Quantized:
    codes = b._parts.codes.unpack()
    is_paired = b._scheme.element.bits == 4
    return _with_codes(b, paired(codes), -1) if is_paired else _with_codes(b, codes, None)


def _with_codes(b: Quantized, codes: Any, paired_axis: int | None) -> Quantized:
    """With copies of its other arrays, in the order in which tiles read them."""
    others = (None if part is None else part.copy(order="C") for part in b._parts[1:])
    return Quantized._of(b.format, b._blocks, paired_axis, Parts(codes, *others))
