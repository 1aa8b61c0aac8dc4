"""What a product asks of the tensor cores, and which `wgmma` multiplies two operands."""

from __future__ import annotations

from typing import NamedTuple

from gemmsmith.graph.dtypes import FLOAT32, INT32, DType
from gemmsmith.kernel.formats import FORMATS, SPLITS, TF32_PIECES, Format

LINE_BYTES = 128
"""A stage holds so many bytes of K for each row, which is one line of the widest swizzle."""

STEP_BYTES = 32
"""One instruction covers so many bytes of K."""

FLOAT16, BFLOAT16, TF32 = FORMATS["float16"], FORMATS["bfloat16"], TF32_PIECES[0]
PTX_TYPES = {
    FLOAT16: "f16",
    BFLOAT16: "bf16",
    TF32: "tf32",
    FORMATS["float8_e4m3fn"]: "e4m3",
    FORMATS["float8_e5m2"]: "e5m2",
    FORMATS["int8"]: "s8",
    FORMATS["uint8"]: "u8",
}

WORTH_SPLITTING = 8192
"""With a smaller float32 B, plain multiply-adds keep up with memory."""

_DECODED_DEPTH = 128

_SIX = (0, 2), (1, 1), (2, 0), (0, 1), (1, 0), (0, 0)
"""The three products of pieces that are left out are below a float32's last bit."""

_PAIRS: dict[Format, tuple[tuple[int, int], ...]] = {
    FORMATS["float32"]: _SIX,
    SPLITS["tf32x3"]: _SIX,  # they take as long as its own three would, and lose less
    **{SPLITS[name]: SPLITS[name].pairs for name in ("bf16x3", "bf16x9")},
}


class Operand(NamedTuple):
    """What an atom depends on. `block` is the steps of K that share a scale, or 0 for all."""

    format: Format
    scales: Format | None = None
    block: int = 0
    has_zeros: bool = False
    has_global_scale: bool = False


class Atom(NamedTuple):
    """`a` and `b` are what the tensor cores multiply. A stage has `depth` steps of K.

    With a `period`, a short accumulator is scaled and added to a float32 one after so many steps.
    That applies scales which change along K, and keeps the few bits that FP8's sums have from
    drifting.

    With `codes`, A is stored in that format, and is decoded in registers. If it `scales_codes`,
    each code times its scale is exact in `a`, so the scales are applied there.

    With `pairs`, both operands are float32, and those of their bfloat16 pieces are multiplied.

    With `scales`, the tensor cores themselves apply one to each `block` of K in both operands.
    """

    a: Format
    b: Format
    depth: int
    period: int = 0
    codes: Format | None = None
    scales_codes: bool = False
    pairs: tuple[tuple[int, int], ...] = ()
    scales: Format | None = None
    block: int = 0

    @property
    def step(self) -> int:
        return 8 * STEP_BYTES // self.b.bits

    @property
    def splits(self) -> bool:
        return bool(self.pairs)

    @property
    def pieces(self) -> int:
        return len({piece for piece, _ in self.pairs})

    @property
    def scale_words(self) -> int:
        """How many words of four scales each line has in a stage."""
        return self.block and self.depth // (4 * self.block)

    @property
    def code_unit(self) -> float:
        """What a code of 1 is decoded as. See `decoding.py`."""
        return 2.0**-6 if self.codes and self.codes.whole and self.a is BFLOAT16 else 1

    @property
    def is_integer(self) -> bool:
        return self.a.whole is not None

    @property
    def can_transpose(self) -> bool:
        """Whether it reads a stage whose lines run across K."""
        return self.b.itemsize == 2

    def opcode(self, columns: int) -> str:
        types = "s32" if self.is_integer else "f32", PTX_TYPES[self.a], PTX_TYPES[self.b]
        return f"wgmma.mma_async.sync.aligned.m64n{columns}k{self.step}.{'.'.join(types)}"


def atom_for(a: Operand, b: Operand, accumulator: DType) -> Atom | None:
    """None unless tensor cores hold the values exactly. Only A can be decoded."""
    depth, is_scaled = LINE_BYTES // b.format.itemsize, bool(a.scales or b.scales)
    if a.format is b.format and a.format in _PAIRS and accumulator == FLOAT32 and not is_scaled:
        return Atom(BFLOAT16, BFLOAT16, depth, depth, pairs=_PAIRS[a.format])
    if b.format in (FLOAT16, BFLOAT16, TF32):
        if accumulator != FLOAT32 or b.scales:
            return None
        is_plain = a.format is b.format and not is_scaled
        return Atom(b.format, b.format, depth) if is_plain else _decoding(a, b.format)
    are_bytes = all(x.format in PTX_TYPES and x.format.bits == 8 for x in (a, b))
    if not are_bytes or bool(a.format.whole) != bool(b.format.whole):
        return None
    if a.format.whole and not is_scaled:
        return Atom(a.format, b.format, depth) if accumulator == INT32 else None
    fits = all(x.block % depth == 0 and not x.has_zeros for x in (a, b))
    return Atom(a.format, b.format, depth, depth) if fits and accumulator == FLOAT32 else None


def _decoding(a: Operand, half: Format) -> Atom | None:
    codes, block = a.format, a.block or _DECODED_DEPTH
    is_exact = half.itemsize == 2 and codes.bits <= 8 and codes.fits_bfloat16
    if not is_exact or (codes.bits == 8 and codes not in PTX_TYPES):
        return None
    if block % 16 or (_DECODED_DEPTH % block and block % _DECODED_DEPTH):
        return None
    # FP4 has two significant bits, an E4M3 scale four, and an E8M0 one bfloat16's range.
    exact_scales = ("float8_e4m3fn", *["float8_e8m0fnu"] * (half is BFLOAT16))
    scales_codes = codes.name == "float4_e2m1fn" and repr(a.scales) in exact_scales
    period = _DECODED_DEPTH if scales_codes else min(block, _DECODED_DEPTH)
    return Atom(half, half, _DECODED_DEPTH, period, codes, scales_codes)
