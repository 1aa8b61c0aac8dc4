"""A right operand laid out once, for many products."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from gemmsmith.graph import dtypes
from gemmsmith.graph.nodes import Shape
from gemmsmith.graph.traced import Traced
from gemmsmith.operands import dynamo, pickles
from gemmsmith.operands.arrays import as_array
from gemmsmith.operands.base import OPERATIONS, Operand
from gemmsmith.operands.filters import Filter
from gemmsmith.operands.panels import Panels
from gemmsmith.operands.planar import Planar
from gemmsmith.operands.quantized import Quantized
from gemmsmith.operands.schemes import Parts
from gemmsmith.operands.wrapping import paired


class Packed(Operand):
    """A snapshot of a matrix, or of a stack of them, made by `pack`; or of a filter.

    It stands wherever the original does. Anywhere but on the right of a product, it is unpacked
    for each use.
    """

    __module__ = "gemmsmith"
    _CALLED = "a packed array"
    _description: tuple[object, list[Any]] | None = None  # its part of a call's key, once known

    def __init__(self, b: Any) -> None:
        self._content: Panels | Quantized | Filter
        if isinstance(b, Quantized):
            self._content = _with_packed_codes(b)
            return
        values = as_array(b, "the array to pack")
        if values.ndim < 2:
            raise ValueError(f"pack takes shape (K, N) or (G, K, N), not {values.shape}")
        self._content = Panels(values)

    @property
    def shape(self) -> Shape:
        return self._content.shape

    @property
    def dtype(self) -> dtypes.DType:
        return self._content.dtype

    def __getitem__(self, key: Any) -> Any:
        return self.unpack()[key]

    def __iter__(self) -> Iterator[Any]:
        yield from self.unpack()

    def _has(self, name: str) -> bool:
        is_quantized = isinstance(self._content, Quantized)
        return super()._has(name) or (is_quantized and hasattr(Quantized, name))

    def unpack(self) -> Any:
        """The original values, in a new array or a new `Quantized`."""
        content = self._content
        return _with_plain_codes(content) if isinstance(content, Quantized) else content.unpack()

    _plain = unpack

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(out, Packed) for out in options.get("out", ())):
            raise ValueError("a packed array is read-only")
        if any(isinstance(x, Traced | Planar) for x in inputs):
            return NotImplemented
        if ufunc is np.matmul and options.keys() <= {"out"}:
            return OPERATIONS["matmul"](*inputs, out=options.get("out", (None,))[0])
        plain = (x.unpack() if isinstance(x, Packed) else x for x in inputs)
        return getattr(ufunc, method)(*plain, **options)

    def __getstate__(self) -> dict[str, Any]:
        """The values and not the panels, whose width depends on the machine."""
        extra = {"groups": self._content.groups} if isinstance(self._content, Filter) else {}
        return {"version": pickles.VERSION, "values": self.unpack(), **extra}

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
        return f"Packed({content})" if isinstance(content, Quantized) else repr(content)


Panels.stands_for = Packed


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
    packed = object.__new__(Packed)
    packed._content = Filter(as_array(w, "the filter to pack"), groups)
    return packed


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
