"""Lane-by-lane operations that have no Python operator. Each is exact or rounds once."""

from __future__ import annotations

from typing import overload

from gemmsmith.ir.module import builder, current
from gemmsmith.ir.types import Type
from gemmsmith.ir.values import Int, Number, Value, as_value, unify


def call(name: str, result: Type | None, *arguments: Number) -> Value:
    """Call a C function or an LLVM intrinsic."""
    values = [as_value(argument) for argument in arguments]
    callee = current().module.declare(name, result, [value.type for value in values])
    return Value(builder().call(callee, [value.ll for value in values]), result or Type("v", 0))


def _intrinsic(name: str, *numbers: Number) -> Value:
    values = unify(*numbers)
    return call(f"llvm.{name}.{values[0].type.suffix}", values[0].type, *values)


def select(condition: Value | bool, if_true: Number, if_false: Number) -> Value:
    x, y = unify(if_true, if_false)
    if isinstance(condition, bool):
        return x if condition else y
    if condition.type.lanes > 1:
        x, y = x.splat(condition.type.lanes), y.splat(condition.type.lanes)
    return Value(builder().select(condition.ll, x.ll, y.ll), x.type)


@overload
def lesser(x: Value, y: Number) -> Value: ...
@overload
def lesser(x: Int, y: Int) -> Int: ...
def lesser(x: Number, y: Number) -> Number:
    """`x if x < y else y`: one instruction on x86. A NaN on either side gives `y`."""
    return select(x < y, x, y) if isinstance(x, Value) or isinstance(y, Value) else min(x, y)


@overload
def greater(x: Value, y: Number) -> Value: ...
@overload
def greater(x: Int, y: Int) -> Int: ...
def greater(x: Number, y: Number) -> Number:
    """`x if x > y else y`: one instruction on x86. A NaN on either side gives `y`."""
    return select(x > y, x, y) if isinstance(x, Value) or isinstance(y, Value) else max(x, y)


def multiply_add(x: Number, y: Number, z: Number) -> Value:
    """`x * y + z`, fused where the machine can and with two roundings where it cannot."""
    a, b, c = unify(x, y, z)
    return _intrinsic("fmuladd", a, b, c) if a.type.is_float else a * b + c


def fused_multiply_add(x: Number, y: Number, z: Number) -> Value:
    """`x * y + z` with one rounding, always. It is a slow call on a machine without FMA."""
    return _intrinsic("fma", x, y, z)


def fenced(x: Value) -> Value:
    """The same floats, which LLVM may not merge with the operation that uses them."""
    return _intrinsic("arithmetic.fence", x) if x.type.is_float else x


def absolute(x: Value) -> Value:
    if x.type.is_float:
        return _intrinsic("fabs", x)
    return select(x < 0, -x, x) if x.type.kind == "i" else x


def lowest_bit(x: Value) -> Value:
    """The position of the lowest bit that is set, or the number of bits if none is."""
    return call(f"llvm.cttz.{x.type.suffix}", x.type, x, False)


def copysign(magnitude: Number, sign: Number) -> Value:
    return _intrinsic("copysign", magnitude, sign)


def sqrt(x: Value) -> Value:
    own = current().substitutes.get(("sqrt", x.type.scalar))
    return own(x) if own else _intrinsic("sqrt", x)


def floor(x: Value) -> Value:
    return _intrinsic("floor", x)


def ceil(x: Value) -> Value:
    return _intrinsic("ceil", x)


def trunc(x: Value) -> Value:
    return _intrinsic("trunc", x)


def rint(x: Value) -> Value:
    """The nearest whole number, ties to even."""
    return _intrinsic("rint", x)
