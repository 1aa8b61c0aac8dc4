"""The ways to compute a problem, each with its estimated cost or the reason it cannot serve.

Nothing here may depend on the number of threads, since the choice fixes the order of summation.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

from gemmsmith.cpu import costs
from gemmsmith.cpu.atoms import Atom
from gemmsmith.cpu.hardware import Caches
from gemmsmith.cpu.targets import Target
from gemmsmith.cpu.tiles import DotTiling, OuterTiling, Tiling
from gemmsmith.graph.dtypes import DType
from gemmsmith.kernel.problem import Problem

_TALLEST = 6
"""Six rows leave registers for two vectors across out of 16, and for four out of 32."""

_HEIGHTS = (_TALLEST, 4, 2)
MOST_ROWS_IN_PLACE = 8 * _TALLEST


SMALLEST_TRIANGLE = 48
"""With fewer rows, the tiles on the diagonal are most of a symmetric product."""


class Method(NamedTuple):
    """Which tiles to use, which terms' operands to pack, and the longest segment of K."""

    tiling: Tiling
    packs_a: tuple[bool, ...]
    packs_b: tuple[bool, ...]
    longest: int
    slowdown: float = 1.0
    is_triangular: bool = False


@dataclass(frozen=True)
class Candidate:
    name: str
    problem: Problem
    method: Method

    @cached_property
    def segment(self) -> int:
        """The length of equal segments of K. Long ones are whole cache lines."""
        depth, longest = max(self.problem.depth, 1), self.method.longest
        if _is_pinned(self.problem) and depth > longest and self.problem.slices == 1:
            return longest  # a shallower term is then cut as it would be alone
        count = max(-(-depth // longest), min(self.problem.slices, depth))
        unit = min(longest, 16) if self.problem.slices == 1 else 1
        return -(-depth // (count * unit)) * unit

    @property
    def streams_b(self) -> bool:
        """Whether a few rows of B are read side by side, which needs long runs to be fast."""
        return bool(self.problem.terms) and self.method.longest <= 32

    @cached_property
    def cycles(self) -> float:
        problem, (tiling, packs_a, packs_b, *_) = self.problem.evened(), self.method
        rows, columns, lanes = problem.rows, problem.columns, tiling.atom.lanes
        along_k = isinstance(tiling, DotTiling) or tiling.atom.depth > 1
        packing = 0.0
        for i in set(problem.first_term_with("a")):
            a, _, depth = problem.terms[i]
            packing += packs_a[i] * costs.packing(a, rows, depth, lanes)
        for i in set(problem.first_term_with("b")):
            _, b, depth = problem.terms[i]
            block = (b.T, columns, depth) if along_k else (b, depth, columns)
            packing += packs_b[i] * costs.packing(*block, lanes)
        multiplying = self.method.slowdown * costs.multiplying(problem, tiling, self.segment)
        if self.method.is_triangular:  # half the sums are stored a second time, down the columns
            share = (1 + (tiling.width + tiling.height) / rows) / 2
            multiplying = share * multiplying + problem.matrices * rows * columns
        return problem.matrices * packing + multiplying + costs.finishing(problem, lanes)


class Rejection(NamedTuple):
    name: str
    reason: str


def panel_width(target: Target, dtype: DType) -> int:
    """Columns in the usual tile, which is the width of the panels that B is packed in."""
    return (target.registers - 1) // (_TALLEST + 1) * Atom.widest(target, dtype).lanes


def is_batch_of_tiny(problem: Problem) -> bool:
    """Whether the matrices are so many and so small that they deserve a kernel of their size."""
    is_tiny = max(problem.rows, problem.columns, problem.depth) <= 32
    return is_tiny and problem.matrices >= 1024 and bool(problem.terms) and not problem.cut


def candidates(
    problem: Problem, target: Target, caches: Caches, is_uniform: bool = False
) -> Iterator[Candidate | Rejection]:
    """With `is_uniform`, the one form that suits any size, so that many sizes share a kernel."""
    if not problem.terms:
        yield Candidate("element-wise", problem, _elementwise(problem, target))
        return
    # One form serves a packed B, so that a row's bits do not depend on the rows beside it.
    prepacked = _is_prepacked(problem)
    if is_uniform and problem.rows > 1:
        usual = _outer_packed(problem, target, caches)
        tiling = OuterTiling(usual.tiling.atom, _HEIGHTS, _outer_widths(problem.dtype, target))
        yield Candidate(next(iter(_FORMS)), problem, usual._replace(tiling=tiling))
        return
    orientations = [(problem, "")]
    if not problem.reduces and not problem.is_ragged:
        orientations.append((problem.transposed(), ", transposed"))
    for oriented, suffix in orientations:
        for name, form in _FORMS.items():
            if form is _triangle and (suffix or not problem.is_symmetric):
                continue
            ruled_out = prepacked and (suffix or form is not _outer_packed)
            found = "B is already packed" if ruled_out else form(oriented, target, caches)
            if problem.is_repeated and form is not _outer_packed:
                found = "another kernel must get the same sums"
            if isinstance(found, str):
                yield Rejection(name + suffix, found)
            else:
                # With neither side thin, a transposed store misses more often than it is costed.
                handicap = 1.08 if suffix and oriented.columns > 32 else 1.0
                method = found._replace(slowdown=found.slowdown * handicap)
                yield Candidate(name + suffix, oriented, method)


def _is_prepacked(problem: Problem) -> bool:
    return any(term.b.panel_width for term in problem.terms)


def _is_pinned(problem: Problem) -> bool:
    """Whether its segments must match another kernel's. A packed B sees to that by itself."""
    return problem.is_repeated and not _is_prepacked(problem)


def _elementwise(problem: Problem, target: Target) -> Method:
    dtypes = [problem.dtype, *(step.dtype for step in problem.epilogue.instructions)]
    atom = Atom.widest(target, max(dtypes, key=lambda dtype: dtype.itemsize))
    return Method(OuterTiling(atom, (8,), (2 * atom.lanes, atom.lanes)), (), (), 16)


def _outer_packed(problem: Problem, target: Target, caches: Caches) -> Method:
    wanted = panel_width(target, problem.dtype), problem.dtype
    packs_b = tuple((term.b.panel_width, term.b.dtype) != wanted for term in problem.terms)
    tiling = _outer_tiling(problem, target)
    return Method(tiling, _packs_a(problem, caches), packs_b, _longest(problem, caches))


def _outer_in_place(problem: Problem, target: Target, caches: Caches) -> Method | str:
    if not all(term.b.has_contiguous_rows for term in problem.terms):
        return "B's rows are not contiguous"
    if problem.evened().rows > MOST_ROWS_IN_PLACE:
        return "enough strips reuse B to pay for packing it"
    stride = max(abs(term.b.row_stride) for term in problem.terms)
    longest, slowdown = _longest(problem, caches), 1.05
    if stride * problem.depth > caches.l1:
        slowdown = 1.1
        if stride >= 512:  # few enough rows to be followed as streams; fewer still from memory
            longest = 8 if stride * problem.depth > 32 * caches.l2 and problem.rows <= 8 else 32
    tiling, packs_b = _outer_tiling(problem, target), (False,) * len(problem.terms)
    return Method(tiling, _packs_a(problem, caches), packs_b, longest, slowdown)


def _triangle(problem: Problem, target: Target, caches: Caches) -> Method | str:
    if problem.reduces or problem.is_ragged:
        return "the epilogue needs the rows whole and in order"
    if problem.rows < SMALLEST_TRIANGLE:
        return "the diagonal is most of it"
    return _outer_packed(problem, target, caches)._replace(is_triangular=True)


def _outer_tiling(problem: Problem, target: Target) -> OuterTiling:
    atom, (panel, lanes) = Atom.widest(target, problem.dtype), _outer_widths(problem.dtype, target)
    if is_batch_of_tiny(problem) and problem.columns <= lanes and problem.rows <= 8:
        lanes = max(1 << (problem.columns - 1).bit_length(), 16 // problem.dtype.itemsize)
        return OuterTiling(replace(atom, lanes=lanes), (problem.rows,), (lanes, lanes))
    if problem.rows <= 3:  # short tiles are wide, to have enough sums in flight
        wide = max(panel, lanes * (8 if problem.rows == 1 else 4))
        return OuterTiling(atom, (problem.rows,), (wide, 2 * lanes, lanes))
    return OuterTiling(atom, _heights(problem.rows), (panel, lanes))


def _outer_widths(dtype: DType, target: Target) -> tuple[int, int]:
    return panel_width(target, dtype), Atom.widest(target, dtype).lanes


def _heights(rows: int) -> tuple[int, ...]:
    return (4,) if rows in (4, 7, 8) else _HEIGHTS  # 4 + 4 is faster than 6 + 2


def _packs_a(problem: Problem, caches: Caches) -> tuple[bool, ...]:
    """A is read in place, unless it needs converting or each step of K would miss the cache."""
    return tuple(
        a.dtype != problem.dtype or abs(a.column_stride) * min(depth, 512) > caches.l1
        for a, _, depth in problem.terms
    )


def _packs_a_for_vectors(problem: Problem) -> tuple[bool, ...]:
    """For the forms that load several steps of K from A at once."""
    return tuple(not a.has_contiguous_rows or a.dtype != problem.dtype for a, *_ in problem.terms)


def _longest(problem: Problem, caches: Caches, steps: int = 1) -> int:
    """About what keeps a strip of A in L1, or more if a narrow B leaves room in L2.

    The cap bounds the rounding error of one running sum.
    """
    if _is_pinned(problem):
        return 768  # whichever way round the product is
    fits = caches.l2 // 4 // (max(problem.columns, 4) * problem.dtype.itemsize)
    return min(max(fits, 4096 // problem.dtype.itemsize, 768), 2048 * steps)


def _folded(steps: int, problem: Problem, target: Target, caches: Caches) -> Method | str:
    atom = Atom.widest(target, problem.dtype, steps)
    width = panel_width(target, problem.dtype) // steps
    if atom.lanes < 2 * steps or problem.columns > 3 * width:
        return "the tile is too narrow"
    if problem.depth < 64:
        return "K is too short to pay for folding"
    packs_a = _packs_a_for_vectors(problem)
    tiling = OuterTiling(atom, _heights(problem.rows), (width, atom.columns))
    return Method(tiling, packs_a, (True,) * len(packs_a), _longest(problem, caches, steps))


def _dot(problem: Problem, target: Target, caches: Caches) -> Method | str:
    atom = Atom.widest(target, problem.dtype)
    if problem.dtype.itemsize < 4:
        return "its sums are too narrow to add across lanes"
    if problem.depth < atom.lanes:
        return "K is shorter than a vector"
    tallest = (target.registers - 1) // 5
    heights = (
        (problem.rows,) if problem.rows <= tallest else (tallest, 2 * tallest // 3, tallest // 3)
    )
    tiling = DotTiling(atom, heights, (8, 4) if problem.rows == 1 else (4, 4))
    packs_a = _packs_a_for_vectors(problem)
    packs_b = tuple(not term.b.T.has_contiguous_rows for term in problem.terms)
    # Memory is fastest in long runs. With several strips, they share a block of B in L1 instead.
    is_one_pass = problem.rows <= tallest and not any(packs_b)
    return Method(tiling, packs_a, packs_b, 16384 if is_one_pass else 1024)


_FORMS: dict[str, Callable[[Problem, Target, Caches], Method | str]] = {
    "outer tiles, B packed": _outer_packed,
    "outer tiles, B in place": _outer_in_place,
    "outer tiles, K folded by 2": partial(_folded, 2),
    "outer tiles, K folded by 4": partial(_folded, 4),
    "dot tiles": _dot,
    "outer tiles, one triangle": _triangle,
}
