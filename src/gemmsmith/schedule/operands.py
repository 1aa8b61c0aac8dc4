"""Rewrites the operands of products as what kernels read best: narrow values, or pieces."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from gemmsmith.graph import dtypes
from gemmsmith.graph.coding import Coding
from gemmsmith.graph.dtypes import FLOAT32
from gemmsmith.graph.elementwise import apply, convert, where
from gemmsmith.graph.nodes import VIEWS, Node, node, rewritten, with_args
from gemmsmith.kernel.formats import BFLOAT16_PIECES, TF32_PIECES, Format, format_of

_PIECES: dict[str, list[tuple[int, int]]] = {
    "tf32": [],
    "tf32x3": [(1, 0), (0, 1)],
    "bf16x3": [(1, 0), (0, 1)],
    "bf16x9": [(2, 2), (2, 1), (1, 2), (2, 0), (0, 2), (1, 1), (1, 0), (0, 1)],
}
"""Which pieces of A and B multiply, besides the leading two. The smallest products come first."""


def with_best_operands(roots: Sequence[Node]) -> list[Node]:
    def change(old: Node) -> Node:
        if old.op not in ("matmul", "conv"):
            return old
        product = with_args(old, [*map(_unwidened, old.args[:2]), *old.args[2:]])
        return _in_pieces(product) if product.detail.algorithm in _PIECES else product

    return rewritten(roots, change)


def _unwidened(x: Node) -> Node:
    """A kernel widens as it packs, so an input that was cast for a product needs no copy.

    bfloat16 keeps its cast, which asks for float32 arithmetic and not the hardware's own.
    """
    cast, seen_through = _beneath_views(x)
    if cast.op != "cast":
        return x
    (source,) = cast.args
    is_exact = np.can_cast(source.dtype, x.dtype) and source.dtype.itemsize < x.dtype.itemsize
    is_stored = _beneath_views(source)[0].op in ("input", "round", "dequantize")
    is_held = is_stored or not dtypes.is_float(source.dtype)
    if not is_exact or not is_held or source.dtype.name == "bfloat16":
        return x
    for view in reversed(seen_through):
        source = node(view.op, [source], view.shape, source.dtype, view.detail)
    return source


def _beneath_views(x: Node) -> tuple[Node, list[Node]]:
    """What a node is a view of, and the views on the way there."""
    views = []
    while x.op in VIEWS:
        views.append(x)
        (x,) = x.args
    return x, views


def _in_pieces(product: Node) -> Node:
    formats = TF32_PIECES if "tf32" in product.detail.algorithm else BFLOAT16_PIECES
    (a, b), ends = (_pieces(x, formats) for x in product.args[:2]), product.args[2:]
    how = product.detail._replace(algorithm=None)

    def times(i: int, j: int) -> Node:
        return node(product.op, [a[i], b[j], *ends], product.shape, FLOAT32, how)

    leading, pairs = times(0, 0), _PIECES[product.detail.algorithm]
    rest = [times(i, j) for i, j in pairs if i < len(a) and j < len(b)]
    if not rest:
        return leading
    # Beside an infinity, the lesser pieces are zeros or NaN, and have no say.
    return where(
        apply(np.isfinite, leading), reduce(partial(apply, np.add), [*rest, leading]), leading
    )


def _pieces(x: Node, formats: Sequence[Format]) -> list[Node]:
    if x.op in ("input", *VIEWS) and format_of(x.dtype).fits_bfloat16:
        return [x]
    whole = convert(x, FLOAT32)
    return [node("dequantize", [whole], x.shape, FLOAT32, Coding(p)) for p in formats]
