"""Pass: split-K. A deep product becomes a batch of slices, which are then added in order."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence

from gemmsmith.graph import views
from gemmsmith.graph.dtypes import INT64
from gemmsmith.graph.nodes import Node, constant, node, rewritten

_SMALL_OUTPUT = 128 * 128
"""A larger output has enough parallel work by itself."""

_SHORTEST_SLICE = 4096
_MAX_SLICES = 64

_LARGEST_COPY = 1 << 21
"""A batch may have to be copied to become one matrix."""


def split_k(
    roots: Sequence[Node], packed: Container[Node], k_slices: Callable[[Node, bool], Sequence[int]]
) -> list[Node]:
    """Split each product for which `k_slices`, the policy's choice, gives more than one slice."""

    def split(product: Node) -> Node:
        if product.op != "matmul" or product.detail.is_serial or product.detail.cut:
            return product
        ends = k_slices(_as_one_matrix(product), product.args[1] in packed)
        return _in_slices(product, ends) if len(ends) > 1 else product

    return rewritten(roots, split)


def even_slices(product: Node, is_packed: bool, may_choose: bool) -> list[int]:
    """The ends of as many equal slices as were asked for, or else as a small result gains from.

    A product by a packed B is never split unasked: a row's bits must not depend on the row count.
    """
    depth, count = product.args[0].shape[-1], product.detail.split_k
    if not count:
        count = _worthwhile_slices(product, depth) if may_choose and not is_packed else 1
    # Long slices start on a cache line, and those of a packed B at the start of a word.
    unit = 16 if depth >= 64 * count or is_packed else 1
    return [*(depth * i // count // unit * unit for i in range(1, count)), depth]


def _worthwhile_slices(product: Node, depth: int) -> int:
    if product.size > _SMALL_OUTPUT or depth < 16 * max(product.shape):
        return 1
    is_worth_a_kernel = depth * max(product.size, 16) >= 1 << 22
    return min(depth // _SHORTEST_SLICE, _MAX_SLICES) if is_worth_a_kernel else 1


def _as_one_matrix(product: Node) -> Node:
    """A batch that shares its B is one tall matrix. A kernel with slices would not see that."""
    a, b = product.args
    is_plain = a.op not in ("dequantize", "patches", "indexed") and b.op != "patches"
    if a.ndim == 2 or b.ndim > 2 or not (is_plain and 0 < a.size <= _LARGEST_COPY):
        return product
    tall = views.reshape(a, (-1, a.shape[-1]))
    return node("matmul", [tall, b], (tall.shape[0], b.shape[1]), product.dtype, product.detail)


def _in_slices(product: Node, ends: Sequence[int]) -> Node:
    tall, count = _as_one_matrix(product), len(ends)
    how = product.detail._replace(split_k=None, cut="depth")
    slices = node(
        "matmul", [*tall.args, constant(ends, INT64)], (count, *tall.shape), tall.dtype, how
    )
    return node(
        "total", [views.reshape(slices, (count, *product.shape))], product.shape, product.dtype
    )
