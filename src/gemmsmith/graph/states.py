"""Reductions as the kernels know them: along one axis, giving a state of one or more fields.

The states of neighbouring splits of an axis merge into the state of the whole. That one rule
serves reductions over several axes, and reductions that threads share.

`REDUCTIONS` declares each kind. Its generated code reads scratch memory, which this layer does
not know, so that is in `kernel.reducers` or `kernel.selections`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.graph import dtypes, views
from gemmsmith.graph.dtypes import FLOAT64, INT64, DType
from gemmsmith.graph.elementwise import Term, apply, broadcast, complex_refusal, convert, where
from gemmsmith.graph.nodes import Node, Shape, constant, node

State = list[Node]


class ReductionKind(NamedTuple):
    """The tracer, the scheduler, the reference, autograd and the tests all work from this."""

    known_as: tuple[str, ...]
    """The public functions that need it, for errors and the manual."""

    fields: Callable[[DType], tuple[DType, ...]]
    """The dtypes of the state, from that of the values."""

    reference: Callable[..., Sequence[Any]]
    """The state in NumPy, from the values, the axis, the state's size and any indices."""

    gradient: Callable[..., Any] | None = None
    """The values' gradient in traced NumPy, from a field's gradient, the values, the state, that
    field's number and the axis. None if values are only moved, so that indices route gradients."""

    merge: Callable[[Sequence[Node], Reduce, int], State] | None = None
    """For the function `merge`. None if the states' only field is simply reduced again."""

    of_one: Callable[[Node], tuple[Term, ...]] = lambda x: (x,)
    """The state of a single value."""

    of_nothing: tuple[float, ...] | None = None
    """The state of an empty axis. None if that is an error."""

    rounds: bool = False
    """Whether its bits depend on how the axis is split."""

    is_selection: bool = False
    """Whether its state has any number of values for a row, and not just one."""

    takes_complex: bool = False


REDUCTIONS: dict[str, ReductionKind] = {}


class Reduce(NamedTuple):
    """The detail of a "reduce" node. Its shape keeps `axis`, at length `size`.

    With a `block`, a "max", a "min" or a "pairs" has a value for each block of that length.
    """

    kind: str
    axis: int
    size: int
    field: int
    block: int = 0


def field_dtypes(kind: str, dtype: DType) -> tuple[DType, ...]:
    """Scans and "spread", which kernels run like reductions, keep the dtype of their values."""
    return REDUCTIONS[kind].fields(dtype) if kind in REDUCTIONS else (dtype,)


def reduce(kind: str, x: Node, axis: int, size: int = 1, indices: Node | None = None) -> State:
    """The state of `x` along an axis that is not empty."""
    declared = REDUCTIONS[kind]
    if x.dtype.kind == "c" and not declared.takes_complex:
        raise complex_refusal(declared.known_as[0])
    shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
    types = declared.fields(x.dtype)
    if x.shape[axis] == 1:
        alone = zip(declared.of_one(x), types, strict=True)
        return [views.broadcast_to(convert(value, dtype), shape) for value, dtype in alone]
    args = [x] if indices is None else [x, indices]
    return [
        node("reduce", args, shape, dtype, Reduce(kind, axis, size, field))
        for field, dtype in enumerate(types)
    ]


