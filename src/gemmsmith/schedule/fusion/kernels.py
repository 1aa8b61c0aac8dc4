"""Pass: fuses a graph's nodes into kernels, and gives the arrays between them a place in memory.

The pass works backwards from the results. To get a node into memory, it chooses a fusion group
(`choice.py`), decides what that must store (`outputs.py`) and writes it out as a `Problem`
(`lowering.py`). Lowering asks where the group's arguments are, which adds their kernels first.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gemmsmith.graph import states
from gemmsmith.graph.dtypes import DType, carried
from gemmsmith.graph.nodes import VIEWS, Node, Shape, constant, substituted
from gemmsmith.graph.rounding import is_rounded
from gemmsmith.graph.views import broadcast_to
from gemmsmith.kernel.layout import Axes, Layout
from gemmsmith.kernel.problem import Problem, ReductionSplits
from gemmsmith.kernel.scans import ScanProblem
from gemmsmith.schedule.fusion.choice import fusable_into, next_group
from gemmsmith.schedule.fusion.chunks import chunk_outputs
from gemmsmith.schedule.fusion.group import FusionGroup
from gemmsmith.schedule.fusion.heads import with_sections_joined
from gemmsmith.schedule.fusion.lowering import Partial, lower
from gemmsmith.schedule.fusion.outputs import outputs_of
from gemmsmith.schedule.fusion.policy import FusionPolicy
from gemmsmith.schedule.packed_inputs import PackedInputs, require_plain
from gemmsmith.schedule.routines import beneath_views, direct_targets
from gemmsmith.schedule.steps import IndexCheck, Temporary, Work


def fuse_into_kernels(
    roots: Sequence[Node],
    inputs: Mapping[Node, Layout],
    targets: Sequence[Layout],
    first_temporary: int,
    policy: FusionPolicy,
) -> tuple[list[Work], list[Temporary]]:
    """The kernels that write each root to its target, in order, and the arrays between them."""
    builder = _Builder(inputs, first_temporary, policy, max(root.size for root in roots))
    builder.compute(roots, targets)
    work = _with_repeats_marked(builder.work, builder.products)
    return with_sections_joined(work, policy.joins_sections), builder.temporaries


def _with_repeats_marked(work: Sequence[Work], products: Mapping[int, list[Node]]) -> list[Work]:
    """Kernels that compute the same product must get the same bits, so tell their planners."""
    counts = Counter(node for own in products.values() for node in own)
    return [
        replace(kernel, is_repeated=True)
        if isinstance(kernel, Problem) and any(counts[node] > 1 for node in products.get(i, ()))
        else kernel
        for i, kernel in enumerate(work)
    ]


class _Builder:
    """The kernels so far, and what they leave in memory."""

    def __init__(
        self,
        inputs: Mapping[Node, Layout],
        first_temporary: int,
        policy: FusionPolicy,
        largest_result: int,
    ) -> None:
        self.work: list[Work] = []
        self.temporaries: list[Temporary] = []
        self.products: dict[int, list[Node]] = {}  # by their kernel's position in `work`
        self._first_temporary = first_temporary
        self._policy = policy
        self._largest_result = largest_result
        self._packed = PackedInputs(inputs)
        self._stored = dict(inputs)  # what is in memory after the kernels so far
        self._targets: dict[Node, Layout] = {}  # what has to go to a given place
        self._chunk_goals: list[Node] = []  # in place of the targets, in all chunks but the last
        self._merges: list[Node] = []  # further goals: the ends of reductions that were begun
        self._taken: set[Node] = set()  # what depends on a kernel that is still being lowered

    def compute(self, roots: Sequence[Node], targets: Sequence[Layout]) -> None:
        for root, target in zip(roots, targets, strict=True):
            if root.size:
                self._add_target(root, target)
        for outputs in chunk_outputs(self._targets):
            self._chunk_goals = list(outputs)
            for node in outputs:
                self._place(node)
            self._merges.clear()
        self._chunk_goals = []
        while pending := [node for node in self._targets if node not in self._stored]:
            goal, (value,) = pending[0], pending[0].args
            source, _ = beneath_views(value, self._targets[goal])
            if source.op == "routine" and source not in self._stored:
                self._add_routine(source)
            elif self._is_standalone_scan(value):
                self._stored[goal] = self._add_scan(value, self._targets[goal])
            elif merged := self._add_kernel(goal):
                self._substitute(merged)

    def _add_target(self, node: Node, target: Layout) -> list[Node]:
        """Ask for a node to be written to `target`. Returns the goals that stand for that.

        A final reshape becomes part of the target's layout, so that it costs no copy.
        """
        source, place = node, target
        while source.op in VIEWS and (earlier := place.before(source)):
            is_barrier, source, place = source.op == "reshape", source.args[0], earlier
            if is_barrier or source.op == "assemble":
                node, target = source, place
        if node.op != "assemble":
            self._targets[goal := _copy_of(node)] = target
            return [goal]
        if sum(piece.size for piece in node.args) < node.size:  # fill the gaps before the pieces
            self._fill(target, constant(0, node.dtype))
        goals = []
        for piece, steps in zip(node.args, node.detail, strict=True):
            if piece.size:
                goals += self._add_target(piece, target.sliced(piece.shape, steps))
        return goals

    def _fill(self, target: Layout, number: Node) -> None:
        (goal,) = self._add_target(broadcast_to(number, target.shape), target)
        self._place(goal)

    def _substitute(self, merged: Mapping[Node, Node]) -> None:
        """Rebuild the remaining work on the merged states, so that it can share their kernel."""
        pending = {node: to for node, to in self._targets.items() if node not in self._stored}
        values = substituted([node.args[0] for node in pending], merged, self._stored.__contains__)
        self._targets = dict(zip(map(_copy_of, values), pending.values(), strict=True))

    def _place(self, node: Node) -> Layout:
        """Where a node is in memory. Adds the kernels that put it there, if none has yet."""
        while node not in self._stored:
            if node.op == "constant":
                self._stored[node] = self._allocate(node.shape, carried(node.dtype), node.detail)
            elif node.op in VIEWS:
                self._stored[node] = self._view(node)
            elif self._is_standalone_scan(node):
                self._stored[node] = self._add_scan(node, self._temporary_for(node))
            elif node.op == "routine":
                self._add_routine(node)
            elif node.op == "assemble":
                whole = self._temporary_for(node)
                pieces = self._add_target(node, whole)
                self._chunk_goals += pieces if self._chunk_goals else ()
                for goal in pieces:
                    self._place(goal)
                self._stored[node] = whole
            elif node.op == "checked":
                self._stored[node] = require_plain(self._place(node.args[0]))
                self.work.append(IndexCheck(self._stored[node], node.detail))
            else:
                merged = self._add_kernel(node)
                self._merges += merged.values()
                self._stored |= {field: self._place(whole) for field, whole in merged.items()}
        return self._stored[node]

    def _view(self, node: Node) -> Layout:
        (source,) = node.args
        viewed = require_plain(self._place(source)).viewed(node)
        viewed = viewed or self._place(_copy_of(source)).viewed(node)
        assert viewed is not None  # any shape can be a view of a contiguous copy
        return viewed

    def _is_standalone_scan(self, node: Node) -> bool:
        """Whether this is a scan with no product left whose epilogue could compute it."""
        if node.op != "scan" or node in self._stored:
            return False
        return all(other.op != "matmul" for other in fusable_into(node, self._stored))

    def _add_scan(self, node: Node, target: Layout) -> Layout:
        arguments = [require_plain(self._place(arg)) for arg in node.args]
        self.work.append(ScanProblem.of(node, arguments, target))
        return target

    def _add_routine(self, result: Node) -> None:
        routine, _ = result.detail
        sources = [require_plain(self._place(arg)) for arg in result.args]
        results = routine.on(result.args)
        direct = direct_targets(results, self._targets)
        places = [direct[x][1] if x in direct else self._temporary_for(x) for x in results]
        unused = self._first_temporary + len(self.temporaries)
        work, temporaries = routine.kernels(sources, places, unused)
        self.work += work
        self.temporaries += temporaries
        self._stored.update(zip(results, places, strict=True))
        self._stored |= {goal: self._targets[goal] for goal, _ in direct.values()}

    def _add_kernel(self, goal: Node) -> dict[Node, Node]:
        """Add the next kernel on the way to `goal`.

        Returns, for each reduction that it only begins, the node that merges the splits.
        """
        goals = [goal, *(self._chunk_goals or self._targets), *self._merges]
        group, splits = next_group(goals, self._stored, self._taken, self._packed, self._policy)
        outputs = [
            (node, self._targets.get(node) or self._temporary_for(node))
            for node in outputs_of(group, goals, self._largest_result)
        ]
        partials, merged = self._allocate_partials(group, splits)

        taken, self._taken = self._taken, self._taken | group.downstream
        problem, products = lower(group, outputs, partials, splits, self._stored, self._place)
        self._taken = taken
        self._packed.check_uses(products, problem)
        self._stored.update(outputs)
        if all(problem.shape):
            self.products[len(self.work)] = products
            self.work.append(problem if problem.sections else problem.simplified())
        return merged

    def _allocate_partials(
        self, group: FusionGroup, splits: ReductionSplits
    ) -> tuple[list[Partial], dict[Node, Node]]:
        """Room for each split's state of the reductions that a group begins, and their merges."""
        partials: dict[object, Partial] = {}
        merged: dict[Node, Node] = {}
        for node, along in group.partial.items():
            kind, axis, size, _, block = node.detail
            if (key := (kind, axis, size, node.args)) in partials:  # another field of one state
                continue
            length = splits.columns if along[axis] == group.column_axis else splits.rows
            length = length or node.args[0].shape[axis]
            count = -(-node.args[0].shape[axis] // length)
            has_gaps = group.rules.groups_start_splits and along[axis] != group.column_axis
            count += group.seeds[0].args[2].size if has_gaps else 0
            shape = (*node.shape[:axis], count if block else count * size, *node.shape[axis + 1 :])
            fields = states.fields_of(node)
            parts = [Node("input", (), shape, field.dtype) for field in fields]
            layouts = [self._allocate_along(shape, field.dtype, along) for field in fields]
            for field, layout in zip(fields, layouts, strict=True) if has_gaps else ():
                flat = Layout.contiguous(layout.buffer, layout.dtype, (math.prod(shape),))
                self._fill(flat, states.neutral(field))
            self._stored.update(zip(parts, layouts, strict=True))
            partials[key] = Partial(node, layouts)
            whole = parts if count == 1 or block else states.merge_splits(node, parts, length)
            lowered = self._policy.lower_selections(whole, self._stored)
            merged.update(zip(fields, lowered, strict=True))
        return list(partials.values()), merged

    def _allocate(self, shape: Shape, dtype: DType, contents: bytes | None = None) -> Layout:
        buffer = self._first_temporary + len(self.temporaries)
        self.temporaries.append(Temporary(shape, dtype, contents))
        return Layout.contiguous(buffer, dtype, shape)

    def _allocate_along(self, shape: Shape, dtype: DType, along: Axes) -> Layout:
        """An array whose memory is in the order of a kernel's domain."""
        order = sorted(range(len(shape)), key=lambda axis: along[axis] or 0)
        buffer = self._allocate(shape, carried(dtype)).buffer
        return Layout.in_order(buffer, carried(dtype), shape, order)

    def _temporary_for(self, node: Node) -> Layout:
        """A narrow float stays wide from kernel to kernel too, unless it has been rounded."""
        is_copy = node.op == "cast" and node.dtype == node.args[0].dtype
        is_narrow = is_rounded(node.args[0] if is_copy else node)
        return self._allocate(node.shape, node.dtype if is_narrow else carried(node.dtype))


def _copy_of(node: Node) -> Node:
    """A node of its own for the same values, so that they can have a second place in memory."""
    return Node("cast", (node,), node.shape, node.dtype)
