"""Splits a graph into kernels, and gives every array that they exchange a place in memory."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gemmsmith.graph import states
from gemmsmith.graph.dtypes import DType, carried
from gemmsmith.graph.nodes import VIEWS, Node, Shape, constant, in_order, substituted
from gemmsmith.graph.rounding import is_rounded
from gemmsmith.graph.views import broadcast_to
from gemmsmith.kernel.layout import Axes, Layout
from gemmsmith.kernel.problem import Problem, ReductionSplits
from gemmsmith.kernel.scans import ScanProblem
from gemmsmith.schedule.fusion.choice import next_group, reach
from gemmsmith.schedule.fusion.chunks import outputs_of_parts
from gemmsmith.schedule.fusion.group import FusionGroup, is_inlined
from gemmsmith.schedule.fusion.lowering import Lowering, Partial
from gemmsmith.schedule.packed_inputs import PackedInputs, unpacked
from gemmsmith.schedule.policy import FusionPolicy
from gemmsmith.schedule.steps import IndexCheck, Temporary, Work


def fuse_into_kernels(
    roots: Sequence[Node],
    inputs: Mapping[Node, Layout],
    targets: Sequence[Layout],
    first_temporary: int,
    policy: FusionPolicy,
) -> tuple[list[Work], list[Temporary]]:
    """The kernels that write each root to its target, in order, and the arrays between them."""
    results = list(zip(roots, targets, strict=True))
    scheduler = _Scheduler(dict(inputs), results, first_temporary, policy)
    scheduler.run()
    return scheduler.work, scheduler.temporaries


class _Scheduler:
    def __init__(
        self,
        stored: dict[Node, Layout],
        results: Sequence[tuple[Node, Layout]],
        buffers: int,
        policy: FusionPolicy,
    ) -> None:
        self.work: list[Work] = []
        self.temporaries: list[Temporary] = []
        self._stored = stored
        self._policy = policy
        self._packed = PackedInputs(stored)
        self._first_temporary = buffers
        self._largest_result = max(node.size for node, _ in results)
        self._taken: set[Node] = set()  # waiting for a kernel that is still being put together
        self._due: list[Node] = []  # in place of the targets, during an earlier part of the graph
        self._wanted: list[Node] = []  # on top of the targets
        self._products: dict[int, list[Node]] = {}  # by their kernel's position in `work`
        self._targets: dict[Node, Layout] = {}
        for node, target in results:
            if node.size:
                self._aim(node, target)

    def _aim(self, node: Node, target: Layout) -> list[Node]:
        """Make it a goal to have these values there, written straight into their final shape."""
        source, place = node, target
        while source.op in VIEWS and (earlier := place.before(source)):
            is_barrier, source, place = source.op == "reshape", source.args[0], earlier
            if is_barrier or source.op == "assemble":
                node, target = source, place
        if node.op == "assemble":
            if sum(x.size for x in node.args) < node.size:  # now, before any kernel writes a part
                (zeros,) = self._aim(broadcast_to(constant(0, node.dtype), node.shape), target)
                self._place(zeros)
            parts = zip(node.args, node.detail, strict=True)
            slices = [(x, Node("slice", (node,), x.shape, x.dtype, steps)) for x, steps in parts]
            return [
                goal for x, part in slices if x.size for goal in self._aim(x, target.sliced(part))
            ]
        self._targets[goal := _copy_of(node)] = target
        return [goal]

    def run(self) -> None:
        for outputs in outputs_of_parts(self._targets):
            self._due = outputs
            for node in outputs:
                self._place(node)
            self._wanted.clear()
        self._due = []
        while pending := [node for node in self._targets if node not in self._stored]:
            goal, (value,) = pending[0], pending[0].args
            if self._is_lone_scan(value):
                self._stored[goal] = self._scan(value, self._targets[goal])
            elif merged := self._launch(goal):
                self._continue_from(merged)
        counts = Counter(node for products in self._products.values() for node in products)
        for i, work in enumerate(self.work):
            if isinstance(work, Problem) and any(counts[n] > 1 for n in self._products[i]):
                self.work[i] = replace(work, is_repeated=True)

    def _continue_from(self, merged: dict[Node, Node]) -> None:
        """Rebuild the remaining work on the merged states, so that it can share their kernel."""
        pending = {node: aim for node, aim in self._targets.items() if node not in self._stored}
        values = substituted([node.args[0] for node in pending], merged, self._stored.__contains__)
        self._targets = dict(zip(map(_copy_of, values), pending.values(), strict=True))

    def _place(self, node: Node) -> Layout:
        while node not in self._stored:
            if node.op == "constant":
                self._stored[node] = self._allocate(node.shape, carried(node.dtype), node.detail)
            elif node.op in VIEWS:
                self._stored[node] = self._view(node)
            elif self._is_lone_scan(node):
                self._stored[node] = self._scan(node, self._allocate(node.shape, _held_in(node)))
            elif node.op == "assemble":
                whole = self._allocate(node.shape, _held_in(node))
                for goal in self._aim(node, whole):
                    self._place(goal)
                self._stored[node] = whole
            elif node.op == "checked":
                self._stored[node] = unpacked(self._place(node.args[0]))
                self.work.append(IndexCheck(self._stored[node], node.detail))
            else:
                merged = self._launch(node)
                self._wanted += merged.values()
                self._stored |= {field: self._place(whole) for field, whole in merged.items()}
        return self._stored[node]

    def _is_lone_scan(self, node: Node) -> bool:
        """Whether this is a scan that no epilogue of a product remains to take up."""
        if node.op != "scan" or node in self._stored:
            return False
        return all(other.op != "matmul" for other in reach(node, self._stored))

    def _scan(self, node: Node, target: Layout) -> Layout:
        source, *ends = (unpacked(self._place(arg)) for arg in node.args)
        self.work.append(ScanProblem.of(node, source, target, ends[0] if ends else None))
        return target

    def _view(self, node: Node) -> Layout:
        (source,) = node.args
        viewed = unpacked(self._place(source)).viewed(node)
        viewed = viewed or self._place(_copy_of(source)).viewed(node)
        assert viewed is not None  # any shape can be a view of a contiguous copy
        return viewed

    def _launch(self, root: Node) -> dict[Node, Node]:
        """Add the next kernel on the way to `root`. Returns what completes its partial states."""
        goals = [root, *(self._due or self._targets), *self._wanted]
        nodes = [n for n in in_order(goals, self._stored.__contains__) if n not in self._stored]
        group, splits = next_group(
            goals, nodes, self._stored, self._taken, self._packed, self._policy
        )
        outputs = [
            (node, self._targets.get(node) or self._allocate(node.shape, _held_in(node)))
            for node in self._outputs(group, goals)
        ]
        partials, merged = self._partials(group, splits)

        taken, self._taken = self._taken, self._taken | group.downstream
        lowering = Lowering(group, self._stored, self._place)
        problem = lowering.problem(outputs, partials, splits)
        self._taken = taken
        self._packed.check_uses(lowering.products, problem)
        self._stored.update(outputs)
        if all(problem.shape):
            self._products[len(self.work)] = lowering.products
            self.work.append(problem.simplified())
        return merged

    def _outputs(self, group: FusionGroup, goals: Sequence[Node]) -> list[Node]:
        """The members that are goals, or that some node outside the group needs."""
        outside = group.downstream - group.members.keys() - group.partial.keys()
        size = math.prod(group.domain)
        operands = (arg for node in outside if node.op == "matmul" for arg in node.args)
        recomputes = self._largest_result < size and not any(
            arg in group.downstream and arg.size >= size for arg in operands
        )

        def wanted(skip_wide: bool) -> list[Node]:
            found, redone = set(goals), set[Node]()
            for node in (*outside, *reversed(group.members)):
                if node in outside or (node in redone and node not in found):
                    can_redo = skip_wide and (is_inlined(node) or node.op == "reduce")
                    for arg in group.members.keys() & node.args:
                        (redone if can_redo and group.is_wide(arg) else found).add(arg)
            for node in reversed(group.members):
                if node.op == "axes" and node in found:  # a view of its source will do
                    found.add(node.args[0])
            return [node for node in group.members if node in found and node.op != "axes"]

        # When only reductions are returned, a product is computed again and never stored.
        lean = wanted(skip_wide=recomputes)
        return lean if lean or group.partial else wanted(skip_wide=False)

    def _partials(
        self, group: FusionGroup, cut: ReductionSplits
    ) -> tuple[list[Partial], dict[Node, Node]]:
        """Room for the states of the reductions that a kernel begins, and how to merge them."""
        partials: dict[object, Partial] = {}
        merged: dict[Node, Node] = {}
        for node, along in group.partial.items():
            kind, axis, size, _, block = node.detail
            if (key := (kind, axis, size, node.args)) in partials:
                continue
            stretch = cut.columns if along[axis] == group.column_axis else cut.rows
            assert stretch is not None
            count = -(-node.args[0].shape[axis] // stretch)
            shape = (*node.shape[:axis], count if block else count * size, *node.shape[axis + 1 :])
            fields = states.fields_of(node)
            parts = [Node("input", (), shape, field.dtype) for field in fields]
            layouts = [self._allocate_along(shape, field.dtype, along) for field in fields]
            self._stored.update(zip(parts, layouts, strict=True))
            partials[key] = Partial(node, layouts)
            whole = parts if count == 1 or block else states.merge_splits(node, parts, stretch)
            merged.update(zip(fields, whole, strict=True))
        return list(partials.values()), merged

    def _allocate(self, shape: Shape, dtype: DType, contents: bytes | None = None) -> Layout:
        self.temporaries.append(Temporary(shape, dtype, contents))
        buffer = self._first_temporary + len(self.temporaries) - 1
        return Layout.contiguous(buffer, dtype, shape)

    def _allocate_along(self, shape: Shape, dtype: DType, along: Axes) -> Layout:
        """An array whose memory is in the order of a kernel's domain."""
        order = sorted(range(len(shape)), key=lambda axis: along[axis] or 0)
        buffer = self._allocate(shape, carried(dtype)).buffer
        return Layout.in_order(buffer, carried(dtype), shape, order)


def _held_in(node: Node) -> DType:
    """A narrow float is carried wide from kernel to kernel too, unless it has been rounded."""
    is_copy = node.op == "cast" and node.dtype == node.args[0].dtype
    return node.dtype if is_rounded(node.args[0] if is_copy else node) else carried(node.dtype)


def _copy_of(node: Node) -> Node:
    """A node of its own for the same values, so that they can have a second place in memory."""
    return Node("cast", (node,), node.shape, node.dtype)
