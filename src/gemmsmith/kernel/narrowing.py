"""Moves slices towards a graph's inputs, so that what they drop is never computed or stored."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Sequence

from gemmsmith.graph.nodes import Node, in_order, node, substituted
from gemmsmith.kernel.fusion import is_inlined


def narrowed(results: Sequence[Node], packed: Container[Node]) -> list[Node]:
    """A slice moves only past what nothing else reads, so that no value is computed twice."""
    roots = list(results)
    while True:
        order = in_order(roots)
        readers = Counter([*roots, *(arg for reader in order for arg in set(reader.args))])
        views = (view for view in order if view.op == "slice" and readers[view.args[0]] == 1)
        moves = ({view: moved} for view in views if (moved := _moved(view, packed)))
        if not (move := next(moves, None)):
            return roots
        roots = substituted(roots, move, lambda _: False)


def _moved(view: Node, packed: Container[Node]) -> Node | None:
    """The same values, from slices of its source's arguments."""
    (source,) = view.args
    is_plain_product = source.op == "matmul" and not source.detail.cut
    if not view.size or not (is_inlined(source) or is_plain_product):
        return None
    args = [_part(view, arg, _axes_in(source, i)) for i, arg in enumerate(source.args)]
    sliced = (old for old, new in zip(source.args, args, strict=True) if new is not old)
    if is_plain_product and any(old.op in ("dequantize", "patches") for old in source.args):
        return None  # it would have to be stored as floats
    if any(old in packed for old in sliced):
        return None
    return node(source.op, args, view.shape, source.dtype, source.detail)


def _axes_in(source: Node, position: int) -> dict[int, int]:
    """Which axis of `source` each axis of one of its arguments becomes. K becomes none."""
    if source.op == "axes":
        return {old: new for new, old in enumerate(source.detail) if old is not None}
    ndim = source.args[position].ndim
    summed = ndim - 1 - position if source.op == "matmul" else None
    return {axis: axis + source.ndim - ndim for axis in range(ndim) if axis != summed}


def _part(view: Node, arg: Node, axes: dict[int, int]) -> Node:
    shape, steps = list(arg.shape), [(0, 1)] * arg.ndim
    for axis, cut in axes.items():
        if shape[axis] != 1:
            shape[axis], steps[axis] = view.shape[cut], view.detail[cut]
    if tuple(shape) == arg.shape and all(step == (0, 1) for step in steps):
        return arg
    return node("slice", [arg], tuple(shape), arg.dtype, tuple(steps))
