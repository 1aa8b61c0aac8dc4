"""Pass: for kernels that hold rows in registers, which no index can choose among.

They have no reductions that keep several values for a row, but for the top k. So those become
lookups in memory, and plain reductions of reshaped arrays. Checks, for which the host would have
to wait, give way to bounds.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from functools import cache

import numpy as np

from gemmsmith.graph import coordinates, indexing, joins, sorting, states, views
from gemmsmith.graph.checks import InBounds
from gemmsmith.graph.dtypes import INT64, carried
from gemmsmith.graph.elementwise import apply, clip, convert
from gemmsmith.graph.nodes import Node, constant, in_order, node, with_args
from gemmsmith.schedule.fusion.choice import fusable_into
from gemmsmith.schedule.scatters import lower_scatters

_SHORT_ROW = 512
"""To search a row of this length for one index costs less than the launch that it may save."""

_FEW_INDICES, _LARGE = 16, 1 << 22
"""So many are searched for one by one, if that keeps so many values from being stored."""


def lower_selections(roots: Sequence[Node], stored: Container[Node]) -> list[Node]:
    order = in_order(roots, stop=stored.__contains__)
    blocks, new = _in_blocks(x for x in order if x not in stored), dict[Node, Node]()
    for old in order:
        x = (
            old
            if old in stored
            else _lowered(with_args(old, map(new.__getitem__, old.args)), stored)
        )
        if block := blocks.get(old):
            x = views.reshape(_folded(x, x.ndim - 1, 0, x.shape[-1] // block, block), x.shape)
        new[old] = x
    return [new[root] for root in roots]


def _in_blocks(order: Iterable[Node]) -> dict[Node, int]:
    """The element-wise work that follows a reduction of each block of a row, with that block.

    With an axis for the blocks, it can share that reduction's kernel.
    """
    reduced, spread = dict[Node, int](), dict[Node, int]()
    for x in order:
        if x.op in ("reduce", "spread") and x.detail.block and x.detail.axis == x.ndim - 1:
            (source,), block = x.args, x.detail.block
            if x.op == "reduce" and x.shape[-1] * block == source.shape[-1]:
                reduced[x] = block
            elif reduced.get(source) == block and source.shape[-1] * block == x.shape[-1]:
                spread[x] = block
        for found in (reduced, spread) if x.is_elementwise else ():
            found.update((x, found[arg]) for arg in x.args if arg in found)
    return {x: block for x, block in spread.items() if x.is_elementwise}


def _lowered(x: Node, stored: Container[Node]) -> Node:
    if x.op == "checked":
        return _within(x.args[0], x.detail) if type(x.detail) is InBounds else x.args[0]
    if x.op != "reduce":
        return x
    kind, axis, size, _, block = x.detail
    if block:
        return _by_blocks(x, kind, axis, block)
    if kind == "scatter" and x.args[0].shape[axis] > _SHORT_ROW and _can_sort(x):
        return lower_selections([_by_sorting(x, axis)], stored)[0]
    if kind == "take" and 1 < size <= _FEW_INDICES and _is_large_product(x.args[0], stored):
        values, indices = x.args
        each = (views.part(indices, axis, slice(i, i + 1)) for i in range(size))
        return joins.concatenate([states.take(values, index, axis) for index in each], axis)
    if kind == "scatter" or (kind == "take" and not (size == 1 and _is_searched(x, stored))):
        return node("scatter" if kind == "scatter" else "gather", x.args, x.shape, x.dtype, axis)
    return x


def _can_sort(scatter: Node) -> bool:
    return max(scatter.size, scatter.args[0].size) <= sorting.LONGEST


def _by_sorting(scatter: Node, axis: int) -> Node:
    """In linear time, where each element would otherwise look through all its row's indices."""
    (values, indices), dtype = scatter.args, carried(scatter.args[0].dtype)
    key = (indices if i == axis else coordinates.along(values.shape, i) for i in range(values.ndim))
    zeros = views.broadcast_to(constant(0, dtype), scatter.shape)
    totals = indexing.updated(zeros, tuple(key), values, indexing.added)
    return convert(lower_scatters([totals])[0], scatter.dtype)


def _within(indices: Node, bounds: InBounds) -> Node:
    low = -bounds.length if bounds.wraps else 0
    return convert(clip(convert(indices, INT64), low, bounds.length - 1), indices.dtype)


def _is_searched(take: Node, stored: Container[Node]) -> bool:
    """Whether to compare its index with every column. That spares a product being stored."""
    values = take.args[0]
    is_short = values.shape[take.detail.axis] <= _SHORT_ROW
    return is_short or any(x.op == "matmul" for x in fusable_into(values, stored))


def _is_large_product(values: Node, stored: Container[Node]) -> bool:
    return values.size >= _LARGE and any(x.op == "matmul" for x in fusable_into(values, stored))


def _by_blocks(x: Node, kind: str, axis: int, block: int) -> Node:
    """The whole blocks, and then any short one."""
    (values,) = x.args
    count, rest = divmod(values.shape[axis], block)
    pieces: dict[int, Node] = {}
    if count and kind == "pairs":
        low, high = (views.part(values, axis, slice(i, 2 * count, 2)) for i in (0, 1))
        pieces[0] = apply(np.bitwise_or, _low_half(low), apply(np.left_shift, high, 4))
    elif count:
        folded = _folded(values, axis, 0, count, block)
        pieces[0] = views.squeeze(states.reduce(kind, folded, axis + 1)[0], axis + 1)
    if rest and kind == "pairs":
        pieces[count] = _low_half(views.part(values, axis, slice(-1, None)))
    elif rest:
        folded = _folded(values, axis, count * block, 1, rest)
        pieces[count] = views.squeeze(states.reduce(kind, folded, axis + 1)[0], axis + 1)
    if len(pieces) == 1:
        return pieces[0]
    places = (tuple((start * (i == axis), 1) for i in range(x.ndim)) for start in pieces)
    return node("assemble", pieces.values(), x.shape, x.dtype, tuple(places))


def _low_half(codes: Node) -> Node:
    return apply(np.bitwise_and, codes, 15)


def _folded(x: Node, axis: int, start: int, count: int, block: int) -> Node:
    """So many blocks of an axis. Element-wise work follows the reshape, and is never stored."""
    from_end = x.ndim - axis

    @cache
    def fold(y: Node) -> Node:
        if (at := y.ndim - from_end) < 0:
            return y
        if y.shape[at] == 1:
            return views.expand_dims(y, at)
        shape = (*y.shape[:at], count, block, *y.shape[at + 1 :])
        if y.op == "reshape" and y.args[0].shape == shape:
            return y.args[0]
        if (
            y.op == "spread"
            and (y.detail.axis, y.detail.block) == (at, block)
            and not start % block
        ):
            first = start // block
            return views.expand_dims(views.part(y.args[0], at, slice(first, first + count)), at + 1)
        if y.is_elementwise:
            return node(y.op, map(fold, y.args), shape, y.dtype, y.detail)
        return views.reshape(views.part(y, at, slice(start, start + count * block)), shape)

    return fold(x)
