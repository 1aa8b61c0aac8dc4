"""Split-K: a deep product as a batch of slices, whose sums are added in order afterwards."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gemmsmith.graph.dtypes import INT64
from gemmsmith.graph.nodes import Node, constant, node, rewritten

_SMALL_OUTPUT = 128 * 128
"""A larger output gives the threads enough to share by itself."""

_SHORTEST_SLICE = 4096
_MOST_SLICES = 64

Slicer = Callable[[Node, bool, bool], Sequence[int]]
"""The end of each slice of a product's K, given if its B is packed, and if it may be split unasked.

They must follow from the shape alone, since the slices fix the order of summation.
"""


def split_deep_products(
    roots: Sequence[Node], is_packed: Callable[[Node], bool], is_uniform: bool, slicer: Slicer
) -> list[Node]:
    """Split the products that ask for it, and unless `is_uniform`, the others that gain."""

    def split(product: Node) -> Node:
        if product.op != "matmul" or product.detail.is_serial or product.detail.cut:
            return product
        packed = is_packed(product.args[1])
        ends = slicer(product, packed, not is_uniform and not packed)
        return _in_slices(product, ends) if len(ends) > 1 else product

    return rewritten(roots, split)


def for_threads(product: Node, is_packed: bool, may_choose: bool) -> list[int]:
    """Slices for a result that is too small to give every thread a part."""
    depth = product.args[0].shape[-1]
    count = product.detail.split_k or (_worthwhile_slices(product, depth) if may_choose else 1)
    # Long slices start on a cache line, and those of a packed B at the start of a word.
    unit = 16 if depth >= 64 * count or is_packed else 1
    return [*(depth * i // count // unit * unit for i in range(1, count)), depth]


def _worthwhile_slices(product: Node, depth: int) -> int:
    if product.size > _SMALL_OUTPUT or depth < 16 * max(product.shape):
        return 1
    is_worth_a_kernel = depth * max(product.size, 16) >= 1 << 22
    return min(depth // _SHORTEST_SLICE, _MOST_SLICES) if is_worth_a_kernel else 1


def _in_slices(product: Node, ends: Sequence[int]) -> Node:
    args, how = [*product.args, constant(ends, INT64)], product.detail._replace(split_k=None)
    shape = (len(ends), *product.shape)
    slices = node("matmul", args, shape, product.dtype, how._replace(cut="depth"))
    return node("total", [slices], product.shape, product.dtype)
