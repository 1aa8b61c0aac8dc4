"""Pass: gives sorts and scatters their kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gemmsmith.graph import indexing, sorting, views
from gemmsmith.graph.checks import Places
from gemmsmith.graph.dtypes import INT64
from gemmsmith.graph.elementwise import apply, convert
from gemmsmith.graph.nodes import Node, in_order, rewritten
from gemmsmith.graph.sorting import Sorting
from gemmsmith.kernel.layout import Layout
from gemmsmith.kernel.scatters import ScatterProblem, SortProblem
from gemmsmith.kernel.views import View
from gemmsmith.schedule.routines import Routine
from gemmsmith.schedule.steps import Temporary, Work

_DIGIT_BITS = 13
"""Keys of unknown range are sorted by so many bits at a time."""


def lower_scatters(roots: Sequence[Node]) -> list[Node]:
    """Keys that are checked for a count are then known to be small, for their order too."""
    sorts = [x for x in in_order(roots) if x.op in ("sorted", "scattered")]
    if not sorts:
        return list(roots)
    counted = {x.args[0].args[0]: x for x in sorts if _counts_checked_keys(x)}

    def shared(x: Node) -> Node:
        other = counted.get(x.args[0]) if x.op == "sorted" and x.detail.bins is None else None
        return sorting.order(other.args[0], other.detail.bins) if other else x

    return rewritten(rewritten(roots, shared), _lowered)


def _counts_checked_keys(x: Node) -> bool:
    keys = x.args[0]
    is_checked = x.op == "sorted" and keys.op == "checked"
    return is_checked and keys.detail == Places(x.detail.bins, wraps=False)


def _lowered(x: Node) -> Node:
    if x.op == "sorted" and x.detail.bins is None:
        return _by_digits(x.args[0])
    if x.op == "sorted":
        order, bounds = _sorted(x.args[0], x.detail)
        return order if x.detail.field == "order" else bounds
    if x.op != "scattered":
        return x
    (terms, index, base), axis = x.args, x.detail
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    terms, base = (views.reshape(y, (outer, y.shape[axis], inner)) for y in (terms, base))
    ordered = _sorted(index, Sorting("order", x.shape[axis], wraps=True))
    (result,) = _Scatter(base).on([terms, base, *ordered])
    return views.reshape(result, x.shape)


def _sorted(keys: Node, how: Sorting) -> list[Node]:
    assert how.bins is not None
    return _Sort(keys, how.bins, how.wraps).on([keys])


def _by_digits(keys: Node) -> Node:
    """From the least significant on. A signed key's top bit is flipped, to put negatives first."""
    bits, order = 8 * keys.dtype.itemsize, None
    for shift in range(0, bits, _DIGIT_BITS):
        bins = 1 << min(bits - shift, _DIGIT_BITS)
        these = convert(keys if order is None else indexing.take(keys, order, 0), INT64)
        digits = apply(np.bitwise_and, apply(np.right_shift, these, shift), bins - 1)
        if keys.dtype.kind == "i" and shift + _DIGIT_BITS >= bits:
            digits = apply(np.bitwise_xor, digits, bins // 2)
        within, _ = _sorted(digits, Sorting("order", bins))
        order = within if order is None else indexing.take(order, within, 0)
    assert order is not None
    return order


def _row(layout: Layout) -> View:
    return replace(View.of(layout), strides=(0, *layout.strides))


@dataclass(frozen=True)
class _Sort(Routine):
    keys: Node
    bins: int
    wraps: bool

    @property
    def results(self) -> list[Node]:  # type: ignore[override]
        return [field(self.keys, self.bins) for field in (sorting.order, sorting.bounds)]

    def kernels(
        self, sources: Sequence[Layout], targets: Sequence[Layout], first_temporary: int
    ) -> tuple[list[Work], list[Temporary]]:
        keys, order, bounds = map(_row, (*sources, *targets))
        return [SortProblem(self.keys.size, self.bins, self.wraps, keys, order, bounds)], []


@dataclass(frozen=True)
class _Scatter(Routine):
    like: Node

    @property
    def results(self) -> list[Node]:  # type: ignore[override]
        return [self.like]

    def kernels(
        self, sources: Sequence[Layout], targets: Sequence[Layout], first_temporary: int
    ) -> tuple[list[Work], list[Temporary]]:
        (terms, base, order, bounds), (target,) = sources, targets
        axes = (2, 1, 0) if target.shape[2] == 1 else (0, 1, 2)  # vectors run along the last

        def view(layout: Layout) -> View:
            strides = (layout.strides[i] * (layout.shape[i] > 1) for i in axes)
            return replace(View.of(layout), strides=tuple(strides))

        matrices, rows, columns = (target.shape[i] for i in axes)
        arrays = view(terms), view(base), view(target), _row(order), _row(bounds)
        return [ScatterProblem((matrices, rows, columns), terms.shape[1], *arrays)], []
