"""Pass: makes products of squared distances. It follows the passes that rely on linearity."""

from __future__ import annotations

from collections.abc import Sequence

from gemmsmith.graph.nodes import Node, node, rewritten
from gemmsmith.graph.products import Product


def lower_distances(roots: Sequence[Node]) -> list[Node]:
    def change(x: Node) -> Node:
        if x.op != "distance":
            return x
        return node("matmul", x.args, x.shape, x.dtype, Product(is_distance=True))

    return rewritten(roots, change)
