"""Writes a cluster of nodes out as a kernel's problem."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Sequence

from gemmsmith.graph.dtypes import FLOAT32, DType, carried
from gemmsmith.graph.nodes import Node, in_order
from gemmsmith.kernel.fusion import Cluster, argument_axes, axes_of, is_inlined
from gemmsmith.kernel.layout import Axes, Layout
from gemmsmith.kernel.parameters import Runtime
from gemmsmith.kernel.problem import Instruction, Problem, Term
from gemmsmith.kernel.views import View


class Lowering:
    """Collects the terms, views and instructions of one kernel.

    `place(node)` gives the layout of a node in memory, and schedules whatever must compute it.
    """

    def __init__(
        self, cluster: Cluster, stored: Container[Node], place: Callable[[Node], Layout]
    ) -> None:
        self._cluster = cluster
        self._stored = stored
        self._place = place
        self._terms: list[Term] = []
        self._views: list[View] = []
        self._epilogue: list[Instruction] = []
        self._positions: dict[tuple[Node, Axes], int] = {}

    def problem(self, outputs: Sequence[tuple[Node, Layout]]) -> Problem:
        members = self._cluster.members
        products = [node for node in members if node.op == "matmul"]
        for node in in_order([node for node, _ in outputs], stop=self._is_leaf):
            if node in products:
                self._add_product(node)
        for node, axes in self._needed([node for node, _ in outputs]):
            self._positions[node, axes] = self._compute(node, axes)
        for node, layout in outputs:  # last, so that a result may overwrite an argument
            value = self._position(node, members[node])
            self._emit("store", layout.dtype, value, detail=self._view(layout, members[node]))
        dtype = carried(products[0].dtype) if products else FLOAT32
        parts = (tuple(self._terms), tuple(self._views), tuple(self._epilogue))
        return Problem(self._cluster.domain, dtype, *parts)

    def _is_leaf(self, node: Node) -> bool:
        return node in self._stored or not is_inlined(node)

    def _needed(self, roots: list[Node]) -> list[tuple[Node, Axes]]:
        """Each node that the roots need, once for each way that it lies over the domain."""
        for node in in_order(roots, stop=self._is_leaf):
            if self._is_leaf(node) and node not in self._cluster.members and not _is_number(node):
                self._place(node)  # its kernel may store more of what is needed here
        order = in_order(roots, stop=self._is_leaf)
        uses: dict[Node, dict[Axes, None]] = defaultdict(dict)
        for root in roots:
            uses[root][self._cluster.members[root]] = None
        for node in reversed(order):
            for arg in () if self._is_leaf(node) else node.args:
                uses[arg] |= dict.fromkeys(argument_axes(node, axes, arg) for axes in uses[node])
        return [
            (node, axes)
            for node in order
            for axes in uses[node]
            if not _is_number(node) and (node, axes) not in self._positions
        ]

    def _compute(self, node: Node, axes: Axes) -> int:
        if self._is_leaf(node):
            return self._emit("load", node.dtype, detail=self._view(self._place(node), axes))
        inputs = [self._position(arg, argument_axes(node, axes, arg)) for arg in node.args]
        if node.op == "axes" or (node.op == "cast" and node.dtype == node.args[0].dtype):
            return inputs[0]
        return self._emit(node.op, node.dtype, *inputs)

    def _position(self, node: Node, axes: Axes) -> int:
        """Each use of a number is its own parameter: two that are equal now may differ later."""
        if _is_number(node):
            bits = int.from_bytes(node.detail, "little", signed=True)
            return self._emit("constant", node.dtype, detail=Runtime(bits))
        return self._positions[node, axes]

    def _emit(self, op: str, dtype: DType, *inputs: int, detail: int = 0) -> int:
        self._epilogue.append(Instruction(op, dtype, inputs, detail))
        return len(self._epilogue) - 1

    def _view(self, layout: Layout, axes: Axes) -> int:
        self._views.append(self._over_domain(layout, axes))
        return len(self._views) - 1

    def _add_product(self, product: Node) -> None:
        a, b = map(self._operand, product.args)
        plane = len(self._terms)
        self._terms.append(Term(a, b, product.args[0].shape[-1], plane))
        position = self._emit("sum", product.dtype, detail=plane)
        self._positions[product, self._cluster.members[product]] = position

    def _operand(self, node: Node) -> View:
        ndim = len(self._cluster.domain)
        axes = axes_of(node.shape, range(ndim - node.ndim, ndim))
        layout = self._place(node)
        return self._over_domain(layout, (*axes[:-2], ndim - 2, ndim - 1))

    def _over_domain(self, layout: Layout, axes: Axes) -> View:
        strides = layout.strides_over(axes, len(self._cluster.domain))
        panels = (layout.panel_width, layout.panel_stride)
        return View(layout.buffer, layout.dtype, strides, layout.offset, *panels)


def _is_number(node: Node) -> bool:
    return node.op == "constant" and not node.shape
