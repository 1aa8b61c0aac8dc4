"""Pass: computes a float32 product as a sum of narrower ones, where `algorithm=` asks for it.

Each operand is the sum of a few TF32 or bfloat16 pieces, from the most significant down.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from gemmsmith.graph.coding import Coding
from gemmsmith.graph.dtypes import FLOAT32
from gemmsmith.graph.elementwise import apply, convert, where
from gemmsmith.graph.nodes import VIEWS, Node, node, rewritten
from gemmsmith.kernel.formats import BFLOAT16_PIECES, TF32_PIECES, Format, format_of

_CORRECTIONS: dict[str, list[tuple[int, int]]] = {
    "tf32": [],
    "tf32x3": [(1, 0), (0, 1)],
    "bf16x3": [(1, 0), (0, 1)],
    "bf16x9": [(2, 2), (2, 1), (1, 2), (2, 0), (0, 2), (1, 1), (1, 0), (0, 1)],
}
"""Which pieces of A and B multiply, besides the leading two. The smallest products come first."""


def split_precision(roots: Sequence[Node]) -> list[Node]:
    def change(old: Node) -> Node:
        is_asked = old.op in ("matmul", "conv") and old.detail.algorithm in _CORRECTIONS
        return _in_pieces(old) if is_asked else old

    return rewritten(roots, change)


def _in_pieces(product: Node) -> Node:
    formats = TF32_PIECES if "tf32" in product.detail.algorithm else BFLOAT16_PIECES
    (a, b), ends = (_pieces(x, formats) for x in product.args[:2]), product.args[2:]
    pairs = _CORRECTIONS[product.detail.algorithm]
    # A product with no corrections keeps its name, since a back end may round its operands itself.
    how = product.detail._replace(algorithm=None) if pairs else product.detail

    def times(i: int, j: int) -> Node:
        return node(product.op, [a[i], b[j], *ends], product.shape, FLOAT32, how)

    leading = times(0, 0)
    rest = [times(i, j) for i, j in pairs if i < len(a) and j < len(b)]
    if not rest:
        return leading
    # The lesser pieces of an infinity are zeros or NaN, so only the leading product counts there.
    return where(
        apply(np.isfinite, leading), reduce(partial(apply, np.add), [*rest, leading]), leading
    )


def _pieces(x: Node, formats: Sequence[Format]) -> list[Node]:
    if x.op in ("input", *VIEWS) and format_of(x.dtype).fits_bfloat16:
        return [x]
    whole = convert(x, FLOAT32)
    return [node("dequantize", [whole], x.shape, FLOAT32, Coding(p)) for p in formats]
