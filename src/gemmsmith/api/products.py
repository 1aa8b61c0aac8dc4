"""`matmul` and `gemm`, which are small fused functions."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gemmsmith.api.arrays import as_array, as_output
from gemmsmith.api.fused import named
from gemmsmith.api.packed import Packed
from gemmsmith.graph import dtypes, elementwise, products, views
from gemmsmith.graph.dtypes import DType
from gemmsmith.graph.nodes import Node, constant
from gemmsmith.graph.traced import Traced, as_node, as_term


def matmul(a: Any, b: Any, *, out: Any = None, out_dtype: DTypeLike | None = None) -> Any:
    """`np.matmul`: matrices, vectors and broadcast batches, in any memory layout.

    The result goes into `out`, or into a new array of `out_dtype`.
    """
    return _matmul(_operand(a, "`a`"), _operand(b, "`b`"), _result_dtype(out, out_dtype), out=out)


def gemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: Any = 1,
    beta: Any = 1,
    out: Any = None,
    out_dtype: DTypeLike | None = None,
) -> Any:
    """`alpha * a @ b + beta * c`, with `c` broadcast. It takes `matmul`'s options.

    With `beta=0` it never reads `c`, and with `alpha=0` it never reads `a` or `b`.
    """
    addend = c if c is None or type(c) in (int, float) else _operand(c, "`c`")
    factors = _factor(alpha, "`alpha`"), _factor(beta, "`beta`")
    dtype = _result_dtype(out, out_dtype)
    return _gemm(_operand(a, "`a`"), _operand(b, "`b`"), addend, *factors, dtype, out=out)


class _Factor(NamedTuple):
    """alpha or beta. Its value is an array, so that a new one needs no new trace."""

    value: Any
    is_zero: bool
    is_whole: bool

    def times(self, term: Node, dtype: DType) -> Node:
        if dtype not in dtypes.FLOATS and not self.is_whole:
            raise TypeError(
                f"alpha and beta must be whole numbers for a result of dtype {dtype}; "
                "ask for a float result with `out_dtype`"
            )
        factor = elementwise.convert(as_node(self.value), dtype)
        if self.is_zero:
            return views.broadcast_to(constant(0, dtype), term.shape)
        return elementwise.combine("multiply", [factor, elementwise.convert(term, dtype)], dtype)


def _operand(value: Any, what: str) -> Any:
    return value if type(value) in (np.ndarray, Packed, Traced) else as_array(value, what)


def _factor(value: Any, what: str) -> _Factor:
    factor = _operand(value, what)
    if isinstance(factor, Traced) or factor.shape:
        return _Factor(factor, False, factor.dtype not in dtypes.FLOATS)
    number = factor.item()
    return _Factor(factor, number == 0, float(number).is_integer())


def _result_dtype(out: Any, out_dtype: DTypeLike | None) -> DType | None:
    wanted = None if out_dtype is None else dtypes.supported(out_dtype, "`out_dtype`")
    if out is None:
        return wanted
    found = dtypes.supported(as_output(out).dtype, "`out`")
    if wanted is not None and wanted != found:
        raise TypeError(f"`out` has dtype {found}, but `out_dtype` is {wanted}")
    return found


def _product(a: Any, b: Any, result: DType | None) -> Node:
    """`a @ b`, summed in the result's dtype if that is a wider one of the same kind."""
    left, right = as_node(a), as_node(b)
    dtype = dtypes.of_product(left.dtype, right.dtype)
    if result is not None and (result in dtypes.FLOATS) == (dtype in dtypes.FLOATS):
        dtype = (
            result
            if result.itemsize > dtype.itemsize and dtypes.can_store(dtype, result)
            else dtype
        )
    return products.matmul(left, right, dtype)


def _as_result(value: Node, dtype: DType | None) -> Traced:
    if dtype is None or dtype == value.dtype:
        return Traced(value)
    if not dtypes.can_store(value.dtype, dtype):
        raise TypeError(f"a {value.dtype} result cannot be stored as {dtype}")
    return Traced(elementwise.astype(value, dtype))


def _trace_matmul(a: Any, b: Any, result: DType | None) -> Traced:
    return _as_result(_product(a, b, result), result)


def _trace_gemm(
    a: Any, b: Any, c: Any, alpha: _Factor, beta: _Factor, result: DType | None
) -> Traced:
    product = _product(a, b, result)
    terms = [product] if c is None else [product, as_term(c)]
    dtype = elementwise.common_dtype(*terms)
    if result in dtypes.FLOATS and dtype not in dtypes.FLOATS:
        dtype = dtypes.promoted(result, dtypes.FLOAT32)
    total = alpha.times(product, dtype)
    if c is not None:
        addend = beta.times(elementwise.convert(terms[1], dtype), dtype)
        total = elementwise.combine("add", [total, addend], dtype)
    return _as_result(total, result)


_matmul = named("matmul", _trace_matmul)
_gemm = named("gemm", _trace_gemm)
