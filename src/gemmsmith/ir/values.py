"""Typed values whose operators generate code.

Both sides of an operator have one element type. A Python number takes the other side's type, and
a scalar is repeated to match a vector. Nothing else converts by itself.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir as llvm

from gemmsmith.ir.module import builder, current
from gemmsmith.ir.types import BOOL, F64, I32, I64, Type

Number: TypeAlias = "Value | int | float"
Int: TypeAlias = "Value | int"
"""A size or an index: known while generating, or only at run time."""


def _arithmetic(floats: str, signed: str, unsigned: str = "", *, unit: int | None = None) -> Any:
    """An operator and its reflection. An integer `unit` on the right changes nothing."""

    def forward(left: Number, right: Number) -> Value:
        is_unit = type(right) is int and right == unit
        if is_unit and isinstance(left, Value) and not left.type.is_float:
            return left
        x, y = unify(left, right)
        name = {"f": floats, "i": signed}.get(x.type.kind, unsigned or signed)
        if not name:
            raise TypeError(f"this operator does not take {x.type}")
        if name == "fdiv" and (own := current().substitutes.get((name, x.type.scalar))):
            return own(x, y)  # type: ignore[no-any-return]
        return Value(getattr(builder(), name)(x.ll, y.ll), x.type)

    def reflected(right: Value, left: Number) -> Value:
        return forward(right, left) if signed in ("add", "mul") else forward(left, right)

    return forward, reflected


def _comparison(symbol: str) -> Any:
    def compare(left: Value, right: Number) -> Value:
        x, y = unify(left, right)
        floats = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        name = {"f": floats, "i": "icmp_signed"}.get(x.type.kind, "icmp_unsigned")
        return Value(getattr(builder(), name)(symbol, x.ll, y.ll), BOOL.vector(x.type.lanes))

    return compare


_Operator: TypeAlias = "Callable[[Value, Number], Value]"


class Value:
    """A number or a vector of numbers at run time. `//` and `%` round towards zero, as in C."""

    __slots__ = ("_ll", "type")

    def __init__(self, ll: Any, type: Type) -> None:
        self._ll = ll
        self.type = type

    @property
    def ll(self) -> Any:
        return self._ll

    __add__: _Operator
    __radd__: _Operator
    __sub__: _Operator
    __rsub__: _Operator
    __mul__: _Operator
    __rmul__: _Operator
    __truediv__: _Operator
    __rtruediv__: _Operator
    __floordiv__: _Operator
    __rfloordiv__: _Operator
    __mod__: _Operator
    __rmod__: _Operator
    __and__: _Operator
    __rand__: _Operator
    __or__: _Operator
    __ror__: _Operator
    __xor__: _Operator
    __rxor__: _Operator
    __lshift__: _Operator
    __rlshift__: _Operator
    __rshift__: _Operator
    __rrshift__: _Operator

    __add__, __radd__ = _arithmetic("fadd", "add", unit=0)
    __sub__, __rsub__ = _arithmetic("fsub", "sub", unit=0)
    __mul__, __rmul__ = _arithmetic("fmul", "mul", unit=1)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", "")
    __floordiv__, __rfloordiv__ = _arithmetic("", "sdiv", "udiv", unit=1)
    __mod__, __rmod__ = _arithmetic("frem", "srem", "urem")
    __and__, __rand__ = _arithmetic("", "and_")
    __or__, __ror__ = _arithmetic("", "or_")
    __xor__, __rxor__ = _arithmetic("", "xor")
    __lshift__, __rlshift__ = _arithmetic("", "shl")
    __rshift__, __rrshift__ = _arithmetic("", "ashr", "lshr")

    __lt__: _Operator = _comparison("<")
    __le__: _Operator = _comparison("<=")
    __gt__: _Operator = _comparison(">")
    __ge__: _Operator = _comparison(">=")
    __eq__: _Operator = _comparison("==")  # type: ignore[assignment]
    __ne__: _Operator = _comparison("!=")  # type: ignore[assignment]

    def __neg__(self) -> Value:
        return Value(builder().fneg(self.ll), self.type) if self.type.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth while generating: use `when` or `select`")

    def __getitem__(self, lane: Int) -> Value:
        if self.type.lanes == 1:
            return self
        return Value(builder().extract_element(self.ll, as_value(lane).ll), self.type.scalar)

    def to(self, element: Type) -> Value:
        """Convert each lane, as a C cast does. A float must fit the integer that it becomes."""
        source, target = self.type, element.vector(self.type.lanes)
        if source == target:
            return self
        if target.kind == "b":
            return self != 0
        if source.is_float and target.is_float:
            name = "fpext" if target.bits > source.bits else "fptrunc"
        elif source.is_float:
            name = "fptosi" if target.kind == "i" else "fptoui"
        elif target.is_float:
            name = "sitofp" if source.kind == "i" else "uitofp"
        elif target.bits > source.bits:
            name = "sext" if source.kind == "i" else "zext"
        else:
            name = "trunc"
        return Value(getattr(builder(), name)(self.ll, target.ll), target)

    def view(self, element: Type) -> Value:
        """The same bits, read as lanes of another type."""
        target = element.vector(self.type.bits * self.type.lanes // element.bits)
        return Value(builder().bitcast(self.ll, target.ll), target)

    def splat(self, lanes: int) -> Value:
        """A scalar in every lane. A vector of that length is left as it is."""
        if self.type.lanes == lanes:
            return self
        if self.type.lanes != 1:
            raise TypeError(f"cannot use {self.type.lanes} lanes as {lanes}")
        type = self.type.vector(lanes)
        blank = llvm.Constant(type.ll, llvm.Undefined)
        first = builder().insert_element(blank, self.ll, constant(0, I32).ll)
        return Value(builder().shuffle_vector(first, blank, lane_order((0,) * lanes)), type)


@cache
def lane_order(lanes: tuple[int, ...]) -> Any:
    """The operand that tells a shuffle which lanes to pick."""
    return llvm.Constant(I32.vector(len(lanes)).ll, list(lanes))


def _spell(number: float, type: Type) -> str:
    if not type.is_float:
        return str(int(number) % 2**type.bits)
    with np.errstate(over="ignore"):
        rounded = float(np.dtype(f"f{type.itemsize}").type(number))
    return "0x" + struct.pack(">d", rounded).hex()


class _Literal(llvm.Constant):  # type: ignore[misc]
    """A constant in LLVM's own spelling, which llvmlite would be slow to build lane by lane."""

    def __init__(self, type: Type, text: str) -> None:
        self.type = type.ll
        self.constant = text

    def get_reference(self) -> str:
        return str(self.constant)


