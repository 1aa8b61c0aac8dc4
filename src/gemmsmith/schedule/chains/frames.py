"""Rewrites a middle so that every node has the same axes: the batch, the rows and the keys."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gemmsmith.graph.dtypes import carried
from gemmsmith.graph.elementwise import broadcast
from gemmsmith.graph.folding import as_constant
from gemmsmith.graph.nodes import Node, in_order, node, numbers_of
from gemmsmith.graph.operations import OPERATIONS
from gemmsmith.kernel.layout import Axes
from gemmsmith.schedule.chains.middles import FIRSTS, Middle, axes_of_argument, long_axes
from gemmsmith.schedule.chains.rebuilding import rearranged

_DEEPEST = 48
"""Work that lies further than this from the middle is left to other kernels."""


class Misaligned(Exception):
    """In this frame, a product would not be a product of rows by keys."""


class SecondProduct(NamedTuple):
    """`weights @ b`, or if it sums `over_rows`, the transposed weights times `b`."""

    original: Node
    weights: Node
    b: Node
    over_rows: bool
    axes: Axes  # the axes of that product which the original's run along


class Frame:
    """A middle with its axes in some `order`. An aligned node has these axes, or is a number.

    Views sink to the leaves, so that what lies between is element-wise, or reduces the keys.
    """

    def __init__(self, middle: Middle, order: Sequence[int]) -> None:
        self.middle = middle
        self.shape = tuple(middle.shape[axis] for axis in order)
        self.rows, self.keys = len(order) - 2, len(order) - 1
        self.sources: dict[Node, Node] = {}
        """For aligned nodes that can be read from memory, the same as a view of the original."""
        self.leaves: set[Node] = set()
        """Those of them that cannot be computed here."""
        self.firsts: set[Node] = set()
        self._axes = {
            x: tuple(None if axis is None else order.index(axis) for axis in axes)
            for x, axes in middle.axes().items()
        }
        self._aligned: dict[tuple[Node, Axes], Node] = {}
        self._is_free: dict[Node, bool] = {}
        for x in middle.members:
            self.aligned(x)

    def aligned(self, member: Node) -> Node:
        return self._align(member, self._axes[member], 0)

    def reduced_axis(self, reduction: Node) -> int | None:
        """None if it keeps several values."""
        how = reduction.detail
        return self._axes[reduction.args[0]][how.axis] if how.size == 1 and not how.block else None

    def axes_of_reduction(self, reduction: Node) -> Axes:
        return long_axes(reduction.shape, self._axes[reduction.args[0]])

    def axes_of(self, x: Node) -> Axes:
        """For a member or a reduction."""
        return self._axes[x] if x in self._axes else self.axes_of_reduction(x)

    def reduction(self, x: Node, depth: int = 0) -> Node:
        """A reduction that keeps one value, aligned."""
        axis, along = self.reduced_axis(x), self._axes[x.args[0]]
        args = [self._align(arg, long_axes(arg.shape, along), depth + 1) for arg in x.args]
        shape = tuple(1 if i == axis else size for i, size in enumerate(self.shape))
        return node("reduce", args, shape, x.dtype, x.detail._replace(axis=axis))

    def second(self, y: Node) -> SecondProduct:
        side = int(y.args[0] not in self._axes)
        member, other = y.args[side], y.args[1 - side]
        along: Axes = (None,) * (y.ndim - member.ndim) + self._axes[member]
        *batch, kept, summed = along
        if side:
            kept, summed = summed, kept
        if summed not in (self.rows, self.keys):
            raise Misaligned
        own = long_axes(other.shape[:-2], batch[y.ndim - other.ndim :])
        if not {self.rows, self.keys}.isdisjoint(own) or _lacks_axis(other, own):
            raise Misaligned
        last = (self.keys, self.rows) if side else (self.rows, self.keys)
        b = self._placed(other, (*own, *last))
        axes = [self.rows if axis == self.keys else axis for axis in (*batch, kept)]
        axes.insert(y.ndim - 1 - side, self.keys)
        return SecondProduct(y, self.aligned(member), b, summed == self.rows, tuple(axes))

    def is_read(self, x: Node) -> bool:
        """Whether element-wise work on tiles takes this aligned node as it is."""
        return x in self.sources or x in self.firsts or not x.args

    def work_for(self, roots: Sequence[Node]) -> list[Node]:
        return in_order(roots, stop=self.is_read)

    def _align(self, x: Node, axes: Axes, depth: int) -> Node:
        if (x, axes) not in self._aligned:
            self._aligned[x, axes] = self._rebuilt(x, axes, depth)
        return self._aligned[x, axes]

    def _rebuilt(self, x: Node, axes: Axes, depth: int) -> Node:
        shape = tuple(size if axis in axes else 1 for axis, size in enumerate(self.shape))
        is_near, is_reduced = depth < _DEEPEST, x in self.middle.reduced
        if x.op in FIRSTS and x in self._axes:
            return self._first(x, axes)
        if x.op == "constant" and x.size == 1:
            return node("constant", (), (), x.dtype, x.detail)
        if x.op == "position" and (axis := axes[x.detail]) is not None:
            ruler = tuple(size if i == axis else 1 for i, size in enumerate(shape))
            return node("position", (), ruler, x.dtype, axis)
        if x.op == "axes" and is_near:
            return self._align(x.args[0], axes_of_argument(x, axes, x.args[0]), depth + 1)
        is_tile = shape[-2:] == self.shape[-2:]
        is_cheap = _changes_nothing(x) or self._costs_nothing(x, 0)
        if x.is_elementwise and is_near and (is_tile or is_reduced or is_cheap):
            args = [self._align(arg, axes_of_argument(x, axes, arg), depth + 1) for arg in x.args]
            made = _folded(node(x.op, args, broadcast(*(y.shape for y in args)), x.dtype, x.detail))
            if is_tile or not is_reduced:
                return made
        elif is_reduced and is_near and self._runs_along_keys(x, axes):
            made = self.reduction(x, depth)
        else:
            self.leaves.add(made := self._placed(x, axes))
        self.sources[made] = self._placed(x, axes)
        return made

    def _runs_along_keys(self, x: Node, axes: Axes) -> bool:
        is_own = x.op == "reduce" and x.args[0] in self._axes
        return is_own and self.reduced_axis(x) == self.keys and axes == self.axes_of_reduction(x)

    def _costs_nothing(self, x: Node, depth: int) -> bool:
        """Whether it takes only a few simple steps from coordinates and single numbers."""
        if x not in self._is_free:
            is_simple = x.op not in OPERATIONS or OPERATIONS[x.op].cost == "simple"
            if x.op == "axes" or (x.is_elementwise and is_simple):
                found = depth < 8 and all(self._costs_nothing(arg, depth + 1) for arg in x.args)
            else:
                found = x.op == "position" or x.size == 1
            self._is_free[x] = found
        return self._is_free[x]

    def _first(self, product: Node, axes: Axes) -> Node:
        """Its left operand is the one without keys, so a transposed product changes sides."""
        *batch, down, across = axes

        def operand(side: int, depth_axis: int) -> Node | None:
            x = product.args[side]
            own = long_axes(x.shape[:-2], batch[product.ndim - x.ndim :])
            if depth_axis in (*own, across if side else down):
                return None
            return self._placed(x, (*own, *((depth_axis, across) if side else (down, depth_axis))))

        for left in (0, 1):
            if (a := operand(left, self.keys)) and (b := operand(1 - left, self.rows)):
                self.firsts.add(
                    made := node(product.op, [a, b], self.shape, product.dtype, product.detail)
                )
                return made
        raise Misaligned

    def _placed(self, x: Node, axes: Axes) -> Node:
        return rearranged(x, [axes.index(i) if i in axes else None for i in range(len(self.shape))])


def _changes_nothing(x: Node) -> bool:
    return x.op in ("cast", "detach") and carried(x.dtype) == carried(x.args[0].dtype)


def _lacks_axis(x: Node, batch: Axes) -> bool:
    return any(axis is None and size > 1 for axis, size in zip(batch, x.shape, strict=False))


def _folded(x: Node) -> Node:
    return x if any(arg.op != "constant" or arg.shape for arg in x.args) else as_constant(x)


def number_of(x: Node) -> float | None:
    return numbers_of(x)[0] if x.op == "constant" and not x.shape else None
