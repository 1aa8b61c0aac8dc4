"""Quantising, as traced array code: how each scaling method chooses its scales and its codes."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.graph import dtypes, states, views
from gemmsmith.graph.dtypes import FLOAT32
from gemmsmith.graph.nodes import Node, Shape, constant, node
from gemmsmith.graph.traced import Traced
from gemmsmith.kernel.formats import FORMATS, SCHEMES, Format, Scheme

Block = tuple[int | None, int | None]

E8M0, UINT8 = FORMATS["float8_e8m0fnu"], np.dtype(np.uint8)
_LARGEST_E4M3 = FORMATS["float8_e4m3fn"].largest


class Parts(NamedTuple):
    """What a quantised array is made of, real or traced. Four-bit codes are in bytes."""

    codes: Any
    scales: Any
    zeros: Any = None
    global_scale: Any = None


class Blocks(NamedTuple):
    """How the last two axes of a shape are cut up."""

    shape: Shape
    block: Block

    @property
    def counts(self) -> tuple[int, int]:
        down, across = (
            1 if size is None else -(-length // size)
            for length, size in zip(self.shape[-2:], self.block, strict=True)
        )
        return down, across

    @property
    def sizes(self) -> tuple[int, int]:
        """With 1 for an axis that is all one block, whose scale is simply broadcast."""
        pairs = zip(self.block, self.counts, strict=True)
        down, across = (size if size and count > 1 else 1 for size, count in pairs)
        return down, across

    def reduce(self, kind: str, x: Traced) -> Any:
        """The "max" or the "min" of each block."""
        if not x.size:
            return Traced(views.broadcast_to(constant(0, x.dtype), (*x.shape[:-2], *self.counts)))
        value = x.node
        for axis, size in enumerate(self.block, x.ndim - 2):
            value = states.reduce_blocks(kind, value, axis, size or x.shape[axis])
        return Traced(value)

    def spread(self, x: Traced) -> Any:
        value = x.node
        for axis, size in enumerate(self.sizes, x.ndim - 2):
            value = states.spread(value, axis, size, self.shape[axis])
        return Traced(value)


def scheme_named(format: Any) -> Scheme:
    if not isinstance(format, str):
        raise TypeError(f"format must be a name such as 'int8', not {format!r}")
    if format not in SCHEMES:
        raise ValueError(f"format is {format!r}; choose from {', '.join(sorted(SCHEMES))}")
    return SCHEMES[format]


def quantized_parts(scheme: Scheme, x: Traced, blocks: Blocks) -> Parts:
    return _METHODS[scheme.scaling.method](scheme.element, x, blocks)


def nearest_codes(element: Format, x: Any) -> Any:
    """Values beyond the format's range saturate."""
    if (whole := element.whole) is not None:
        rounded = np.clip(np.rint(x), whole[0], whole[-1])
        return rounded.astype(np.int8 if whole[0] else np.uint8)
    if element.bits == 4:
        return encoded(x.node, element)
    return np.clip(x, -element.largest, element.largest).astype(dtypes.named(element.name))


def encoded(x: Node, format: Format) -> Any:
    return Traced(node("encode", [x], x.shape, UINT8, format))


def decoded(x: Node, format: Format) -> Any:
    return Traced(node("decode", [x], x.shape, FLOAT32, format))


def _usable(scales: Any) -> Any:
    """1 for a block of zeros, and NaN for one that is not finite."""
    return np.where(scales == 0, 1, np.where(np.isfinite(scales), scales, np.nan))


def _symmetric(element: Format, x: Any, blocks: Blocks) -> Parts:
    scales = _usable(blocks.reduce("max", abs(x)) / element.largest)
    return Parts(nearest_codes(element, x / blocks.spread(scales)), scales)


def _with_zero_points(element: Format, x: Any, blocks: Blocks) -> Parts:
    """The range is widened to include 0, so that 0 has a code."""
    low, high = np.minimum(blocks.reduce("min", x), 0), np.maximum(blocks.reduce("max", x), 0)
    scales = _usable((high / 2 - low / 2) / (element.largest / 2))
    zeros = np.clip(np.rint(-low / scales), 0, element.largest)
    codes = nearest_codes(element, np.rint(x / blocks.spread(scales)) + blocks.spread(zeros))
    return Parts(codes, scales, zeros.astype(np.uint8))


def _power_of_two(element: Format, x: Any, blocks: Blocks) -> Parts:
    """A power of two gives each block's largest value the exponent of the largest code."""
    peaks, highest = blocks.reduce("max", abs(x)), math.frexp(element.largest)[1] - 1
    exponents = encoded(peaks.node, E8M0)
    shared: Any = np.where(exponents == 0xFF, exponents, np.maximum(exponents, highest) - highest)
    shared = np.where(peaks == 0, 127, shared)
    return Parts(nearest_codes(element, x / blocks.spread(decoded(shared.node, E8M0))), shared)


def _in_two_levels(element: Format, x: Any, blocks: Blocks) -> Parts:
    """The global scale brings the blocks' own into the range of FP8."""
    wanted = blocks.reduce("max", abs(x)) / element.largest
    finite = np.where(np.isfinite(wanted), wanted, 0)
    overall = _usable((finite.max() if x.size else finite.sum()) / _LARGEST_E4M3)
    relative = np.where(np.isfinite(wanted), np.minimum(wanted / overall, _LARGEST_E4M3), np.nan)
    rounded = relative.astype("float8_e4m3fn").astype(np.float32)
    scales = _usable(rounded)
    codes = nearest_codes(element, x / blocks.spread(scales * overall))
    return Parts(codes, scales.astype("float8_e4m3fn"), None, overall)


_METHODS = {
    "symmetric": _symmetric,
    "zero point": _with_zero_points,
    "power of two": _power_of_two,
    "two levels": _in_two_levels,
}
