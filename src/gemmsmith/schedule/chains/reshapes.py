"""Pass: gives a middle one shape throughout, where reshapes split or join its leading axes.

Its operands and results are reshaped instead. They are far smaller, and mostly stay views.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from functools import cache

from gemmsmith.graph import views
from gemmsmith.graph.elementwise import broadcast
from gemmsmith.graph.nodes import Node, Shape, in_order, node
from gemmsmith.schedule.chains.middles import is_plain_product
from gemmsmith.schedule.chains.rebuilding import replaced

_WORTHWHILE = 1 << 16  # elements
_MOST_MEMBERS = 256
_DEEPEST = 16


def drop_reshapes(roots: Sequence[Node], packed: Container[Node]) -> list[Node]:
    order = in_order(roots)
    starts = [x for x in order if x.op == "reshape" and x.size >= _WORTHWHILE and x.ndim > 1]
    if not any(x.args[0].is_elementwise or x.args[0].op == "matmul" for x in starts):
        return list(roots)
    readers: dict[Node, list[Node]] = defaultdict(list)
    made: dict[Node, int] = {}  # the products and what follows them, each with its place in order
    for place, x in enumerate(order):
        for arg in x.args:
            readers[arg].append(x)
        follows = x.is_elementwise or x.op in ("reduce", "reshape", "axes")
        if is_plain_product(x, packed) or (follows and not made.keys().isdisjoint(x.args)):
            made[x] = place
    replacements: dict[Node, Node] = {}
    seen: set[Node] = set()
    for start in starts:
        if start not in seen and start.args[0] in made and start.args[0].ndim > 1:
            family = _Family(start, made, readers)
            if seen.isdisjoint(family.members) and family.is_middle():
                replacements = family.replacements() | replacements
            seen.update(family.members)
    return replaced(roots, replacements) if replacements else list(roots)


class _Family:
    """What a reshape joins: values as large as it, and those for each of their rows or columns.

    All keep their last two axes, and take the finest batch that any has, so that a broadcast mask
    stays one. Or else all keep only their last axis, and become matrices.
    """

    def __init__(
        self, start: Node, made: Mapping[Node, int], readers: Mapping[Node, Sequence[Node]]
    ) -> None:
        self._start, self._kept = start, 1 + (start.shape[-2] == start.args[0].shape[-2])
        found, pending = {start}, [start]
        while pending and len(found) <= _MOST_MEMBERS:
            x = pending.pop()
            near = [y for y in readers[x] if self._is_step(y)] + [*x.args] * self._is_step(x)
            near = [y for y in near if y not in found and y in made and self._fits(y)]
            near = [y for y in near if y.op == "matmul" or self._is_step(y)]
            found.update(near)
            pending += near
        self.members = dict.fromkeys(sorted(found, key=made.__getitem__))
        self._seconds = [y for x in self.members for y in readers[x] if y.op == "matmul"]
        self._is_plain = all(y in made for y in self._seconds)  # as products
        leads = [x.shape[: -self._kept] for x in self.members]
        self._lead = max(leads, key=len) if self._kept == 2 else (math.prod(leads[0]),)

    def is_middle(self) -> bool:
        """Scores and logits are wider than their products are deep. Layers are left alone."""
        firsts = [x for x in self.members if x.op == "matmul"]
        if not (firsts and self._seconds and self._is_plain and self._is_step(self._start)):
            return False
        if len(self.members) > _MOST_MEMBERS or any(y in self.members for y in self._seconds):
            return False
        if self._kept == 2:
            depth = max(x.args[0].shape[-1] for x in firsts)
            is_wide = all(size == 1 or size >= depth for size in self._start.shape[-2:])
            return is_wide and {*map(self._count, self._seconds)} == {self._count(self._start)}
        products = [x for x in (*firsts, *self._seconds) if x.ndim > 2]
        is_long = all(x.shape[-1] >= 4 * x.args[0].shape[-1] for x in firsts)
        is_reduced = any(x.op == "reduce" for x in self.members)
        is_flat = all(x.args[1].ndim == 2 and x.args[1] not in self.members for x in products)
        return is_long and is_reduced and is_flat

    def replacements(self) -> dict[Node, Node]:
        kept, new = self._kept, dict[Node, Node]()

        @cache
        def outside(x: Node, lead: Shape, depth: int) -> Node:
            """An array that was broadcast to this `lead`."""
            if lead == self._lead or x.ndim <= kept:
                return x
            if self._count(x) == 1:
                return views.reshape(x, x.shape[-kept:])
            if x.is_elementwise and 1 not in x.shape[-2:] and depth < _DEEPEST:
                args = [outside(arg, lead, depth + 1) for arg in x.args]
                return node(x.op, args, broadcast(*(y.shape for y in args)), x.dtype, x.detail)
            whole = views.broadcast_to(x, (*lead, *x.shape[-kept:]))
            return views.reshape(whole, (*self._lead, *x.shape[-kept:]))

        for x in (*self.members, *(y for y in self._seconds if y.ndim > 2 or kept == 2)):
            shape, detail = (*self._lead, *x.shape[-kept:]), x.detail
            if x.op == "reshape":
                new[x] = new.get(x.args[0]) or views.reshape(x.args[0], shape)
                continue
            depth = _DEEPEST * (x.op == "matmul")
            count = 1 if x.op == "matmul" and kept == 1 else len(x.args)  # weights stay as they are
            args = [new.get(y) or outside(y, x.shape[:-kept], depth) for y in x.args[:count]]
            args += x.args[count:]
            if x.op == "reduce":
                detail = detail._replace(axis=detail.axis - x.ndim + len(shape))
            elif x.op == "axes":
                detail = views.swapaxes(args[0], -2, -1).detail
            new[x] = node(x.op, args, shape, x.dtype, detail)
        shaped = {x: views.reshape(y, x.shape) for x, y in new.items()}
        return {x: y for x, y in shaped.items() if y is not x}

    def _count(self, x: Node) -> int:
        return math.prod(x.shape[: -self._kept])

    def _fits(self, x: Node) -> bool:
        sizes = {1, *self._start.shape[-self._kept :]}
        has_lead = x.ndim >= max(self._kept, 2) and self._count(x) == self._count(self._start)
        return has_lead and sizes.issuperset(x.shape[-self._kept :])

    def _is_step(self, x: Node) -> bool:
        """Whether it treats each index of the leading axes alike."""
        if x.op == "reshape":
            return x.shape[-self._kept :] == x.args[0].shape[-self._kept :]
        if x.op == "axes":
            return self._kept == 2 and x.args[0].ndim > 1 and x is views.swapaxes(x.args[0], -2, -1)
        return x.is_elementwise or (x.op == "reduce" and x.detail.axis >= x.ndim - self._kept)