def constant(number: float, type: Type) -> Value:
    """`number` in every lane."""
    if isinstance(number, float) and not type.is_float:
        raise TypeError(f"{number} is not an integer")
    text = _spell(number, type)
    if type.lanes > 1:
        text = f"splat ({type.scalar.ll} {text})"
    return Value(_Literal(type, text), type)


def constants(numbers: Sequence[float], element: Type) -> Value:
    """A vector with one number in each lane."""
    if len(numbers) == 1:
        return constant(numbers[0], element)
    type = element.vector(len(numbers))
    text = ", ".join(f"{element.ll} {_spell(number, element)}" for number in numbers)
    return Value(_Literal(type, f"<{text}>"), type)


def as_value(number: Number) -> Value:
    """A Python bool, int or float as a BOOL, I64 or F64."""
    if isinstance(number, Value):
        return number
    return constant(number, {bool: BOOL, int: I64, float: F64}[type(number)])


def unify(*numbers: Number) -> list[Value]:
    """The numbers as values of one type."""
    types = [number.type for number in numbers if isinstance(number, Value)]
    common = max(types) if types else as_value(numbers[0]).type
    if any(type.kind != common.kind or type.bits != common.bits for type in types):
        raise TypeError(f"mixed element types: {types}")
    return [
        number.splat(common.lanes) if isinstance(number, Value) else constant(number, common)
        for number in numbers
    ]
