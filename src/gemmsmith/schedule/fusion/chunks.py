"""Cuts a large graph into chunks, which are scheduled one after another.

Scheduling recurses along a chain of kernels, and choosing or compiling a kernel takes more than
linear time. Chunks bound all three, so that the total time is linear in the graph's size.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from gemmsmith.graph.nodes import VIEWS, Node, in_order

_MAX_NODES = 1024
_MAX_DEPTH = 48

_READ_IN_PLACE = ("input", "constant", "dequantize", "patches", "spread", "repeat", "indexed")
"""These need no memory of their own, so their arguments are what a chunk must leave behind."""


def chunk_outputs(goals: Iterable[Node]) -> Iterator[list[Node]]:
    """For each chunk but the last, what it must store: its goals, and what later chunks read.

    A chunk ends where the fewest values are live, so that little more is stored.
    """
    goals = dict.fromkeys(goals)
    order = in_order(goals)
    last_reads = _last_reads(order)
    changes = [0] * len(order)
    for position, node in enumerate(order):
        if node in last_reads:
            changes[position] += node.size
            changes[last_reads[node]] -= node.size
    live, start = list(accumulate(changes)), 0
    while (stop := _furthest_stop(order, start)) < len(order):
        last = min(range(stop - 1, (start + stop) // 2 - 1, -1), key=live.__getitem__)
        chunk, start = order[start : last + 1], last + 1
        yield [node for node in chunk if node in goals or last_reads.get(node, 0) > last]


def _last_reads(order: Sequence[Node]) -> dict[Node, int]:
    """For each node that could be stored, the last position at which it is read."""
    last: dict[Node, int] = {}
    for position, node in reversed(list(enumerate(order))):
        read_at = last.pop(node, position) if node.op in _READ_IN_PLACE else position
        for arg in node.args:
            last[arg] = max(last.get(arg, 0), read_at)
    return last


def _furthest_stop(order: Sequence[Node], start: int) -> int:
    """Where a chunk must end at the latest. Its depth counts the nodes that may need a kernel."""
    depths: dict[Node, int] = {}
    for node in order[start : start + _MAX_NODES]:
        is_step = node.args[0].op in VIEWS if node.op == "axes" else not node.is_elementwise
        depth = max((depths.get(arg, 0) for arg in node.args), default=0) + is_step
        if depth > _MAX_DEPTH:
            break
        depths[node] = depth
    return start + len(depths)
