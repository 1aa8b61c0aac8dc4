"""Split-K: a deep product as a batch of slices, whose sums are added in order afterwards."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gemmsmith.graph.dtypes import INT64
from gemmsmith.graph.nodes import Node, constant, in_order, node, with_args

_SMALL_OUTPUT = 128 * 128
"""A larger output gives the threads enough to share by itself."""

_SHORTEST_SLICE = 4096
_MOST_SLICES = 64


def split_deep_products(roots: Sequence[Node], may_choose: Callable[[Node], bool]) -> list[Node]:
    """Split the products that ask for it, and of those that we `may_choose`, the ones that gain."""
    rebuilt: dict[Node, Node] = {}
    for old in in_order(roots):
        new = rebuilt[old] = with_args(old, [rebuilt[arg] for arg in old.args])
        if new.op == "matmul" and (count := _slices(new, may_choose(new))) > 1:
            rebuilt[old] = _in_slices(new, count)
    return [rebuilt[root] for root in roots]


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


def _in_slices(product: Node, count: int) -> Node:
    depth = product.args[0].shape[-1]
    unit = 16 if depth >= 64 * count else 1  # long slices start on a cache line
    ends = constant([*(depth * i // count // unit * unit for i in range(1, count)), depth], INT64)
    how = product.detail._replace(split_k=None, cut="depth")
    slices = node("matmul", [*product.args, ends], (count, *product.shape), product.dtype, how)
    return node("total", [slices], product.shape, product.dtype)
