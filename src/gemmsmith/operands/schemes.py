"""The formats of quantised arrays, and how each chooses its scales and its codes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.graph import dtypes, states, views
from gemmsmith.graph.dtypes import FLOAT32
from gemmsmith.graph.errors import at_least
from gemmsmith.graph.nodes import Node, Shape, constant, node
from gemmsmith.graph.traced import Traced
from gemmsmith.kernel.formats import FORMATS, Format

Block = tuple[int | None, int | None]

E8M0, UINT8 = FORMATS["float8_e8m0fnu"], np.dtype(np.uint8)
_LARGEST_E4M3 = 448


class Parts(NamedTuple):
    """The arrays of a quantised one, real or traced. Four-bit codes are in bytes."""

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


@dataclass(frozen=True)
class Scheme:
    """`largest` is the greatest code that it gives. A standard may fix a block's `length`."""

    name: str
    element: Format
    largest: float
    recipe: Callable[[Scheme, Any, Blocks], Parts]
    length: int | None = None

    def checked(self, block: Any) -> Block:
        if not isinstance(block, tuple | list) or len(block) != 2:
            raise TypeError(f"block must be a pair such as (1, 32) or (None, 1), not {block!r}")
        down, across = (at_least(1, size, "a block's side") for size in block)
        if self.length and {down, across} != {1, self.length}:
            allowed = f"(1, {self.length}) or ({self.length}, 1)"
            raise ValueError(f"block is {block}, but format {self.name!r} takes {allowed}")
        return down, across

    def codes(self, x: Any) -> Any:
        """The nearest, saturating."""
        if (whole := self.element.whole) is not None:
            rounded = np.clip(np.rint(x), whole[0], whole[-1])
            return rounded.astype(np.int8 if whole[0] else np.uint8)
        if self.element.bits == 4:
            return encoded(x.node, self.element)
        return np.clip(x, -self.largest, self.largest).astype(dtypes.named(self.element.name))


def encoded(x: Node, format: Format) -> Any:
    return Traced(node("encode", [x], x.shape, UINT8, format))


def decoded(x: Node, format: Format) -> Any:
    return Traced(node("decode", [x], x.shape, FLOAT32, format))


def _usable(scales: Any) -> Any:
    """1 for a block of zeros, and NaN for one that is not finite."""
    return np.where(scales == 0, 1, np.where(np.isfinite(scales), scales, np.nan))


def _symmetric(scheme: Scheme, x: Any, blocks: Blocks) -> Parts:
    scales = _usable(blocks.reduce("max", abs(x)) / scheme.largest)
    return Parts(scheme.codes(x / blocks.spread(scales)), scales)


def _with_zero_points(scheme: Scheme, x: Any, blocks: Blocks) -> Parts:
    """The range is stretched to reach 0, so that 0 has a code."""
    low, high = np.minimum(blocks.reduce("min", x), 0), np.maximum(blocks.reduce("max", x), 0)
    scales = _usable((high / 2 - low / 2) / (scheme.largest / 2))
    zeros = np.clip(np.rint(-low / scales), 0, scheme.largest)
    codes = scheme.codes(np.rint(x / blocks.spread(scales)) + blocks.spread(zeros))
    return Parts(codes, scales, zeros.astype(np.uint8))


def _microscaled(scheme: Scheme, x: Any, blocks: Blocks) -> Parts:
    """A power of two gives each block's largest value the exponent of the largest code."""
    peaks, highest = blocks.reduce("max", abs(x)), int(scheme.largest).bit_length() - 1
    exponents = encoded(peaks.node, E8M0)
    shared: Any = np.where(exponents == 0xFF, exponents, np.maximum(exponents, highest) - highest)
    shared = np.where(peaks == 0, 127, shared)
    return Parts(scheme.codes(x / blocks.spread(decoded(shared.node, E8M0))), shared)


def _in_two_levels(scheme: Scheme, x: Any, blocks: Blocks) -> Parts:
    """The global scale brings the blocks' own into the range of FP8."""
    wanted = blocks.reduce("max", abs(x)) / scheme.largest
    finite = np.where(np.isfinite(wanted), wanted, 0)
    overall = _usable((finite.max() if x.size else finite.sum()) / _LARGEST_E4M3)
    relative = np.where(np.isfinite(wanted), np.minimum(wanted / overall, _LARGEST_E4M3), np.nan)
    rounded = relative.astype("float8_e4m3fn").astype(np.float32)
    scales = _usable(rounded)
    codes = scheme.codes(x / blocks.spread(scales * overall))
    return Parts(codes, scales.astype("float8_e4m3fn"), None, overall)


_E4M3, _E2M1 = FORMATS["float8_e4m3fn"], FORMATS["float4_e2m1fn"]
SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("int8", FORMATS["int8"], 127, _symmetric),
        Scheme("uint8", FORMATS["uint8"], 255, _with_zero_points),
        Scheme("int4", FORMATS["int4"], 7, _symmetric),
        Scheme("uint4", FORMATS["uint4"], 15, _with_zero_points),
        Scheme("float8_e4m3fn", _E4M3, _LARGEST_E4M3, _symmetric),
        Scheme("float8_e5m2", FORMATS["float8_e5m2"], 57344, _symmetric),
        Scheme("mxfp8", _E4M3, _LARGEST_E4M3, _microscaled, length=32),
        Scheme("mxfp4", _E2M1, 6, _microscaled, length=32),
        Scheme("nvfp4", _E2M1, 6, _in_two_levels, length=16),
    )
}


def scheme_named(format: Any) -> Scheme:
    if not isinstance(format, str):
        raise TypeError(f"format must be a name such as 'int8', not {format!r}")
    if format not in SCHEMES:
        raise ValueError(f"format is {format!r}; choose from {', '.join(SCHEMES)}")
    return SCHEMES[format]
