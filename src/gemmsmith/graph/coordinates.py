"""Arrays whose values follow from their indices. Kernels compute them, so none is stored."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from gemmsmith.graph import views
from gemmsmith.graph.dtypes import BOOL, FLOAT64, INT64, DType
from gemmsmith.graph.elementwise import apply, astype, combine, convert
from gemmsmith.graph.nodes import Node, Shape, constant, is_symbolic, node


def along(shape: Shape, axis: int) -> Node:
    """Each element's index along one axis of this shape, with length 1 along the others."""
    counted = node("position", [], (shape[axis],), INT64, 0)
    return views.rearrange(counted, [0 if i == axis else None for i in range(len(shape))])


def affine(shape: Shape, first: int, steps: Sequence[int]) -> Node:
    """Integers that grow by a step along each axis. An axis with no step has length 1."""
    terms = [
        along(shape, axis) if step == 1 else apply(np.multiply, along(shape, axis), step)
        for axis, step in enumerate(steps)
        if step
    ]
    if is_symbolic(first):
        terms.append(node("size", [], (), INT64, first))
    elif first or not terms:
        terms.append(constant(first, INT64))
    return reduce(partial(apply, np.add), terms)


def arange(start: float, stop: float, step: float, dtype: DType) -> Node:
    if not step or not all(is_symbolic(x) or abs(x) < math.inf for x in (start, stop, step)):
        raise ValueError(f"cannot count from {start} to {stop} in steps of {step}")
    if not any(isinstance(x, float) for x in (start, stop, step)):
        count = stop - start if step == 1 else -((start - stop) // step)
        shape = views.as_shape(count if count > 0 else 0)
        return astype(affine(shape, start, [step]), dtype)  # type: ignore[arg-type,list-item]
    places = convert(along((max(math.ceil((stop - start) / step), 0),), 0), FLOAT64)
    return astype(apply(np.add, apply(np.multiply, places, float(step)), float(start)), dtype)


def band(rows: int, columns: int, lowest: int | None, highest: int | None) -> Node:
    """True from one diagonal to another, of which None is no bound. The main diagonal is 0."""
    diagonal = apply(np.subtract, along((rows, columns), 1), along((rows, columns), 0))
    bounds = ((np.greater_equal, lowest), (np.less_equal, highest))
    tests = [apply(test, diagonal, bound) for test, bound in bounds if bound is not None]
    return reduce(partial(apply, np.logical_and), tests)


def banded(x: Node, lowest: int | None, highest: int | None) -> Node:
    """`x` with zeros outside a `band` of its last two axes."""
    inside = band(x.shape[-2], x.shape[-1], lowest, highest)
    return combine("where", [inside, x, constant(0, x.dtype)], x.dtype)


def part_mask(shape: Shape, part: Shape, steps: Sequence[tuple[int, int]]) -> Node:
    """True for the elements of a slice, which has a start and a step along each axis."""
    tests = []
    for axis, (count, (start, step)) in enumerate(zip(part, steps, strict=True)):
        place, (low, high) = along(shape, axis), sorted((start, start + (count - 1) * step))
        tests += [apply(np.greater_equal, place, low)] * (low > 0)
        tests += [apply(np.less_equal, place, high)] * (high < shape[axis] - 1)
        if abs(step) > 1 and count > 1:
            tests.append(apply(np.equal, apply(np.remainder, place, abs(step)), low % abs(step)))
    return reduce(partial(apply, np.logical_and), tests) if tests else constant(True, BOOL)
