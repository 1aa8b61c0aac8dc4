"""Which `tcgen05.mma` multiplies two operands, and the descriptor that tells it their types."""

from __future__ import annotations

from gemmsmith.cuda.codegen.hopper.atoms import LINE_BYTES, PTX_TYPES, Atom, Operand
from gemmsmith.cuda.codegen.hopper.config import Pass, Tiling
from gemmsmith.graph.dtypes import FLOAT32, INT32, DType
from gemmsmith.kernel.formats import FORMATS

TILE_ROWS = 128
"""Of one block. Each row is a lane of its tensor memory."""

E8M0, E4M3, E2M1 = (FORMATS[x] for x in ("float8_e8m0fnu", "float8_e4m3fn", "float4_e2m1fn"))

_NAMES = {**PTX_TYPES, E2M1: "e2m1"}
_KINDS = {
    "f16": {"f16": 0, "bf16": 1},
    "tf32": {"tf32": 2},
    "f8f6f4": {"e4m3": 0, "e5m2": 1},
    "i8": {"u8": 0, "s8": 1},
    "mxf8f6f4": {"e4m3": 0, "e5m2": 1},
    "mxf4": {"e2m1": 1},
    "mxf4nvf4": {"e2m1": 1},
}
"""Each kind's types, with their codes in an instruction descriptor."""

_BLOCK_SCALED = {"mxf8f6f4": (E8M0, 32), "mxf4": (E8M0, 32), "mxf4nvf4": (E4M3, 16)}


def atom_for(a: Operand, b: Operand, accumulator: DType) -> Atom | None:
    """None unless the instruction takes both as they are stored, with their scales."""
    scales, block = next((x for x in _BLOCK_SCALED.values() if x[0] is a.scales), (None, 0))
    if any(x.scales is not scales or x.has_zeros or x.block % (block or 1) for x in (a, b)):
        return None
    if a.has_global_scale or b.has_global_scale:
        return None
    atom = Atom(a.format, b.format, 8 * LINE_BYTES // b.format.bits, scales=scales, block=block)
    is_mixed = a.format.bits == 16 and a.format is not b.format
    fits = _kind(atom) and not is_mixed and accumulator == (INT32 if atom.is_integer else FLOAT32)
    return atom if fits else None


def opcode(atom: Atom, tiling: Tiling) -> str:
    scaling = f".block_scale.scale_vec::{atom.step // atom.block}X" if atom.scales else ""
    return f"tcgen05.mma.cta_group::{tiling.blocks}.kind::{_kind(atom)}{scaling}"


def name(atom: Atom, tiling: Tiling) -> str:
    return f"{opcode(atom, tiling)} of {_NAMES[atom.a]} by {_NAMES[atom.b]}"


def instruction_descriptor(product: Pass, tiling: Tiling, scale_byte: int) -> int:
    """Its first scales are in that byte of their words."""
    atom, codes = product.atom, _KINDS[_kind(product.atom)]
    fields = {
        7: codes[_NAMES[atom.a]],
        10: codes[_NAMES[atom.b]],
        15: not product.a.is_along_k,
        16: not product.bs[0].is_along_k,
        17: product.columns * tiling.blocks >> 3,
        24: TILE_ROWS * tiling.blocks >> 4,
    }
    if atom.scales:
        fields |= {4: scale_byte, 23: atom.scales is E8M0, 29: scale_byte}
    else:
        fields[4] = 2 if atom.is_integer else 1  # the accumulator is int32, or float32
    return sum(value << bit for bit, value in fields.items())


def _kind(atom: Atom) -> str:
    for kind, types in _KINDS.items():
        has_types = all(_NAMES.get(x) in types for x in (atom.a, atom.b))
        if has_types and _BLOCK_SCALED.get(kind, (None, 0)) == (atom.scales, atom.block):
            return kind
    return ""
