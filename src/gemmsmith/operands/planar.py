"""A complex array kept as two real planes."""

from __future__ import annotations

from typing import Any

import numpy as np

from gemmsmith.graph import dtypes, elementwise
from gemmsmith.graph.nodes import Shape
from gemmsmith.graph.traced import Traced, as_node
from gemmsmith.operands import devices, dynamo
from gemmsmith.operands.arrays import as_array_anywhere, kept
from gemmsmith.operands.base import OPERATIONS, Operand
from gemmsmith.operands.devices import is_resident, on_host, shown


class Planar(Operand):
    """`real + 1j * imag`, without a copy. A product with a `Planar` operand is `Planar` too."""

    __module__ = "gemmsmith"
    _CALLED = "a Planar"

    @dynamo.eager
    def __init__(self, real: Any, imag: Any) -> None:
        self._real, self._imag = _plane(real, "`real`"), _plane(imag, "`imag`")
        self._is_conjugated = False
        if self._real.shape != self._imag.shape:
            raise ValueError(f"the planes' shapes {self._real.shape} and {self._imag.shape} differ")
        devices.home_of((self._real, self._imag), "the planes")
        kinds = [plane.dtype.newbyteorder("=") for plane in (self._real, self._imag)]
        if kinds[0] != kinds[1] or not dtypes.is_float(kinds[0]):
            raise TypeError(f"the planes must have one float dtype, not {kinds[0]} and {kinds[1]}")

    @property
    def real(self) -> Any:
        return shown(self._real)

    @property
    def imag(self) -> Any:
        if not self._is_conjugated:
            return shown(self._imag)
        return OPERATIONS["negative"](self._imag) if is_resident(self._imag) else -self._imag

    @property
    def device(self) -> str:
        return devices.device_of(self._real)

    @property
    def shape(self) -> Shape:
        return tuple(self._real.shape)

    @property
    def dtype(self) -> dtypes.DType:
        return dtypes.complex_of(self._real.dtype)

    @property
    def T(self) -> Planar:
        return self._with(self._real.T, self._imag.T)

    @property
    def mT(self) -> Planar:
        return self._with(self._real.mT, self._imag.mT)

    def conj(self) -> Planar:
        """The conjugate, which shares both planes."""
        conjugate = self._with(self._real, self._imag)
        conjugate._is_conjugated = not self._is_conjugated
        return conjugate

    def __getitem__(self, key: Any) -> Planar:
        return self._with(_plane(self._real[key], "`real`"), _plane(self._imag[key], "`imag`"))

    def __bool__(self) -> bool:
        return bool(self._joined())

    def _with(self, real: Any, imag: Any) -> Planar:
        """Other planes, conjugated if these are."""
        other = object.__new__(Planar)
        other._real, other._imag, other._is_conjugated = real, imag, self._is_conjugated
        return other

    def _joined(self) -> Any:
        """As one complex array on the host, or while tracing as one traced array."""
        if isinstance(self._real, Traced) or isinstance(self._imag, Traced):
            return Traced(elementwise.complex_from(as_node(self.real), as_node(self.imag)))
        joined = np.empty(self.shape, self.dtype)
        real, imag = on_host(self._real), on_host(self._imag)
        joined.real, joined.imag = real, -imag if self._is_conjugated else imag
        return joined

    _plain = _joined

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if ufunc is np.matmul and options.keys() <= {"out"}:
            return OPERATIONS["matmul"](*inputs, out=options.get("out", (None,))[0])
        if any(isinstance(out, Planar) for out in options.get("out", ())):
            raise TypeError("a Planar cannot be updated in place; write to its planes")
        return planar_if_complex(getattr(ufunc, method)(*map(_joined, inputs), **options))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if not any(isinstance(arg, Planar) for arg in args):
            return NotImplemented
        return function(*map(_joined, args), **kwargs)

    def __repr__(self) -> str:
        return f"Planar(shape={self.shape}, dtype={self.dtype})"


def planar_if_complex(value: Any) -> Any:
    return Planar(value.real, value.imag) if value.dtype.kind == "c" else value


def _plane(value: Any, what: str) -> Any:
    """A byte-swapped array is kept as it is, since a result may be written to it."""
    return value if type(value) in (Traced, np.ndarray) else kept(as_array_anywhere(value, what))


def _joined(value: Any) -> Any:
    return value._joined() if isinstance(value, Planar) else value
