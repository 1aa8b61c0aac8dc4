"""Fusion groups: the nodes of a graph that share one kernel.

A kernel runs over a domain: batch axes, then rows and columns. Its group grows from seeds, which
are products, or failing that reductions. It takes in their consumers for as long as those have a
value for each element of the domain (they are "wide") or for each of its rows.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace

from gemmsmith.graph.nodes import Node, Shape
from gemmsmith.graph.states import SELECTIONS
from gemmsmith.kernel.layout import Axes


@dataclass(frozen=True)
class FusionRules:
    """What a kernel can do besides element-wise work."""

    reduces: bool = True
    scans: bool = True
    finishes_rows: bool = True  # otherwise it begins row reductions, and a later kernel ends them
    holds_whole_rows: bool = True  # so that work on every column can follow a row reduction
    adopts_groups: bool = True  # it can cut its rows into groups only for a `per_group`'s sake
    reduces_columns: bool = True
    groups_start_splits: bool = False  # each ragged group of rows does, so some splits stay empty
    keeps_several: bool = True  # values for a row; otherwise a selection goes straight to memory
    sums_products: bool = False  # two can add into one accumulator
    selects: bool = True  # otherwise it only has reductions with one value for a row
    recomputes: bool = False  # its products cost less to compute again than to store


@dataclass
class FusionGroup:
    """The nodes that one kernel computes. Constructing it grows it from the seeds."""

    seeds: Sequence[Node]
    orientation: tuple[int, int]  # which axes of the seeds' `frame` are the rows and the columns
    candidates: Sequence[Node]  # all that remains to compute, each after its arguments
    excluded: Container[Node]  # the candidates that belong to another kernel
    rules: FusionRules

    members: dict[Node, Axes] = field(init=False, default_factory=dict)
    partial: dict[Node, Axes] = field(init=False, default_factory=dict)  # reductions only begun
    reduced: set[Node] = field(init=False, default_factory=set)  # members that need a row's end
    downstream: set[Node] = field(init=False, default_factory=set)  # all that needs the seeds

    def __post_init__(self) -> None:
        shape = frame(self.seeds[0])
        batch = (axis for axis in range(len(shape)) if axis not in self.orientation)
        self._order = (*batch, *self.orientation)
        self.domain = tuple(shape[axis] for axis in self._order)
        self.downstream.update(self.seeds)
        for seed in self.seeds:
            along = [self._order.index(axis) for axis in range(len(shape) - seed.ndim, len(shape))]
            if seed.op == "reduce":
                self._add_reduction(seed, axes_of(seed.args[0].shape, along))
            else:
                self.members[seed] = axes_of(seed.shape, along)
        for node in self.candidates:
            if not self.downstream.isdisjoint(node.args):
                self.downstream.add(node)
                if node not in self.excluded:
                    self._try_to_add(node)

    def regrown(self, **changed_rules: bool) -> FusionGroup:
        """The group that the same seeds give under other rules."""
        return replace(self, rules=replace(self.rules, **changed_rules))

    @property
    def is_transposed(self) -> bool:
        return self.orientation[1] != self.column_axis

    @property
    def column_axis(self) -> int:
        return len(self.domain) - 1

    @property
    def column_reductions(self) -> list[Node]:
        """The reductions whose states have a value for each column."""
        partial = self.partial.items()
        return [node for node, axes in partial if axes[node.detail.axis] != self.column_axis]

    def stores_itself(self, reduction: Node) -> bool:
        """Whether its state goes to memory without passing through the epilogue."""
        return reduction.detail.kind in ("largest", "smallest") and not self.rules.keeps_several

    def width(self, node: Node) -> int:
        """How many values a member has in each row."""
        return self._width_along(node.shape, self.members[node])

    def _width_along(self, shape: Shape, axes: Axes) -> int:
        return dict(zip(axes, shape, strict=True)).get(self.column_axis, 1)

    def is_wide(self, node: Node) -> bool:
        return self.width(node) == self.domain[-1]

    @property
    def needs_whole_rows(self) -> bool:
        """Whether a row must be at hand again after it has been reduced."""
        return any(
            self.is_wide(node)
            or (
                node.op == "reduce"
                and node.args[0] not in self.reduced
                and self._follows_reduction(node)
            )
            for node in self.reduced
        )

    def _follows_reduction(self, node: Node) -> bool:
        return not self.reduced.isdisjoint(node.args)

    def _try_to_add(self, node: Node) -> None:
        inside = [arg for arg in node.args if arg in self.downstream]
        if any(arg not in self.members for arg in inside):
            return
        if node.op == "reduce":
            axes = self._broadcast_axes(node.args[0].shape, inside, spanning=node.detail.axis)
            is_plain = node.detail.kind not in SELECTIONS and not node.detail.block
            if axes is not None and self.rules.reduces and (is_plain or self.rules.selects):
                self._add_reduction(node, axes)
            return
        if node.op == "scan":
            self._try_scan(node)
            return
        axes = self._view_axes(node) if node.op in ("axes", "slice") else None
        if node.op == "spread" and self._follows_reduction(node) and self.rules.keeps_several:
            along = self.members[node.args[0]]
            axes = along if along[node.detail.axis] == self.column_axis else None
        if node.is_elementwise:
            axes = self._broadcast_axes(node.shape, inside)
        if axes is None:
            return
        is_wide = self._width_along(node.shape, axes) == self.domain[-1]
        if self._follows_reduction(node):
            if is_wide and not self.rules.holds_whole_rows:
                return
            self.reduced.add(node)
        self.members[node] = axes

    def _try_scan(self, node: Node) -> None:
        """An epilogue can scan its rows, if it has them whole."""
        how, rules, (x, *_) = node.detail, self.rules, node.args
        is_plain = how.size == self.domain[-1] and not how.totals and how.method != "matmul"
        is_allowed = rules.reduces and rules.finishes_rows and rules.holds_whole_rows
        is_plain = is_plain and how.operator == "cumsum"
        is_along_rows = is_plain and self.members[x][how.axis] == self.column_axis
        if is_along_rows and is_allowed and rules.scans:
            self.members[node] = self.members[x]
            self.reduced.add(node)

    def _add_reduction(self, node: Node, source: Axes) -> None:
        """Add it whole, in part or not at all. `source` has the domain axes of its argument."""
        kind, axis, *_ = node.detail
        is_wide = self._width_along(node.args[0].shape, source) == self.domain[-1]
        if source[axis] == self.column_axis:
            if not self.rules.finishes_rows or self.stores_itself(node):
                self.partial[node] = source
            elif self.rules.holds_whole_rows or not (is_wide and self._follows_reduction(node)):
                self.members[node] = axes_of(node.shape, source)
                self.reduced.add(node)
        elif source[axis] == self.column_axis - 1 and is_wide and kind not in SELECTIONS:
            blocks = {other.detail.block for other in self.column_reductions}  # these set splits
            if blocks <= {node.detail.block} and self.rules.reduces_columns:
                self.partial[node] = source

    def _view_axes(self, view: Node) -> Axes | None:
        (source,) = view.args
        along = self.members[source]
        if view.op == "axes":
            return self._with_column_axis(
                view.shape, [None if i is None else along[i] for i in view.detail]
            )
        # A slice can pick among the values that a reduction keeps for each row.
        cut = {along[axis] for axis in _cut_axes(view)}
        fits = source.op == "reduce" and cut == {self.column_axis} and view.size
        return axes_of(view.shape, along) if fits else None

    def _broadcast_axes(
        self, shape: Shape, inside: Sequence[Node], spanning: int | None = None
    ) -> Axes | None:
        """The domain axes of an array that these members broadcast to. None if they conflict."""
        axes: list[int | None] = [None] * len(shape)
        for arg in inside:
            for position, axis in enumerate(self.members[arg], len(shape) - arg.ndim):
                if axis is not None and axes[position] not in (None, axis):
                    return None
                axes[position] = axes[position] if axis is None else axis
        if spanning is not None and len(inside) == 1 and self.width(inside[0]) != shape[spanning]:
            is_columns = axes[spanning] == self.column_axis  # as for the indices of a `take`
            axes[spanning] = None if is_columns else axes[spanning]
        return self._with_column_axis(shape, axes)

    def _with_column_axis(self, shape: Shape, axes: list[int | None]) -> Axes | None:
        """An axis that no member has can only be the columns, which a reduction took away."""
        free = [i for i, size in enumerate(shape) if size != 1 and axes[i] is None]
        if len(free) == 1 and shape[free[0]] == self.domain[-1]:
            axes[free.pop()] = self.column_axis
        used = [axis for axis in axes if axis is not None]
        return None if free or len(used) != len(set(used)) else tuple(axes)


def frame(seed: Node) -> Shape:
    """The shape that a seed is computed over, with at least two axes."""
    shape = seed.args[0].shape if seed.op == "reduce" else seed.shape
    return (1,) * (2 - len(shape)) + shape


def is_inlined(node: Node) -> bool:
    """Whether a kernel that needs this node computes it on the spot, from its arguments."""
    return node.is_elementwise or node.op == "axes"


def axes_of(shape: Shape, along: Sequence[int | None]) -> Axes:
    """These domain axes, with None wherever the array has length 1."""
    return tuple(None if size == 1 else axis for size, axis in zip(shape, along, strict=True))


def argument_axes(node: Node, axes: Axes, arg: Node, column_axis: int) -> Axes:
    """The domain axes of a member's argument, given the member's own."""
    if node.op == "axes":
        along = dict(zip(node.detail, axes, strict=True))
        return axes_of(arg.shape, [along.get(axis) for axis in range(arg.ndim)])
    if node.op in ("reduce", "slice"):
        cut = node.detail.axis if node.op == "reduce" else _cut_axes(node)[0]
        axes = (*axes[:cut], column_axis, *axes[cut + 1 :])
    return axes_of(arg.shape, axes[node.ndim - arg.ndim :])


def _cut_axes(view: Node) -> list[int]:
    """The axes that a slice does not take whole and in order."""
    picks = enumerate(zip(view.detail, view.shape, view.args[0].shape, strict=True))
    return [axis for axis, (steps, size, length) in picks if (steps, size) != ((0, 1), length)]
