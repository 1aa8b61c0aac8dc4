"""How stored bits become values to compute with, and back. Each format is one class."""

from __future__ import annotations

from functools import cache

from gemmsmith.graph.dtypes import DType
from gemmsmith.ir import F32, F64, Type
from gemmsmith.kernel.formats import floats, integers, nibbles
from gemmsmith.kernel.formats.base import WORD_BITS, Format

__all__ = ["BFLOAT16_PIECES", "FORMATS", "TF32_PIECES", "WORD_BITS", "Format", "format_of"]

FORMATS: dict[str, Format] = {
    format.name: format
    for format in (
        Format("float64", F64),
        Format("float32", F32),
        floats.FLOAT16,
        floats.BFloat16(),
        floats.Float8E4M3(),
        floats.Float8E5M2(),
        floats.Float8E8M0(),
        nibbles.Float4E2M1(),
        nibbles.Int4(),
        nibbles.UInt4(),
        integers.Bool(),
        *(integers.Integer(Type(kind, bits)) for kind in "iu" for bits in (8, 16, 32, 64)),
    )
}
"""By the names of their dtypes. Listing a format here enrols it in the tests."""

BFLOAT16_PIECES = tuple(floats.Piece("bfloat16", 16, number) for number in range(3))
TF32_PIECES = tuple(floats.Piece("tf32", 13, number) for number in range(2))


@cache
def format_of(dtype: DType) -> Format:
    return FORMATS[dtype.name]
