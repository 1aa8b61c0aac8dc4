"""Pass: marks the sum of a product and a shallower one, as in `x @ w + (x @ a) @ b`.

A kernel that computes both can then give them one accumulator.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from gemmsmith.graph.nodes import Node, in_order, node, with_args

SHARED = "one accumulator"
"""The detail of such an "add". Nothing else reads its arguments, and the first is the shallower."""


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
        products = sorted((x for x in terms if _can_share(x, old, readers)), key=_depth)
        if len(products) == 2 and _depth(products[0]) < _depth(products[1]):
            total = node("add", map(new.__getitem__, products), old.shape, old.dtype, SHARED)
            for other in (x for x in terms if x not in products):
                total = node("add", [total, new[other]], old.shape, old.dtype)
            new[old] = total
    return [new[root] for root in roots]


def _terms(x: Node, total: Node, readers: Counter[Node]) -> Sequence[Node]:
    """A bias may have been added to either product."""
    is_biased = x.op == "add" and sum(_can_share(arg, total, readers) for arg in x.args) == 1
    return x.args if is_biased and readers[x] == 1 else [x]


def _can_share(x: Node, total: Node, readers: Counter[Node]) -> bool:
    if x.op != "matmul" or readers[x] > 1 or (x.shape, x.dtype) != (total.shape, total.dtype):
        return False
    return not (x.detail.cut or x.detail.split_k or any(arg.op == "patches" for arg in x.args))


def _depth(product: Node) -> int:
    return product.args[0].shape[-1]
