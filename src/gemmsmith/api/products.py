"""`matmul` and `gemm`, which are small fused functions."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy import empty
from numpy.typing import DTypeLike

from gemmsmith.api.arrays import Array, as_array, as_output
from gemmsmith.api.fused import named, remember
from gemmsmith.api.handle import active, current
from gemmsmith.api.packed import Packed
from gemmsmith.api.programs import NativeProgram
from gemmsmith.cpu.threads.pool import the_pool
from gemmsmith.graph import dtypes, elementwise, products, views
from gemmsmith.graph.dtypes import DType
from gemmsmith.graph.nodes import Node, constant
from gemmsmith.graph.traced import Traced, as_node, as_term


def matmul(a: Any, b: Any, *, out: Any = None, out_dtype: DTypeLike | None = None) -> Any:
    """`np.matmul`: matrices, vectors and broadcast batches, in any memory layout.

    The result goes into `out`, or into a new array of `out_dtype`.
    """
    if out is None and out_dtype is None:
        # A tiny product takes a quarter of a microsecond, so every line here counts.
        handle = active.handle
        if handle is not None and (shortcut := handle._shortcuts.get(handle._layouts(a, b))):
            launch, record, shape, dtype, handle.last_operation = shortcut
            result = empty(shape, dtype)
            if launch(record, handle._workspace, a, b, result):
                return result
        if type(a) is type(b) is np.ndarray:
            return _first_matmul(a, b)
    return _matmul(_operand(a, "`a`"), _operand(b, "`b`"), _result_dtype(out, out_dtype), out=out)


def _first_matmul(a: Array, b: Array) -> Any:
    """Multiply two plain arrays, and leave a shortcut for the next two that are laid out alike."""
    handle = current()
    call, arrays = _matmul._prepare((a, b, None), {}, None, handle._settings)
    result = call.run(handle, arrays)
    if isinstance(call.program, NativeProgram) and a.dtype.isnative and b.dtype.isnative:
        handle._layouts = the_pool().layouts
        remember(handle._shortcuts, handle._layouts(a, b), call.program.shortcut())
    return result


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
        if not dtypes.is_float(dtype) and not self.is_whole:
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
        return _Factor(factor, False, not dtypes.is_float(factor.dtype))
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
    if result is not None and (dtypes.is_float(result)) == (dtypes.is_float(dtype)):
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
    dtype = product.dtype if c is None else elementwise.apply(np.add, *terms).dtype
    if result is not None and dtypes.is_float(result) and not dtypes.is_float(dtype):
        dtype = dtypes.promoted(result, dtypes.FLOAT32)
    total = alpha.times(product, dtype)
    if c is not None:
        addend = beta.times(elementwise.convert(terms[1], dtype), dtype)
        total = elementwise.combine("add", [total, addend], dtype)
    return _as_result(total, result)


_matmul = named("matmul", _trace_matmul)
_gemm = named("gemm", _trace_gemm)
