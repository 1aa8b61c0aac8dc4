"""The scans and `segment_sum`, which are small fused functions."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, Literal, TypedDict, Unpack

from numpy.typing import DTypeLike

from gemmsmith.api.fused import named
from gemmsmith.api.grouped import as_ends
from gemmsmith.api.products import as_operand, finish, result_dtype
from gemmsmith.graph import scans
from gemmsmith.graph.dtypes import DType
from gemmsmith.graph.scans import Scan
from gemmsmith.graph.traced import as_node, as_term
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
    return _run("cumsum", [x], axis, (False, exclusive, reverse), **options)


@dynamo.operation
def segment_sum(x: Any, axis: int | None = None, **options: Unpack[ScanOptions]) -> Any:
    """One total for each segment along an axis. It takes `cumsum`'s options."""
    return _run("segment_sum", [x], axis, (True, False, False), **options)


@dynamo.operation
def cumprod(
    x: Any, axis: int | None = None, *, reverse: bool = False, **options: Unpack[ScanOptions]
) -> Any:
    """`np.cumprod`, restarting at each segment. It takes `cumsum`'s options."""
    return _run("cumprod", [x], axis, (False, False, reverse), **options)


@dynamo.operation
def cummax(
    x: Any, axis: int | None = None, *, reverse: bool = False, **options: Unpack[ScanOptions]
) -> Any:
    """The greatest value so far in each segment, or NaN after one. It takes `cumsum`'s options."""
    return _run("cummax", [x], axis, (False, False, reverse), **options)


@dynamo.operation
def cummin(
    x: Any, axis: int | None = None, *, reverse: bool = False, **options: Unpack[ScanOptions]
) -> Any:
    """The least value so far in each segment, or NaN after one. It takes `cumsum`'s options."""
    return _run("cummin", [x], axis, (False, False, reverse), **options)


@dynamo.operation
def logcumsumexp(
    x: Any, axis: int | None = None, *, reverse: bool = False, **options: Unpack[ScanOptions]
) -> Any:
    """`log(cumsum(exp(x)))` in each segment, without overflow. It takes `cumsum`'s options."""
    return _run("logcumsumexp", [x], axis, (False, False, reverse), **options)


@dynamo.operation
def linear_scan(
    a: Any,
    b: Any,
    axis: int = -1,
    *,
    initial: Any = None,
    reverse: bool = False,
    **options: Unpack[ScanOptions],
) -> Any:
    """`h[t] = a[t] * h[t - 1] + b[t]`, from `initial` or zero in each segment.

    `a` and `b` broadcast together. `initial` has a value for each line, and so broadcasts to the
    result's shape without `axis`. With all the result's axes, it may instead have a value for each
    segment along `axis`. The other options are `cumsum`'s.
    """
    operands = [a, b, 0 if initial is None else initial]
    return _run("linear_scan", operands, operator.index(axis), (False, False, reverse), **options)


def _run(
    name: str,
    given: list[Any],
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
        raise TypeError(f"{name}() got an unexpected keyword argument {next(iter(unknown))!r}")
    how = Scan.asked(*kind, method, segment_size)
    if name == "linear_scan":
        operands = [*map(_as_term, given, ("`a`", "`b`", "`initial`"))]
    else:
        operands = [as_operand(given[0], "`x`")]
    ends = None if ends is None else as_ends(ends, operands)
    axis = None if axis is None else operator.index(axis)
    return _FUSED[name](axis, ends, result_dtype(out, out_dtype), how, *operands, out=out)


def _as_term(value: Any, what: str) -> Any:
    """A Python number stays one, so that it widens nothing."""
    return value if type(value) in (int, float, complex) else as_operand(value, what)


def _tracer(name: str) -> Callable[..., Any]:
    def trace(axis: Any, ends: Any, dtype: DType | None, how: Scan, x: Any, *others: Any) -> Any:
        cut = None if ends is None else as_node(ends)
        if others:
            a, b, initial = map(as_term, (x, *others))
            return finish(scans.linear(a, b, initial, axis, cut, dtype, how), None)
        how = how._replace(operator="cumsum" if how.totals else name)
        return finish(scans.scan(as_node(x), axis, cut, dtype, how), None, x)

    return trace


_FUSED = {name: named(name, _tracer(name)) for name in (*scans.OPERATORS, "segment_sum")}
