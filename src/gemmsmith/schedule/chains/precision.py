"""Pass: the float32 products on either side of an exponential add up K in short runs.

A running sum's error grows with the root of its length. An exponential turns the absolute error
of a score into the relative error of a weight, and a row's few large weights then make every later
addition round at their own size.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from gemmsmith.graph.dtypes import FLOAT32
from gemmsmith.graph.nodes import VIEWS, Node, in_order, node, with_args
from gemmsmith.schedule.chains.middles import beneath_views

_LONGEST_RUN = 512
"""MKL's runs have about 200 terms, so these have 1.6 times its error."""

_FEWEST_ROWS = 16
"""A thinner product has several running sums for each element anyway."""


def shorten_runs(roots: Sequence[Node], packed: Container[Node]) -> list[Node]:
    order = in_order(roots)
    chosen = {x for x in _beside_exponentials(order) if _has_long_runs(x, packed)}
    if not chosen:
        return list(roots)
    new: dict[Node, Node] = {}
    for old in order:
        new[old] = x = with_args(old, map(new.__getitem__, old.args))
        if old in chosen:
            how = x.detail._replace(split_k=-(-x.args[0].shape[-1] // _LONGEST_RUN), is_serial=True)
            new[old] = node(x.op, x.args, x.shape, x.dtype, how)
    return [new[x] for x in roots]


def _beside_exponentials(order: Sequence[Node]) -> set[Node]:
    """The products that only element-wise work and views part from one."""
    scores, weights, products = set[Node](), set[Node](), set[Node]()
    for x in order:
        follows = not weights.isdisjoint(x.args)
        if x.op == "exp" or (follows and _keeps_values(x)):
            weights.add(x)
        elif follows and x.op == "matmul":
            products.add(x)
    for x in reversed(order):
        is_exponential = x.op == "exp" or (x.op == "reduce" and x.detail.kind == "logsumexp")
        if is_exponential or (x in scores and _keeps_values(x)):
            scores.update(x.args)
    return products | {x for x in scores if x.op == "matmul"}


def _keeps_values(x: Node) -> bool:
    return x.is_elementwise or x.op in (*VIEWS, "total")


def _has_long_runs(product: Node, packed: Container[Node]) -> bool:
    operands, how = [beneath_views(x) for x in product.args[:2]], product.detail
    if how.split_k or how.algorithm or any(x in packed or x.op == "patches" for x in operands):
        return False
    is_large = product.args[0].shape[-1] > _LONGEST_RUN and min(product.shape[-2:]) >= _FEWEST_ROWS
    return product.dtype == FLOAT32 and is_large
