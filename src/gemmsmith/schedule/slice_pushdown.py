"""Pass: moves slices towards the inputs, so that what they drop is never computed or stored."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence
from typing import NamedTuple

from gemmsmith.graph.nodes import Node, Shape, in_order, node, with_args
from gemmsmith.schedule.fusion.group import is_inlined


class _Slice(NamedTuple):
    """The shape of a slice, and a start and a step for each axis. None stands for the whole."""

    shape: Shape
    steps: tuple[tuple[int, int], ...]


def push_down_slices(roots: Sequence[Node], packed: Container[Node]) -> list[Node]:
    """A node shrinks only if all its readers want one part, so that no value is computed twice."""
    order = in_order(roots)
    wanted: dict[Node, set[_Slice | None]] = defaultdict(set, {root: {None} for root in roots})
    computed: dict[Node, _Slice | None] = {}
    reads: dict[Node, list[_Slice | None]] = {}
    for old in reversed(order):
        part, *others = wanted[old]
        computed[old], reads[old] = _shrunk(old, None if others else part, packed)
        for arg, read in zip(old.args, reads[old], strict=True):
            wanted[arg].add(read)

    new: dict[Node, Node] = {}

    def sliced(old: Node, part: _Slice | None) -> Node:
        if part is None or part == computed[old]:
            return new[old]
        return node("slice", [new[old]], part.shape, old.dtype, part.steps)

    for old in order:
        args = list(map(sliced, old.args, reads[old]))
        if old.op == "slice":
            new[old] = args[0]
        elif part := computed[old]:
            new[old] = node(old.op, args, part.shape, old.dtype, old.detail)
        else:
            new[old] = with_args(old, args)
    return [new[root] for root in roots]


def _shrunk(
    old: Node, part: _Slice | None, packed: Container[Node]
) -> tuple[_Slice | None, list[_Slice | None]]:
    """What to compute of a node of which only `part` is wanted, and from what of its arguments."""
    if old.op == "slice":
        return part, [_within(part, old) if part else _Slice(old.shape, old.detail)]
    whole: list[_Slice | None] = [None] * len(old.args)
    is_plain_product = old.op == "matmul" and not old.detail.cut
    if part is None or 0 in part.shape or not (is_inlined(old) or is_plain_product):
        return None, whole
    if is_plain_product and any(arg.op in ("dequantize", "patches") for arg in old.args):
        return None, whole  # it would have to be stored as floats
    reads = [_of_argument(part, arg, _axes_in(old, i)) for i, arg in enumerate(old.args)]
    if any(read and arg in packed for arg, read in zip(old.args, reads, strict=True)):
        return None, whole
    return part, reads


def _within(part: _Slice, view: Node) -> _Slice:
    """A part of a slice, as a part of its source."""
    axes = zip(part.shape, part.steps, view.detail, strict=True)
    steps = (
        (start + first * step, step * every if size > 1 else 1)
        for size, (first, every), (start, step) in axes
    )
    return _Slice(part.shape, tuple(steps))


def _axes_in(source: Node, position: int) -> dict[int, int]:
    """Which axis of `source` each axis of one of its arguments becomes. K becomes none."""
    if source.op == "axes":
        return {old: new for new, old in enumerate(source.detail) if old is not None}
    ndim = source.args[position].ndim
    summed = ndim - 1 - position if source.op == "matmul" else None
    return {axis: axis + source.ndim - ndim for axis in range(ndim) if axis != summed}


def _of_argument(part: _Slice, arg: Node, axes: dict[int, int]) -> _Slice | None:
    shape, steps = list(arg.shape), [(0, 1)] * arg.ndim
    for axis, cut in axes.items():
        if shape[axis] != 1:
            shape[axis], steps[axis] = part.shape[cut], part.steps[cut]
    if tuple(shape) == arg.shape and all(step == (0, 1) for step in steps):
        return None
    return _Slice(tuple(shape), tuple(steps))
