"""Sums of products over labelled axes, as matrix products of views."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.graph import distances, dtypes, products, reductions, views
from gemmsmith.graph.dtypes import BOOL, INT64
from gemmsmith.graph.elementwise import apply, convert
from gemmsmith.graph.nodes import Node, is_symbolic

Labels = Sequence[Hashable]

_MOST_SEARCHED = 6
"""With more operands, trying every order takes too long, and each step is chosen greedily."""

_TYPICAL_SIZE = 1024
"""Stands for a dynamic size when the order is chosen."""


class Factor(NamedTuple):
    """An array with a label for each axis."""

    node: Node
    labels: Labels

    def size(self, label: Hashable) -> int:
        return self.node.shape[self.labels.index(label)]

    def arranged(self, labels: Labels) -> Node:
        """With a new axis for each label that it lacks."""
        axes = (self.labels.index(x) if x in self.labels else None for x in labels)
        return views.rearrange(self.node, axes)


def contract(factors: Sequence[Factor], result: Labels) -> Node:
    """Their product, summed over the labels that the `result` lacks. Axes of size 1 broadcast."""
    _check_sizes(factors)
    remaining = [_without_units(_diagonal(x)) for x in _summable(factors, result)]
    for step in _order(remaining, result):
        taken = [remaining[i] for i in step]
        remaining = [x for i, x in enumerate(remaining) if i not in step]
        while len(taken) > 1:
            a, b, *others = taken
            later = [label for x in (*others, *remaining) for label in x.labels]
            taken = [_pair(a, b, [*later, *result]), *others]
        remaining += taken
    (last,) = remaining
    return _summed(last, result).arranged(result)


def _check_sizes(factors: Sequence[Factor]) -> None:
    sizes: dict[Hashable, int] = {}
    for x in factors:
        for label, size in zip(x.labels, x.node.shape, strict=True):
            other = x.size(label) if size == 1 else sizes.setdefault(label, size)
            if size != other or size != x.size(label):
                shapes = " and ".join(str(x.node.shape) for x in factors)
                raise ValueError(f"shapes {shapes} differ in the size of their axis {label}")


def _summable(factors: Sequence[Factor], result: Labels) -> Sequence[Factor]:
    """In a dtype in which no step wraps or rounds sooner than the whole would."""
    summed = {label for x in factors for label in x.labels} - {*result}
    has_all = (label in x.labels and x.size(label) != 1 for x in factors for label in summed)
    if len(factors) == 2 and summed and all(has_all):
        return factors  # a single product, which takes its operands as they are
    dtype = reduce(dtypes.promoted, (x.node.dtype for x in factors))
    if len(factors) > 1 and summed and dtype in dtypes.INTEGERS and dtype.itemsize == 1:
        dtype = INT64
    return [x._replace(node=convert(x.node, dtype)) for x in factors]


def _diagonal(x: Factor) -> Factor:
    """With one axis for each label."""
    for label in x.labels:
        axes = [axis for axis, other in enumerate(x.labels) if other == label][:2]
        if len(axes) == 2:
            others = [other for axis, other in enumerate(x.labels) if axis not in axes]
            x = Factor(views.diagonal(x.node, 0, *axes), [*others, label])
    return x


def _without_units(x: Factor) -> Factor:
    labels = [label for label in x.labels if x.size(label) != 1]
    return Factor(x.arranged(labels), labels)


def _order(factors: Sequence[Factor], result: Labels) -> list[tuple[int, ...]]:
    """Which factors to multiply at each step. Their product goes to the end of the list."""
    if len(factors) < 3:
        return [tuple(range(len(factors)))]
    numbers = {x: i for i, x in enumerate(dict.fromkeys(y for x in factors for y in x.labels))}
    arguments: list[Any] = []
    for x in factors:
        shape = [_TYPICAL_SIZE if is_symbolic(size) else size for size in x.node.shape]
        arguments += [np.broadcast_to(False, shape), [numbers[label] for label in x.labels]]
    arguments.append([numbers[label] for label in result if label in numbers])
    search = "optimal" if len(factors) <= _MOST_SEARCHED else "greedy"
    (_, *steps), _ = np.einsum_path(*arguments, optimize=(search, 2**62))
    return steps


def _summed(x: Factor, kept: Labels) -> Factor:
    """Over its other labels, in its own dtype."""
    axes = tuple(axis for axis, label in enumerate(x.labels) if label not in kept)
    if not axes:
        return x
    if x.node.dtype == BOOL:
        total = reductions.truth("max", x.node, axes, False)
    else:
        total = reductions.total("sum", x.node, axes, False, x.node.dtype)
    return Factor(total, [label for label in x.labels if label in kept])


def _pair(a: Factor, b: Factor, kept: Labels) -> Factor:
    """The last label that is `kept` and in only one of them runs along the product's columns."""
    a, b = _summed(a, [*kept, *b.labels]), _summed(b, [*kept, *a.labels])
    own = [label for label in kept if (label in a.labels) != (label in b.labels)]
    if own and own[-1] in a.labels and any(label in b.labels for label in own):
        a, b = b, a
    depth = [label for label in a.labels if label not in kept]
    if not depth:
        labels = [x for x in dict.fromkeys(kept) if x in (*a.labels, *b.labels)]
        return Factor(apply(np.multiply, a.arranged(labels), b.arranged(labels)), labels)

    if a == b and len(depth) == 1:
        squares = apply(np.multiply, a.node, a.node)
        if distances.summed(squares, a.labels.index(depth[0])):
            return _summed(Factor(squares, a.labels), kept)

    shared = [label for label in a.labels if label in b.labels and label in kept]
    rows, columns = ([label for label in x.labels if label in own] for x in (a, b))
    # Other rows and columns go in the batch, since a reshape of them may need a copy.
    merged = _neighbours(columns, b.labels) if not shared else columns[-1:]
    b_batch = [*(label for label in columns if label not in merged), *shared]
    batch = [*rows[:-1], *b_batch]
    left = _matrices(a, batch, rows[-1:], depth)
    product = products.matmul(left, _matrices(b, b_batch, depth, merged))
    sizes = *product.shape[:-2], *map(a.size, rows[-1:]), *map(b.size, merged)
    return Factor(views.reshape(product, sizes), [*batch, *rows[-1:], *merged])


def _neighbours(labels: Labels, among: Labels) -> Labels:
    """The longest tail of them that lie side by side."""
    places = [among.index(label) for label in labels]
    return [x for i, x in enumerate(labels) if places[-1] - places[i] == len(labels) - 1 - i]


def _matrices(x: Factor, batch: Labels, rows: Labels, columns: Labels) -> Node:
    """Without the leading axes of the batch that it lacks."""
    while batch and batch[0] not in x.labels:
        batch = batch[1:]
    arranged = x.arranged([*batch, *rows, *columns])
    sizes = (math.prod(map(x.size, labels)) for labels in (rows, columns))
    return views.reshape(arranged, (*arranged.shape[: len(batch)], *sizes))
