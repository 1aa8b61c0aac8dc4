"""Kernels whose epilogue takes a product head by head.

Such a fusion group is lowered as a batch with a narrow matrix for each head. That becomes a section
of one wide product, which reads its weight as any other does. Kernels for neighbouring heads of one
product, such as queries, keys and values, are then joined.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from gemmsmith.graph.nodes import Node, node
from gemmsmith.kernel.problem import Heads, Problem, ReductionSplits
from gemmsmith.kernel.program import Program
from gemmsmith.kernel.views import View
from gemmsmith.schedule.fusion.group import FusionRules
from gemmsmith.schedule.steps import IndexCheck, Work

RULES = FusionRules(scans=False, adopts_groups=False, reduces_columns=False, selects=False)

_FURTHEST = 16
"""Kernels are joined across at most so many others."""


def has_heads(x: Node) -> bool:
    return x.op == "matmul" and x.detail.columns is not None and x.detail.columns.in_epilogue


def whole_of(x: Node) -> Node:
    """The product that a node is a part of, if it is one."""
    if x.op != "matmul" or (columns := x.detail.columns) is None:
        return x
    shape = (*x.shape[bool(columns.head_width) : -1], x.args[1].shape[-1])
    return node(x.op, x.args, shape, x.dtype, x.detail._replace(columns=None))


def from_column(b: View, first: int, step: int = 1, head_width: int = 0) -> View:
    """Some of the columns. With a `head_width`, the first batch axis counts heads."""

    def distance(part: View, columns: int) -> int:
        if part.panel_width:
            return columns // part.panel_width * part.panel_stride
        return columns // part.block[1] * part.column_stride

    def moved(part: View) -> View:
        *outer, across = part.strides
        outer[0] += distance(part, head_width)
        offset = part.offset + distance(part, first)
        return replace(part, offset=offset, strides=(*outer, across * step))

    return b.with_parts(moved)


def widened(narrow: Problem, parts: Sequence[Node]) -> Problem:
    """`narrow` has a term for each of these parts, with the operands of the whole."""
    (count, *outer, columns), (start, step, width, _) = narrow.shape, parts[0].detail.columns
    terms = narrow.with_views(lambda view: replace(view, strides=view.strides[1:])).terms
    distinct = tuple(dict.fromkeys(terms))
    starts = (x.detail.columns.start % width for x in parts)
    places = tuple(zip(map(distinct.index, terms), starts, strict=True))
    if narrow.sums_terms:  # then the terms come in pairs
        places = tuple((0, start) for _, start in places[::2])
    heads = Heads(start // width, width, columns, step, places)
    section = replace(narrow, terms=(), heads=heads, splits=ReductionSplits())
    shape = (*outer, (heads.first + count) * width)
    return replace(
        narrow, shape=shape, terms=distinct, views=(), epilogue=Program(()), sections=(section,)
    )


def with_sections_joined(work: Sequence[Work], is_wanted: Callable[[Problem], bool]) -> list[Work]:
    """Also simplifies the problems that have sections."""
    done: list[Work] = []
    for kernel in work:
        done.append(kernel)
        place = len(done) - 1
        while _has_sections(kernel) and (joined := _join(done, place, is_wanted)) is not None:
            place = joined
    return [_trimmed(x).simplified() if isinstance(x, Problem) and x.sections else x for x in done]


def _has_sections(kernel: Work) -> bool:
    return isinstance(kernel, Problem) and bool(kernel.sections)


def _join(work: list[Work], later: int, is_wanted: Callable[[Problem], bool]) -> int | None:
    """Join a kernel to an earlier one, if either can move to the other. Gives its new place."""
    for earlier in reversed(range(max(later - _FURTHEST, 0), later)):
        a, b, between = work[earlier], work[later], work[earlier + 1 : later]
        if not (isinstance(a, Problem) and isinstance(b, Problem) and _are_neighbours(a, b)):
            continue
        sections = tuple(sorted((*a.sections, *b.sections), key=_span))
        both = replace(max(a, b, key=lambda x: x.columns), sections=sections)
        if not (_are_independent(a, b) and is_wanted(both)):
            continue
        if all(_are_independent(a, x) for x in between):
            work[earlier : later + 1] = *between, both
            return later - 1
        if all(_are_independent(b, x) for x in between):
            work[earlier : later + 1] = both, *between
            return earlier
    return None


def _span(section: Problem) -> tuple[int, int]:
    """The columns of the wide product that it takes."""
    assert section.heads is not None
    first, width, *_ = section.heads
    return first * width, (first + section.shape[0]) * width


def _are_neighbours(a: Problem, b: Problem) -> bool:
    if not a.sections or (a.head_width, a.shape[:-1]) != (b.head_width, b.shape[:-1]):
        return False
    is_same = len({(x.terms, x.sums_terms, x.first_scale, x.slices) for x in (a, b)}) == 1
    return is_same and any(x.columns == _span(y.sections[0])[0] for x, y in ((a, b), (b, a)))


def _are_independent(wide: Problem, other: Work) -> bool:
    """Neither may read what the other writes. Sections may fill different pieces of one array."""
    if isinstance(other, IndexCheck):
        return False
    used = {view.buffer for view in other.all_views}
    if not isinstance(other, Problem):
        return used.isdisjoint(view.buffer for view in wide.all_views)
    touched = _read(other) if other.sections else used
    return wide.written.isdisjoint(touched) and other.written.isdisjoint(_read(wide))


def _read(wide: Problem) -> set[int]:
    views = list(wide.operands)
    for section in wide.sections:
        stored = {number for sweep in section.epilogue.sweeps for number in sweep.views("store")}
        views += [y for i, x in enumerate(section.views) if i not in stored for y in x.parts]
    return {view.buffer for view in views if not view.is_ruler}


def _trimmed(wide: Problem) -> Problem:
    """Without the columns before its first section, if its weights can start there."""
    first = _span(wide.sections[0])[0]
    parts = (part for term in wide.terms for part in term.b.parts if part.column_stride)
    if not first or any(first % (part.panel_width or part.block[1]) for part in parts):
        return wide
    terms = tuple(term._replace(b=from_column(term.b, first)) for term in wide.terms)
    sections = tuple(
        replace(x, heads=x.heads._replace(first=x.heads.first - first // wide.head_width))
        for x in wide.sections
        if x.heads
    )
    return replace(
        wide, shape=(*wide.shape[:-1], wide.columns - first), terms=terms, sections=sections
    )
