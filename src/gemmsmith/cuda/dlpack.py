"""Reads and makes DLPack's capsules."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any, NamedTuple

from gemmsmith.graph import dtypes
from gemmsmith.graph.nodes import Shape
from gemmsmith.jit.loader import immortal, python_api
from gemmsmith.kernel.layout import Layout

CUDA = 2

_NAME = immortal(b"dltensor")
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
_Callback = ctypes.CFUNCTYPE(None, c_void_p)


class Tensor(NamedTuple):
    """Strides are in bytes."""

    address: int
    shape: Shape
    strides: tuple[int, ...]
    dtype: dtypes.DType


class _Managed(ctypes.Structure):
    """`DLManagedTensor`, with its inner structures written out."""

    _fields_ = (
        *(("data", c_void_p), ("device_type", c_int32), ("device_id", c_int32), ("ndim", c_int32)),
        *(("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)),
        *(("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", c_uint64)),
        *(("manager", c_void_p), ("deleter", _Callback)),
    )


def read(capsule: Any) -> Tensor:
    """The capsule keeps its name, so it releases the memory itself when it is dropped."""
    pointer = python_api("PyCapsule_GetPointer", c_void_p, ctypes.py_object, c_char_p)
    held = _Managed.from_address(pointer(capsule, _NAME))
    kind = next((kind for kind, code in _CODES.items() if code == held.code), None)
    if kind is None or held.lanes != 1 or held.bits < 8:
        raise TypeError(f"DLPack's type {held.code} of {held.bits} bits is not supported")
    dtype = dtypes.named(kind if held.code >= _CODES["bool"] else f"{kind}{held.bits}")
    shape = tuple(held.shape[: held.ndim]) if held.ndim else ()
    strides = Layout.contiguous(0, dtype, shape).strides
    if held.strides:
        strides = tuple(step * dtype.itemsize for step in held.strides[: held.ndim])
    return Tensor((held.data or 0) + held.byte_offset, shape, strides, dtype)


_exported: dict[int | None, object] = {}


def export(tensor: Tensor, device: tuple[int, int], owner: object) -> Any:
    """`owner` lives until the consumer has finished, or the capsule is dropped unused."""
    address, shape, strides, dtype = tensor
    code = _CODES.get(dtype.name) or _CODES[dtype.name.rstrip("0123456789")]
    sizes = c_int64 * len(shape)
    lists = sizes(*shape), sizes(*(step // dtype.itemsize for step in strides))
    held = _Managed(
        address, *device, len(shape), code, 8 * dtype.itemsize, 1, *lists, 0, 0, _RELEASE
    )
    _exported[ctypes.addressof(held)] = held, owner
    new = python_api("PyCapsule_New", ctypes.py_object, c_void_p, c_char_p, _Callback)
    return new(ctypes.addressof(held), _NAME, _DROP)


def _drop(capsule: int) -> None:
    if python_api("PyCapsule_IsValid", ctypes.c_int, c_void_p, c_char_p)(capsule, _NAME):
        del _exported[
            python_api("PyCapsule_GetPointer", c_void_p, c_void_p, c_char_p)(capsule, _NAME)
        ]


_RELEASE, _DROP = immortal(_Callback(_exported.__delitem__)), immortal(_Callback(_drop))
