"""Checks the state in a pickle. Kernels trust a weight's shape and dtype, and never check them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Set
from contextlib import contextmanager
from typing import Any

import numpy as np

from gemmsmith.graph import dtypes
from gemmsmith.graph.dtypes import DType
from gemmsmith.graph.traced import Traced
from gemmsmith.kernel.formats import Scheme
from gemmsmith.operands import wrapping
from gemmsmith.operands.arrays import as_array
from gemmsmith.operands.devices import is_resident
from gemmsmith.operands.schemes import UINT8, Blocks, Parts

VERSION = 1
_BYTES = ("int8", "uint8")


@contextmanager
def reading(
    kind: str, state: Any, keys: Set[str], optional: Set[str] = frozenset()
) -> Iterator[None]:
    """Check a state's version and keys. Whatever else the body finds wrong is a ValueError too."""
    damaged = f"the pickle of this {kind} array is damaged"
    if not isinstance(state, dict) or type(state.get("version")) is not int or state["version"] < 1:
        raise ValueError(f"{damaged}: it has no format version")
    if state["version"] != VERSION:
        raise ValueError(
            f"this {kind} array has format version {state['version']}; "
            "a newer gemmsmith is needed to load it"
        )
    if state.keys() - optional != {"version", *keys}:
        raise ValueError(f"{damaged}: it has {list(state)}, but needs {['version', *sorted(keys)]}")
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"{damaged}: {error}") from error


def array(state: dict[str, Any], key: str) -> Any:
    """`copy.copy` comes this way too, so the array may be traced, or on a GPU."""
    value = state[key]
    if isinstance(value, Traced) or is_resident(value):
        return value
    if not isinstance(value, np.ndarray):
        raise TypeError(f"`{key}` is a {type(value).__name__}, not an array")
    # NumPy takes a pickle's word for the size and the alignment of ml_dtypes' floats.
    size, alignment = value.dtype.itemsize, value.dtype.alignment
    if dtypes.is_narrow(value.dtype) and size != alignment:
        raise ValueError(f"`{key}` has a dtype of size {size} and alignment {alignment}")
    return as_array(value, f"`{key}`")


def blocks(state: dict[str, Any], scheme: Scheme) -> Blocks:
    shape = state["shape"]
    if (
        type(shape) is not tuple
        or len(shape) < 2
        or any(type(n) is not int or n < 0 for n in shape)
    ):
        raise ValueError(f"`shape` is {shape!r:.60}, not a tuple of two sizes or more")
    return Blocks(shape, scheme.checked(state["block"]))


def parts(state: dict[str, Any], scheme: Scheme, blocks: Blocks) -> Parts:
    """The arrays of a quantised one."""
    codes, scales = _codes(state, scheme, blocks), array(state, "scales")
    if scales.dtype != UINT8 and not dtypes.is_float(scales.dtype):
        raise TypeError(f"`scales` has dtype {scales.dtype}, but must hold floats or exponents")
    wrapping.full_shape(scales.shape, blocks, "`scales`")
    zeros, overall = (
        None if state[key] is None else array(state, key) for key in Parts._fields[2:]
    )
    if zeros is not None:
        if not scheme.element.whole:
            raise ValueError(f"format {scheme.name!r} takes no zero points")
        _check_dtype("zeros", zeros.dtype, _dtypes_of_codes(scheme))
        wrapping.full_shape(zeros.shape, blocks, "`zeros`")
    if overall is not None and (overall.shape or overall.dtype.kind == "c"):
        raise ValueError(f"`global_scale` is {overall!r:.60}, not one real number")
    return Parts(codes, scales, zeros, overall)


def _codes(state: dict[str, Any], scheme: Scheme, blocks: Blocks) -> Any:
    codes, axis, shape = array(state, "codes"), state["paired_axis"], list(blocks.shape)
    if axis is None and (scheme.element.bits == 8 or isinstance(codes, Traced) or not codes.size):
        _check_dtype("codes", codes.dtype, _dtypes_of_codes(scheme))
    elif scheme.element.bits == 4 and type(axis) is int and axis in (-2, -1):
        _check_dtype("codes", codes.dtype, ["uint8"])
        shape[axis] = -(-shape[axis] // 2)
    else:
        raise ValueError(f"`paired_axis` cannot be {axis!r:.60} in format {scheme.name!r}")
    if codes.shape != tuple(shape):
        raise ValueError(f"`codes` has shape {codes.shape}, but must have {tuple(shape)}")
    return codes


def _dtypes_of_codes(scheme: Scheme) -> Collection[str]:
    """Those that hold one code to an element."""
    return _BYTES if scheme.element.bits == 4 else scheme.code_dtypes


def _check_dtype(key: str, dtype: DType, allowed: Collection[str]) -> None:
    if dtype.name not in allowed:
        raise TypeError(f"`{key}` has dtype {dtype}, but must have {' or '.join(allowed)}")
