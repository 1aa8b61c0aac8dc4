"""Decides which nodes of a graph can share a kernel."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from gemmsmith.graph.dtypes import carried
from gemmsmith.graph.nodes import Node, Shape, in_order
from gemmsmith.kernel.layout import Axes

MOST_PRODUCTS = 4
"""Each product of a kernel has its own block of B in L2, so more would crowd each other out."""


@dataclass
class Cluster:
    """Nodes that one kernel computes, each laid over the kernel's domain.

    `downstream` also holds what depends on a member but must wait for a later kernel.
    """

    domain: Shape
    members: dict[Node, Axes]
    downstream: set[Node] = field(default_factory=set)


def cluster_for(
    root: Node, order: Sequence[Node], stored: Container[Node], taken: Container[Node]
) -> Cluster:
    """The next kernel on the way to `root`: its last products, and all that can follow them."""
    reachable = in_order([root], stop=lambda node: node in stored or not is_inlined(node))
    products = [node for node in reachable if node.op == "matmul" and node not in stored]
    seeds = _siblings(sorted(products, key=order.index), stored) or [root]
    shape = seeds[0].shape
    domain = (1,) * (2 - len(shape)) + shape
    axes = axes_of(shape, range(len(domain) - len(shape), len(domain)))
    cluster = Cluster(domain, dict.fromkeys(seeds, axes), set(seeds))
    for node in order:
        if node not in stored and not cluster.downstream.isdisjoint(node.args):
            cluster.downstream.add(node)
            if node not in taken and (joined := _join(node, cluster)) is not None:
                cluster.members[node] = joined
    return cluster


def is_inlined(node: Node) -> bool:
    """Whether a kernel that needs this node computes it on the spot, from its arguments."""
    return node.is_elementwise or node.op == "axes"


def axes_of(shape: Shape, along: Sequence[int | None]) -> Axes:
    return tuple(None if size == 1 else axis for size, axis in zip(shape, along, strict=True))


def argument_axes(node: Node, axes: Axes, arg: Node) -> Axes:
    """How an argument of an inlined node lies over the domain, given how the node does."""
    if node.op == "axes":
        along = dict(zip(node.detail, axes, strict=True))
        return axes_of(arg.shape, [along.get(axis) for axis in range(arg.ndim)])
    return axes_of(arg.shape, axes[node.ndim - arg.ndim :])


def _siblings(products: Sequence[Node], stored: Container[Node]) -> list[Node]:
    """The last product, with others of its shape that none of the chosen ones needs first."""
    chosen: list[Node] = []
    for product in reversed(products):
        kinds = {(node.shape, carried(node.dtype)) for node in (product, *chosen)}
        if len(kinds) == 1 and product not in in_order(chosen, stop=stored.__contains__):
            chosen.insert(0, product)
    return chosen[-MOST_PRODUCTS:]


def _join(node: Node, cluster: Cluster) -> Axes | None:
    """How `node` lies over the domain, if it has exactly one element for each of the domain's."""
    inside = [arg for arg in node.args if arg in cluster.downstream]
    if not is_inlined(node) or any(arg not in cluster.members for arg in inside):
        return None
    first = cluster.members[inside[0]]
    if node.op == "axes":
        axes = tuple(None if axis is None else first[axis] for axis in node.detail)
    else:
        axes = (None,) * (node.ndim - len(first)) + first
    covered = all(
        size == 1 or axis is not None for size, axis in zip(node.shape, axes, strict=True)
    )
    agreed = all(argument_axes(node, axes, arg) == cluster.members[arg] for arg in inside)
    return axes if covered and agreed else None
