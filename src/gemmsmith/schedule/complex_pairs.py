"""Pass: each plane of a product of interleaved complex arrays becomes one real product.

That has twice the K, along which real and imaginary parts alternate. So a kernel that can only load
whole lines needs no copy of each plane. It turns A's pairs as it reads.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from gemmsmith.graph.coding import Coding
from gemmsmith.graph.dtypes import INT64
from gemmsmith.graph.nodes import VIEWS, Node, in_order, node, with_args
from gemmsmith.graph.products import Turn
from gemmsmith.kernel.formats import COMPLEX_PAIRS
from gemmsmith.kernel.layout import Layout


def pair_planes(
    roots: Sequence[Node], stored: Mapping[Node, Layout], takes_pairs: Callable[[Node], bool]
) -> tuple[Sequence[Node], Mapping[Node, Layout]]:
    """Also gives `stored`, with the arrays of pairs that are views of it."""
    order, pairs = in_order(roots), _Pairs(stored)
    if sum(x.op == "matmul" for x in order) < 2:
        return roots, stored
    readers = Counter([*roots, *(arg for x in order for arg in x.args)])
    new: dict[Node, Node] = {}
    for old in order:
        new[old] = with_args(old, map(new.__getitem__, old.args))
        if old.op not in ("add", "subtract"):
            continue
        (first, is_negated), (second, is_subtracted) = map(_signed, old.args)
        products, signs = (first, second), (is_negated, is_subtracted != (old.op == "subtract"))
        if all(x.op == "matmul" and readers[x] == 1 and takes_pairs(x) for x in products):
            new[old] = pairs.product(new[first], new[second], signs) or new[old]
    return [new[root] for root in roots], pairs.stored


def _signed(x: Node) -> tuple[Node, bool]:
    return (x.args[0], True) if x.op == "negative" else (x, False)


class _Pairs:
    def __init__(self, stored: Mapping[Node, Layout]) -> None:
        self.stored = dict(stored)
        self._views: dict[Layout, Node] = {}

    def product(self, first: Node, second: Node, negates: tuple[bool, bool]) -> Node | None:
        """Their signed sum, if each side's two operands are the planes of one array."""
        (a0, b0, *ends), (a1, b1, *others) = first.args, second.args
        if (first.detail, ends) != (second.detail, others) or first.detail.cut == "depth":
            return None
        if self._are_planes(b1, b0):
            (a0, b0), (a1, b1), negates = (a1, b1), (a0, b0), negates[::-1]
        swaps = self._are_planes(a1, a0)
        if not (self._are_planes(b0, b1) and (swaps or self._are_planes(a0, a1))):
            return None
        a, b = self._paired((a1, a0) if swaps else (a0, a1), -1), self._paired((b0, b1), -2)
        how = first.detail._replace(turn=Turn(swaps, negates))
        return node("matmul", [a, b, *ends], first.shape, first.dtype, how)

    def _are_planes(self, real: Node, imag: Node) -> bool:
        layout = self._layout(real)
        size = real.dtype.itemsize
        is_beside = layout and replace(layout, offset=layout.offset + size) == self._layout(imag)
        return bool(layout and is_beside and not any(x % (2 * size) for x in layout.strides))

    def _layout(self, x: Node) -> Layout | None:
        if x.op not in VIEWS:
            return self.stored.get(x)
        source = self._layout(x.args[0])
        return source and source.viewed(x)

    def _paired(self, planes: tuple[Node, Node], k: int) -> Node:
        """Plain floats if K runs along memory. Otherwise each pair is one element of the array."""
        layout, (real, _) = self._layout(planes[0]), planes
        assert layout is not None
        shape, strides, size = list(real.shape), list(layout.strides), real.dtype.itemsize
        shape[k] *= 2
        if strides[k] == 2 * size:
            strides[k] = size
            return self._view(replace(layout, shape=tuple(shape), strides=tuple(strides)))
        pairs = self._view(replace(layout, dtype=INT64))
        return node(
            "dequantize", [pairs], tuple(shape), real.dtype, Coding(COMPLEX_PAIRS, paired=k)
        )

    def _view(self, layout: Layout) -> Node:
        view = self._views.setdefault(layout, Node("input", (), layout.shape, layout.dtype))
        self.stored[view] = layout
        return view
