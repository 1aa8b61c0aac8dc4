"""Refuses a graph that is too large to schedule in reasonable time."""

from __future__ import annotations

from collections.abc import Iterable

from gemmsmith.graph.errors import refusal
from gemmsmith.graph.nodes import Node, in_order

MAX_CHAIN = 4096
"""The longest chain of products, convolutions, reductions and scans that a function may have."""


def check_chain_length(roots: Iterable[Node]) -> None:
    lengths: dict[Node, int] = {}
    for node in in_order(roots):
        before = max((lengths[arg] for arg in node.args), default=0)
        lengths[node] = before + (node.op in ("matmul", "conv", "reduce", "scan"))
        if lengths[node] > MAX_CHAIN:
            raise refusal(
                f"a chain of more than {MAX_CHAIN:,} products, convolutions, reductions and scans",
                "A Python loop is unrolled. Fuse its body, and call that in the loop.",
            )
