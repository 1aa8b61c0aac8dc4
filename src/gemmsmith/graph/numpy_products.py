"""NumPy's products other than `matmul`, for traced arrays. Each labels its operands' axes."""

from __future__ import annotations

import operator
import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from string import ascii_lowercase, ascii_uppercase
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gemmsmith.graph import products, views
from gemmsmith.graph.contractions import Factor, Labels, contract
from gemmsmith.graph.nodes import Node
from gemmsmith.graph.numpy_functions import stands_in_for
from gemmsmith.graph.traced import Traced, as_node

_LETTERS = ascii_uppercase + ascii_lowercase
_SUBSCRIPTS = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


@stands_in_for(np.einsum)
def einsum(*operands: Any, optimize: Any = None) -> Traced:
    """The order of the products is always chosen, whatever `optimize` says."""
    equation, *arrays = operands if isinstance(operands[0], str) else _in_letters(operands)
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if len(terms := inputs.split(",")) != len(arrays):
        raise ValueError(f"{equation!r} is for {len(terms)} operands, not {len(arrays)}")
    nodes = map(as_node, arrays)
    factors = [Factor(x, _labels(term, x.ndim)) for x, term in zip(nodes, terms, strict=True)]
    counts = Counter(label for x in factors for label in x.labels)
    unnamed = sum(type(label) is int for label in counts)
    if not arrow:
        once = sorted(x for x, count in counts.items() if type(x) is str and count == 1)
        output = "..." + "".join(once)
    result = _labels(output, len(output.replace("...", "")) + unnamed * ("..." in output))
    if len({*result}) < len(result) or not {*result} <= counts.keys():
        raise ValueError(f"the result of {equation!r} repeats a letter, or has one of its own")
    contracted = contract(factors, result)
    is_view = len(arrays) == 1 and counts.keys() == {*result}
    return arrays[0].viewed(lambda _: contracted) if is_view else Traced(contracted)


def _in_letters(operands: Sequence[Any]) -> list[Any]:
    """From arrays that alternate with lists of numbers, and perhaps a last list for the result."""

    def spelt(numbers: Any) -> str:
        if not all(x is ... or 0 <= operator.index(x) < len(_LETTERS) for x in numbers):
            raise ValueError(f"subscripts {numbers} are not all from 0 to {len(_LETTERS) - 1}")
        return "".join("..." if x is ... else _LETTERS[x] for x in numbers)

    output = f"->{spelt(operands[-1])}" if len(operands) % 2 else ""
    return [",".join(map(spelt, operands[1::2])) + output, *operands[:-1:2]]


def _labels(term: str, ndim: int) -> Labels:
    """The axes under an ellipsis are numbered from the last, which aligns them."""
    if not (parts := _SUBSCRIPTS.fullmatch(term)):
        raise ValueError(f"subscripts {term!r} must be letters, with at most one ellipsis")
    before, ellipsis, after = parts.groups()
    unnamed = ndim - len(before + after)
    if unnamed < 0 or (unnamed and not ellipsis):
        raise ValueError(f"subscripts {term!r} do not match an array of {ndim} axes")
    return [*before, *range(-unnamed, 0), *after]


@stands_in_for(np.tensordot, np.linalg.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Traced:
    left, right = as_node(a), as_node(b)
    if not isinstance(axes, Sequence):
        if (count := operator.index(axes)) < 0:
            raise ValueError(f"tensordot cannot sum over {count} axes")
        axes = range(-count, 0), range(count)
    ours, theirs = map(normalize_axis_tuple, axes, (left.ndim, right.ndim))
    if [left.shape[axis] for axis in ours] != [right.shape[axis] for axis in theirs]:
        raise ValueError(
            f"axes {ours} of shape {left.shape} do not match axes {theirs} of shape {right.shape}"
        )
    pairs = dict(zip(theirs, ours, strict=True))
    labels = [pairs.get(axis, left.ndim + axis) for axis in range(right.ndim)]
    result = [label for label in (*range(left.ndim), *labels) if label not in ours]
    return Traced(contract([Factor(left, range(left.ndim)), Factor(right, labels)], result))


@stands_in_for(np.inner)
def inner(a: Any, b: Any) -> Traced:
    return tensordot(a, b, (-1, -1) if np.ndim(a) and np.ndim(b) else 0)


@stands_in_for(np.dot)
def dot(a: Any, b: Any) -> Traced:
    left, right = as_node(a), as_node(b)
    if not left.ndim or not right.ndim:
        return tensordot(a, b, 0)
    if left.ndim > 1 and right.ndim > 2:
        return tensordot(a, b, (-1, -2))
    return Traced(products.matmul(left, right))


@stands_in_for((np.multiply, "outer"))
def outer_of_any_shapes(a: Any, b: Any) -> Traced:
    return tensordot(a, b, 0)


@stands_in_for(np.outer)
def outer(a: Any, b: Any) -> Traced:
    return tensordot(_flat(a), _flat(b), 0)


@stands_in_for(np.vdot)
def vdot(a: Any, b: Any) -> Traced:
    return tensordot(_flat(a).conj(), _flat(b), 1)


def _flat(x: Any) -> Traced:
    return Traced(views.reshape(as_node(x), -1))


@stands_in_for(np.linalg.multi_dot)
def multi_dot(arrays: Sequence[Any]) -> Traced:
    """The first and the last may be vectors."""
    nodes: list[Node] = [as_node(x) for x in arrays]
    shapes = [x.shape for x in nodes]
    if len(nodes) < 2 or {len(x) for x in shapes[1:-1]} - {2} or {*map(len, shapes)} - {1, 2}:
        raise ValueError(f"multi_dot takes two or more matrices, not shapes {shapes}")
    for left, right in pairwise(shapes):
        products.matrix_shape(left, right)
    factors = [Factor(x, range(i, i + 2)[: x.ndim]) for i, x in enumerate(nodes)]
    factors[0] = Factor(nodes[0], range(2)[-nodes[0].ndim :])
    ends = (0, nodes[0]), (len(nodes), nodes[-1])
    return Traced(contract(factors, [label for label, x in ends if x.ndim == 2]))
