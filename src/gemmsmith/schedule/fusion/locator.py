"""Gives the views through which a kernel reaches the arrays of a graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Container
from dataclasses import replace
from typing import Literal

from gemmsmith.graph.nodes import Node, numbers_of
from gemmsmith.kernel.layout import Axes, Layout
from gemmsmith.kernel.patches import Windows
from gemmsmith.kernel.problem import Cut, slice_depth
from gemmsmith.kernel.views import View
from gemmsmith.schedule.fusion import indexed, quantized
from gemmsmith.schedule.fusion.group import axes_of

_FAR = 1 << 12
"""Patches have no stride from row to row. This stands in, to show planners that it is not small."""


class Locator:
    """For a domain of `ndim` axes. `place` gives a node's layout, and has it computed first."""

    def __init__(self, ndim: int, stored: Container[Node], place: Callable[[Node], Layout]) -> None:
        self._ndim, self._stored, self._place = ndim, stored, place

    def operand(self, node: Node, k: int, *, by_group: bool = False) -> View:
        def locate(array: Node, axes: Axes) -> View:
            layout = self._place(array)
            return self.by_group(layout, 0, axes) if by_group else self.over_domain(layout, axes)

        ndim = self._ndim
        axes = (*axes_of(node.shape, range(ndim - node.ndim, ndim))[:-2], ndim - 2, ndim - 1)
        if node.op == "patches":
            return self._patches(node, axes)
        if not by_group and (view := self.gathered(node, axes)) and indexed.suits_product(view, k):
            return view
        return (
            quantized.view_of(node, axes, locate) if node.op == "dequantize" else locate(node, axes)
        )

    def _patches(self, node: Node, axes: Axes) -> View:
        (_, groups, _, batch, is_transposed, *_), image = node.detail, self._place(node.args[0])
        channels, size = image.shape[1] // groups, image.dtype.itemsize
        steps = {"image": image.strides[0], "group": channels * image.strides[1], "": 0}
        matrix = (size, _FAR) if is_transposed else (_FAR, size)
        view = self.over_domain(
            replace(image, strides=(*map(steps.__getitem__, batch), *matrix)), axes
        )
        return replace(view, windows=Windows.over(image, node.detail))

    def gathered(self, node: Node, axes: Axes) -> View | None:
        if indexed.source_of(node, self._stored) is None:
            return None
        return indexed.view_of(node, self._place, lambda layout: self.over_domain(layout, axes))

    def view(self, node: Node, axes: Axes) -> View:
        return self.over_domain(self._place(node), axes)

    def over_domain(self, layout: Layout, axes: Axes) -> View:
        strides = layout.strides_over(axes, self._ndim)
        return replace(View.of(layout), strides=strides)

    def by_group(self, layout: Layout, axis: int, axes: Axes) -> View:
        """A view whose `axis` is indexed by the number of the ragged group."""
        view = self.over_domain(layout, (*axes[:axis], None, *axes[axis + 1 :]))
        return replace(view, group_stride=layout.strides[axis] * (layout.shape[axis] > 1))

    def cut(self, axis: Literal["rows", "depth"], ends: Node) -> Cut:
        layout = self._place(ends)
        view = replace(View.of(layout), strides=(0, *layout.strides))
        if ends.op != "constant":
            return Cut(axis, view, ends.size)
        known = numbers_of(ends)
        return Cut(axis, view, ends.size, math.gcd(*known[:-1]), slice_depth(known))
