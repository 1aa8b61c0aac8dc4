"""`matmul` and `gemm`, which are small fused functions."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypedDict, Unpack

import numpy as np
from numpy import empty
from numpy.typing import DTypeLike

from gemmsmith.api.fused import named
from gemmsmith.cpu.threads.pool import the_pool
from gemmsmith.dispatch.handle import active, current
from gemmsmith.graph import dtypes, elementwise, products, views
from gemmsmith.graph.dtypes import DType
from gemmsmith.graph.nodes import Node, constant
from gemmsmith.graph.products import Product
from gemmsmith.graph.traced import Traced, as_node, as_term
from gemmsmith.kernel.problem import SMALLEST_TRIANGLE
from gemmsmith.operands import dynamo
from gemmsmith.operands.arrays import Array, as_array, as_output, as_resident, is_on_gpu
from gemmsmith.operands.base import OPERATIONS
from gemmsmith.operands.dynamo import is_tracing
from gemmsmith.operands.filters import TracedFilter
from gemmsmith.operands.foreign import is_foreign
from gemmsmith.operands.packed import Packed
from gemmsmith.operands.planar import Planar, planar_if_complex
from gemmsmith.operands.quantized import Quantized


class ProductOptions(TypedDict, total=False):
    out: Any
    out_dtype: DTypeLike | None
    split_k: int | None
    split_k_mode: Literal["parallel", "serial"]
    algorithm: str | None


def matmul(a: Any, b: Any, **options: Unpack[ProductOptions]) -> Any:
    """`np.matmul`: matrices, vectors and broadcast batches, in any memory layout.

    | Option         | Meaning                                                             |
    |----------------|---------------------------------------------------------------------|
    | `out`          | the array for the result, whose dtype is the result's               |
    | `out_dtype`    | the dtype of the result                                             |
    | `split_k`      | into how many slices to cut K; by default, as the shape suggests    |
    | `split_k_mode` | "parallel" (the default), or "serial" to add them up in one buffer  |
    | `algorithm`    | "3m" if complex; "bf16x3", "bf16x9", "tf32" or "tf32x3" if float32  |
    |                | "tcgen05" or "tcgen05-tf32" for the tensor cores of a Blackwell GPU |
    """
    if is_tracing():
        return dynamo.in_graph(matmul, (a, b), options)
    if not options:
        # A tiny product takes a quarter of a microsecond, so every line here counts.
        handle = active.handle
        if handle is not None and (shortcut := _known((handle._settings, _layouts(a, b)))):
            launch, record, shape, dtype, handle.last_operation = shortcut
            result = empty(shape, dtype)
            if launch(record, handle._streams[0].scratch, a, b, result):
                return result
        if type(a) is type(b) is np.ndarray and not _may_be_transposes(a, b):
            return _first_matmul(a, b)
    out, out_dtype, how = read_options("matmul", **options)
    return _matmul(*_operands(a, b), out_dtype, how, out=out)


def _first_matmul(a: Array, b: Array) -> Any:
    """Multiply two plain arrays, and leave a shortcut for the next two that are laid out alike."""
    global _layouts
    handle = current()
    call, arrays = _matmul._prepare((a, b), {}, None, handle._settings)
    result, program = call.run(handle, arrays), call.program
    entry, (new,) = program.executable and program.executable.entry_point(), program.layouts
    if entry and new.shape and a.dtype.isnative and b.dtype.isnative:
        _layouts = the_pool().layouts
        shortcut = *entry, new.shape, new.dtype, program.plan
        _matmul._calls.keep((handle._settings, _layouts(a, b)), shortcut)
    return result


@dynamo.operation
def gemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: Any = 1,
    beta: Any = 1,
    **options: Unpack[ProductOptions],
) -> Any:
    """`alpha * a @ b + beta * c`, with `c` broadcast. It takes `matmul`'s options.

    With `beta=0` it never reads `c`, and with `alpha=0` it never reads `a` or `b`.
    """
    out, result, how = read_options("gemm", **options)
    addend = c if c is None or type(c) in (int, float, complex) else as_operand(c, "`c`")
    factors = _factor(alpha, "`alpha`"), _factor(beta, "`beta`")
    return _gemm(*_operands(a, b), addend, *factors, result, how, out=out)


def read_options(
    name: str,
    /,
    *,
    out: Any = None,
    out_dtype: DTypeLike | None = None,
    split_k: int | None = None,
    split_k_mode: Literal["parallel", "serial"] = "parallel",
    algorithm: str | None = None,
    **unknown: Any,
) -> tuple[Any, DType | None, Product]:
    if unknown:
        raise TypeError(f"{name}() got an unexpected keyword argument {next(iter(unknown))!r}")
    return out, result_dtype(out, out_dtype), Product.asked(split_k, split_k_mode, algorithm)


class _Factor(NamedTuple):
    """alpha or beta. Its value is an array, so that a new one needs no new trace."""

    value: Any
    is_zero: bool
    is_whole: bool
    may_be_zero: bool = False  # it is a tensor or on a GPU, so only the kernel can tell

    def times(self, term: Node, dtype: DType) -> Node:
        factor = as_node(self.value)
        if factor.dtype.kind == "c" and dtype.kind != "c":
            raise TypeError(
                f"alpha and beta cannot be complex for a result of dtype {dtype}; "
                "ask for a complex result with `out_dtype`"
            )
        if dtype.kind in "biu" and not self.is_whole:
            raise TypeError(
                f"alpha and beta must be whole numbers for a result of dtype {dtype}; "
                "ask for a float result with `out_dtype`"
            )
        if self.is_zero:
            return views.broadcast_to(constant(0, dtype), term.shape)
        value = elementwise.convert(term, dtype)
        if dtype.kind == "c" and factor.dtype.kind != "c":  # 0j times infinity would be NaN
            planes = elementwise.real(value), elementwise.imag(value)
            return elementwise.complex_from(*(self.times(plane, plane.dtype) for plane in planes))
        scaled = elementwise.combine("multiply", [elementwise.convert(factor, dtype), value], dtype)
        if self.may_be_zero and factor.size == 1:  # then it discards even a NaN
            is_spoilt = elementwise.apply(np.isnan, scaled)
            is_spoilt = elementwise.apply(
                np.logical_and, is_spoilt, elementwise.apply(np.equal, factor, 0)
            )
            return elementwise.where(is_spoilt, constant(0, dtype), scaled)
        return scaled


def as_operand(value: Any, what: str) -> Any:
    is_ours = type(value) in (np.ndarray, Packed, Planar, Quantized, Traced, TracedFilter)
    return value if is_ours else as_resident(value, what)


def _operands(a: Any, b: Any) -> tuple[Any, Any]:
    """With None for a `b` that is `a` transposed, so that the trace can see the symmetry."""
    a, b = as_operand(a, "`a`"), as_operand(b, "`b`")
    is_gram = type(a) is type(b) is np.ndarray and _may_be_transposes(a, b)
    return a, None if is_gram and a.ctypes.data == b.ctypes.data else b


def _may_be_transposes(a: Array, b: Array) -> bool:
    if a.ndim < 2 or a.shape[-2] < SMALLEST_TRIANGLE:
        return False
    transposed = a.mT
    return (transposed.shape, transposed.strides, transposed.dtype) == (b.shape, b.strides, b.dtype)


def _factor(value: Any, what: str) -> _Factor:
    factor = as_operand(value, what)
    if type(factor) is not np.ndarray or factor.shape:
        is_whole = dtypes.supported(factor.dtype, what).kind in "biu"
        return _Factor(factor, False, is_whole, is_foreign(factor) or is_on_gpu(factor))
    number = complex(as_array(factor, what).item())
    return _Factor(factor, number == 0, number.real.is_integer())


def result_dtype(out: Any, out_dtype: DTypeLike | None) -> DType | None:
    wanted = None if out_dtype is None else dtypes.supported(out_dtype, "`out_dtype`")
    if out is None:
        return wanted
    found = dtypes.supported(
        (out if isinstance(out, Planar) or is_foreign(out) else as_output(out)).dtype, "`out`"
    )
    if wanted is not None and wanted != found:
        raise TypeError(f"`out` has dtype {found}, but `out_dtype` is {wanted}")
    return found


def summed_dtype(a: Node, b: Node, result: DType | None, depth: int | None = None) -> DType:
    """The product's own dtype, or the result's if that is a wider one of the same kind."""
    dtype = products.dtype_of(a, b, depth)
    if result is None or not dtypes.can_store(dtype, result):
        return dtype
    is_same_kind = dtypes.rank(result) == dtypes.rank(dtype)
    return result if is_same_kind and result.itemsize > dtype.itemsize else dtype


def finish(value: Node, dtype: DType | None, *operands: Any) -> Any:
    """A product in the dtype that was asked for, and in planes if an operand is."""
    if dtype is not None and dtype != value.dtype:
        if not dtypes.can_store(value.dtype, dtype):
            raise TypeError(f"a {value.dtype} result cannot be stored as {dtype}")
        value = elementwise.astype(value, dtype)
    is_planar = any(isinstance(operand, Planar) for operand in operands)
    return planar_if_complex(Traced(value)) if is_planar else Traced(value)


def _product(a: Any, b: Any, result: DType | None, how: Product) -> Node:
    left, right = as_node(a), as_node(a.mT if b is None else b)
    return products.matmul(left, right, summed_dtype(left, right, result), how)


def trace_matmul(a: Any, b: Any, result: DType | None = None, how: Product | None = None) -> Any:
    return finish(_product(a, b, result, how or Product()), result, a, b)


def _trace_gemm(
    a: Any, b: Any, c: Any, alpha: _Factor, beta: _Factor, result: DType | None, how: Product
) -> Any:
    product = _product(a, b, result, how)
    terms = [product] if c is None else [product, as_term(c)]
    dtype = product.dtype if c is None else elementwise.apply(np.add, *terms).dtype
    if result is not None and dtypes.rank(result) > dtypes.rank(dtype):
        dtype = dtypes.promoted(result, dtype if dtypes.is_float(dtype) else dtypes.FLOAT32)
    total = alpha.times(product, dtype)
    if c is not None:
        addend = beta.times(elementwise.convert(terms[1], dtype), dtype)
        total = elementwise.combine("add", [total, addend], dtype)
    return finish(total, result, a, b, c)


_matmul = named("matmul", trace_matmul)
_gemm = named("gemm", _trace_gemm)
_known = _matmul._calls.get
_layouts: Callable[[Any, Any], object] = operator.is_  # any key will do until there is a shortcut
OPERATIONS["matmul"] = matmul
OPERATIONS["unpack"] = named("unpack", lambda x: x)
OPERATIONS["negative"] = named("negative", lambda x: -x)
