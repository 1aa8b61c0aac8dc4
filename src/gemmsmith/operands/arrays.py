"""Checks the arrays that users hand over."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from gemmsmith.graph import dtypes
from gemmsmith.graph.errors import FusionError, refusal
from gemmsmith.graph.nodes import Shape
from gemmsmith.graph.tapes import Varying
from gemmsmith.graph.traced import Traced
from gemmsmith.operands.foreign import adapter_of, is_foreign, refuse_foreign

Array: TypeAlias = np.ndarray[Any, Any]

_GPU_MEMORY = (2, 13)
"""DLPack's numbers for CUDA's own memory and for its managed memory."""


def is_array_like(value: Any) -> bool:
    return is_array_kind(type(value))


def is_array_kind(kind: type) -> bool:
    return not issubclass(kind, np.generic | Varying) and any(
        hasattr(kind, mark)
        for mark in (
            "__array__",
            "__array_interface__",
            "__dlpack__",
            "__cuda_array_interface__",
            "toarray",
        )
    )


def as_array(value: Any, what: str) -> Array:
    """A plain array of a supported dtype in native byte order, copied only if it must be."""
    if adapter := adapter_of(value):
        value = adapter.as_array(value, what)
    _refuse_look_alike(value, what)
    if is_on_gpu(value):
        raise TypeError(f"{what} is on a GPU, but must be a NumPy array here")
    array = np.asarray(value)
    return array.astype(dtypes.supported(array.dtype, what), copy=False)


def as_array_anywhere(value: Any, what: str) -> Any:
    """`as_array`, but any library's array on a GPU stays there, as one of ours."""
    if adapter := adapter_of(value):
        value = adapter.as_array(value, what)
    return as_resident(value, what)


def kept(array: Any) -> Any:
    """For an array that outlives the call. A tensor whose memory it shares can no longer move."""
    if hasattr(type(array), "kept"):
        return array.kept()
    owner = array
    while type(owner) is np.ndarray:
        owner = owner.base
    if hasattr(type(owner), "pin"):
        owner.pin()
    return array


def as_resident(value: Any, what: str) -> Any:
    """`as_array`, but an array on a GPU stays there, and PyTorch's and Dask's stay theirs."""
    if is_foreign(value):
        return value
    if not is_on_gpu(value):
        return as_array(value, what)
    from gemmsmith.operands.gpu.libraries import borrowed

    return borrowed(value, what)


def is_on_gpu(value: Any) -> bool:
    if type(value) is np.ndarray:
        return False
    if hasattr(type(value), "__dlpack_device__"):
        return value.__dlpack_device__()[0] in _GPU_MEMORY
    return hasattr(value, "__cuda_array_interface__") and not isinstance(value, type)


def footprint(array: Any) -> Array:
    """Something with its addresses and its `writeable` flag. Only NumPy's own may be read."""
    return array if isinstance(array, np.ndarray) else array.shadow


def _refuse_look_alike(value: Any, what: str) -> None:
    """These convert to plain arrays without complaint, but lose what they mean on the way."""
    kind = type(value)
    if kind is np.ndarray:
        return
    name = f"{kind.__module__}.{kind.__name__}"
    if any(base.__name__ == "MaskedArray" for base in kind.__mro__):
        raise TypeError(f"{what} is a masked array, whose mask would be lost; use `.filled()`")
    if hasattr(kind, "toarray") or hasattr(kind, "todense"):
        raise TypeError(f"{what} is a sparse array ({name}); only dense arrays are supported")
    own_arithmetic = issubclass(kind, np.ndarray) and (
        kind.__array_ufunc__ is not np.ndarray.__array_ufunc__
    )
    if own_arithmetic:
        raise TypeError(f"{what} is a {name}, not a NumPy array; convert it with np.asarray")


def read_only(value: Any) -> Any:
    if type(value) is np.ndarray:
        value.flags.writeable = False
    return value


def inner_out_refusal() -> FusionError:
    return refusal("`out=` on a call inside a fused function", "Give it to the outer call.")


def as_output(out: Any) -> Any:
    if type(out) is Traced:
        raise inner_out_refusal()
    refuse_foreign(out)
    if is_on_gpu(out):
        return as_resident(out, "`out`")
    if not isinstance(out, np.ndarray):
        raise TypeError(f"`out` must be a NumPy array, not {type(out).__name__}")
    _refuse_look_alike(out, "`out`")
    return np.asarray(out)


def check_output(out: Array, shape: Shape, dtype: dtypes.DType) -> dtypes.DType:
    """The native dtype of an `out` that can hold a result of this shape and dtype."""
    stored = dtypes.supported(out.dtype, "`out`")
    if out.shape != shape:
        raise ValueError(f"`out` has shape {out.shape}, but the result has shape {shape}")
    if _overlaps_itself(out):
        raise ValueError(f"`out` is broadcast or overlaps itself: its strides are {out.strides}")
    if not dtypes.can_store(dtype, stored):
        raise TypeError(f"`out` has dtype {stored}, which cannot hold a {dtype} result")
    return stored


def _overlaps_itself(array: Array) -> bool:
    extent = array.dtype.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride < extent and array.size:
            return True
        extent += stride * (size - 1)
    return False