def reduce_blocks(kind: str, x: Node, axis: int, block: int) -> Node:
    """One value for each block along an axis that is not empty. The last block may be short."""
    size = -(-x.shape[axis] // block)
    if size == x.shape[axis]:
        return x
    if size == 1 and kind != "pairs":
        return reduce(kind, x, axis)[0]
    shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
    return node("reduce", [x], shape, x.dtype, Reduce(kind, axis, size, 0, block))


def spread(x: Node, axis: int, block: int, length: int) -> Node:
    """Each block's value for all its elements, or for broadcasting if there is only one."""
    if x.shape[axis] in (1, length):
        return x
    shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
    return node("spread", [x], shape, x.dtype, Reduce("spread", axis, length, 0, block))


def fields_of(field: Node) -> State:
    """The whole state that a "reduce" node is a field of."""
    if field.detail.block:
        return [field]
    x, *indices = field.args
    return reduce(field.detail.kind, x, field.detail.axis, field.detail.size, *indices)


def take(x: Node, indices: Node, axis: int) -> Node:
    """`np.take_along_axis`, for int64 indices that are known to be in range and not negative."""
    whole = views.broadcast_to(x, shape_for_take(x, indices, axis, x.shape[axis]))
    return reduce("take", whole, axis, indices.shape[axis], indices)[0]


def scatter(x: Node, indices: Node, axis: int, length: int) -> Node:
    """The transpose of `take`, for more than one index along the axis."""
    return reduce("scatter", x, axis, length, views.broadcast_to(indices, x.shape))[0]


def shape_for_take(x: Node, indices: Node, axis: int, length: int) -> Shape:
    """Their other axes broadcast together, with this length along `axis`."""
    return broadcast(*((*n.shape[:axis], length, *n.shape[axis + 1 :]) for n in (x, indices)))


def merge(kind: str, parts: Sequence[Node], axis: int, size: int = 1, spacing: int = 0) -> State:
    """One state from the states that lie along `axis`.

    Indices grow by `spacing` from part to part, if each part counted from its own start.
    """
    if rule := REDUCTIONS[kind].merge:
        return rule(parts, Reduce(kind, axis, size, 0), spacing)
    return reduce(kind, parts[0], axis)


def neutral(field: Node) -> Node:
    """The value of this field in a state that changes no other when they merge."""
    kind, dtype = field.detail.kind, dtypes.carried(field.dtype)
    if empty := REDUCTIONS[kind].of_nothing:
        return constant(0 if math.isnan(x := empty[field.detail.field]) else x, dtype)
    ends: tuple[float, float] = (False, True) if dtype.kind == "b" else (-math.inf, math.inf)
    if dtype.kind in "iu":
        ends = np.iinfo(dtype).min, np.iinfo(dtype).max
    return constant(0 if field.detail.field else ends[kind.endswith("min")], dtype)


def merge_splits(field: Node, parts: Sequence[Node], split_length: int) -> State:
    """`fields_of(field)`, from the states of the splits of its axis, which lie end to end."""
    kind, axis, size, *_ = field.detail
    last = field.ndim - 1
    rows = [views.moveaxis(part, axis, last) for part in parts]
    if kind == "take":
        holder = apply(np.floor_divide, views.moveaxis(field.args[1], axis, last), split_length)
        position = apply(np.add, apply(np.multiply, holder, size), constant(range(size), INT64))
        state = [take(rows[0], position, last)]
    elif kind == "scatter":
        splits = views.reshape(rows[0], (*rows[0].shape[:-1], -1, size))
        state = [views.squeeze(reduce("sum", splits, last)[0], last)]
    else:
        state = merge(kind, rows, last, size)
    return [views.moveaxis(merged, last, axis) for merged in state]


# Sums and products. The state is the total, which is float64 for any float.


def _widened(dtype: DType) -> tuple[DType]:
    return ((dtype, FLOAT64, dtypes.COMPLEX128)[dtypes.rank(dtype)],)


def _by_numpy(*functions: Callable[..., Any]) -> Callable[..., Sequence[Any]]:
    return lambda x, axis, size: [function(x, axis, keepdims=True) for function in functions]


def _total(x: Node, axis: int) -> Node:
    return reduce("sum", x, axis)[0]


def _prod_gradient(g: Any, x: Any, state: Any, field: int, axis: int) -> Any:
    """The product of the other values, which a zero cannot be divided out of."""
    zeros = (x == 0).sum(axis, keepdims=True)
    others = np.where(x == 0, 1, x).prod(axis, keepdims=True)
    return g * np.where(zeros > (x == 0), 0, others / np.where(x == 0, 1, x))


REDUCTIONS["sum"] = ReductionKind(
    known_as=("np.sum", "np.mean", "np.count_nonzero", "np.linalg.norm"),
    fields=_widened,
    reference=_by_numpy(np.sum),
    gradient=lambda g, x, state, field, axis: g,
    of_nothing=(0,),
    rounds=True,
    takes_complex=True,
)
REDUCTIONS["prod"] = ReductionKind(
    known_as=("np.prod",),
    fields=_widened,
    reference=_by_numpy(np.prod),
    gradient=_prod_gradient,
    of_nothing=(1,),
    rounds=True,
)

# The maximum or the minimum. The state is that value.


def _extreme_gradient(g: Any, x: Any, state: Any, field: int, axis: int) -> Any:
    """Tied values share it, as in PyTorch."""
    wins = (x == state[0]) | (x != x)
    return np.where(wins, g / wins.sum(axis, keepdims=True).astype(g.dtype), 0)


_extreme = partial(ReductionKind, fields=lambda dtype: (dtype,), gradient=_extreme_gradient)
REDUCTIONS["max"] = _extreme(("np.max", "np.any", "np.ptp"), reference=_by_numpy(np.max))
REDUCTIONS["min"] = _extreme(("np.min", "np.all"), reference=_by_numpy(np.min))

# The best values, best first, and their indices.


def _merge_ranked(parts: Sequence[Node], how: Reduce, spacing: int) -> State:
    values, indices = parts
    best, position = reduce(how.kind, values, how.axis, how.size)
    index = take(indices, position, how.axis)
    return [best, apply(np.add, index, apply(np.multiply, position, spacing))]


def _top(largest: bool, x: Any, axis: int, size: int) -> Sequence[Any]:
    if largest:  # reversed twice, so that ties stay in order
        order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, stable=True), axis)
    else:
        order = np.argsort(x, axis, stable=True)
    best = np.take(order, range(size), axis)
    return np.take_along_axis(x, best, axis), best


