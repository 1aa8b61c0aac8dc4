"""Pass: drops the casts that only widen a product's operand. Kernels widen as they read."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gemmsmith.graph import dtypes
from gemmsmith.graph.nodes import VIEWS, Node, node, rewritten, with_args


def drop_operand_casts(roots: Sequence[Node]) -> list[Node]:
    def change(old: Node) -> Node:
        if old.op not in ("matmul", "conv"):
            return old
        return with_args(old, [*map(_unwidened, old.args[:2]), *old.args[2:]])

    return rewritten(roots, change)


def _unwidened(x: Node) -> Node:
    """bfloat16 keeps its cast, which asks for float32 arithmetic and not the hardware's own."""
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
