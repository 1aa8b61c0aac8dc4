"""Views of `x[index]`, which a kernel gathers as it loads."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import replace

from gemmsmith.graph.nodes import VIEWS, Node
from gemmsmith.kernel.layout import Layout
from gemmsmith.kernel.lookups import Lookup
from gemmsmith.kernel.views import View
from gemmsmith.schedule.packed_inputs import require_plain

Place = Callable[[Node], Layout]

_MOST_VIEWS = 8


def source_of(node: Node, stored: Container[Node]) -> Node | None:
    """The "indexed" node that this is, or is a view of, unless one of them is in memory."""
    for _ in range(_MOST_VIEWS):
        node = node.args[0] if node.op in VIEWS and node not in stored else node
    return node if node.op == "indexed" and node not in stored else None


def view_of(node: Node, place: Place, over_domain: Callable[[Layout], View]) -> View | None:
    """For a node with a `source_of`. None if only a copy can have its shape."""
    if (found := _layouts(node, place)) is None:
        return None
    values, indices, lookup = found
    strides = (step * (size > 1) for step, size in zip(indices.strides, node.shape, strict=True))
    indices = replace(indices, strides=tuple(strides))
    return replace(over_domain(values), indices=over_domain(indices), lookup=lookup)


def suits_product(view: View, k: int) -> bool:
    """Whether an operand is read fast in place: in whole matrices, or in lines along axis `k`."""
    assert view.indices is not None
    is_along_k = view.strides[k] == view.itemsize and not view.indices.strides[k]
    return is_along_k or not any(view.indices.strides[-2:])


def _layouts(node: Node, place: Place) -> tuple[Layout, Layout, Lookup] | None:
    """Of the values that index 0 would give, and of the indices. Both have the node's shape."""
    if node.op != "indexed":
        if (found := _layouts(node.args[0], place)) is None:
            return None
        viewed, their_indices = (layout.viewed(node) for layout in found[:2])
        return (viewed, their_indices, found[2]) if viewed and their_indices else None
    (x, index), axis = (require_plain(place(arg)) for arg in node.args), node.detail
    before, after = x.strides[:axis], x.strides[axis + 1 :]
    values = replace(x, shape=node.shape, strides=(*before, *[0] * len(index.shape), *after))
    strides = (*[0] * len(before), *index.strides, *[0] * len(after))
    reaches = [(size - 1) * step for size, step in zip(index.shape, index.strides, strict=True)]
    first, last = (index.offset + sum(pick(x, 0) for x in reaches) for pick in (min, max))
    lookup = Lookup(x.strides[axis], x.shape[axis], first, last)
    return values, replace(index, shape=node.shape, strides=strides), lookup