_ranked = partial(
    ReductionKind, fields=lambda dtype: (dtype, INT64), merge=_merge_ranked, of_one=lambda x: (x, 0)
)
REDUCTIONS["argmax"] = _ranked(("np.argmax",), reference=_by_numpy(np.max, np.argmax))
REDUCTIONS["argmin"] = _ranked(("np.argmin",), reference=_by_numpy(np.min, np.argmin))
REDUCTIONS["largest"] = _ranked(("gs.topk",), reference=partial(_top, True), is_selection=True)
REDUCTIONS["smallest"] = _ranked(("gs.topk",), reference=partial(_top, False), is_selection=True)

# The peak, and the sum of `exp(x - peak)`. Beside a peak that is not finite, that sum is 1.


def _logsumexp_reference(x: Any, axis: int, size: int) -> Sequence[Any]:
    peak = x.max(axis, keepdims=True)
    return peak, np.where(np.isfinite(peak), np.exp(x - peak).sum(axis, keepdims=True), 1)


def _logsumexp_gradient(g: Any, x: Any, state: Any, field: int, axis: int) -> Any:
    """The peak only shifts the sum, so it can count as a constant."""
    return g.astype(dtypes.carried(x.dtype)) * np.exp(x - state[0]) if field else 0 * g


def _merge_logsumexp(parts: Sequence[Node], how: Reduce, spacing: int) -> State:
    peaks, totals = parts
    (peak,) = reduce("max", peaks, how.axis)
    scale = apply(np.exp, apply(np.subtract, peaks, peak))
    summed = _total(apply(np.multiply, totals, scale), how.axis)
    return [peak, where(apply(np.isfinite, peak), summed, constant(1, FLOAT64))]


REDUCTIONS["logsumexp"] = ReductionKind(
    known_as=("gs.logsumexp",),
    fields=lambda dtype: (dtype, FLOAT64),
    reference=_logsumexp_reference,
    gradient=_logsumexp_gradient,
    merge=_merge_logsumexp,
    of_one=lambda x: (x, 1),
    of_nothing=(-math.inf, 1),
    rounds=True,
)

# The count, the mean, and the sum of squared deviations from it.


def _moments_reference(x: Any, axis: int, size: int) -> Sequence[Any]:
    mean = x.mean(axis, keepdims=True)
    return np.full_like(mean, x.shape[axis]), mean, np.square(x - mean).sum(axis, keepdims=True)


def _moments_gradient(g: Any, x: Any, state: Any, field: int, axis: int) -> Any:
    return 2 * g * (x - state[1]) if field == 2 else g * field / x.shape[axis]


def _merge_moments(parts: Sequence[Node], how: Reduce, spacing: int) -> State:
    counts, means, squares = parts
    count = _total(counts, how.axis)
    mean = apply(np.divide, _total(apply(np.multiply, counts, means), how.axis), count)
    between = apply(np.multiply, counts, apply(np.square, apply(np.subtract, means, mean)))
    return [count, mean, _total(apply(np.add, squares, between), how.axis)]


REDUCTIONS["moments"] = ReductionKind(
    known_as=("np.var", "np.std"),
    fields=lambda dtype: (FLOAT64, FLOAT64, FLOAT64),
    reference=_moments_reference,
    gradient=_moments_gradient,
    merge=_merge_moments,
    of_one=lambda x: (1, x, apply(np.subtract, x, x)),
    of_nothing=(0, math.nan, 0),
    rounds=True,
)

# The values at some indices; and its transpose, the total of the values that have each index.


def _scatter_reference(x: Any, axis: int, size: int, indices: Any) -> Sequence[Any]:
    totals = np.zeros((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype)
    places: list[Any] = list(np.indices(x.shape, sparse=True))
    places[axis] = indices
    np.add.at(totals, tuple(places), x)
    return [totals]


REDUCTIONS["take"] = ReductionKind(
    known_as=("np.take_along_axis",),
    fields=lambda dtype: (dtype,),
    reference=lambda x, axis, size, indices: [np.take_along_axis(x, indices, axis)],
    is_selection=True,
    takes_complex=True,
)
REDUCTIONS["scatter"] = ReductionKind(
    known_as=("the gradient of np.take_along_axis",),
    fields=_widened,
    reference=_scatter_reference,
    rounds=True,
    is_selection=True,
    takes_complex=True,
)

# A byte for each block of two 4-bit codes.


def _pairs_reference(x: Any, axis: int, size: int) -> Sequence[Any]:
    shifts = 4 * (np.arange(x.shape[axis]) % 2).reshape(-1, *[1] * (x.ndim - 1 - axis))
    return [np.add.reduceat((x & 15) << shifts, np.arange(0, x.shape[axis], 2), axis)]


REDUCTIONS["pairs"] = ReductionKind(
    known_as=("gs.quantize",),
    fields=lambda dtype: (dtype,),
    reference=_pairs_reference,
    is_selection=True,
)

SELECTIONS = tuple(name for name, kind in REDUCTIONS.items() if kind.is_selection)
ROUNDING = tuple(name for name, kind in REDUCTIONS.items() if kind.rounds)
