"""Checks the arrays that `Quantized` is given, and puts them in the form that kernels read."""

from __future__ import annotations

from numbers import Real
from typing import Any

import numpy as np

from gemmsmith.graph import dtypes
from gemmsmith.graph.nodes import Shape
from gemmsmith.graph.traced import Traced, is_composite
from gemmsmith.kernel.formats import FORMATS, Scheme
from gemmsmith.operands.arrays import Array, as_array_anywhere, is_on_gpu
from gemmsmith.operands.devices import is_resident, on_host
from gemmsmith.operands.foreign import is_foreign
from gemmsmith.operands.schemes import E8M0, UINT8, Blocks, nearest_codes

_FP4_SIGN = np.uint8(8)


def borrowed(given: tuple[Any, ...]) -> tuple[Any, ...]:
    """With one of our arrays for each that is on a GPU."""
    return tuple(as_array_anywhere(x, "an array") if _is_on_gpu(x) else x for x in given)


def _is_on_gpu(value: Any) -> bool:
    if is_foreign(value):
        return not is_composite(value) and getattr(value, "is_cuda", False)
    return is_on_gpu(value)


def real_array(value: Any, what: str) -> Any:
    value = value._joined() if is_foreign(value) and is_composite(value) else value
    name = str(getattr(value, "dtype", ""))
    if (format := FORMATS.get(name)) and format.bits == 4:
        value = value.astype(f"{format.carried.kind}{format.carried.itemsize}")
    array = value if isinstance(value, Traced) else as_array_anywhere(value, what)
    if array.dtype.kind == "c":
        raise TypeError(f"{what} has dtype {array.dtype}, but only real numbers are quantised")
    return array


def codes_of(values: Any, scheme: Scheme, what: str) -> Any:
    """A code for each value, in a byte. Traced values cannot be checked, so they are rounded.

    Here and below, an array on a GPU stays there only if it needs no change.
    """
    element, values = scheme.element, real_array(values, what)
    if values.dtype.name in scheme.code_dtypes:
        return values
    if isinstance(values, Traced):
        is_byte = element.bits == 4 and element.whole and values.dtype.kind in "iu"
        is_code = is_byte and values.itemsize == 1
        return values if is_code else nearest_codes(element, values.astype("float32"))
    values = on_host(values)
    with np.errstate(all="ignore"):
        if element.whole:
            codes = held = values.astype(np.int8 if element.whole[0] else np.uint8, copy=False)
            wrong = (held != values) | (held < element.whole[0]) | (held > element.whole[-1])
        else:
            codes = element.reference_codes(values)
            typed = element.reference(codes)
            codes, held = codes if element.bits == 4 else typed, typed.astype(np.float32)
            wrong = (held != values) & ~(np.isnan(held) & (values != values))
    if wrong.any():
        raise ValueError(f"{what} has {values[wrong][0]}, which format {scheme.name!r} cannot hold")
    return codes


def scales_of(scales: Any, scheme: Scheme) -> Any:
    """In a float dtype, or as uint8 for the exponents of the MX formats."""
    if str(getattr(scales, "dtype", "")) == E8M0.name:
        return np.asarray(scales).view(UINT8)
    array = real_array(scales, "`scales`")
    if array.dtype == UINT8 and scheme.scaling.method == "power of two":
        raise TypeError(f"`scales` has dtype uint8; if those are exponents, view it as {E8M0.name}")
    return array if dtypes.is_float(array.dtype) else on_host(array).astype(np.float64)


def global_scale_of(scale: Any) -> Any:
    """None for 1, which needs no multiplying."""
    array = real_array(float(scale) if issubclass(type(scale), Real) else scale, "`global_scale`")
    if array.size != 1:
        raise ValueError(f"`global_scale` must be one number, but has shape {array.shape}")
    if isinstance(array, Traced) or is_resident(array):
        return array.reshape(())
    return None if array.item() == 1 else np.array(array.item(), np.float64)


def full_shape(given: Shape, blocks: Blocks, what: str) -> Shape:
    """The shape of scales or zero points with all their axes. They may lack those of one block."""
    batch, counts = blocks.shape[:-2], blocks.counts
    short = tuple(count for count in counts if count != 1)
    for last in (counts, short):
        front = given[: max(len(given) - len(last), 0)]
        front = (1,) * (len(batch) - len(front)) + front
        fits = len(front) == len(batch) and all(
            n in (1, m) for n, m in zip(front, batch, strict=False)
        )
        if fits and given[len(given) - len(last) :] == last:
            return (*front, *counts)
    if counts == (1, 1) and given == (1,):
        return (1,) * len(blocks.shape)
    raise ValueError(
        f"{what} has shape {given}, but blocks of {blocks.block} "
        f"in an array of shape {blocks.shape} need {(*batch, *counts)}"
    )


def with_unsigned_scales(
    scheme: Scheme, blocks: Blocks, codes: Any, scales: Any
) -> tuple[Any, Any]:
    """Tensor cores read NVFP4's scales without their signs, so those move to the codes."""
    if scheme.scaling.method != "two levels":
        return codes, scales
    if isinstance(codes, Traced) and isinstance(scales, Traced):
        flips = blocks.spread(scales.reshape(full_shape(scales.shape, blocks, "")).astype("f4")) < 0
        return np.where(flips, codes ^ _FP4_SIGN, codes), abs(scales)
    if isinstance(codes, Traced) or isinstance(scales, Traced):
        return codes, scales
    if not (flips := on_host(scales).astype(np.float32) < 0).any():
        return codes, scales
    flips = flips.reshape(full_shape(flips.shape, blocks, ""))
    for axis, size in zip((-2, -1), blocks.block, strict=True):
        flips = flips.take(np.arange(codes.shape[axis]) // (size or 1), axis)
    return codes ^ flips * _FP4_SIGN, abs(on_host(scales))


def paired_in_memory(codes: Array) -> tuple[Array, int]:
    """Two to a byte along whichever of the last two axes is contiguous, and that axis."""
    axis = -2 if abs(codes.strides[-2]) < abs(codes.strides[-1]) else -1
    return paired(codes.swapaxes(axis, -1)).swapaxes(axis, -1), axis


def paired(codes: Array) -> Array:
    """Four-bit codes, two to a byte along the last axis."""
    codes = codes.view(UINT8)
    pairs = np.bitwise_and(codes[..., ::2], 15, order="C")
    pairs[..., : codes.shape[-1] // 2] |= codes[..., 1::2] << 4
    return pairs
