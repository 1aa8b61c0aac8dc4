"""Tensor maps in im2col mode, after `cuTensorMapEncodeIm2col` and the PTX manual."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

import numpy as np

from gemmsmith.cuda.simulator.memory import Array
from gemmsmith.cuda.simulator.parser import SimulationError

_MAP = struct.Struct("<q8x5I4Q2H3h3h3BBB39x")
"""A real one is opaque, so this layout is the simulator's own."""

_FIELD_BITS = {1: 16, 2: 8, 3: 5}


def encoded(
    address: int,
    shape: Sequence[int],
    strides: Sequence[int],
    box: tuple[int, int],
    lower: Sequence[int],
    upper: Sequence[int],
    steps: Sequence[int],
    itemsize: int,
) -> bytes:
    """Axes are listed from the innermost, the channels, out."""
    axes = len(shape) - 2
    limit = 1 << _FIELD_BITS[axes] - 1
    extents = (n + high - low for n, low, high in zip(shape[1:], lower, upper, strict=False))
    rules = {
        "an address and strides that are multiples of 16": not math.gcd(16, address, *strides) % 16,
        "corners that fit their fields": all(-limit <= x < limit for x in (*lower, *upper)),
        "a bounding box that is not empty": all(extent > 0 for extent in extents),
        "steps from 1 to 8": all(0 < step <= 8 for step in steps),
        "at most 1024 pixels that each fill a swizzle": box[0] * itemsize in (32, 64, 128)
        and 0 < box[1] <= 1024,
    }
    for rule, holds in rules.items():
        if not holds:
            raise SimulationError(f"a tensor map needs {rule}")
    rest = [0] * (3 - axes)
    spatial = (*lower, *rest, *upper, *rest, *steps, *rest)
    return _MAP.pack(address, *shape, *rest, *strides, *rest, *box, *spatial, axes, itemsize)


def box_of(map: bytes, corner: Sequence[int], offsets: Sequence[int]) -> tuple[Array, Array]:
    """The address of each byte of a box, and whether it lies inside the image.

    From the corner on, a box steps through the bounding box, the innermost axis first, and then
    through the images. It reads at each place plus the offsets.
    """
    address, *fields, axes, itemsize = _MAP.unpack(map)
    shape, strides, (channels, pixels) = fields[:5], fields[5:9], fields[9:11]
    lower, upper, steps = fields[11:14], fields[14:17], fields[17:20]
    if len(offsets) != axes or max(offsets) >> _FIELD_BITS[axes]:
        raise SimulationError(f"the offsets {offsets} do not fit a map of {axes} spatial axes")
    along = itemsize * corner[0] + np.arange(itemsize * channels)
    addresses, is_inside = address + along, (along >= 0) & (along < itemsize * shape[0])
    carry = np.arange(pixels)[:, None]
    for axis, (start, size) in enumerate(zip(corner[1:-1], shape[1:], strict=False)):
        count = -(-(size + upper[axis] - lower[axis]) // steps[axis])
        first, between = divmod(start - lower[axis], steps[axis])
        if between or not 0 <= first < count:
            raise SimulationError("an im2col box starts outside its bounding box, or between steps")
        carry, number = np.divmod(carry + first, count)
        place = lower[axis] + number * steps[axis] + offsets[axis]
        addresses = addresses + place * strides[axis]
        is_inside = is_inside & (place >= 0) & (place < size)
    image = carry + corner[-1]
    return addresses + image * strides[axes], is_inside & (image < shape[axes + 1])
