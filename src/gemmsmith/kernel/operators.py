"""The code for each element-wise operation, with NumPy's answers in every corner."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from gemmsmith import ir
from gemmsmith.ir import I32, I64, Type, Value, select
from gemmsmith.ir import math as vector_math
from gemmsmith.ir.math import approximate
from gemmsmith.kernel.formats import format_of
from gemmsmith.kernel.program import Instruction

Operator = Callable[..., Value]

APPROXIMATE = "approximate"
"""The detail of an operation that is to use its entry in `APPROXIMATIONS`. Only a GPU can."""

APPROXIMATIONS: dict[str, Operator] = {
    name: getattr(approximate, name) for name in ("exp", "sigmoid", "silu", "gelu_tanh")
}

UNBOUNDED = "unbounded"
"""The same, for one that is simply x times its entry in `GATES`: minus infinity then gives NaN."""

GATES: dict[str, Operator] = {"silu": approximate.sigmoid, "gelu_tanh": approximate.gelu_gate}


def generate(step: Instruction, *args: Value) -> Value:
    """Apply an element-wise step to values in their carried types."""
    op, format = step.op, format_of(step.dtype)
    if op in ("encode", "decode"):
        return cast(getattr(step.detail, op)(*args), format.carried)
    if op == "cast":
        return cast(args[0], format.carried)
    if op == "round":
        return format.decode(format.encode(args[0]))
    if op == "where":
        return select(*args)
    if step.detail == APPROXIMATE:
        return APPROXIMATIONS[op](*args)
    if step.detail == UNBOUNDED:
        return args[0] * GATES[op](*args)
    return apply(op, *args)


def apply(op: str, *args: Value) -> Value:
    """An operation on values of one type."""
    table = {"f": _ON_FLOATS, "b": _ON_BOOLS}.get(args[0].type.kind, _ON_INTEGERS)
    return (table.get(op) or getattr(vector_math, op))(*ir.unify(*args))


def cast(x: Value, element: Type) -> Value:
    """`astype`. A float that the integer type cannot hold gives what NumPy gives on x86."""
    if not x.type.is_float or element.kind not in "iu":
        return x.to(element)
    through = I32 if element.bits < 32 or element == I32 else I64
    limit = 2.0 ** (through.bits - 1)
    whole = select(ir.absolute(x) < limit, x.to(through), -int(limit)).to(element)
    if element == ir.U64:
        return select((x >= limit) & (x < 2 * limit), x.to(element), whole)
    return whole


def _same(x: Value) -> Value:
    return x


def _always(truth: bool) -> Operator:
    return lambda x: ir.constant(truth, ir.BOOL)


def _remainder(x: Value, y: Value) -> Value:
    rest = _fmod(x, y)
    moved = select(_rounds_down(rest, y), rest + y, rest)
    return select(rest == 0, ir.copysign(0, y), moved) if x.type.is_float else moved


def _rounds_down(rest: Value, divisor: Value) -> Value:
    """Whether rounding the quotient towards zero took it above its floor."""
    return (rest != 0) & ((rest < 0) != (divisor < 0))


def _fmod(x: Value, y: Value) -> Value:
    return _fmod_floats(x, y) if x.type.is_float else x % _safe_divisor(y)


def _fmod_floats(x: Value, y: Value) -> Value:
    """Exact. One fused multiply-add serves unless the quotient is huge or not a number."""
    dividend, divisor = ir.absolute(x), ir.absolute(y)
    quotient = ir.trunc(dividend / divisor)
    rest = ir.fused_multiply_add(-quotient, divisor, dividend)
    result = ir.Variable(ir.copysign(select(rest < 0, rest + divisor, rest), x))
    ordinary = (quotient < 2.0 ** (22 if x.type.bits == 32 else 51)) & (divisor < math.inf)
    with ir.rarely(ir.any_lane(~ordinary)):
        result.value = x % y
    return result.value


def _floor_divide_floats(x: Value, y: Value) -> Value:
    rest = _fmod(x, y)
    quotient = (x - rest) / y
    quotient = select(_rounds_down(rest, y), quotient - 1, quotient)
    whole = ir.floor(quotient)
    whole = select(quotient - whole > 0.5, whole + 1, whole)
    return select(y == 0, x / y, select(quotient == 0, ir.copysign(0, x / y), whole))


def _safe_divisor(y: Value) -> Value:
    """1 in place of the divisors that can trap, 0 and -1."""
    return select((y == 0) | (y == -1) if y.type.kind == "i" else y == 0, 1, y)


def _floor_divide_integers(x: Value, y: Value) -> Value:
    divisor = _safe_divisor(y)
    quotient = x // divisor
    if x.type.kind == "i":
        below = _rounds_down(x - quotient * divisor, y)
        quotient = select(y == -1, -x, select(below, quotient - 1, quotient))
    return select(y == 0, 0, quotient)


def _power_integers(x: Value, y: Value) -> Value:
    result, square, bits = (ir.Variable(v) for v in (ir.constant(1, x.type), x, y))
    with ir.repeat() as leave_if:
        leave_if(~ir.any_lane(bits.value > 0))
        result.value = select((bits.value & 1) != 0, result.value * square.value, result.value)
        square.value *= square.value
        bits.value >>= 1
    return result.value


def _shift(shift: Operator) -> Operator:
    """NumPy shifts every bit out when the distance is too large or negative."""

    def shifted(x: Value, y: Value) -> Value:
        emptied = shift(shift(x, x.type.bits - 1), 1)
        return select(y.view(y.type.unsigned) < x.type.bits, shift(x, y), emptied)

    return shifted


def _hardswish(x: Value) -> Value:
    gate = ir.lesser(ir.greater(x + 3, 0), 6) / 6
    return select(x < -3, -3, x) * gate


_ON_ANYTHING: dict[str, Operator] = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "positive": _same,
    "detach": _same,
    "conjugate": _same,
    "absolute": ir.absolute,
    "square": lambda x: x * x,
    "sign": lambda x: select(x > 0, 1, select(x < 0, -1, ir.absolute(x))),
    "relu": lambda x: select(x < 0, 0, x),
    "fmod": _fmod,
    "remainder": _remainder,
}

_ON_FLOATS: dict[str, Operator] = _ON_ANYTHING | {
    "divide": operator.truediv,
    "reciprocal": lambda x: 1 / x,
    "floor_divide": _floor_divide_floats,
    "maximum": lambda x, y: select(x != x, x, select(x > y, x, y)),
    "minimum": lambda x, y: select(x != x, x, select(x < y, x, y)),
    "fmax": lambda x, y: select(y != y, x, ir.greater(x, y)),
    "fmin": lambda x, y: select(y != y, x, ir.lesser(x, y)),
    "fabs": ir.absolute,
    "copysign": ir.copysign,
    "sqrt": ir.sqrt,
    "floor": ir.floor,
    "ceil": ir.ceil,
    "trunc": ir.trunc,
    "rint": ir.rint,
    "isnan": lambda x: x != x,
    "isinf": lambda x: ir.absolute(x) == math.inf,
    "isfinite": lambda x: ir.absolute(x) < math.inf,
    "signbit": lambda x: x.view(x.type.signed) < 0,
    "heaviside": lambda x, y: select(x == 0, y, select(x > 0, 1, select(x < 0, 0, x))),
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "leaky_relu": lambda x, slope: select(x < 0, x * slope, x),
    "hardswish": _hardswish,
}

_ON_INTEGERS: dict[str, Operator] = {
    **_ON_ANYTHING,
    **dict.fromkeys(("floor", "ceil", "trunc"), _same),
    **dict.fromkeys(("maximum", "fmax"), ir.greater),
    **dict.fromkeys(("minimum", "fmin"), ir.lesser),
    **dict.fromkeys(("isnan", "isinf"), _always(False)),
    "isfinite": _always(True),
    "floor_divide": _floor_divide_integers,
    "reciprocal": lambda x: select(ir.absolute(x) == 1, x, 0),
    "power": _power_integers,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
    "left_shift": _shift(operator.lshift),
    "right_shift": _shift(operator.rshift),
}

_ON_BOOLS: dict[str, Operator] = _ON_INTEGERS | {
    "add": operator.or_,
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_xor": operator.xor,
    "logical_not": operator.invert,
}
