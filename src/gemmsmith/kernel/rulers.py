"""Arrays whose values are their own coordinates, which a kernel computes and never stores."""

from __future__ import annotations

from dataclasses import dataclass

from gemmsmith import ir
from gemmsmith.graph.nodes import VIEWS, Node
from gemmsmith.ir import Int, Type, Value
from gemmsmith.kernel.layout import Layout
from gemmsmith.kernel.matrices import Matrix, is_fixed, times

_MOST_VIEWS = 16


def ruler_of(node: Node, views: int = _MOST_VIEWS) -> Layout | None:
    """For a "position" or a view of one: the layout whose offsets, in elements, are its values."""
    if node.op == "position":
        strides = (node.dtype.itemsize * (axis == node.detail) for axis in range(node.ndim))
        return Layout(0, node.dtype, node.shape, tuple(strides))
    source = ruler_of(node.args[0], views - 1) if views and node.op in VIEWS else None
    return source and source.viewed(node)


@dataclass(frozen=True)
class Ruler(Matrix):
    """Its elements are their distances from the null pointer. It touches no memory."""

    def read(self, type: Type, row: Int, column: Int, count: Int | None = None) -> Value:
        def elements(nbytes: Int) -> Value:
            return (ir.as_value(nbytes) >> (self.itemsize.bit_length() - 1)).to(type.scalar)

        first = elements(self.address(row, 0) - ir.null())
        if is_fixed(self.column_stride, 0):
            return first
        first += elements(times(column, self.column_stride))
        if type.lanes == 1:
            return first
        return first + ir.lane_numbers(type.lanes, type.scalar) * elements(self.column_stride)
