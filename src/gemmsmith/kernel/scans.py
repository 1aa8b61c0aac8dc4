"""What a scan's kernel has to compute, and in generated code, where its segments lie."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import itemgetter

from gemmsmith import ir
from gemmsmith.graph.nodes import Node
from gemmsmith.graph.scans import Scan
from gemmsmith.ir import Int, Span, Type, Value
from gemmsmith.kernel.layout import Layout
from gemmsmith.kernel.matrices import Matrix
from gemmsmith.kernel.parameters import Runtime
from gemmsmith.kernel.views import View

LONGEST_SHORT = 16
"""Segments up to this size go several at a time, in a kernel that is compiled for their size."""


@dataclass(frozen=True)
class ScanProblem:
    """A batch of lines, each scanned forwards along the last axis of `shape` and of the views.

    A reversed scan has its views reversed, so only its segments have to be mirrored.
    """

    shape: tuple[int, ...]
    source: View
    target: View
    ends: View | None
    segments: int
    how: Scan

    @classmethod
    def of(cls, scan: Node, source: Layout, target: Layout, ends: Layout | None) -> ScanProblem:
        how: Scan = scan.detail
        length = source.shape[how.axis]
        others = [axis for axis, size in enumerate(source.shape) if axis != how.axis and size > 1]
        others.sort(key=lambda axis: -abs(target.strides[axis]))

        def view(layout: Layout) -> View:
            step = layout.strides[how.axis]
            offset = layout.offset + how.reverse * (length - 1) * step
            strides = (0, *(layout.strides[i] for i in others), -step if how.reverse else step)
            return replace(View.of(layout), strides=strides, offset=offset)

        shape = (1, *(source.shape[axis] for axis in others), length)
        segments = ends.shape[0] if ends else -(-length // how.size)
        row = replace(View.of(ends), strides=(0, *ends.strides)) if ends else None
        return cls(shape, view(source), view(target), row, segments, how._replace(axis=0))._merged()

    @property
    def length(self) -> int:
        return self.shape[-1]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def all_views(self) -> list[View]:
        return [self.source, self.target, *([self.ends] if self.ends else [])]

    def with_views(self, change: Callable[[View], View]) -> ScanProblem:
        source, target = change(self.source), change(self.target)
        return replace(self, source=source, target=target, ends=self.ends and change(self.ends))

    def for_any_size(self) -> ScanProblem:
        size = self.how.size
        how = self.how._replace(size=size if size <= LONGEST_SHORT else Runtime(size), method="")
        shape, segments = tuple(map(Runtime, self.shape)), Runtime(self.segments)
        return replace(self, shape=shape, segments=segments, how=how).with_views(View.generalised)

    def can_overwrite(self, source: int, target: int) -> bool:
        """Whether the result may go where the values are, if these two buffers are one."""
        is_alike = replace(self.source, buffer=target) == self.target
        is_ends = self.ends is not None and self.ends.buffer == source
        return is_alike and self.source.buffer == source and not is_ends and not self.how.totals

    def lengthened(self) -> ScanProblem:
        """With a batch axis folded into the lines, if they continue one another along any."""
        rank = len(self.shape)
        for axis in range(1, rank - 2):
            last = itemgetter(*[*range(axis), *range(axis + 1, rank - 1), axis, rank - 1])
            source, target = (replace(x, strides=last(x.strides)) for x in self.all_views[:2])
            moved = replace(self, shape=last(self.shape), source=source, target=target)
            if merged := moved._without(rank - 2):
                return merged
        return self

    def _merged(self) -> ScanProblem:
        """With as few axes as possible. Lines that lie end to end become segments of one."""
        for axis in range(1, len(self.shape) - 1):
            if merged := self._without(axis):
                return merged._merged()
        return self

    def _without(self, axis: int) -> ScanProblem | None:
        """With this axis folded into the next, or None if the strides do not allow that."""
        (outer, inner), is_last = self.shape[axis : axis + 2], axis == len(self.shape) - 2
        if is_last and (self.ends or inner % self.how.size):
            return None
        views = []
        written = self.segments if is_last and self.how.totals else inner
        for view, size in ((self.source, inner), (self.target, written)):
            across, along = view.strides[axis : axis + 2]
            if size == 1:
                along = across
            elif is_last and self.how.reverse and across == -size * along:
                view = replace(view, offset=view.offset + (outer - 1) * across)
            elif across != size * along:
                return None
            strides = (*view.strides[:axis], along, *view.strides[axis + 2 :])
            views.append(replace(view, strides=strides))
        if len({a.offset == b.offset for a, b in zip(views, self.all_views, strict=False)}) > 1:
            return None  # their lines would come in opposite orders
        shape = (*self.shape[:axis], outer * inner, *self.shape[axis + 2 :])
        segments = self.segments * (outer if is_last else 1)
        return replace(self, shape=shape, source=views[0], target=views[1], segments=segments)


@dataclass(frozen=True)
class Segments:
    """The segments of a line, numbered in the order in which they are scanned."""

    length: Int
    count: Int
    size: Int
    ends: Matrix | None
    is_mirrored: bool

    @property
    def shortfall(self) -> Int:
        """By how much the first fixed segment is short."""
        return self.count * self.size - self.length if self.is_mirrored else 0

    def start(self, number: Int) -> Int:
        """Where a segment starts. For number `count`, that is the line's length."""
        if self.ends is None:
            return ir.lesser(ir.greater(number * self.size - self.shortfall, 0), self.length)
        number = self.count - number if self.is_mirrored else number
        stored = self.ends.load(0, ir.greater(number - 1, 0)).to(ir.I64)
        position = ir.select(ir.as_value(number) == 0, 0, stored)
        return self.length - position if self.is_mirrored else position

    def number_at(self, position: Int) -> Value:
        """The first segment that ends beyond a position, or `count` if none does."""
        if self.ends is None:
            number = ir.as_value(position + self.shortfall) // self.size
            return ir.select(position < self.length, number, self.count)
        return ir.first_where(self.count, lambda number: self.start(number + 1) > position)

    def chunk(self, number: Int, size: Int, is_in_step: bool) -> Span:
        """The numbered part of the line. If `is_in_step`, it starts where a segment does."""
        edge = number * size - (self.shortfall if is_in_step and self.ends is None else 0)
        start = ir.greater(edge, 0)
        return Span(start, ir.lesser(edge + size, self.length) - start)

    def part_in(self, number: Int, span: Span) -> Span:
        start = ir.greater(self.start(number), span.start)
        return Span(start, ir.lesser(self.start(number + 1), span.stop) - start)


def store_sums(target: Matrix, position: Int, sums: Value, count: Int | None = None) -> None:
    target.store(0, position, sums.to(type_to_store(target, sums.type)), count)


def type_to_store(target: Matrix, sums: Type) -> Type:
    """Wide sums must be rounded only once, so a narrow float's format gets them as they are."""
    return target.format.carried if target.format.carried == target.format.stored else sums.scalar
