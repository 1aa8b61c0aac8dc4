"""Views of quantised arrays and of block scales, which a kernel decodes as it loads them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from gemmsmith.graph import coding
from gemmsmith.graph.nodes import Node
from gemmsmith.kernel.layout import Axes
from gemmsmith.kernel.views import View
from gemmsmith.schedule.fusion.group import axes_of

OPS = ("dequantize", "spread")
"""The nodes that such a view can stand for, so that they need no memory."""

Locate = Callable[[Node, Axes], View]


def sources(node: Node) -> tuple[Node, ...]:
    """The arrays that the node's view reads."""
    if node.op != "dequantize":
        return (_spreads(node)[0],)
    return tuple(x for array in node.args for x in _levels(array))


def can_view(axes: Axes, ndim: int) -> bool:
    """Whether the blocks lie along the rows and columns of a domain of this rank."""
    return all(axis is None or axis >= ndim - 2 for axis in axes[-2:])


def view_of(node: Node, axes: Axes, locate: Locate) -> View:
    """`locate` gives the plain view of an array that lies along some axes of the domain."""

    def in_blocks(array: Node, along: Axes, block: tuple[int, int]) -> View:
        own, *overall = (locate(x, along) for x in _levels(array))
        view = replace(own, scales=overall[0]) if overall else own
        sizes, last = dict(zip(along[-2:], block, strict=True)), len(view.strides) - 1
        return replace(view, block=(sizes.get(last - 1, 1), sizes.get(last, 1)))

    if node.op == "spread":
        source, block = _spreads(node)
        return in_blocks(source, axes_of(source.shape, axes), block)

    (format, block, paired, scale_format), (codes, *others) = node.detail, node.args
    view = in_blocks(codes, axes, (1 + (paired == -2), 1 + (paired == -1)))
    if view.block != (1, 1) and codes.shape[paired] == 1:  # then its stride may be anything
        strides = zip(view.strides[-2:], view.block, strict=True)
        view = replace(
            view, strides=(*view.strides[:-2], *(s if n == 1 else 1 for s, n in strides))
        )
    parts = [in_blocks(array, axes_of(array.shape, axes), block) for array in others]
    scales = replace(parts[0], format=scale_format or parts[0].format) if parts else None
    zeros = parts[1] if len(parts) == 2 else None
    return replace(view, format=format or view.format, scales=scales, zeros=zeros)


def _levels(array: Node) -> tuple[Node, ...]:
    """The array, or else the two levels of scales that it is made of."""
    return array.args if array.detail is coding.TWO_LEVELS else (array,)


def _spreads(node: Node) -> tuple[Node, tuple[int, int]]:
    """What is spread along one or both of the last two axes, and over how large a block."""
    block = [1, 1]
    while node.op == "spread":
        block[node.detail.axis - node.ndim] *= node.detail.block
        (node,) = node.args
    return node, (block[0], block[1])
