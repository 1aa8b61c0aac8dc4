"""Arrays of codes with scales, as nodes of a graph."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from gemmsmith.graph import views
from gemmsmith.graph.dtypes import DType
from gemmsmith.graph.nodes import Node, Shape, node

Array: TypeAlias = np.ndarray[Any, Any]


class Codec(Protocol):
    """What this layer knows of a format that has no dtype among ours."""

    def reference(self, codes: Array) -> Array: ...

    def reference_codes(self, values: Array) -> Array: ...


class Coding(NamedTuple):
    """The detail of a "dequantize" node, whose arguments are codes, and maybe scales and zeros.

    All three have the node's rank. A format of None is that of the array's own dtype.
    """

    format: Codec | None = None
    block: tuple[int, int] = (1, 1)
    paired: int | None = None  # the axis, -2 or -1, along which two codes share a byte
    scale_format: Codec | None = None

    @property
    def T(self) -> Coding:
        return self._replace(block=self.block[::-1], paired=self.paired and -3 - self.paired)

    def reference(self, shape: Shape, dtype: DType, codes: Array, *others: Array) -> Any:
        codes = unpaired(codes, self.paired, shape)
        values = (self.format.reference(codes) if self.format else codes).astype(dtype)
        if not others:
            return values
        scales, *zeros = others
        scales = self.scale_format.reference(scales) if self.scale_format else scales
        scales, *zeros = (self._spread(x.astype(dtype), shape) for x in (scales, *zeros))
        return (values - zeros[0] if zeros else values) * scales

    def _spread(self, x: Array, shape: Shape) -> Array:
        for axis in (-2, -1):
            if x.shape[axis] != 1:
                x = x.take(np.arange(shape[axis]) // self.block[axis], axis)
        return x


def unpaired(codes: Array, axis: int | None, shape: Shape) -> Array:
    """A byte for each code of an array of this shape, from two to a byte along an axis."""
    if axis is None:
        return codes
    doubled = list(codes.shape)
    doubled[axis] *= 2
    both = np.stack([codes & 15, codes >> 4], axis=axis).reshape(doubled)
    return both[..., : shape[-2], : shape[-1]]


GLOBAL = "global scale"
TWO_LEVELS = "two levels"
"""The detail of a "multiply" of stored scales by one number, which only "dequantize" reads."""


def rescaled(x: Node, scale: Node) -> Node:
    """A "dequantize" node times one number, which a product can apply after accumulating."""
    return node("multiply", [x, scale], x.shape, x.dtype, GLOBAL)


def unscaled(x: Node) -> tuple[Node, list[Node]]:
    """An operand without its global scale, and that scale if it had one."""
    is_rescaled = x.detail is GLOBAL and x.args[0].op == "dequantize"
    return (x.args[0], [x.args[1]]) if is_rescaled else (x, [])


def times_global_scale(product: Node, side: int, scale: Node) -> Node:
    """A product times the global scale of its A, or with `side` 1 of its B, on that same side."""
    args = [product, scale] if side else [scale, product]
    return node("multiply", args, product.shape, product.dtype, GLOBAL)


def scaled_product(x: Node) -> tuple[Node, int, Node] | None:
    """The arguments of `times_global_scale`, if it made this node from a bare product."""
    for side in (0, 1) if x.detail is GLOBAL else ():
        product, scale = x.args[1 - side], x.args[side]
        if product.op == "matmul" and not scale.shape and is_quantized(product.args[side]):
            return product, side, scale
    return None


def is_quantized(x: Node) -> bool:
    values = unscaled(x)[0]
    return values.op == "dequantize" and len(values.args) > 1


def with_dtype(x: Node, dtype: DType) -> Node:
    """A "dequantize" node that applies its scales in this dtype."""
    return node(x.op, x.args, x.shape, dtype, x.detail)


def transposed(x: Node) -> Node:
    """`x` with its last two axes exchanged. A quantised operand stays quantised."""
    if not is_quantized(x):
        return views.swapaxes(x, -2, -1)
    x, scales = unscaled(x)
    shape = (*x.shape[:-2], x.shape[-1], x.shape[-2])
    x = node(x.op, map(transposed, x.args), shape, x.dtype, x.detail.T)
    return rescaled(x, *scales) if scales else x
