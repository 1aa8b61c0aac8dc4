"""Infers each array's order in memory, so that channels-last images stay channels-last."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gemmsmith.graph.nodes import VIEWS, Node, in_order
from gemmsmith.graph.trace import Graph
from gemmsmith.kernel.layout import Layout


def new_results(graph: Graph, inputs: Sequence[Layout]) -> list[Layout]:
    """Layouts for results that the caller allocates: C order, or that of a convolution's image."""
    nodes, results = in_order(graph.results), enumerate(graph.results, len(inputs))
    if all(node.op != "conv" for node in nodes):
        return [Layout.contiguous(buffer, node.dtype, node.shape) for buffer, node in results]
    orders = Orders(nodes, dict(zip(graph.inputs, inputs, strict=True)))
    return [
        Layout.in_order(i, node.dtype, node.shape, orders.of_result(node)) for i, node in results
    ]


class Orders:
    """The memory order of each node. Only the relative sizes of the strides here mean anything."""

    def __init__(self, nodes: Sequence[Node], inputs: Mapping[Node, Layout]) -> None:
        self.packed = {node for node, layout in inputs.items() if layout.panel_width}
        self._layouts = {node: laid for node, laid in inputs.items() if node not in self.packed}
        self._convolved: set[Node] = set()
        for node in nodes:
            if node not in self._layouts:
                self._layouts[node] = self._derived(node) or self._dense(node, range(node.ndim))

    def is_channels_last(self, image: Node) -> bool:
        """With one pixel both orders are the same, and this is the faster to multiply."""
        _, channel_step, *steps = self._layouts[image].strides
        moving = [abs(step) for step, size in zip(steps, image.shape[2:], strict=True) if size > 1]
        return not moving or 0 < abs(channel_step) <= min(moving)

    def of_result(self, node: Node) -> list[int]:
        """Its axes from the outermost in. Only a convolution makes that other than C order."""
        return self._order(node) if node in self._convolved else list(range(node.ndim))

    def _derived(self, node: Node) -> Layout | None:
        whole = [arg for arg in node.args if arg.size == node.size]
        if node.op == "conv":
            self._convolved.add(node)
            is_last = self.is_channels_last(node.args[0])
            return self._dense(node, (0, *range(2, node.ndim), 1)) if is_last else None
        if (node.is_elementwise or node.op == "axes") and self._convolved.intersection(whole):
            self._convolved.add(node)
            whole = [arg for arg in whole if arg in self._convolved]
        if node.op in VIEWS:
            return self._layouts[node.args[0]].viewed(node)
        like = [arg for arg in whole if arg.shape == node.shape]
        return self._dense(node, self._order(like[0])) if node.is_elementwise and like else None

    def _order(self, node: Node) -> list[int]:
        """An axis of length 1 goes inside the one whose stride it shares."""
        strides = self._layouts[node].strides
        return sorted(
            range(node.ndim), key=lambda axis: (-abs(strides[axis]), node.shape[axis] == 1)
        )

    def _dense(self, node: Node, order: Sequence[int]) -> Layout:
        return Layout.in_order(0, node.dtype, node.shape, order)
