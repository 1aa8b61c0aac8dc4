"""Narrow floats are carried in float32, but a product takes them rounded to their own dtype."""

from __future__ import annotations

from gemmsmith.graph import dtypes
from gemmsmith.graph.elementwise import astype
from gemmsmith.graph.nodes import VIEWS, Node, with_args


def is_rounded(x: Node) -> bool:
    """Whether a node's values are known to have no more bits than its dtype holds."""
    while x.op in VIEWS:
        x = x.args[0]
    return x.op in ("input", "round", "dequantize")


def rounded(x: Node) -> Node:
    """`x` rounded to its own dtype. All views of a value share one rounding."""
    if not dtypes.is_narrow(x.dtype) or is_rounded(x):
        return x
    return with_args(x, [rounded(x.args[0])]) if x.op in VIEWS else astype(x, x.dtype)
