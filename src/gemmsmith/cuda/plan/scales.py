"""Pass: applies the scales that do not change along K to the product, and not to its operands.

Tensor cores then multiply bare 8-bit codes, and the scales join the epilogue.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gemmsmith.graph import dtypes, states, views
from gemmsmith.graph.dtypes import FLOAT32, INT32, INT64
from gemmsmith.graph.elementwise import combine, convert
from gemmsmith.graph.nodes import Node, node, rewritten
from gemmsmith.graph.traced import Traced


def scale_results(roots: Sequence[Node]) -> list[Node]:
    def change(x: Node) -> Node:
        is_candidate = x.op == "matmul" and x.detail.cut != "depth"
        return _with_scales_last(x) if is_candidate and dtypes.carried(x.dtype) == FLOAT32 else x

    return rewritten(roots, change)


def _with_scales_last(product: Node) -> Node:
    left, right, *ends = product.args
    (a, down), (b, across) = _separated(left, -1), _separated(right, -2)
    if down is None and across is None:
        return product
    is_integer = all(x.dtype.kind in "iu" for x in (a, b))
    if is_integer and dtypes.of_product(a.dtype, b.dtype, a.shape[-1]) != INT32:
        return product
    if ends and across is not None:
        across = _for_each_row(across, ends[0], product.shape[0])
    dtype = INT32 if is_integer else FLOAT32
    result = convert(node("matmul", [a, b, *ends], product.shape, dtype, product.detail), FLOAT32)
    for scales in filter(None, (down, across)):
        result = combine("multiply", [result, convert(scales, FLOAT32)], FLOAT32)
    return convert(_zero_past(ends[0], result) if ends else result, product.dtype)


def _zero_past(ends: Node, result: Node) -> Node:
    """Rows past the last end are zeros, even if their scales are not finite."""
    row = node("position", [], (result.shape[0], 1), INT64, 0)
    last = convert(views.index(ends, (-1,)), INT64)
    kept: Any = np.where(Traced(row) < Traced(last), Traced(result), np.float32(0))
    return kept.node  # type: ignore[no-any-return]


def _separated(x: Node, k: int) -> tuple[Node, Node | None]:
    """An operand's codes and its one scale for each line, if it is so. `k` is K's axis."""
    if x.op != "dequantize" or len(x.args) != 2 or x.detail.format or x.detail.scale_format:
        return x, None
    (codes, scales), line = x.args, x.ndim - 3 - k
    if scales.shape[k] != 1:
        return x, None
    return codes, states.spread(scales, line, x.detail.block[line - x.ndim], x.shape[line])


def _for_each_row(scales: Node, ends: Node, rows: int) -> Node:
    """From scales of shape (groups, 1, columns), either of which may be 1."""
    groups, _, columns = scales.shape
    values = views.reshape(scales, (groups, columns))
    return (
        node("repeat", [values, ends], (rows, columns), scales.dtype, 0) if groups > 1 else values
    )
