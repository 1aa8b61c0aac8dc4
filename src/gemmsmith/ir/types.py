"""The types of generated values: a kind of number, a width and a count of lanes."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir as llvm


class Type(NamedTuple):
    """A scalar type, or with `lanes` above 1 a vector of them.

    `kind` is NumPy's letter ("f", "i", "u" or "b"), "p" for a pointer, or "h" for a bfloat16,
    which only intrinsics take.
    """

    kind: str
    bits: int
    lanes: int = 1

    @staticmethod
    def of(dtype: np.dtype[Any]) -> Type:
        return BOOL if dtype.kind == "b" else Type(dtype.kind, 8 * dtype.itemsize)

    def vector(self, lanes: int) -> Type:
        return Type(self.kind, self.bits, lanes)

    @property
    def scalar(self) -> Type:
        return Type(self.kind, self.bits)

    @property
    def signed(self) -> Type:
        """The signed integers of the same size, for working on a float's bits."""
        return Type("i", self.bits, self.lanes)

    @property
    def unsigned(self) -> Type:
        return Type("u", self.bits, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.kind == "f"

    @property
    def itemsize(self) -> int:
        return -(-self.bits // 8)

    @property
    def suffix(self) -> str:
        """How LLVM spells this type in the name of an intrinsic."""
        element = {"f": f"f{self.bits}", "p": "p0"}.get(self.kind, f"i{self.bits}")
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    @property
    def ll(self) -> Any:
        return _lower(self)


class _BFloatType(llvm.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


@cache
def _lower(type: Type) -> Any:
    if type.lanes > 1:
        return llvm.VectorType(_lower(type.scalar), type.lanes)
    if type.kind == "h":
        return _BFloatType()
    if type.is_float:
        return {16: llvm.HalfType, 32: llvm.FloatType, 64: llvm.DoubleType}[type.bits]()
    return llvm.PointerType() if type.kind == "p" else llvm.IntType(type.bits)


BOOL = Type("b", 1)
U8, U16, U32, U64 = (Type("u", bits) for bits in (8, 16, 32, 64))
I8, I16, I32, I64 = (Type("i", bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = (Type("f", bits) for bits in (16, 32, 64))
BF16 = Type("h", 16)
PTR = Type("p", 64)
