"""Puts routines into a graph, in place of the nodes that they compute."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gemmsmith.graph import views
from gemmsmith.graph.dtypes import carried
from gemmsmith.graph.nodes import VIEWS, Node, Shape, in_order, with_args


def rearranged(x: Node, sources: Sequence[int | None], shape: Shape | None = None) -> Node:
    """`views.rearrange`, as one view however many there were."""
    if shape is None:
        shape = tuple(1 if axis is None else x.shape[axis] for axis in sources)
    while x.op == "axes":
        x, sources = x.args[0], [None if axis is None else x.detail[axis] for axis in sources]
    if shape == x.shape and all(s == i or shape[i] == 1 for i, s in enumerate(sources)):
        return x
    return views.rearrange(x, sources, shape)


def replaced(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """The roots, rebuilt on the replacements, which may themselves need replaced nodes."""
    new: dict[Node, Node] = {}
    pending = list(roots)
    while pending:
        old = pending[-1]
        needs = [replacements[old]] if old in replacements else old.args
        if missing := [x for x in needs if x not in new]:
            pending += missing
            continue
        args = [new[x] for x in needs]
        new[pending.pop()] = args[0] if old in replacements else _rebuilt(old, args)
    return [new[root] for root in roots]


def _rebuilt(old: Node, args: list[Node]) -> Node:
    """Views and casts that undo a replacement's own would keep it from its place in a result."""
    if (new := with_args(old, args)) is old:
        return old
    if new.op == "axes":
        return rearranged(args[0], new.detail, new.shape)
    if new.op == args[0].op == "cast":
        (source,) = args[0].args
        if source.dtype == new.dtype == carried(args[0].dtype):
            return source
    return new


def final_values(roots: Sequence[Node]) -> set[Node]:
    """The nodes that nothing reads but views on the way to the roots. These may be rounded."""
    order = in_order(roots)
    final = set(order)
    for x in reversed(order):
        if x not in final or x.op not in VIEWS:
            final.difference_update(x.args)
    return final
