"""Reductions as the kernels know them: along one axis, giving a state of one or more fields.

| Kind                  | Fields                                                          |
|-----------------------|-----------------------------------------------------------------|
| sum, prod             | the total; float64 for any float                                |
| max, min              | the value                                                       |
| argmax, argmin        | the value, and its index                                        |
| logsumexp             | the peak, and the sum of `exp(x - peak)`                        |
| moments               | the count, the mean, and the sum of squared deviations          |
| largest, smallest     | `size` values, best first, and their indices                    |
| take                  | the values at `size` indices, which are the second argument     |
| scatter               | `size` totals, each of the values that have its index           |
| pairs                 | a byte for each block of two, whose low four bits it takes      |

With a `block`, a "max" or a "min" has a value for each block of that length.

States of neighbouring splits merge into the state of the whole. That one rule serves
reductions over several axes, and reductions that threads share.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gemmsmith.graph import dtypes, views
from gemmsmith.graph.dtypes import FLOAT64, INT64, DType
from gemmsmith.graph.elementwise import Term, apply, broadcast, convert, where
from gemmsmith.graph.errors import refusal
from gemmsmith.graph.nodes import Node, Shape, constant, node

State = list[Node]

SELECTIONS = ("largest", "smallest", "take", "scatter", "pairs")
ROUNDING = ("sum", "prod", "logsumexp", "moments", "scatter")
"""The kinds whose bits depend on how the axis is cut up."""


class Reduce(NamedTuple):
    """The detail of a "reduce" node. Its shape keeps `axis`, at length `size`."""

    kind: str
    axis: int
    size: int
    field: int
    block: int = 0


def field_dtypes(kind: str, dtype: DType) -> tuple[DType, ...]:
    match kind:
        case "sum" | "prod" | "scatter":
            return ((dtype, FLOAT64, dtypes.COMPLEX128)[dtypes.rank(dtype)],)
        case "argmax" | "argmin" | "largest" | "smallest":
            return dtype, INT64
        case "logsumexp":
            return dtype, FLOAT64
        case "moments":
            return FLOAT64, FLOAT64, FLOAT64
    return (dtype,)


def reduce(kind: str, x: Node, axis: int, size: int = 1, indices: Node | None = None) -> State:
    """The state of `x` along an axis that is not empty."""
    if x.dtype.kind == "c" and kind not in ("sum", "take", "scatter"):
        raise refusal(f"the {kind} of complex values", "Apply it to `.real`, `.imag` or `abs()`.")
    shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
    types = field_dtypes(kind, x.dtype)
    if x.shape[axis] == 1:
        alone: tuple[Term, ...] = (x, 1 if kind == "logsumexp" else 0)
        if kind == "moments":
            alone = (1, x, apply(np.subtract, x, x))
        return [
            views.broadcast_to(convert(v, t), shape) for v, t in zip(alone, types, strict=False)
        ]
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

    def total(x: Node) -> Node:
        return reduce("sum", x, axis)[0]

    match kind, parts:
        case "argmax" | "argmin" | "largest" | "smallest", [values, indices]:
            best, position = reduce(kind, values, axis, size)
            index = take(indices, position, axis)
            return [best, apply(np.add, index, apply(np.multiply, position, spacing))]
        case "logsumexp", [peaks, totals]:
            (peak,) = reduce("max", peaks, axis)
            scale = apply(np.exp, apply(np.subtract, peaks, peak))
            summed = total(apply(np.multiply, totals, scale))
            return [peak, where(apply(np.isfinite, peak), summed, constant(1, FLOAT64))]
        case "moments", [counts, means, squares]:
            count = total(counts)
            mean = apply(np.divide, total(apply(np.multiply, counts, means)), count)
            between = apply(np.multiply, counts, apply(np.square, apply(np.subtract, means, mean)))
            return [count, mean, total(apply(np.add, squares, between))]
    return reduce(kind, parts[0], axis)


def merge_splits(field: Node, parts: Sequence[Node], stretch: int) -> State:
    """`fields_of(field)`, from the states of the splits of its axis, which lie end to end."""
    kind, axis, size, *_ = field.detail
    last = field.ndim - 1
    rows = [views.moveaxis(part, axis, last) for part in parts]
    if kind == "take":
        holder = apply(np.floor_divide, views.moveaxis(field.args[1], axis, last), stretch)
        position = apply(np.add, apply(np.multiply, holder, size), constant(range(size), INT64))
        state = [take(rows[0], position, last)]
    elif kind == "scatter":
        splits = views.reshape(rows[0], (*rows[0].shape[:-1], -1, size))
        state = [views.squeeze(reduce("sum", splits, last)[0], last)]
    else:
        state = merge(kind, rows, last, size)
    return [views.moveaxis(merged, last, axis) for merged in state]
