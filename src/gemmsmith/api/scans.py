"""`cumsum` and `segment_sum`, which are small fused functions."""

from __future__ import annotations

import operator
from typing import Any, Literal, TypedDict, Unpack

from numpy.typing import DTypeLike

from gemmsmith.api.fused import Fused, named
from gemmsmith.api.grouped import as_ends
from gemmsmith.api.products import as_operand, finish, result_dtype
from gemmsmith.graph import scans
from gemmsmith.graph.dtypes import DType
from gemmsmith.graph.scans import Scan
from gemmsmith.graph.traced import as_node
from gemmsmith.operands import dynamo


class ScanOptions(TypedDict, total=False):
    segment_size: int | None
    ends: Any
    method: Literal["auto", "simd", "matmul"]
    out: Any
    out_dtype: DTypeLike | None


@dynamo.operation
def cumsum(
    x: Any,
    axis: int | None = None,
    *,
    exclusive: bool = False,
    reverse: bool = False,
    **options: Unpack[ScanOptions],
) -> Any:
    """`np.cumsum`, restarting at each segment.

    An `exclusive` sum leaves out the element itself. A `reverse` one runs from each segment's end.

    | Option         | Meaning                                                          |
    |----------------|------------------------------------------------------------------|
    | `segment_size` | the length of every segment, but the last, which may be short    |
    | `ends`         | each segment's cumulative end, in place of `segment_size`        |
    | `method`       | "simd", "matmul" for triangular products, or "auto"              |
    | `out`          | the array for the result, which may be `x`                       |
    | `out_dtype`    | the dtype of the result; by default NumPy's                      |
    """
    return _run(_cumsum, x, axis, (False, exclusive, reverse), **options)


@dynamo.operation
def segment_sum(x: Any, axis: int | None = None, **options: Unpack[ScanOptions]) -> Any:
    """One total for each segment along an axis. It takes `cumsum`'s options."""
    return _run(_segment_sum, x, axis, (True, False, False), **options)


def _run(
    fused: Fused,
    x: Any,
    axis: int | None,
    kind: tuple[bool, bool, bool],
    /,
    *,
    segment_size: int | None = None,
    ends: Any = None,
    method: str = "auto",
    out: Any = None,
    out_dtype: DTypeLike | None = None,
    **unknown: Any,
) -> Any:
    if unknown:
        name = next(iter(unknown))
        raise TypeError(f"{fused._name}() got an unexpected keyword argument {name!r}")
    how, x = Scan.asked(*kind, method, segment_size), as_operand(x, "`x`")
    ends = None if ends is None else as_ends(ends, [x])
    axis = None if axis is None else operator.index(axis)
    return fused(x, axis, ends, result_dtype(out, out_dtype), how, out=out)


def _trace(x: Any, axis: int | None, ends: Any, dtype: DType | None, how: Scan) -> Any:
    sums = scans.scan(as_node(x), axis, None if ends is None else as_node(ends), dtype, how)
    return finish(sums, None, x)


_cumsum, _segment_sum = named("cumsum", _trace), named("segment_sum", _trace)
