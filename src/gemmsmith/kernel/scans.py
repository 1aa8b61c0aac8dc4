"""What a scan's kernel has to compute, and in generated code, where its segments lie."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter

from gemmsmith import ir
from gemmsmith.graph.nodes import VIEWS, Node
from gemmsmith.graph.scans import EXTREMES, Scan
from gemmsmith.ir import F32, F64, I64, U64, Int, Span, Type, Value
from gemmsmith.kernel.layout import Layout
from gemmsmith.kernel.matrices import Matrix
from gemmsmith.kernel.parameters import Runtime
from gemmsmith.kernel.scan_operators import Operator, operator_for
from gemmsmith.kernel.views import View

LONGEST_SHORT = 16
"""Segments up to this size go several at a time, in a kernel that is compiled for their size."""


@dataclass(frozen=True)
class ScanProblem:
    """A batch of lines, each scanned forwards along the last axis of `shape` and of the views.

    A reversed scan has its views reversed, so only its segments have to be mirrored.
    """

    shape: tuple[int, ...]
    sources: tuple[View, ...]
    target: View
    initial: View | None  # the same all along a line; None for the operator's identity
    ends: View | None
    segments: int
    how: Scan

    @classmethod
    def of(cls, scan: Node, arguments: Sequence[Layout], target: Layout) -> ScanProblem:
        how: Scan = scan.detail
        shape, ends = arguments[0].shape, None if how.size else arguments[-1]
        others = [axis for axis, size in enumerate(shape) if axis != how.axis and size > 1]
        others.sort(key=lambda axis: -abs(target.strides[axis]))
        length = shape[how.axis]

        def view(layout: Layout, moves: bool = True) -> View:
            step = layout.strides[how.axis] if moves else 0
            offset = layout.offset + how.reverse * (length - 1) * step
            strides = (0, *(layout.strides[i] for i in others), -step if how.reverse else step)
            return replace(View.of(layout), strides=strides, offset=offset)

        has_initial = how.operands == 3 and not _is_zero(scan.args[2])
        return cls(
            shape=(1, *(shape[axis] for axis in others), length),
            sources=tuple(map(view, arguments[: min(how.operands, 2)])),
            target=view(target),
            initial=view(arguments[2], moves=False) if has_initial else None,
            ends=replace(View.of(ends), strides=(0, *ends.strides)) if ends else None,
            segments=ends.shape[0] if ends else -(-length // how.size),
            how=how._replace(axis=0),
        )._merged()

    @property
    def length(self) -> int:
        return self.shape[-1]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def operator(self) -> Operator:
        return operator_for(self.how.operator, self.sources[0].format)

    @property
    def wide(self) -> Type:
        """The type of the carries that pass between threads."""
        result = self.target.format.carried
        is_ordered = self.how.operator in EXTREMES
        return F64 if result.is_float else U64 if is_ordered and result.kind == "u" else I64

    @property
    def narrowest(self) -> Type:
        """The type that a few thousand values may be scanned in."""
        bits = max(view.format.bits for view in (*self.sources, self.target))
        if not self.wide.is_float:
            return Type(self.wide.kind, max(self.target.format.bits, 32))
        enough = {"cumsum": 16, "cummax": 32, "cummin": 32}.get(self.how.operator, 0)
        return F32 if bits <= enough else F64

    @property
    def is_checked(self) -> bool:
        """Whether predicted carries have to be checked against the sequential loop's."""
        return self.wide.is_float and self.operator.tolerance > 0

    @property
    def arrays(self) -> list[View]:
        """The views that have a row for each line."""
        return [*self.sources, self.target, *([self.initial] if self.initial else [])]

    @property
    def all_views(self) -> list[View]:
        return [*self.arrays, *([self.ends] if self.ends else [])]

    def with_arrays(self, arrays: Iterable[View]) -> ScanProblem:
        given = iter(arrays)
        sources, target = tuple(next(given) for _ in self.sources), next(given)
        return replace(self, sources=sources, target=target, initial=next(given, None))

    def with_views(self, change: Callable[[View], View]) -> ScanProblem:
        changed = self.with_arrays(map(change, self.arrays))
        return replace(changed, ends=self.ends and change(self.ends))

    def for_any_size(self, longest_known: int = LONGEST_SHORT) -> ScanProblem:
        size = self.how.size
        how = self.how._replace(size=size if size <= longest_known else Runtime(size), method="")
        shape, segments = tuple(map(Runtime, self.shape)), Runtime(self.segments)
        return replace(self, shape=shape, segments=segments, how=how).with_views(View.generalised)

    def can_overwrite(self, source: int, target: int) -> bool:
        """Whether the result may go where some values are, if these two buffers are one.

        A scan that is checked may have to read its values again.
        """
        shared = [replace(view, buffer=target) for view in self.all_views if view.buffer == source]
        is_ends = self.ends is not None and self.ends.buffer == source
        return shared == [self.target] and not (is_ends or self.how.totals or self.is_checked)

    def transposed(self, order: Sequence[int]) -> ScanProblem:
        moved = itemgetter(*order)
        arrays = (replace(x, strides=moved(x.strides)) for x in self.arrays)
        return replace(self.with_arrays(arrays), shape=moved(self.shape))

    def lengthened(self) -> ScanProblem:
        """With a batch axis folded into the lines, if they continue one another along any."""
        rank = len(self.shape)
        for axis in range(1, rank - 2):
            moved = self.transposed([*range(axis), *range(axis + 1, rank - 1), axis, rank - 1])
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
        views, orders = [], set()
        for view in self.arrays:
            size = self.segments if is_last and self.how.totals and view is self.target else inner
            across, along = view.strides[axis : axis + 2]
            offset = view.offset
            if size == 1:
                along = across
            elif is_last and self.how.reverse and across == -size * along:
                offset += (outer - 1) * across
            elif across != size * along:
                return None
            if across:
                orders.add(offset == view.offset)
            strides = (*view.strides[:axis], along, *view.strides[axis + 2 :])
            views.append(replace(view, strides=strides, offset=offset))
        if len(orders) > 1:
            return None  # their lines would come in opposite orders
        shape = (*self.shape[:axis], outer * inner, *self.shape[axis + 2 :])
        segments = self.segments * (outer if is_last else 1)
        return replace(self.with_arrays(views), shape=shape, segments=segments)


def _is_zero(x: Node) -> bool:
    while x.op in VIEWS:
        (x,) = x.args
    return x.op == "constant" and not any(x.detail)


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

    def stop(self, number: Int) -> Int:
        """Where a segment ends. A short last one counts as whole."""
        return self.start(number + 1) if self.ends else (number + 1) * self.size - self.shortfall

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
