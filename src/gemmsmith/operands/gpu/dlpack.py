"""Reads and makes DLPack's capsules."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.graph import dtypes
from gemmsmith.graph.nodes import Shape
from gemmsmith.jit.loader import python_api
from gemmsmith.kernel.layout import Layout

CPU, CUDA = 1, 2

_CODES = {
    "int": 0,
    "uint": 1,
    "float": 2,
    "bfloat": 4,
    "complex": 5,
    "bool": 6,
    "float8_e4m3fn": 10,
    "float8_e5m2": 12,
}
_READ_ONLY, _IS_COPIED = 1, 2


class Tensor(NamedTuple):
    """Strides are in bytes."""

    address: int
    shape: Shape
    strides: tuple[int, ...]
    dtype: dtypes.DType
    is_writable: bool


class _Tensor(ctypes.Structure):
    """`DLTensor`, with its inner structures written out. A `DLManagedTensor` starts with one."""

    _fields_ = (
        *(("data", c_void_p), ("device_type", c_int32), ("device_id", c_int32), ("ndim", c_int32)),
        *(("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)),
        *(("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", c_uint64)),
    )


class _Versioned(ctypes.Structure):
    """`DLManagedTensorVersioned`."""

    _fields_ = (
        *(("version", c_uint64), ("manager", c_void_p), ("deleter", c_void_p)),
        *(("flags", c_uint64), ("tensor", _Tensor)),
    )


def capsule_of(array: Any, stream: int) -> Any:
    """Ready in the order of a stream. Only the later form of the protocol can say "read-only"."""
    try:
        return array.__dlpack__(stream=stream or 1, max_version=(1, 0))
    except TypeError:
        return array.__dlpack__(stream=stream or 1)


def read(capsule: Any) -> Tensor:
    """The capsule keeps its name, so it releases the memory itself when it is dropped."""
    held, header = _opened(capsule)
    kind = next((kind for kind, code in _CODES.items() if code == held.code), None)
    if kind is None or held.lanes != 1 or held.bits < 8:
        raise TypeError(f"DLPack's type {held.code} of {held.bits} bits is not supported")
    dtype = dtypes.named(kind if held.code >= _CODES["bool"] else f"{kind}{held.bits}")
    shape = tuple(held.shape[: held.ndim]) if held.ndim else ()
    strides = Layout.contiguous(0, dtype, shape).strides
    if held.strides:
        strides = tuple(step * dtype.itemsize for step in held.strides[: held.ndim])
    is_writable = header is None or not header.flags & _READ_ONLY
    return Tensor((held.data or 0) + held.byte_offset, shape, strides, dtype, is_writable)


def export(
    array: np.ndarray[Any, Any],
    dtype: dtypes.DType,
    device: tuple[int, int],
    max_version: tuple[int, int] | None,
    is_copy: bool,
) -> Any:
    """A capsule for the memory that `array` points at, which is on a device and holds a `dtype`.

    NumPy makes it, since a deleter that was written in Python would lose a pending exception.
    """
    plain = array.view("c16" if dtype.itemsize == 16 else f"u{dtype.itemsize}")
    capsule = plain.__dlpack__(max_version=max_version)
    held, header = _opened(capsule)
    held.device_type, held.device_id = device
    held.code = _CODES.get(dtype.name) or _CODES[dtype.name.rstrip("0123456789")]
    if header is not None and is_copy:
        header.flags |= _IS_COPIED
    return capsule


def _opened(capsule: Any) -> tuple[_Tensor, _Versioned | None]:
    name = python_api("PyCapsule_GetName", c_char_p, ctypes.py_object)(capsule)
    address = python_api("PyCapsule_GetPointer", c_void_p, ctypes.py_object, c_char_p)(
        capsule, name
    )
    if name != b"dltensor_versioned":
        return _Tensor.from_address(address), None
    header = _Versioned.from_address(address)
    return header.tensor, header
