"""Which inputs are packed, and which uses of them need the plain values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gemmsmith.graph.nodes import Node, in_order
from gemmsmith.kernel.formats import format_of
from gemmsmith.kernel.layout import Layout
from gemmsmith.kernel.problem import Problem


class NeedsUnpacking(Exception):
    """The packed input in this buffer is wanted as something other than a kernel's B.

    `schedule` catches this, and starts again.
    """

    def __init__(self, buffer: int) -> None:
        self.buffer = buffer


class PackedInputs:
    """The packed inputs, and the nodes that dequantise them."""

    def __init__(self, stored: Mapping[Node, Layout]) -> None:
        self._layouts = {node: layout for node, layout in stored.items() if layout.panel_width}

    def layout(self, node: Node) -> Layout | None:
        return self._layouts.get(node.args[0] if node.op == "dequantize" else node)

    def __contains__(self, node: object) -> bool:
        return isinstance(node, Node) and self.layout(node) is not None

    def check_uses(self, products: Sequence[Node], problem: Problem) -> None:
        """Raise `NeedsUnpacking` unless this kernel reads packed inputs only as its B."""
        for product in products:
            if a := self.layout(product.args[0]):  # a transposed kernel would take it for a B
                raise NeedsUnpacking(a.buffer)
        left = [term.a for term in problem.terms]
        scales_and_zeros = [part for term in problem.terms for part in term.b.parts[1:]]
        for whole in (*problem.epilogue_views, *left, *scales_and_zeros):
            for view in whole.parts:
                if view.panel_width:
                    raise NeedsUnpacking(view.buffer)


def check_groups_along_k(roots: Sequence[Node], packed: PackedInputs) -> None:
    """A ragged group may start anywhere along K, but a packed word must be read from its start."""
    for node in in_order(roots):
        layout = node.op == "matmul" and node.detail.cut == "depth" and packed.layout(node.args[1])
        if layout and format_of(layout.dtype).fold > 1:
            raise NeedsUnpacking(layout.buffer)


def require_plain(layout: Layout) -> Layout:
    if layout.panel_width:
        raise NeedsUnpacking(layout.buffer)
    return layout
