"""Pass: a product reads matrices that are repeated along its batch where they lie.

`repeat` is a broadcast along a new axis, and a reshape that joins it to its neighbour. No strides
describe the result. So the two axes are kept apart through the product and the work that follows,
as grouped-query attention does with the heads that share their keys.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import NamedTuple

from gemmsmith.graph import views
from gemmsmith.graph.elementwise import broadcast
from gemmsmith.graph.nodes import Node, Shape, in_order, node, with_args

_DEEPEST = 16


class _Apart(NamedTuple):
    """A node whose `axis`, counted from the end, is two in `value`. Either may be broadcast."""

    value: Node
    axis: int
    sizes: Shape
    follows_product: bool = False


def keep_repeats_apart(roots: Sequence[Node], packed: Container[Node]) -> list[Node]:
    order = in_order(roots)
    if not any(map(_is_repeat, order)):
        return list(roots)
    new: dict[Node, Node] = {}
    apart: dict[Node, _Apart] = {}
    for old in order:
        x = with_args(old, map(new.__getitem__, old.args))
        found = _repeat(x) if _is_repeat(x) else _following(x, apart, packed)
        if found and found.follows_product:
            x = views.reshape(views.broadcast_to(found.value, _split(x.shape, found)), x.shape)
        elif x.op == "reshape" and (source := apart.get(x.args[0])) and source.follows_product:
            x = views.reshape(x.args[0].args[0], x.shape)
        if found:
            apart[x] = found
        new[old] = x
    return [new[root] for root in roots]


def _is_repeat(x: Node) -> bool:
    return x.op == "reshape" and x.size > 0 and _repeat(x) is not None


def _repeat(x: Node) -> _Apart | None:
    (spread,) = x.args
    if spread.op != "axes" or spread.ndim != x.ndim + 1 or spread.size == spread.args[0].size:
        return None
    own = tuple(1 if i is None else spread.args[0].shape[i] for i in spread.detail)
    for axis in range(x.ndim):
        before, sizes, after = (
            spread.shape[:axis],
            spread.shape[axis : axis + 2],
            spread.shape[axis + 2 :],
        )
        if (before, after) == (x.shape[:axis], x.shape[axis + 1 :]) and own[
            axis : axis + 2
        ] != sizes:
            value = views.rearrange(
                spread.args[0], spread.detail, (*before, *own[axis : axis + 2], *after)
            )
            return None if 1 in sizes else _Apart(value, axis - x.ndim, sizes)
    return None


def _following(x: Node, apart: dict[Node, _Apart], packed: Container[Node]) -> _Apart | None:
    """The same for a node whose arguments are apart, if it treats each index of that axis alike."""
    known = [apart[arg] for arg in x.args if arg in apart]
    if not known or not x.size:
        return None
    first = max(known, key=lambda each: each.follows_product)
    if x.op == "axes":
        return _rearranged(x, first)
    if first.axis >= -2 or not _is_along_batch(x, first.axis, packed):
        return None
    if not (first.follows_product or x.op == "matmul"):
        others = (arg for arg in x.args if arg not in apart)
        if any(arg.shape[first.axis :][:1] != (1,) and arg.ndim >= -first.axis for arg in others):
            return None  # they may be a product, whose epilogue this is
    value = _Splitter(first, apart, packed).rebuilt(x, 0)
    return first._replace(value=value, follows_product=first.follows_product or x.op == "matmul")


def _is_along_batch(x: Node, axis: int, packed: Container[Node]) -> bool:
    if x.op == "matmul":
        is_coded = any(arg in packed or arg.op == "dequantize" for arg in x.args)
        return not (is_coded or x.detail.cut)
    if x.op == "reduce":
        return len(x.args) == 1 and x.detail.axis - x.ndim > axis
    return x.is_elementwise


def _rearranged(x: Node, source: _Apart) -> _Apart:
    old = source.axis + x.args[0].ndim
    place = x.detail.index(old)
    sources = [i if i is None or i < old else i + 1 for i in x.detail]
    sources[place : place + 1] = old, old + 1
    shape = (*x.shape[:place], *source.value.shape[old : old + 2], *x.shape[place + 1 :])
    value = views.rearrange(source.value, sources, shape)
    return source._replace(value=value, axis=place - x.ndim)


def _split(shape: Shape, like: _Apart) -> Shape:
    at = len(shape) + like.axis
    return (*shape[:at], *((1, 1) if shape[at] == 1 else like.sizes), *shape[at + 1 :])


class _Splitter:
    """Gives other nodes the two axes too. A mask is split at its sources, and so is not stored."""

    def __init__(self, like: _Apart, apart: dict[Node, _Apart], packed: Container[Node]) -> None:
        self._like, self._apart, self._packed = like, apart, packed
        self._made: dict[tuple[Node, bool], Node] = {}

    def rebuilt(self, x: Node, depth: int) -> Node:
        args = [self._split(arg, _DEEPEST if x.op == "matmul" else depth + 1) for arg in x.args]
        axis, detail = self._like.axis, x.detail
        pair = broadcast(*(arg.shape[axis - 1 : axis + 1] for arg in args if arg.ndim > -axis))
        shape = (*x.shape[:axis], *pair, *x.shape[axis + 1 :])
        if x.op == "reduce":
            detail = detail._replace(axis=detail.axis + 1)
        return node(x.op, args, shape, x.dtype, detail)

    def _split(self, x: Node, depth: int) -> Node:
        like, known = self._like, self._apart.get(x)
        if x.ndim < -like.axis:
            return x
        if known and (known.axis, known.sizes) == (like.axis, like.sizes):
            return known.value
        if (key := (x, depth < _DEEPEST)) not in self._made:
            is_inlined = depth < _DEEPEST and x.shape[like.axis] > 1 and x.op != "reduce"
            if is_inlined and _is_along_batch(x, like.axis, self._packed):
                self._made[key] = self.rebuilt(x, depth)
            else:
                self._made[key] = views.reshape(x, _split(x.shape, like))
        return self._made[key]
