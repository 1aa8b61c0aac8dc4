"""Picks: evenly spaced elements of an array, and where they come from in its arguments.

A pick is what any mixture of slices and splits of axes leaves. Where one cannot be traced back, an
exception says how to divide it so that its parts can.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from gemmsmith.graph import views
from gemmsmith.graph.nodes import Node, Shape


class Run(NamedTuple):
    """An axis of the picked elements. Its `name` goes with it from array to array."""

    size: int
    step: int
    name: object = None


class Along(NamedTuple):
    """What is picked along one axis. The runs go from the outermost in, and none has size 1."""

    start: int
    runs: tuple[Run, ...] = ()

    @classmethod
    def of(cls, start: int, *runs: Run) -> Along:
        return cls(start, tuple(run for run in runs if run.size > 1))

    @property
    def shape(self) -> Shape:
        return tuple(run.size for run in self.runs) or (1,)

    @property
    def last(self) -> int:
        return self.start + sum((run.size - 1) * run.step for run in self.runs)

    def is_whole(self, length: int) -> bool:
        return self.start == 0 and math.prod(self.shape) == length

    def require_on_one_side(self, boundary: int) -> None:
        """Of the place between the elements `boundary - 1` and `boundary`."""
        if self.start < boundary <= self.last:
            outer = self.runs[0]
            before = -(-(boundary - self.start) // outer.step)
            if self.last - (outer.size - before) * outer.step >= boundary:
                raise Unfit
            raise Cut(outer, [slice(before), slice(before, None)])


Pick = tuple[Along, ...]


class Unfit(Exception):
    """The pick cannot be traced back."""


class Cut(Unfit):
    """It could be, if these `parts` of a run were picked one by one."""

    def __init__(self, run: Run, parts: Sequence[slice]) -> None:
        self.name, self.parts = run.name, parts

    @classmethod
    def interleaved(cls, run: Run, ways: int) -> Cut:
        return cls(run, [slice(i, None, ways) for i in range(min(ways, run.size))])


class Fold(Unfit):
    """It could be, if a run were two, of which the second had `inner` elements."""

    def __init__(self, run: Run, inner: int) -> None:
        self.name, self.inner = run.name, inner


def shape_of(pick: Pick) -> Shape:
    return tuple(size for along in pick for size in along.shape)


def is_identity(pick: Pick, shape: Shape) -> bool:
    return shape_of(pick) == shape and len(pick) == len(shape)


def viewed(x: Node, pick: Pick) -> Node:
    """The picked elements, as views of `x`."""
    for axis, along in reversed(list(enumerate(pick))):
        x = _viewed_along(x, axis, along)
    return x


def _viewed_along(x: Node, axis: int, along: Along) -> Node:
    if along.last >= x.shape[axis] or along.start < 0:
        raise Unfit
    outer, *inner = along.runs or [Run(1, 1)]
    if not inner:
        return views.part(x, axis, slice(along.start, along.last + 1, outer.step))
    length = outer.size * outer.step
    if (base := min(along.start, x.shape[axis] - length)) < 0:
        raise Unfit
    shape = (*x.shape[:axis], outer.size, outer.step, *x.shape[axis + 1 :])
    folded = views.reshape(views.part(x, axis, slice(base, base + length)), shape)
    return _viewed_along(folded, axis + 1, Along(along.start - base, tuple(inner)))


def in_source(view: Node, pick: Pick) -> Pick:
    """The same elements of a slice's or a reshape's argument, in the same order."""
    if view.op == "reshape":
        return _before_reshape(view, pick)
    if any(step < 0 for _, step in view.detail):
        raise Unfit
    return tuple(
        Along(first + step * start, tuple(run._replace(step=step * run.step) for run in runs))
        for (start, runs), (first, step) in zip(pick, view.detail, strict=True)
    )


def _before_reshape(view: Node, pick: Pick) -> Pick:
    shape = view.args[0].shape
    before, after = _strides(shape), _strides(view.shape)
    first = sum(along.start * stride for along, stride in zip(pick, after, strict=True))
    found = [Along(first // stride % size) for size, stride in zip(shape, before, strict=True)]
    runs = [(run, run.step * x) for own, x in zip(pick, after, strict=True) for run in own.runs]
    for run, distance in reversed(runs):
        axis = next(i for i, stride in enumerate(before) if stride <= distance and shape[i] > 1)
        step, rest = divmod(distance, before[axis])
        found[axis] = Along(found[axis].start, (run._replace(step=step), *found[axis].runs))
        if rest or (found[axis].last >= shape[axis] and shape[axis] % step):
            raise Unfit
        if found[axis].last >= shape[axis]:
            inner = shape[axis] // step
            raise Cut.interleaved(run, inner) if inner == 2 else Fold(run, inner)
    return tuple(found)


def _strides(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def in_piece(pick: Pick, shape: Shape, steps: Sequence[tuple[int, int]]) -> Pick | None:
    """The same elements of a piece of an "assemble". None if it has none of them."""
    axes = list(zip(pick, shape, steps, strict=True))
    for along, size, (start, step) in axes:
        if step < 0:
            raise Unfit
        is_between = (along.start - start) % step and not any(x.step % step for x in along.runs)
        if is_between or along.last < start or along.start > start + (size - 1) * step:
            return None
    found = []
    for along, size, (start, step) in axes:
        if run := next((run for run in along.runs if run.step % step), None):
            raise Cut.interleaved(run, step // math.gcd(step, run.step))
        along.require_on_one_side(start)
        along.require_on_one_side(start + (size - 1) * step + 1)
        runs = tuple(run._replace(step=run.step // step) for run in along.runs)
        found.append(Along((along.start - start) // step, runs))
    return tuple(found)
