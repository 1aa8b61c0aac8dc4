"""Pass: marks the sum of a product and a shallower one, as in `x @ w + (x @ a) @ b`.

A kernel that computes both can then give them one accumulator.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from gemmsmith.graph.nodes import Node, in_order, node, value_of, with_args

SHARED = "one accumulator"
"""The detail of such an "add", whose arguments nothing else reads. The first is the shallower
product, or else a "multiply", with this detail too, of that product and a number."""


def mark_shared_sums(roots: Sequence[Node]) -> list[Node]:
    order = in_order(roots)
    if sum(x.op == "matmul" for x in order) < 2:
        return list(roots)
    readers = Counter([*roots, *(arg for x in order for arg in x.args)])
    new: dict[Node, Node] = {}
    for old in order:
        new[old] = with_args(old, map(new.__getitem__, old.args))
        if old.op != "add":
            continue
        terms = [term for arg in old.args for term in _terms(arg, old, readers)]
        found = sorted((x for x in terms if _can_share(x, old, readers)), key=_depth)
        if len(found) == 2 and _depth(found[0]) < _depth(found[1]) and found[1].op == "matmul":
            shallow, scale = factors(new[found[0]])
            if scale:
                shallow = node("multiply", [shallow, scale], old.shape, old.dtype, SHARED)
            total = node("add", [shallow, new[found[1]]], old.shape, old.dtype, SHARED)
            for other in (x for x in terms if x not in found):
                total = node("add", [total, new[other]], old.shape, old.dtype)
            new[old] = total
    return [new[root] for root in roots]


def factors(x: Node) -> tuple[Node, Node | None]:
    """`x` without any finite number that it is multiplied by, and that number."""
    for value, scale in (x.args, x.args[::-1]) if x.op == "multiply" else ():
        if scale.op == "constant" and not scale.shape and np.isfinite(value_of(scale)):
            return value, scale
    return x, None


def summed(total: Node) -> tuple[Node, Node]:
    """What a marked sum adds, without the scale."""
    return factors(total.args[0])[0], total.args[1]


def _terms(x: Node, total: Node, readers: Counter[Node]) -> Sequence[Node]:
    """A bias may have been added to either product."""
    is_biased = x.op == "add" and sum(_can_share(arg, total, readers) for arg in x.args) == 1
    return x.args if is_biased and readers[x] == 1 else [x]


def _can_share(term: Node, total: Node, readers: Counter[Node]) -> bool:
    x, _ = factors(term)
    if x.op != "matmul" or (x.shape, x.dtype) != (total.shape, total.dtype):
        return False
    is_plain = not (x.detail.cut or x.detail.split_k or any(arg.op == "patches" for arg in x.args))
    return is_plain and readers[x] == readers[term] == 1


def _depth(term: Node) -> int:
    return factors(term)[0].args[0].shape[-1]
