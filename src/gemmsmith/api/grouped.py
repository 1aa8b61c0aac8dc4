"""Products of many groups: in lists, or as ragged parts of one array."""

from __future__ import annotations

from typing import Any, Unpack

from gemmsmith.api.fused import named
from gemmsmith.api.products import (
    ProductOptions,
    as_operand,
    finish,
    read_options,
    result_dtype,
    summed_dtype,
    trace_matmul,
)
from gemmsmith.graph import products
from gemmsmith.graph.dtypes import DType
from gemmsmith.graph.products import Product
from gemmsmith.graph.traced import Traced, as_node
from gemmsmith.operands import dynamo


@dynamo.operation
def grouped_matmul(a: Any, b: Any, *, ends: Any = None, **options: Unpack[ProductOptions]) -> Any:
    """Many products in one launch. It takes `matmul`'s options.

    Without `ends`, `a` and `b` are lists, and so are the result and `out`. Otherwise `ends` holds
    each group's cumulative end along one axis:

    - M, for (M, K) by (G, K, N), giving (M, N), with zeros in any rows past the last end;
    - N, for (G, M, K) by (K, N), giving (M, N);
    - K, for (M, K) by (K, N), giving (G, M, N).
    """
    if ends is None:
        out = options.pop("out", None)
        _, result, how = read_options("grouped_matmul", **options)
        return _of_lists(a, b, out, result, how)
    out, result, how = read_options("grouped_matmul", **options)
    operands = as_operand(a, "`a`"), as_operand(b, "`b`")
    return _ragged(*operands, as_ends(ends, operands), result, how, out=out)


@dynamo.operation
def per_group(values: Any, ends: Any, axis: int = 0) -> Any:
    """`values[g]` for each row of group g, as `np.repeat` would give. `fuse` never stores it."""
    operand = as_operand(values, "`values`")
    return _per_group(operand, as_ends(ends, [operand]), axis)


def as_ends(ends: Any, operands: Any) -> Any:
    """While tracing, a list stays one, and so becomes a constant."""
    is_tracing = any(
        isinstance(getattr(x, "_real", x), Traced) or getattr(x, "_is_traced", False)
        for x in operands
    )
    return ends if is_tracing and isinstance(ends, list | tuple) else as_operand(ends, "`ends`")


def _of_lists(a: Any, b: Any, out: Any, out_dtype: DType | None, how: Product) -> Any:
    for what, given in (("`a`", a), ("`b`", b), ("`out`", a if out is None else out)):
        if not isinstance(given, list | tuple):
            raise TypeError(f"without `ends`, {what} must be a list, not {type(given).__name__}")
        if len(given) != len(a):
            raise ValueError(f"`a` has {len(a)} matrices, but {what} has {len(given)}")
    lists = (
        [as_operand(x, f"a[{i}]") for i, x in enumerate(a)],
        [as_operand(x, f"b[{i}]") for i, x in enumerate(b)],
        [result_dtype(each, out_dtype) for each in out or [None] * len(a)],
        [how] * len(a),
    )
    results = _listed._grouped(lists, out)
    return results if out is None else out


def _trace_ragged(a: Any, b: Any, ends: Any, result: DType | None, how: Product) -> Any:
    left, right = as_node(a), as_node(b)
    summed = summed_dtype(left, right, result)
    return finish(products.ragged_matmul(left, right, as_node(ends), summed, how), result, a, b)


def _trace_per_group(values: Any, ends: Any, axis: int) -> Traced:
    return Traced(products.per_group(as_node(values), as_node(ends), axis))


_listed = named("grouped_matmul", trace_matmul)
_ragged = named("grouped_matmul", _trace_ragged)
_per_group = named("per_group", _trace_per_group)
