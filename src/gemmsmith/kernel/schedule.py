"""Splits a graph into kernels, and gives every array that they exchange a place in memory."""

from __future__ import annotations

from collections.abc import Sequence

from gemmsmith.graph.dtypes import carried
from gemmsmith.graph.nodes import VIEWS, Node, in_order
from gemmsmith.graph.trace import Graph
from gemmsmith.kernel.fusion import Cluster, cluster_for
from gemmsmith.kernel.layout import Layout
from gemmsmith.kernel.lowering import Lowering
from gemmsmith.kernel.problem import Problem
from gemmsmith.kernel.steps import Schedule, Temporary


def schedule(graph: Graph, inputs: Sequence[Layout], results: Sequence[Layout]) -> Schedule:
    scheduler = _Scheduler(graph, inputs, results)
    for node in scheduler.targets:
        scheduler.place(node)
    return Schedule.of(scheduler.problems, scheduler.temporaries, len(inputs) + len(results))


def multiplied_only(graph: Graph) -> set[Node]:
    """The inputs that serve only as right operands, which can be read from their packed form."""
    others = set(graph.results)
    for node in in_order(graph.results):
        others.update(node.args[:1] if node.op == "matmul" else node.args)
    return set(graph.inputs) - others


class _Scheduler:
    def __init__(self, graph: Graph, inputs: Sequence[Layout], results: Sequence[Layout]) -> None:
        self.problems: list[Problem] = []
        self.temporaries: list[Temporary] = []
        self.targets: dict[Node, Layout] = {}
        self._first_temporary = len(inputs) + len(results)
        self._stored = dict(zip(graph.inputs, inputs, strict=True))
        self._taken: set[Node] = set()  # waiting for a kernel that is still being put together
        for node, layout in zip(graph.results, results, strict=True):
            if node.size:
                self._aim(node, layout)
        self._order = in_order(self.targets)

    def _aim(self, node: Node, target: Layout) -> None:
        """Arrange for a result to be written. A reshaped one is written by its source."""
        while node.op == "reshape" and (source := target.reshaped(node.args[0].shape)):
            node, target = node.args[0], source
        self.targets[_copy_of(node)] = target

    def place(self, node: Node) -> Layout:
        while node not in self._stored:
            if node.op == "constant":
                self._stored[node] = self._allocate(node, node.detail)
            elif node.op in VIEWS:
                self._stored[node] = self._view(node)
            else:
                self._launch(node)
        return self._stored[node]

    def _view(self, node: Node) -> Layout:
        viewed = self.place(node.args[0]).viewed(node)
        if viewed is None:
            copy = _copy_of(node.args[0])
            self._order.append(copy)
            viewed = self.place(copy).viewed(node)
        assert viewed is not None
        return viewed

    def _launch(self, root: Node) -> None:
        """Add the next kernel on the way to `root`."""
        cluster = cluster_for(root, self._order, self._stored, self._taken)
        outputs = [
            (node, self.targets.get(node) or self._allocate(node))
            for node in self._outputs(cluster, root)
        ]
        taken, self._taken = self._taken, self._taken | cluster.downstream
        problem = Lowering(cluster, self._stored, self.place).problem(outputs)
        self._taken = taken
        self._stored.update(outputs)
        if all(problem.shape):
            self.problems.append(problem.simplified())

    def _outputs(self, cluster: Cluster, root: Node) -> list[Node]:
        """The members that are results, or that some node outside the cluster needs."""
        wanted = {root, *self.targets}
        for node in cluster.downstream - cluster.members.keys():
            wanted.update(node.args)
        for node in reversed(cluster.members):
            if node.op == "axes" and node in wanted:  # a view of its source will do
                wanted ^= {node}
                wanted.update(node.args)
        return [node for node in cluster.members if node in wanted]

    def _allocate(self, node: Node, contents: bytes | None = None) -> Layout:
        dtype = carried(node.dtype)
        self.temporaries.append(Temporary(node.shape, dtype, contents))
        buffer = self._first_temporary + len(self.temporaries) - 1
        return Layout.contiguous(buffer, dtype, node.shape)


def _copy_of(node: Node) -> Node:
    """A node of its own for the same values, so that they can have a second place in memory."""
    return Node("cast", (node,), node.shape, node.dtype)
