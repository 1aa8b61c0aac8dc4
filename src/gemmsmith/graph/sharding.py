"""Turns a graph into the part that one of several processes computes from its own shards."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, TypeAlias

from gemmsmith.graph import views
from gemmsmith.graph.dtypes import BOOL, rank
from gemmsmith.graph.elementwise import combine
from gemmsmith.graph.nodes import VIEWS, Node, Shape, constant, in_order, node, with_args

Spread: TypeAlias = int | Literal["partial"] | None
"""The axis that is cut into equal shards. Or each process has a term of a sum, or all of it."""

_LINEAR = ("cast", "round", "detach", "negative", *VIEWS)


class NeedsGathering(Exception):
    """A process would need another's values. All of them find that alike."""


class Local(NamedTuple):
    node: Node
    spread: Spread


class Sharder:
    """For process `number` of `count`."""

    def __init__(self, number: int, count: int) -> None:
        self._number, self._count = number, count

    def localised(
        self, inputs: Sequence[Node], axes: Sequence[int | None], results: Sequence[Node]
    ) -> tuple[list[Local], list[Local]]:
        """The inputs, if they are cut along these axes, and the results."""
        made = {
            x: Local(replace(x, shape=self._shape(x.shape, axis)), axis)
            for x, axis in zip(inputs, axes, strict=True)
        }
        for x in in_order(results):
            if x not in made:
                made[x] = self._local(x, [made[arg] for arg in x.args])
        return [made[x] for x in inputs], [made[x] for x in results]

    def _shape(self, shape: Shape, axis: int | None) -> Shape:
        if axis is None:
            return shape
        size, rest = divmod(shape[axis], self._count)
        if rest or size < 2:  # a shard of length 1 would pass for a broadcast
            raise NeedsGathering
        return (*shape[:axis], size, *shape[axis + 1 :])

    def _local(self, x: Node, args: list[Local]) -> Local:
        spreads = [arg.spread for arg in args]
        if x.op == "tied":  # gradients are taken of the whole graph, before this
            return args[0]
        if all(spread is None for spread in spreads):
            return Local(with_args(x, (arg.node for arg in args)), None)
        if "partial" in spreads:
            return Local(with_args(x, self._terms(x, args)), "partial")
        places = _places(x)
        cuts = {own[i] for own, i in zip(places, spreads, strict=True) if isinstance(i, int)}
        if len(cuts) > 1 or (cut := cuts.pop()) is None:
            raise NeedsGathering
        parts = [
            self._shard(arg.node, own.index(cut)) if arg.spread is None and cut in own else arg.node
            for arg, own in zip(args, places, strict=True)
        ]
        if cut == "partial":
            return Local(with_args(x, parts), cut)
        return Local(node(x.op, parts, self._shape(x.shape, cut), x.dtype, x.detail), cut)

    def _shard(self, whole: Node, axis: int) -> Node:
        if whole.shape[axis] == 1:
            return whole
        size = self._shape(whole.shape, axis)[axis]
        return views.part(whole, axis, slice(self._number * size, (self._number + 1) * size))

    def _terms(self, x: Node, args: list[Local]) -> list[Node]:
        """The arguments of a node that is linear in them. One process adds any that is whole."""
        spreads, nodes = tuple(arg.spread for arg in args), [arg.node for arg in args]
        if not rank(x.dtype) or any(isinstance(spread, int) for spread in spreads):
            raise NeedsGathering
        if x.op in ("add", "subtract"):
            choice = constant(not self._number, BOOL), constant(0, x.dtype)
            return [
                y if spread else combine("where", [choice[0], y, choice[1]], x.dtype)
                for y, spread in args
            ]
        is_scaled = x.op in ("multiply", "divide") and x.args[1].op == "constant"
        if x.op in _LINEAR or is_scaled or (x.op == "reduce" and x.detail.kind == "sum"):
            return nodes
        raise NeedsGathering


def _places(x: Node) -> list[list[Spread]]:
    """For each axis of each argument, how the node is spread if that is cut, or else None."""
    kept: list[Spread] = [*range(x.ndim)]
    if x.is_elementwise:
        return [kept[x.ndim - arg.ndim :] for arg in x.args]
    source = x.args[0].shape
    if x.op == "axes":
        return [[x.detail.index(i) if i in x.detail else None for i in range(len(source))]]
    if x.op == "reshape":
        starts = {math.prod(x.shape[:i]): i for i in range(x.ndim) if x.shape[i] > 1}
        return [[starts.get(math.prod(source[:i])) for i in range(len(source))]]
    if x.op in ("slice", "assemble"):
        steps = [x.detail] if x.op == "slice" else x.detail
        for arg, own in zip(x.args, steps, strict=True):
            pairs = zip(kept, arg.shape, x.shape, own, strict=True)
            kept = [i if (size, step) == (new, (0, 1)) else None for i, size, new, step in pairs]
        return [kept] * len(x.args)
    if x.op == "matmul" and not (x.detail.cut or x.detail.split_k):
        a, b = (kept[x.ndim - arg.ndim : -2] for arg in x.args)
        return [[*a, x.ndim - 2, "partial"], [*b, "partial", x.ndim - 1]]
    if x.op in ("reduce", "scan") and all(arg.ndim == x.ndim for arg in x.args):
        kept[x.detail.axis] = "partial" if x.op == "reduce" and x.detail.kind == "sum" else None
        return [kept] * len(x.args)
    raise NeedsGathering
