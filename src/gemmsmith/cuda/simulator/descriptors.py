"""The descriptors that `tcgen05` instructions take, after the tables of NVIDIA's PTX manual."""

from __future__ import annotations

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from gemmsmith.cuda.simulator.memory import Array
from gemmsmith.cuda.simulator.parser import SimulationError
from gemmsmith.cuda.simulator.shared import swizzled

STEP_BYTES = 32
"""Of K, in one product."""

_WIDE_ATOMS = 1
_LINE_BYTES = {0: 16, _WIDE_ATOMS: 128, 2: 128, 4: 64, 6: 32}
_MATRIX_FIELDS = 0x3FFF | 0x3FFF << 16 | 0x3FFF << 32 | 7 << 49 | 7 << 61

_FLOAT8 = {0: "float8_e4m3fn", 1: "float8_e5m2"}
_FLOAT4 = {1: "float4_e2m1fn"}


class _Kind(NamedTuple):
    """`zeros` has the bits that are reserved, or that only sparse and `.ws` products may set.

    `scales` has, for each value of bit 23, the scales' type and how many a line may have.
    """

    types: dict[int, str]
    size: int
    zeros: int
    accumulator: int = 1
    scales: dict[int, tuple[str, tuple[int, ...]]] | None = None


_PLAIN, _SCALED = 0xE080004F, 0x8700004F
_NEGATIONS, _TRANSPOSES, _SATURATION = 3 << 13, 3 << 15, 1 << 3
_E8M0 = "float8_e8m0fnu"
_KINDS = {
    "f16": _Kind({0: "float16", 1: "bfloat16"}, 2, _PLAIN),
    "tf32": _Kind({2: "float32"}, 4, _PLAIN),
    "f8f6f4": _Kind(_FLOAT8, 1, _PLAIN),
    "i8": _Kind({0: "uint8", 1: "int8"}, 1, _PLAIN ^ _SATURATION | _NEGATIONS, accumulator=2),
    "mxf8f6f4": _Kind(_FLOAT8, 1, _SCALED, scales={1: (_E8M0, (1,))}),
    "mxf4": _Kind(_FLOAT4, 1, _SCALED | _TRANSPOSES, scales={1: (_E8M0, (2,))}),
    "mxf4nvf4": _Kind(
        _FLOAT4, 1, _SCALED | _TRANSPOSES, scales={0: ("float8_e4m3fn", (4,)), 1: (_E8M0, (2, 4))}
    ),
}


class Factor(NamedTuple):
    """A or B. `first_scale` is the byte, in a cell of tensor memory, at which its scales start."""

    type: str
    size: int
    is_negated: bool
    is_transposed: bool
    first_scale: int


class Instruction(NamedTuple):
    """`m` and `n` are those of the whole group of blocks. Each line has so many `scales`."""

    m: int
    n: int
    a: Factor
    b: Factor
    is_integer: bool
    saturates: bool
    scale_type: str | None
    scales: int


@cache
def instruction(bits: int, name: str, blocks: int, scales: int) -> Instruction:
    """For `.kind::name`, `.cta_group::blocks` and `.scale_vec::scalesX`, or 0 for no scales."""

    def field(start: int, length: int = 1) -> int:
        return bits >> start & (1 << length) - 1

    def factor(side: int, first_scale: int) -> Factor:
        type = kind.types.get(field(7 + 3 * side, 3), "")
        return Factor(type, kind.size, bool(field(13 + side)), bool(field(15 + side)), first_scale)

    kind, m, n = _KINDS[name], field(24, 5) << 4, field(17, 6) << 3
    a, b = factor(0, field(29, 2)), factor(1, field(4, 2))
    scale_type, counts = kind.scales.get(field(23), (None, ())) if kind.scales else (None, (0,))
    is_coarse = (kind.size == 1 and b.is_transposed) or (name == "i8" and (blocks == 2 or n > 32))
    n_step = 8 * blocks * (1 + is_coarse)
    heights = (128 * blocks,) if scales else (64 * blocks, 128 * blocks)
    rules = {
        f"zeros in bits {kind.zeros:#x}": not bits & kind.zeros,
        f"types among {kind.types}": a.type and b.type,
        "one type for A and B": a.type == b.type or kind.size == 1,
        "accumulators of 32 bits": kind.scales or field(4, 2) == kind.accumulator,
        f"an M among {heights}": m in heights,
        f"an N from {n_step} to 256 in steps of {n_step}": 0 < n <= 256 and not n % n_step,
        f"a type of scales of which a line can have {scales}": scales in counts,
        f"scales that start at a multiple of {scales} bytes": not scales
        or not (a.first_scale % scales or b.first_scale % scales),
    }
    for rule, holds in rules.items():
        if not holds:
            raise SimulationError(f"the instruction descriptor {bits:#x} needs {rule}")
    return Instruction(m, n, a, b, name == "i8", bool(bits & _SATURATION), scale_type, scales)


@lru_cache(maxsize=256)
def places(
    descriptor: int, lines: int, length: int, size: int = 1, is_transposed: bool = False
) -> Array:
    """Where shared memory has the `length` bytes of K of each line, for elements of this size."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    mode = descriptor >> 61
    rules = {
        "0b001 in bits 46 to 48, and no reserved bits": descriptor & ~_MATRIX_FIELDS == 1 << 46,
        "a swizzle of 0, 1, 2, 4 or 6": mode in _LINE_BYTES,
        "atoms of 32 bytes if it is MN-major tf32, and only then": (mode == _WIDE_ATOMS)
        == (is_transposed and size == 4),
        "a base offset of 0, as the simulator knows no other": not descriptor >> 49 & 7,
    }
    for rule, holds in rules.items():
        if not holds:
            raise SimulationError(f"the matrix descriptor {descriptor:#x} needs {rule}")
    line, i, byte = _LINE_BYTES[mode], np.arange(lines)[:, None], np.arange(length)
    if is_transposed:
        across, along = (leading, stride) if mode else (stride, leading)
        depth, k = 4 if mode == _WIDE_ATOMS else 8, byte // size
        offsets = i * size % line + i * size // line * across
        offsets = offsets + k % depth * line + k // depth * along + byte % size
    else:
        offsets = (
            i % 8 * line + i // 8 * stride + byte % 16 + byte // 16 * (16 if mode else leading)
        )
    addresses: Array = (start + offsets).ravel()
    return addresses ^ (addresses >> 2 & 0x60) if mode == _WIDE_ATOMS else swizzled(addresses, line)
