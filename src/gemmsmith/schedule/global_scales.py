"""Pass: makes a quantised operand's global scale the scale of its blocks' scales.

Applied after the sum, it would come too late for a sum that overflows without it.
"""

from __future__ import annotations

from collections.abc import Sequence

from gemmsmith.graph import coding, views
from gemmsmith.graph.dtypes import FLOAT32, FLOAT64
from gemmsmith.graph.nodes import Node, node, rewritten, with_args


def fold_global_scales(roots: Sequence[Node]) -> list[Node]:
    def change(old: Node) -> Node:
        if (found := coding.scaled_product(old)) is None:
            return old
        product, side, scale = found
        operands = list(product.args)
        operands[side] = _in_two_levels(operands[side], scale)
        return with_args(product, operands)

    return rewritten(roots, change)


def _in_two_levels(operand: Node, scale: Node) -> Node:
    codes, scales, *zeros = operand.args
    while scale.op == "cast" and scale.args[0].dtype in (FLOAT32, FLOAT64):
        (scale,) = scale.args  # kernels convert as they read
    parts = scales, views.broadcast_to(scale, (1,) * scales.ndim)
    both = node("multiply", parts, scales.shape, scales.dtype, coding.TWO_LEVELS)
    return with_args(operand, [codes, both, *zeros])
