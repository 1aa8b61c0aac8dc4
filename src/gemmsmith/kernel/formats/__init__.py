"""Number formats: how stored bits become values to compute with, and back.

To add one, write its class in one of these modules and `declare` it there. That also gives
`quantize` its names, and enrols it in the tests.
"""

from gemmsmith.kernel.formats import integers, nibbles  # noqa: F401  (they declare their formats)
from gemmsmith.kernel.formats.base import FORMATS, SCHEMES, WORD_BITS, Format, Scheme, format_of
from gemmsmith.kernel.formats.floats import (
    BFLOAT16_PIECES,
    COMPLEX_PAIRS,
    SPLITS,
    TF32_PIECES,
    Split,
)

__all__ = [
    "BFLOAT16_PIECES",
    "COMPLEX_PAIRS",
    "FORMATS",
    "SCHEMES",
    "SPLITS",
    "TF32_PIECES",
    "WORD_BITS",
    "Format",
    "Scheme",
    "Split",
    "format_of",
]
