"""Narrow floats are carried in float32, but a product takes them rounded to their own dtype."""

from __future__ import annotations

import numpy as np

from gemmsmith.graph import dtypes
from gemmsmith.graph.elementwise import astype
from gemmsmith.graph.nodes import VIEWS, Node, value_of, with_args


def is_rounded(x: Node) -> bool:
    """Whether a node's values are known to have no more bits than its dtype holds."""
    while x.op in VIEWS or x.op == "indexed":
        x = x.args[0]
    if x.op == "assemble":
        return all(is_rounded(piece) or _is_exact_number(piece) for piece in x.args)
    return x.op in ("input", "round", "dequantize", "routine", "scattered")


def _is_exact_number(x: Node) -> bool:
    """By itself, a constant is stored wide."""
    while x.op in VIEWS:
        x = x.args[0]
    with np.errstate(over="ignore"):
        return x.op == "constant" and not x.shape and value_of(x).astype(x.dtype) == value_of(x)


def rounded(x: Node) -> Node:
    """`x` rounded to its own dtype. All views of a value share one rounding."""
    if not dtypes.is_narrow(x.dtype) or is_rounded(x):
        return x
    is_moved = x.op in (*VIEWS, "assemble")
    return with_args(x, map(rounded, x.args)) if is_moved else astype(x, x.dtype)
