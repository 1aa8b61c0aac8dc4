"""What one kernel has to compute. A back end's planner decides how."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from gemmsmith.graph.dtypes import DType
from gemmsmith.graph.products import Turn
from gemmsmith.kernel.parameters import Runtime
from gemmsmith.kernel.program import Program
from gemmsmith.kernel.views import View

SMALLEST_TRIANGLE = 48
"""With fewer rows, nothing is gained by computing only one triangle of `x @ x.T`."""


class Term(NamedTuple):
    """One of a kernel's products, `a @ b`, with an accumulator of its own. `depth` is its K."""

    a: View
    b: View
    depth: int


class Cut(NamedTuple):
    """Ragged groups. `ends` is a row with the cumulative end of each, known only at the launch.

    Along "depth", the problem's first batch axis counts the groups.
    """

    axis: Literal["rows", "depth"]
    ends: View
    groups: int
    unit: int = 1  # every group is known to start at a multiple of this
    slice_depth: int = 0  # the length of all groups but the last, if that is known and they agree


def slice_depth(ends: Sequence[int]) -> int:
    """The `Cut.slice_depth` of constant ends."""
    each, last = (ends[0], ends[-1]) if len(ends) > 1 else (0, 0)
    is_even = each > 0 and len(ends) == -(-last // each)
    return each if is_even and all(x == each * i for i, x in enumerate(ends[:-1], 1)) else 0


class ReductionSplits(NamedTuple):
    """How many rows or columns each partial state of a reduction covers.

    Splits run in parallel. They depend on the shape alone, and so do the result's bits. `rows`
    is for reductions down the columns, and `columns` for those along rows: None if rows are whole.
    If they must `ignore_batch`, a whole row is summed alike however many others there are.
    """

    rows: int | None = None
    columns: int | None = None
    ignore_batch: bool = False


class Heads(NamedTuple):
    """Where a section's accumulators lie in a wide product, whose heads are `width` columns each.

    It takes the heads from number `first` on. Each of its accumulators is one of the `parts` of a
    head: a term and a column, from which so many `columns` lie `step` apart.
    """

    first: int
    width: int
    columns: int
    step: int
    parts: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Problem:
    """For each matrix of a batch, some products (`terms`) and an epilogue over their accumulators.

    `shape` is the batch, then rows and columns. With no terms, the epilogue is all there is.

    In place of an epilogue it may have `sections`, which each take some of its `heads`. A section
    is a problem with no terms, and a narrow matrix for each head along a first batch axis.
    """

    shape: tuple[int, ...]
    dtype: DType
    terms: tuple[Term, ...]
    views: tuple[View, ...]
    epilogue: Program
    column_states: tuple[View, ...]  # each has a row for each split of the rows
    splits: ReductionSplits
    cut: Cut | None = None
    slices: int = 1  # K is added up in at least this many parts, one after another
    is_repeated: bool = False  # another kernel computes one of these products, to the same bits
    is_depthwise: bool = False  # each row or column of the weights has patches of its own
    is_distance: bool = False  # each step of K adds a squared difference, and not a product
    scales_operands: bool = False  # apply scales to the operands, never to the accumulator
    adopts_groups: bool = False  # only the epilogue needs the cut, so padding is multiplied too
    turns: tuple[Turn, ...] = ()  # for each term, if they multiply complex numbers as pairs
    sums_terms: bool = False  # they all add into one accumulator
    first_scale: int | None = None  # the bits of a factor of the first term in such a sum
    sections: tuple[Problem, ...] = ()
    heads: Heads | None = None
    guard: View | None = None  # one boolean; if it is false, the work would change nothing

    @property
    def rows(self) -> int:
        return self.shape[-2]

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def matrices(self) -> int:
        return math.prod(self.shape[:-2])

    @property
    def depth(self) -> int:
        return max((term.depth for term in self.terms), default=0)

    @property
    def accumulators(self) -> int:
        return len(self.heads.parts) if self.heads else 1 if self.sums_terms else len(self.terms)

    @property
    def head_width(self) -> int:
        """How many columns an epilogue needs at once, if there are sections."""
        return next((x.heads.width for x in self.sections if x.heads), 0)

    @property
    def reduces(self) -> bool:
        """Whether the epilogue has a reduction or heads, so that rows and columns are not alike."""
        return bool(self.column_states or self.epilogue.reductions or self.sections)

    @property
    def is_ragged(self) -> bool:
        return self.cut is not None and self.cut.axis == "rows"

    @property
    def is_symmetric(self) -> bool:
        """Whether the product is some matrix times its own transpose."""
        return (
            len(self.terms) == 1
            and self.rows == self.columns
            and self.terms[0].b == self.terms[0].a.T
        )

    @property
    def operands(self) -> list[View]:
        """All that the main loop reads."""
        ends = [self.cut.ends] if self.cut else []
        return [*(view for term in self.terms for view in (*term.a.parts, *term.b.parts)), *ends]

    @property
    def epilogue_views(self) -> list[View]:
        return [part for x in (self, *self.sections) for view in x.views for part in view.parts]

    @property
    def all_views(self) -> list[View]:
        guards = [self.guard] if self.guard else []
        return [*self.operands, *self.epilogue_views, *self.column_states, *guards]

    @property
    def written(self) -> set[int]:
        """The numbers of the buffers that it stores to."""
        stored = [number for sweep in self.epilogue.sweeps for number in sweep.views("store")]
        stored += [number for reduction in self.epilogue.reductions for number in reduction.targets]
        views = (*(x for i, x in enumerate(self.views) if i in stored), *self.column_states)
        return {view.buffer for view in views}.union(*(x.written for x in self.sections))

    def first_term_with(self, side: Literal["a", "b"]) -> list[int]:
        """For each term, the first with the same operand on this side, which packs for both."""
        operands = [(getattr(term, side), term.depth) for term in self.terms]
        return [operands.index(operand) for operand in operands]

    def evened(self) -> Problem:
        """A batch of equal matrices with as much work as these ragged groups, for estimates."""
        if self.cut is None:
            return self
        axis, _, groups, *_ = self.cut
        if axis == "depth":
            terms = tuple(term._replace(depth=-(-term.depth // groups)) for term in self.terms)
            return replace(self, terms=terms, cut=None)
        groups = min(groups, self.rows)
        shape = (self.matrices * groups, -(-self.rows // groups), self.columns)
        return replace(self, shape=shape, cut=None)

    def transposed(self) -> Problem:
        """The same work with rows and columns exchanged: B'A' in place of AB."""
        return replace(
            self,
            shape=(*self.shape[:-2], self.columns, self.rows),
            terms=tuple(term._replace(a=term.b.T, b=term.a.T) for term in self.terms),
            views=tuple(view.T for view in self.views),
            turns=tuple(turn.T for turn in self.turns),
        )

    def with_views(self, of_part: Callable[[View], View]) -> Problem:
        def change(view: View) -> View:
            return view.with_parts(of_part)

        terms = (term._replace(a=change(term.a), b=change(term.b)) for term in self.terms)
        views, states = tuple(map(change, self.views)), tuple(map(change, self.column_states))
        cut = self.cut and self.cut._replace(ends=change(self.cut.ends))
        sections = tuple(section.with_views(of_part) for section in self.sections)
        guard = self.guard and change(self.guard)
        return replace(
            self,
            terms=tuple(terms),
            views=views,
            column_states=states,
            cut=cut,
            sections=sections,
            guard=guard,
        )

    def for_any_size(self) -> Problem:
        """The problem with its sizes left to the launch, and without what only planners need."""
        return self._without_sizes().with_views(View.generalised)

    def _without_sizes(self) -> Problem:
        rows, columns, _ = self.splits
        return replace(
            self,
            shape=tuple(map(Runtime, self.shape)),
            terms=tuple(term._replace(depth=Runtime(term.depth)) for term in self.terms),
            splits=ReductionSplits(rows and Runtime(rows), columns and Runtime(columns)),
            cut=self.cut and Cut(self.cut.axis, self.cut.ends, Runtime(self.cut.groups)),
            slices=1,
            is_repeated=False,
            sections=tuple(section._without_sizes() for section in self.sections),
            heads=self.heads and self.heads._replace(first=Runtime(self.heads.first)),
        )

    def with_unit_strides(self) -> Problem:
        """Give each axis of length 1 a contiguous stride: any is right, and that is fastest."""

        def unit(view: View, *sizes: int) -> View:
            if view.panel_width:
                return view
            pairs = zip(sizes, view.strides[-2:], strict=True)
            last = (view.itemsize if size <= 1 else stride for size, stride in pairs)
            return replace(view, strides=(*view.strides[:-2], *last))

        rows, columns = self.shape[-2:]
        terms = (
            term._replace(a=unit(term.a, rows, term.depth), b=unit(term.b, term.depth, columns))
            for term in self.terms
        )
        views = (unit(view, rows, columns) for view in self.views)
        states = (unit(view, rows, columns) for view in self.column_states)
        return replace(self, terms=tuple(terms), views=tuple(views), column_states=tuple(states))

    def simplified(self) -> Problem:
        """The same work with as few axes as possible: a stack of matrices may be one tall one."""
        if self.cut:
            return self
        problem = self
        for axis in reversed(range(len(self.shape) - 2)):
            merged = replace(problem, sections=())._merged(axis)
            sections = tuple(section._merged(axis + 1) for section in problem.sections)
            if all(section.shape[1:-1] == merged.shape[:-1] for section in sections):
                problem = replace(merged, sections=sections)
        if not self.terms and not self.reduces:  # then rows and columns are axes like any other
            while (merged := problem._rows_merged_into_columns()) is not problem:
                problem = merged
        return problem

    def with_tall_product(self) -> Problem:
        """`simplified`, for a kernel that can find each row's matrix in a section by itself."""
        if not self.sections:
            return self
        return replace(replace(self, sections=()).simplified(), sections=self.sections)

    def _merged(self, axis: int) -> Problem:
        """Fold a batch axis into the next axis, if every view steps evenly across both."""
        outer, inner = self.shape[axis : axis + 2]
        into_rows = axis == len(self.shape) - 3
        a, b = (
            [part for term in self.terms for part in getattr(term, side).parts] for side in "ab"
        )
        shared = b if into_rows else []
        stepping = [*self.epilogue_views, *self.column_states, *a, *([] if into_rows else b)]
        if outer > 1 and into_rows and self.is_depthwise and self.terms[0].b.windows:
            return self  # each row stands for a channel of the image
        if outer > 1 and (
            any(view.strides[axis] for view in shared)
            or (into_rows and (self.column_states or any(view.block[0] > 1 for view in stepping)))
            or not self._steps_evenly(axis, stepping)
        ):
            return self

        def fold(view: View, keep_outer: bool) -> View:
            gone = axis + keep_outer
            return view.with_parts(
                lambda part: replace(part, strides=part.strides[:gone] + part.strides[gone + 1 :])
            )

        keep_outer = inner == 1 and outer > 1
        terms = (
            term._replace(a=fold(term.a, keep_outer), b=fold(term.b, keep_outer and not into_rows))
            for term in self.terms
        )
        return replace(
            self,
            shape=(*self.shape[:axis], outer * inner, *self.shape[axis + 2 :]),
            terms=tuple(terms),
            views=tuple(fold(view, keep_outer) for view in self.views),
            column_states=tuple(fold(view, keep_outer) for view in self.column_states),
        )

    def _rows_merged_into_columns(self) -> Problem:
        axis, views = len(self.shape) - 2, self.epilogue_views
        if (self.rows == 1 and not axis) or not self._steps_evenly(axis, views):
            return self
        if any(view.block != (1, 1) for view in views):
            return self
        kept, front = (-2 if self.columns == 1 else -1), (() if axis else (0,))
        merged = self.with_views(
            lambda view: replace(view, strides=(*front, *view.strides[:-2], view.strides[kept]))
        )
        return replace(merged, shape=(*(self.shape[:-2] or (1,)), self.rows * self.columns))

    def _steps_evenly(self, axis: int, views: list[View]) -> bool:
        outer, inner = self.shape[axis : axis + 2]

        def is_even(view: View) -> bool:
            if view.windows and axis == len(self.shape) - 3:  # its pixels may run on to more images
                is_images = view.strides[axis] == view.windows.image_step
                pixels = math.prod(along.slide.outputs for along in view.windows.axes)
                return is_images and view.windows.has_pixels_for_rows and inner == pixels
            return inner == 1 or view.strides[axis] == inner * view.strides[axis + 1]

        return outer == 1 or all(map(is_even, views))
