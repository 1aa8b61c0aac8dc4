"""Pass: writes out a short sum of gathered rows, such as that over a token's experts.

It is then element-wise work, which reads each row along its length and fuses with what follows.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial, reduce

import numpy as np

from gemmsmith.graph import dtypes, views
from gemmsmith.graph.elementwise import apply, convert
from gemmsmith.graph.nodes import Node, in_order, node, rewritten
from gemmsmith.schedule.fusion.indexed import source_of

_MOST_TERMS = 16
_MOST_STEPS = 8


def unroll_short_sums(roots: Sequence[Node]) -> list[Node]:
    return rewritten(roots, lambda x: _unrolled(x) if _is_short_sum(x) else x)


def _is_short_sum(x: Node) -> bool:
    if x.op != "reduce" or x.detail.kind != "sum" or x.shape[-1] == 1:
        return False
    (terms,) = x.args
    if terms.shape[x.detail.axis] > _MOST_TERMS:
        return False
    steps = in_order([terms], stop=lambda y: not _is_step(y, terms))
    leaves = [y for y in steps if y.shape == terms.shape and not y.is_elementwise]
    is_cheap = sum(_is_step(y, terms) for y in steps) <= _MOST_STEPS
    return is_cheap and bool(leaves) and all(source_of(y, ()) for y in leaves)


def _is_step(x: Node, terms: Node) -> bool:
    return x.is_elementwise and x.shape == terms.shape


def _unrolled(total: Node) -> Node:
    (terms,), axis = total.args, total.detail.axis

    @cache
    def term(x: Node, i: int) -> Node:
        if _is_step(x, terms):
            return node(x.op, [term(arg, i) for arg in x.args], total.shape, x.dtype, x.detail)
        own = axis - terms.ndim + x.ndim
        return x if own < 0 or x.shape[own] == 1 else views.part(x, own, slice(i, i + 1))

    wide = dtypes.carried(terms.dtype)
    each = (convert(term(terms, i), wide) for i in range(terms.shape[axis]))
    return convert(reduce(partial(apply, np.add), each), total.dtype)
