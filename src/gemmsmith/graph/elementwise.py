"""Element-wise operations: NumPy's rules for their dtypes and shapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from gemmsmith.graph import dtypes, tapes
from gemmsmith.graph.dtypes import BOOL, FLOAT64, INTEGERS, UINT64, DType
from gemmsmith.graph.errors import FusionError, case_refusal
from gemmsmith.graph.nodes import Node, Shape, constant, node, value_of
from gemmsmith.graph.operations import OPERATIONS, UFUNCS, Operation

Term: TypeAlias = Node | int | float | complex
"""An array, or a Python number, which takes the dtype of the array that it meets."""


def broadcast(*shapes: Shape) -> Shape:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                listed = " and ".join(map(str, shapes))
                raise ValueError(f"shapes {listed} cannot be broadcast together")
    return tuple(result)


def combine(op: str, args: Sequence[Node], dtype: DType) -> Node:
    if any(arg.dtype.kind == "c" for arg in args) and not _takes_complex(op):
        raise complex_refusal(OPERATIONS[op].known_as if op in OPERATIONS else op)
    return node(op, args, broadcast(*(arg.shape for arg in args)), dtype)


def complex_refusal(operation: str) -> FusionError:
    return case_refusal(
        operation,
        "of complex values",
        "Do this step outside, or write it with `.real`, `.imag`, `np.exp` and `np.log`.",
    )


def _takes_complex(op: str) -> bool:
    if op in OPERATIONS:
        return OPERATIONS[op].on_complex is not None
    return op in ("real", "imag", "cast", "detach", "where")


def convert(x: Term, dtype: DType) -> Node:
    """`x` as an operand of type `dtype`. A narrow float is not rounded: it is carried wide."""
    if not isinstance(x, Node):
        return constant(x, dtype)
    return x if x.dtype == dtype else combine("cast", [x], dtype)


def astype(x: Node, dtype: DType) -> Node:
    if dtypes.is_narrow(dtype):
        return combine("round", [x if dtypes.is_float(x.dtype) else convert(x, FLOAT64)], dtype)
    return convert(x, dtype)


def real(x: Node) -> Node:
    return combine("real", [x], dtypes.real_part(x.dtype)) if x.dtype.kind == "c" else x


def imag(x: Node) -> Node:
    if x.dtype.kind == "c":
        return combine("imag", [x], dtypes.real_part(x.dtype))
    return node("axes", [constant(0, x.dtype)], x.shape, x.dtype, (None,) * x.ndim)


def complex_from(real: Node, imag: Node) -> Node:
    dtype = dtypes.complex_of(real.dtype)
    return combine("complex", [convert(x, dtypes.real_part(dtype)) for x in (real, imag)], dtype)


def apply(ufunc: np.ufunc, *terms: Term) -> Node:
    name, rule = ufunc.__name__, UFUNCS[ufunc].dtypes
    kinds = [term.dtype if isinstance(term, Node) else term.__class__ for term in terms]
    *inputs, output = ufunc.resolve_dtypes((*kinds, None))
    if rule == "comparison":
        return _compare(ufunc, terms, inputs)
    if rule == "logical":
        return combine(name, [convert(term, BOOL) for term in terms], BOOL)
    args = [convert(term, dtype) for term, dtype in zip(terms, inputs, strict=True)]
    if name == "power":
        return _power(
            *args, is_narrow=isinstance(terms[0], Node) and dtypes.is_narrow(terms[0].dtype)
        )
    return combine(name, args, dtypes.supported(output, f"np.{name}'s result"))


def _compare(ufunc: np.ufunc, terms: Sequence[Term], inputs: Sequence[DType]) -> Node:
    args = []
    for term, dtype in zip(terms, inputs, strict=True):
        if isinstance(term, Node):
            args.append(convert(term, dtype))
        elif dtype in INTEGERS and not np.iinfo(dtype).min <= term.real <= np.iinfo(dtype).max:
            beyond = math.inf if term.real > 0 else -math.inf
            return apply(ufunc, *(x if isinstance(x, Node) else beyond for x in terms))
        elif dtype in INTEGERS:
            args.append(constant(term, dtype))
        else:  # rounded, so that a float16 0.1 equals 0.1
            with np.errstate(over="ignore"):
                args.append(constant(np.asarray(term, dtype), dtype))
    if inputs[0] == inputs[1]:
        return combine(ufunc.__name__, args, BOOL)
    # int64 with uint64: no type holds both, but a negative number is the lesser.
    signs = [0 if dtype == UINT64 else -1 for dtype in inputs]
    negative = apply(np.less, args[signs.index(-1)], 0)
    as_unsigned = apply(ufunc, *(convert(arg, UINT64) for arg in args))
    return where(negative, constant(ufunc(*signs), BOOL), as_unsigned)


def _power(base: Node, exponent: Node, *, is_narrow: bool) -> Node:
    dtype, source = base.dtype, exponent.args[0] if exponent.op == "cast" else exponent
    is_known = source.op == "constant" and not source.shape
    known = value_of(source).astype(dtypes.carried(dtype)).item() if is_known else None
    if known in (1, 2, 3, 4):  # these few products stay within 4 ULP
        squared = combine("square", [base], dtype)
        cubed = combine("multiply", [squared, base], dtype)
        return (base, squared, cubed, combine("square", [squared], dtype))[int(known.real) - 1]
    if is_narrow and known == 0.5:  # NumPy takes a square root only of wider floats
        is_lowest = apply(np.equal, base, constant(-math.inf, dtype))
        return where(is_lowest, constant(math.inf, dtype), combine("sqrt", [base], dtype))
    if dtypes.rank(dtype) and known in (0.5, -1):
        return combine("sqrt" if known == 0.5 else "reciprocal", [base], dtype)
    if dtype.kind == "i" and known is not None and known < 0:
        raise ValueError("integers to negative integer powers are not allowed")
    if dtype.kind == "i" and known is None:
        raise case_refusal(
            "np.power",
            "of integers, with an exponent that may be negative",
            "Convert the base to a float type, or use a Python number as the exponent.",
        )
    return combine("power", [base, exponent], dtype)


def _dtype_of(function: Callable[..., Any], *terms: Term | None) -> DType:
    """The dtype that NumPy's `function` gives. With bfloat16, it is not always `result_type`'s."""
    examples = (
        np.empty(0, term.dtype) if isinstance(term, Node) else tapes.fixed(term) for term in terms
    )
    with np.errstate(over="ignore"):
        return dtypes.supported(function(*examples).dtype, "the result")


def where(condition: Term, x: Term, y: Term) -> Node:
    dtype = _dtype_of(np.where, 1, x, y)
    choices = (convert(_wrapped(term, dtype), dtype) for term in (x, y))
    return combine("where", [convert(condition, BOOL), *choices], dtype)


def _wrapped(term: Term, dtype: DType) -> Term:
    """What `np.where` makes of a Python integer, which may not fit."""
    if term.__class__ is not int or dtype not in INTEGERS:
        return term
    return int(np.where(True, term, np.zeros((), dtype)))


def clip(x: Node, low: Term | None, high: Term | None) -> Node:
    if x.dtype in INTEGERS:  # NumPy drops a Python bound that the dtype cannot reach
        limits = np.iinfo(x.dtype)
        low = None if isinstance(low, int) and low <= limits.min else low
        high = None if isinstance(high, int) and high >= limits.max else high
    x = convert(x, _dtype_of(np.clip, x, low, high))
    x = x if low is None else apply(np.maximum, x, low)
    return x if high is None else apply(np.minimum, x, high)


def activation(operation: Operation, x: Node, *parameters: Term) -> Node:
    """One of the functions that NumPy lacks. Its parameters take the dtype of `x`."""
    keeps_dtype = dtypes.rank(x.dtype) or operation.dtypes == "same"
    dtype = x.dtype if keeps_dtype else dtypes.promoted(x.dtype, dtypes.FLOAT32)
    return combine(operation.name, [convert(term, dtype) for term in (x, *parameters)], dtype)
