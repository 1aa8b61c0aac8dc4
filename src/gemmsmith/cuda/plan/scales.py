"""Pass: applies the scales that do not change along K to the product, and not to its operands.

Tensor cores then multiply bare codes, and the scales join the epilogue. That is only for operands
whose sums cannot overflow. Otherwise the kernel needs the scales, to redo those that do.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gemmsmith.graph import coding, dtypes, states, views
from gemmsmith.graph.dtypes import FLOAT32, INT32, INT64
from gemmsmith.graph.elementwise import apply, clip, convert
from gemmsmith.graph.nodes import Node, node, rewritten, with_args
from gemmsmith.graph.traced import Traced
from gemmsmith.schedule.global_scales import fold_global_scales


def scale_results(roots: Sequence[Node]) -> list[Node]:
    def change(x: Node) -> Node:
        is_candidate = x.op == "matmul" and dtypes.carried(x.dtype) == FLOAT32
        return _with_scales_last(x) if is_candidate else x

    return rewritten(fold_global_scales(roots), change)


def levels_of(x: Node) -> tuple[Node, Node | None]:
    """A "dequantize" node without the global scale that was folded into it, and that scale."""
    if len(x.args) < 2 or x.args[1].detail is not coding.TWO_LEVELS:
        return x, None
    codes, both, *zeros = x.args
    return with_args(x, [codes, both.args[0], *zeros]), both.args[1]


def _with_scales_last(product: Node) -> Node:
    (left, right, *ends), cut = product.args, product.detail.cut
    (a, down), (b, across) = _separated(left, -1, cut), _separated(right, -2, cut)
    if (down is None and across is None) or not (_is_bounded(a) and _is_bounded(b)):
        return product
    is_integer = all(x.dtype.kind in "iu" for x in (a, b))
    if is_integer and dtypes.of_product(a.dtype, b.dtype, a.shape[-1]) != INT32:
        return product
    if cut == "rows" and across is not None:
        across = _for_each_row(across, ends[0], product.shape[0])
    dtype = INT32 if is_integer else FLOAT32
    result = convert(node("matmul", [a, b, *ends], product.shape, dtype, product.detail), FLOAT32)
    for scales in _factors(down, across):
        result = apply(np.multiply, result, scales)
    return convert(_zero_past(ends[0], result) if cut == "rows" else result, product.dtype)


def _factors(down: Node | None, across: Node | None) -> list[Node]:
    """In an order that overflows only if the result does: a large `down` comes last."""
    if down is None or across is None:
        return [x for x in (down, across) if x is not None]
    return [clip(down, -1, 1), across, clip(apply(np.absolute, down), 1, None)]


def _is_bounded(x: Node) -> bool:
    """Whether its format keeps it so far below float32's limit that no sum of products can pass."""
    if coding.is_quantized(x):
        return not x.detail.scale_format and _is_bounded(x.args[1])
    return not dtypes.is_float(x.dtype) or x.dtype.itemsize == 1 or x.dtype == np.float16


def _zero_past(ends: Node, result: Node) -> Node:
    """Rows past the last end are zeros, even if their scales are not finite."""
    row = node("position", [], (result.shape[0], 1), INT64, 0)
    last = convert(views.index(ends, (-1,)), INT64)
    kept: Any = np.where(Traced(row) < Traced(last), Traced(result), np.float32(0))
    return kept.node  # type: ignore[no-any-return]


def _separated(x: Node, k: int, cut: str | None) -> tuple[Node, Node | None]:
    """An operand without the scale that each whole line has, and that. `k` is K's axis."""
    if not coding.is_quantized(x):
        return x, None
    x, overall = levels_of(x)
    overall = overall and convert(overall, FLOAT32)
    (codes, scales, *zeros), line = x.args, x.ndim - 3 - k
    if zeros or x.detail.format or x.detail.scale_format or scales.shape[k] != 1 or cut == "depth":
        return x, overall
    spread = states.spread(scales, line, x.detail.block[line - x.ndim], x.shape[line])
    spread = convert(spread, FLOAT32)
    return codes, apply(np.multiply, spread, overall) if overall else spread


def _for_each_row(scales: Node, ends: Node, rows: int) -> Node:
    """From scales of shape (groups, 1, columns), either of which may be 1."""
    groups, _, columns = scales.shape
    values = views.reshape(scales, (groups, columns))
    return (
        node("repeat", [values, ends], (rows, columns), scales.dtype, 0) if groups > 1 else values
    )
