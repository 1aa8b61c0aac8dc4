"""What a format is: the code that reads and writes it, its packed layout, and its reference."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from gemmsmith.graph import dtypes
from gemmsmith.ir import Int, Type, Value, as_value

Array: TypeAlias = np.ndarray[Any, Any]

WORD_BITS = 32
"""A dot-product instruction multiplies the steps of K that lie in one word of this size."""


class Format:
    """Numbers that are computed as they are stored. Other formats override the conversions.

    `whole` has the values of an integer format. In a packed operand, each column keeps `fold`
    successive steps of K together in a word.
    """

    whole: range | None = None
    fits_bfloat16 = False
    fold = 1

    def __init__(self, name: str, stored: Type, carried: Type | None = None) -> None:
        self.name = name
        self.stored = stored
        self.carried = carried or stored
        self.bits = stored.bits
        self.itemsize = stored.itemsize

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> Any:
        """There is one of each, in every process."""
        return _named, (self.name,)

    def decode(self, bits: Value) -> Value:
        return bits

    def decode_as(self, bits: Value, element: Type) -> Value:
        return self.decode(bits).to(element)

    def decode_step(self, words: Value, step: Int, element: Type) -> Value:
        """One of the steps of K in each packed word."""
        return self.decode_as((words >> self._place(step, words)).to(self.stored), element)

    def _place(self, step: Int, words: Value) -> Int:
        """The lowest bit of a step in its word."""
        place = step * self.bits
        return place if isinstance(place, int) else as_value(place).to(words.type)

    def encode(self, value: Value) -> Value:
        """Rounds to nearest, with ties to even."""
        return value

    def encode_exact(self, value: Value) -> Value:
        """`encode`, for values that need no rounding."""
        return self.encode(value)

    def repack(self, panel: Array) -> Array:
        """A panel of codes, whose rows are a multiple of `fold`, as (words down, across, bytes)."""
        *batch, rows, columns = panel.shape
        return panel.reshape(*batch, rows // self.fold, self.fold, columns).mT

    def unpack(self, words: Array) -> Array:
        """The inverse of `repack`."""
        *batch, rows, columns, _ = words.shape
        return words.mT.reshape(*batch, rows * self.fold, columns)

    def reference(self, codes: Array) -> Array:
        """What `decode` must give, by NumPy and ml_dtypes."""
        return codes.view(dtypes.named(self.name))

    def reference_codes(self, values: Array) -> Array:
        """What `encode` must give."""
        return values.astype(dtypes.named(self.name)).view(f"u{self.itemsize}")


def _named(name: str) -> Format:
    from gemmsmith.kernel.formats import FORMATS

    return FORMATS[name]
