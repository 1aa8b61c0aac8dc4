"""Split-K: a deep product as a batch of slices, whose sums are added in order afterwards."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gemmsmith.graph.dtypes import INT64
from gemmsmith.graph.nodes import Node, constant, node, rewritten

_SMALL_OUTPUT = 128 * 128
"""A larger output gives the threads enough to share by itself."""

_SHORTEST_SLICE = 4096
_MOST_SLICES = 64


def split_deep_products(
    roots: Sequence[Node], is_packed: Callable[[Node], bool], is_uniform: bool
) -> list[Node]:
    """Split the products that ask for it, and unless `is_uniform`, the others that gain."""

    def split(product: Node) -> Node:
        if product.op != "matmul":
            return product
        packed = is_packed(product.args[1])
        count = _slices(product, may_choose=not is_uniform and not packed)
        return _in_slices(product, count, packed) if count > 1 else product

    return rewritten(roots, split)


def _slices(product: Node, may_choose: bool) -> int:
    """From the shape alone, since the slices fix the order of summation."""
    how, depth = product.detail, product.args[0].shape[-1]
    if how.is_serial or how.cut:
        return 1
    if how.split_k is not None:
        return int(how.split_k)
    if not may_choose or product.size > _SMALL_OUTPUT or depth < 16 * max(product.shape):
        return 1
    is_worth_a_kernel = depth * max(product.size, 16) >= 1 << 22
    return min(depth // _SHORTEST_SLICE, _MOST_SLICES) if is_worth_a_kernel else 1


def _in_slices(product: Node, count: int, is_packed: bool) -> Node:
    depth = product.args[0].shape[-1]
    # Long slices start on a cache line, and those of a packed B at the start of a word.
    unit = 16 if depth >= 64 * count or is_packed else 1
    ends = constant([*(depth * i // count // unit * unit for i in range(1, count)), depth], INT64)
    how = product.detail._replace(split_k=None, cut="depth")
    slices = node("matmul", [*product.args, ends], (count, *product.shape), product.dtype, how)
    return node("total", [slices], product.shape, product.dtype)
