"""The code for an element-wise instruction: a declared operation, a choice or a conversion."""

from __future__ import annotations

from gemmsmith import ir
from gemmsmith.graph.operations import OPERATIONS
from gemmsmith.ir import I32, I64, Type, Value, select
from gemmsmith.ir.math import approximate
from gemmsmith.kernel.formats import format_of
from gemmsmith.kernel.program import Instruction

APPROXIMATE = "approximate"
"""The detail of an operation that is to use its `approximate` code. Only a GPU can."""

UNBOUNDED = "unbounded"
"""Likewise for x times the operation's `approximate_gate`, which is NaN at minus infinity."""

FLUSHED = "flushed"
"""Likewise for an approximate exponential that may give zero in place of a subnormal."""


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
    if op == "detach":
        return args[0]
    operation = OPERATIONS[op]
    if step.detail == APPROXIMATE and operation.approximate:
        return operation.approximate(*args)
    if step.detail == FLUSHED:
        return approximate.flushed_exp(*args)
    if step.detail == UNBOUNDED and operation.approximate_gate:
        return args[0] * operation.approximate_gate(*args)
    return apply(op, *args)


def apply(op: str, *args: Value) -> Value:
    """A declared operation, on values of one type."""
    operation = OPERATIONS[op]
    for_integers = None if args[0].type.is_float else operation.lower_integers
    return (for_integers or operation.lower)(*ir.unify(*args))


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
