"""What a format is, and the tables that declaring one fills."""

from __future__ import annotations

from functools import cache
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from gemmsmith.graph import dtypes
from gemmsmith.graph.errors import at_least
from gemmsmith.ir import Int, Type, Value, as_value

Array: TypeAlias = np.ndarray[Any, Any]

WORD_BITS = 32
"""A dot-product instruction multiplies the steps of K that lie in one word of this size."""


class Format:
    """Numbers that are computed as they are stored. Other formats override the conversions.

    Values are `stored` as one type and `carried` through a kernel as another.
    """

    whole: range | None = None  # the values of an integer format
    largest: float  # the greatest finite value, which a format needs if it is quantised to
    fits_bfloat16 = False  # every value is a bfloat16 too, so those instructions are exact
    fold = 1  # how many successive steps of K share a word in a packed operand

    def __init__(self, name: str, stored: Type, carried: Type | None = None) -> None:
        self.name = name
        self.stored = stored
        self.carried = carried or stored
        self.bits = stored.bits
        self.itemsize = stored.itemsize

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> Any:
        """Pickled by name, since formats are compared by identity."""
        return _named, (self.name,)

    def decode(self, bits: Value) -> Value:
        return bits

    def decode_as(self, bits: Value, element: Type) -> Value:
        return self.decode(bits).to(element)

    def decode_step(self, words: Value, step: Int, element: Type) -> Value:
        """The value at one step of K, out of each packed word."""
        return self.decode_as((words >> self._place(step, words)).to(self.stored), element)

    def _place(self, step: Int, words: Value) -> Int:
        """The lowest bit of a step in its word."""
        place = step * self.bits
        return place if isinstance(place, int) else as_value(place).to(words.type)

    def encode(self, value: Value) -> Value:
        """The stored bits of a value, rounded to nearest with ties to even."""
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


class Scaling(NamedTuple):
    """How `quantize` chooses each block's scale. `operands.schemes` implements the methods."""

    method: Literal["symmetric", "zero point", "power of two", "two levels"]
    length: int | None = None  # of a block, where a standard fixes it
    other_dtypes: tuple[str, ...] = ()  # which `Quantized` also takes as codes, unconverted


SYMMETRIC, ZERO_POINT, MX = Scaling("symmetric"), Scaling("zero point"), Scaling("power of two", 32)


class Scheme(NamedTuple):
    """What users name in `format=`: the format of the codes, and their scaling."""

    name: str
    element: Format
    scaling: Scaling

    @property
    def code_dtypes(self) -> tuple[str, ...]:
        return self.element.name, *self.scaling.other_dtypes

    def checked(self, block: Any) -> tuple[int | None, int | None]:
        if not isinstance(block, tuple | list) or len(block) != 2:
            raise TypeError(f"block must be a pair such as (1, 32) or (None, 1), not {block!r}")
        down, across = (at_least(1, size, "a block's side") for size in block)
        if (length := self.scaling.length) and {down, across} != {1, length}:
            allowed = f"(1, {length}) or ({length}, 1)"
            raise ValueError(f"block is {block}, but format {self.name!r} takes {allowed}")
        return down, across


FORMATS: dict[str, Format] = {}
SCHEMES: dict[str, Scheme] = {}


def declare(format: Format, **schemes: Scaling) -> Format:
    """Register a format under its name, and each quantised format that has it for codes."""
    FORMATS[format.name] = format
    SCHEMES.update({name: Scheme(name, format, scaling) for name, scaling in schemes.items()})
    return format


@cache
def format_of(dtype: dtypes.DType) -> Format:
    return FORMATS[dtype.name]


def _named(name: str) -> Format:
    """Pickles name this function, so it must stay in this module."""
    return FORMATS[name]
