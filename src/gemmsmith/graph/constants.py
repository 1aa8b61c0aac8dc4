"""Real arrays that a function makes while it is traced, as `np.arange` and `np.ones` do.

NumPy calls no symbolic array for those, so their structure is found from their values. What has
none is stored with the kernels.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from gemmsmith.graph import coordinates, dtypes, views
from gemmsmith.graph.dtypes import BOOL
from gemmsmith.graph.elementwise import apply, astype, combine
from gemmsmith.graph.evaluate import evaluate
from gemmsmith.graph.nodes import Node, constant, in_order

Array: TypeAlias = np.ndarray[Any, Any]

_LARGEST_WHOLE = 2**53


def is_known(x: Node) -> bool:
    """Whether its values follow from constants alone."""
    return all(each.op not in ("input", "size") for each in in_order([x]))


def recognised(array: Array) -> Node:
    """A node with exactly these values."""
    dtype = dtypes.supported(array.dtype, f"an array of shape {array.shape}")
    values = array.astype(dtype, copy=False)
    if not values.size or not values.ndim or dtype.kind == "c":
        return constant(values, dtype)
    values = _without_repeats(values)
    if values.size == 1:
        return views.broadcast_to(constant(values.reshape(()), dtype), array.shape)
    found = _affine(values) or _masked(values) or constant(values, dtype)
    return views.broadcast_to(found, array.shape)


def _bits(values: Array) -> Array:
    """These tell the two zeros apart, and find NaN equal to itself."""
    return values.view(f"u{values.itemsize}")


def _without_repeats(values: Array) -> Array:
    """With length 1 along each axis on which nothing changes."""
    for axis, size in enumerate(values.shape):
        lines = np.moveaxis(_bits(values), axis, 0)
        is_even = (lines[0] == lines[-1]).all() and (not lines.strides[0] or lines == lines[0])
        if size > 1 and np.all(is_even):
            values = values[(*[slice(None)] * axis, slice(1))]
    return values


def _affine(values: Array) -> Node | None:
    """Whole numbers that grow evenly along each axis."""
    units = np.diag([int(size > 1) for size in values.shape])
    probes = [values.flat[0], *(values[tuple(unit)] for unit in units), values.flat[-1]]
    if values.dtype == BOOL or not all(abs(float(x)) < _LARGEST_WHOLE for x in probes):
        return None
    first, *neighbours, last = map(int, probes)
    steps = [neighbour - first for neighbour in neighbours]
    if last != first + sum(step * (n - 1) for step, n in zip(steps, values.shape, strict=True)):
        return None
    guess = astype(coordinates.affine(values.shape, first, steps), values.dtype)
    return guess if np.array_equal(_bits(evaluate([guess], [])[0]), _bits(values)) else None


def _masked(values: Array) -> Node | None:
    """A matrix of two values, one of which lies in a band, or in one run in each row."""
    axes = [axis for axis, size in enumerate(values.shape) if size > 1]
    if len(axes) != 2:
        return None
    matrix = values.squeeze()
    is_first = _bits(matrix) == _bits(matrix)[0, 0]
    other = np.unravel_index(is_first.argmin(), matrix.shape)
    if not (is_first | (_bits(matrix) == _bits(matrix)[other])).all():
        return None
    both = constant(matrix[0, 0], values.dtype), constant(matrix[other], values.dtype)
    for mask, (inside, outside) in _masks(is_first, both):
        is_itself = inside is constant(True, BOOL)
        found = mask if is_itself else combine("where", [mask, inside, outside], values.dtype)
        return views.rearrange(
            found, [axes.index(i) if i in axes else None for i in range(values.ndim)]
        )
    return None


def _masks(is_first: Array, both: tuple[Node, Node]) -> Iterator[tuple[Node, tuple[Node, ...]]]:
    """Each way to tell where one of two values lies, with that value first."""
    for form in (_band, _runs):
        for is_inside, ordered in ((is_first, both), (~is_first, both[::-1])):
            if mask := form(is_inside):
                yield mask, ordered


def _band(is_inside: Array) -> Node | None:
    rows, columns = is_inside.shape
    diagonals = np.flatnonzero(np.concatenate([is_inside[:0:-1, 0], is_inside[0]])) - (rows - 1)
    if not diagonals.size or diagonals[-1] - diagonals[0] != diagonals.size - 1:
        return None
    if not np.array_equal(is_inside[1:, 1:], is_inside[:-1, :-1]):
        return None
    lowest, highest = int(diagonals[0]), int(diagonals[-1])
    bounds = None if lowest == 1 - rows else lowest, None if highest == columns - 1 else highest
    return coordinates.band(rows, columns, *bounds)


def _runs(is_inside: Array) -> Node | None:
    rises = (is_inside[:, 1:] > is_inside[:, :-1]).sum(1) + is_inside[:, 0]
    if rises.max() > 1:
        return None
    starts = is_inside.argmax(1, keepdims=True)
    stops, column = starts + is_inside.sum(1, keepdims=True), coordinates.along(is_inside.shape, 1)
    has_begun = apply(np.greater_equal, column, recognised(starts))
    return apply(np.logical_and, has_begun, apply(np.less, column, recognised(stops)))
