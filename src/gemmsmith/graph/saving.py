"""Which values a forward pass should keep, so that the backward pass need not multiply again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from gemmsmith.graph import dtypes
from gemmsmith.graph.elementwise import convert
from gemmsmith.graph.gradients import detached
from gemmsmith.graph.nodes import VIEWS, Node, in_order, value_of
from gemmsmith.graph.operations import COMPARISONS, OPERATIONS
from gemmsmith.graph.rounding import rounded
from gemmsmith.graph.softmaxes import as_weighted_mean

_SHALLOW = 256
"""Up to this K, a product is computed again as quickly as it is written and read back."""

_MOST_TIMES_A_RESULT = 4
"""A larger product is not saved: it was fused so that it would never be stored."""

_LARGE_MIDDLE = 1 << 22  # elements


def row_statistics(results: Sequence[Node], gradients: Sequence[Node]) -> dict[Node, Node]:
    """What gradients need to compute a softmax's weights again, each with the form to keep."""
    needed, kept = set(in_order(gradients)), dict[Node, Node]()
    for y in in_order(results):
        if y in needed and (mean := as_weighted_mean(y)):
            kept |= {x: x for x in mean.softmax.statistics()}
            # As a node of its own, it is stored by the kernel that stores `y`, and not copied.
            kept[y] = rounded(y) if dtypes.is_narrow(y.dtype) else detached(y)
    return kept


def is_better_early(results: Sequence[Node], gradients: Sequence[Node]) -> bool:
    """Whether to compute the gradients of a lone number along with it, and scale them later.

    That spares a large product that is reduced, and so is not kept. In float16 they could
    underflow before they are scaled.
    """
    if [x.size for x in results if dtypes.rank(x.dtype)] != [1]:
        return False
    if any(x.dtype == dtypes.FLOAT16 or x.dtype.kind == "c" for x in in_order(results)):
        return False
    return bool(_reductions_of_large_products(results, gradients))


def logsumexp_states(results: Sequence[Node], gradients: Sequence[Node]) -> list[Node]:
    """With those of large logits, the logits' gradient is the epilogue of their product."""
    found = _reductions_of_large_products(results, gradients)
    return [x for x in found if x.detail.kind == "logsumexp"]


def _reductions_of_large_products(results: Sequence[Node], gradients: Sequence[Node]) -> list[Node]:
    """Those that the gradients need."""
    forward, needed = in_order(results), set(in_order(gradients))
    is_large = {x: x.op == "matmul" and x.size >= _LARGE_MIDDLE for x in forward}
    for x in forward:
        is_large[x] |= x.op != "matmul" and any(is_large[y] and y.size == x.size for y in x.args)
    return [x for x in forward if x.op == "reduce" and x in needed and is_large[x.args[0]]]


def worth_saving(results: Sequence[Node], gradients: Sequence[Node]) -> list[Node]:
    """The deep products that the gradients need, each with any bias or residual added."""
    forward = in_order(results)
    readers: dict[Node, list[Node | None]] = defaultdict(list, {x: [None] for x in results})
    for reader in forward:
        for arg in reader.args:
            readers[arg].append(reader)
    needed, largest = set(in_order(gradients)), max(x.size for x in results)
    saved: dict[Node, None] = {}
    for value in forward:
        is_deep = value.op == "matmul" and value.args[0].shape[-1] > _SHALLOW
        is_small = 0 < value.size <= _MOST_TIMES_A_RESULT * largest
        if is_deep and is_small and value in needed and dtypes.is_float(value.dtype):
            while (later := _sum_that_reads(value, readers[value])) and later in needed:
                value = later
            saved[value] = None
    return list(saved)


def _sum_that_reads(value: Node, readers: Sequence[Node | None]) -> Node | None:
    """The value's only reader, if that is a sum. No gradient then needs the value itself."""
    only, *others = readers
    if only is None or others or only.op not in ("add", "subtract"):
        return None
    return only if (only.shape, only.dtype) == (value.shape, value.dtype) else None


def as_kept(value: Node, results: Sequence[Node], gradients: Sequence[Node]) -> Node:
    """A narrow value stays wide, as the forward pass had it, unless rounding cannot matter.

    Rounding can always matter in float16, which may overflow.
    """
    needed, later = set(in_order(gradients)), {value}
    for node in in_order(results):
        if not later.isdisjoint(node.args):
            later.add(node)
    may_round = value.dtype.name == "bfloat16" and all(
        _tolerates_rounding(x) or (_is_linear(x) and x not in needed) for x in later - {value}
    )
    return rounded(value) if may_round else convert(value, dtypes.carried(value.dtype))


def _tolerates_rounding(x: Node) -> bool:
    """Whether a small relative error in its arguments stays small in it and its derivative."""
    if x.op in (*COMPARISONS, "maximum", "minimum") and x.args[1].op == "constant":
        return bool(np.isin(value_of(x.args[1]), (0, np.inf, -np.inf)).all())
    if x.op in OPERATIONS:
        return OPERATIONS[x.op].tolerates_rounding
    return x.op in (*VIEWS, "where", "cast", "round", "detach")


def _is_linear(x: Node) -> bool:
    return x.op in ("add", "subtract", "matmul") or (x.op == "reduce" and x.detail.kind == "sum")
