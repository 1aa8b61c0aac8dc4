"""The ways to compute a problem, each with its estimated cost or the reason it cannot serve.

Nothing here may depend on the number of threads, since the choice fixes the order of summation.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

from gemmsmith.cpu import costs
from gemmsmith.cpu.atoms import Atom, WordAtom
from gemmsmith.cpu.hardware import Caches
from gemmsmith.cpu.matching import word_atom
from gemmsmith.cpu.scaling import UNIT, period_of, scales_sums
from gemmsmith.cpu.targets import Target
from gemmsmith.cpu.tiles import DotTiling, OuterTiling, Tiling
from gemmsmith.graph.dtypes import DType
from gemmsmith.kernel.problem import Problem
from gemmsmith.kernel.views import View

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
        unit = min(longest, UNIT) if self.problem.slices == 1 or self._is_in_words else 1
        period = period_of(*self.problem.terms)
        if 0 < period <= longest and period % UNIT == 0:
            unit = period
        return -(-depth // (count * unit)) * unit

    @property
    def _is_in_words(self) -> bool:
        is_folded = any(b.panel_width and b.format.fold > 1 for _, b, _ in self.problem.terms)
        return is_folded or period_of(*self.problem.terms) > 0

    @property
    def streams_b(self) -> bool:
        """Whether a few rows of B are read side by side, which needs long runs to be fast."""
        return bool(self.problem.terms) and self.method.longest <= 32

    @property
    def packs_strips(self) -> bool:
        """Whether A is so cheap to convert that each block of B has it done again, into L1.

        A whole block of A would have to wait in L3, at twice its size, and the sums with it.
        """
        tiling, packs_a, *_ = self.method
        if not any(packs_a) or not isinstance(tiling, OuterTiling) or self.streams_b:
            return False
        is_done_once = self.problem.columns <= 2 * tiling.width
        return self.problem.rows > 8 * tiling.height and all(
            a.has_contiguous_rows
            and (is_done_once or (a.scales is None and costs.conversion(a.format) <= 1))
            for a, _, _ in self.problem.terms
        )

    @cached_property
    def cycles(self) -> float:
        problem, (tiling, packs_a, packs_b, *_) = self.problem.evened(), self.method
        rows, columns, lanes = problem.rows, problem.columns, tiling.atom.lanes
        along_k = isinstance(tiling, DotTiling) or tiling.atom.splits_lanes
        packing = 0.0
        for i in set(problem.first_term_with("a")):
            a, _, depth = problem.terms[i]
            packing += packs_a[i] * costs.packing(a, rows, depth, lanes)
        for i in set(problem.first_term_with("b")):
            _, b, depth = problem.terms[i]
            block = (b.T, columns, depth) if along_k else (b, depth, columns)
            packing += packs_b[i] * costs.packing(*block, lanes)
        in_place = (b for (_, b, _), packs in zip(problem.terms, packs_b, strict=True) if not packs)
        decoding = max((costs.decoding(b, tiling) for b in in_place), default=0.0)
        multiplying = costs.multiplying(problem, tiling, self.segment, decoding)
        multiplying *= self.method.slowdown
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
    if problem.is_depthwise:
        yield Candidate("depthwise, direct", problem, _depthwise(problem, target))
        return
    if _gains_by_dequantising(problem, target):
        problem = replace(problem, scales_operands=True)
    # One form serves a packed B, so that a row's bits do not depend on the rows beside it.
    prepacked = _is_prepacked(problem)
    if is_uniform and problem.rows > 1:
        usual = _outer_packed(problem, target, caches)
        tiling = _usual_tiling(usual.tiling.atom, target)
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
                is_costly = suffix and oriented.columns > 32
                handicap = 1 + 8 / max(problem.depth, 100) if is_costly else 1.0
                method = found._replace(slowdown=found.slowdown * handicap)
                yield Candidate(name + suffix, oriented, method)


def _gains_by_dequantising(problem: Problem, target: Target) -> bool:
    """Where both operands become floats as they are packed, their scales come almost free."""
    is_packed_anyway = min(problem.evened().rows, problem.columns) > 3 * _TALLEST
    return is_packed_anyway and period_of(*problem.terms) > 0 and not word_atom(problem, target)


def _is_prepacked(problem: Problem) -> bool:
    return any(term.b.panel_width for term in problem.terms)


def _is_pinned(problem: Problem) -> bool:
    """Whether its segments must match another kernel's. A packed B sees to that by itself."""
    return problem.is_repeated and not _is_prepacked(problem)


def _elementwise(problem: Problem, target: Target) -> Method:
    dtypes = [problem.dtype, *(step.dtype for step in problem.epilogue.instructions)]
    atom = Atom.widest(target, max(dtypes, key=lambda dtype: dtype.itemsize))
    return Method(OuterTiling(atom, (8,), (2 * atom.lanes, atom.lanes)), (), (), 16)


def _depthwise(problem: Problem, target: Target) -> Method:
    atom, unpacked = Atom.widest(target, problem.dtype), (False,) * len(problem.terms)
    a, b, _ = problem.terms[0]
    if b.windows:  # channels by pixels
        is_narrow = b.windows.axes[-1].slide.outputs <= atom.lanes
        height, vectors = (1, 4) if problem.rows < 3 else (8, 1) if is_narrow else (4, 2)
    elif a.windows and a.windows.is_turned:  # taps by channels
        height, vectors = 32, 4
    else:  # pixels by channels
        height, vectors = 8, 1
    tiling = OuterTiling(atom, (height,), (vectors * atom.lanes,))
    return Method(tiling, unpacked, unpacked, 1 << 40)


def _atom(problem: Problem, target: Target, rows: int = 2) -> Atom:
    """A dot-product instruction, unless making its bfloat16 words would cost more than it saves."""
    atom = word_atom(problem, target, rows)
    if atom and atom.type.is_float and problem.evened().rows <= 3 and not _keeps_bits(problem):
        atom = atom if all(term.b.format is atom.b for term in problem.terms) else None
    return atom or Atom.widest(target, problem.dtype)


def _keeps_bits(problem: Problem) -> bool:
    """Whether its sums must not depend on how many rows there are."""
    return problem.is_repeated or any(b.panel_width and not b.scales for _, b, _ in problem.terms)


def _outer_packed(problem: Problem, target: Target, caches: Caches) -> Method:
    atom = _atom(problem, target)
    strips = -(-problem.evened().rows // _TALLEST)

    def is_ready(b: View) -> bool:
        is_as_wanted = b.format is atom.formats[1] and not (b.zeros and atom.type.is_float)
        fits = b.panel_width == panel_width(target, atom.dtype) and not _is_dequantised(b, problem)
        # Few strips do better to convert it in their own registers, each for itself.
        return fits and (is_as_wanted or (strips - 1) * costs.conversion(b.format) <= costs.COPY)

    packs_a = _packs_a(problem, atom, caches)
    packs_b = tuple(not is_ready(term.b) for term in problem.terms)
    tiling = _outer_tiling(problem, atom, target)
    return Method(tiling, packs_a, packs_b, _longest(problem, atom, caches))


def _outer_in_place(problem: Problem, target: Target, caches: Caches) -> Method | str:
    if not all(term.b.has_contiguous_rows and not term.b.windows for term in problem.terms):
        return "B's rows are not contiguous"
    if problem.evened().rows > MOST_ROWS_IN_PLACE:
        return "enough strips reuse B to pay for packing it"
    if any(_is_dequantised(term.b, problem) for term in problem.terms):
        return "B's scales must be applied as it is packed"
    atom = _atom(problem, target, rows=1)
    stride = max(abs(term.b.row_stride) for term in problem.terms)
    strips = -(-problem.evened().rows // _TALLEST)
    longest, slowdown = _longest(problem, atom, caches), 1.05 if strips <= 3 else 1.25
    if stride * problem.depth > caches.l1:
        slowdown = 1.4 if strips > 1 and costs.shares_cache_sets(stride) else 1.1
        if stride >= 512:  # few enough rows to be followed as streams; fewer still from memory
            longest = 8 if stride * problem.depth > 32 * caches.l2 and problem.rows <= 8 else 32
    tiling = _snug(_outer_tiling(problem, atom, target), problem)
    packs_b = (False,) * len(problem.terms)
    return Method(tiling, _packs_a(problem, atom, caches), packs_b, longest, slowdown)


def _triangle(problem: Problem, target: Target, caches: Caches) -> Method | str:
    if problem.reduces or problem.is_ragged:
        return "the epilogue needs the rows whole and in order"
    if problem.rows < SMALLEST_TRIANGLE:
        return "the diagonal is most of it"
    return _outer_packed(problem, target, caches)._replace(is_triangular=True)


def _usual_tiling(atom: Atom, target: Target) -> OuterTiling:
    if atom.rows == 2:  # each vector of B takes a shuffle, which more rows share
        return OuterTiling(atom, (8, 4, 2), (2 * atom.lanes, atom.lanes))
    return OuterTiling(atom, _HEIGHTS, (panel_width(target, atom.dtype), atom.lanes))


def _outer_tiling(problem: Problem, atom: Atom, target: Target) -> OuterTiling:
    usual, rows = _usual_tiling(atom, target), problem.rows
    panel, lanes = usual.widths
    if atom.rows == 2:
        return usual if rows > 2 else OuterTiling(atom, (2,), (2 * panel, lanes))
    if is_batch_of_tiny(problem) and problem.columns <= lanes and rows <= 8 and atom.depth == 1:
        lanes = max(1 << (problem.columns - 1).bit_length(), 16 // problem.dtype.itemsize)
        return OuterTiling(replace(atom, lanes=lanes), (rows,), (lanes, lanes))
    if rows <= 3:  # short tiles are wide, to have enough sums in flight
        wide = max(panel, lanes * (8 if rows == 1 else 4))
        return OuterTiling(atom, (rows,), (wide, 2 * lanes, lanes))
    if rows > 4 and lanes < problem.columns <= panel - lanes:  # narrow tiles are tall
        return OuterTiling(atom, (8, 4, 2), (-(-problem.columns // lanes) * lanes, lanes))
    return replace(usual, heights=_heights(rows))


def _snug(tiling: OuterTiling, problem: Problem) -> OuterTiling:
    """One short tile across all of a deep and narrow B, which is then read only once."""
    atom, is_plain = tiling.atom, not any(a.scales or b.scales for a, b, _ in problem.terms)
    if problem.rows > 3 or problem.depth < 64 or atom.depth > 1 or not is_plain:
        return tiling
    if problem.columns >= tiling.width or is_batch_of_tiny(problem):
        return tiling
    vectors = -(-problem.columns // atom.lanes)
    chains = 4 if problem.rows * vectors <= 2 else 2 if problem.rows * vectors <= 4 else 1
    return replace(tiling, widths=(vectors * atom.lanes,) * 2, chains=chains)


def _heights(rows: int) -> tuple[int, ...]:
    return (4,) if rows in (4, 7, 8) else _HEIGHTS  # 4 + 4 is faster than 6 + 2


def _is_dequantised(operand: View, problem: Problem) -> bool:
    """Whether packing must apply its scales."""
    return operand.scales is not None and not scales_sums(problem)


def _needs_converting(a: View, atom: Atom, problem: Problem) -> bool:
    is_plain = a.format is atom.formats[0] and not a.zeros and not a.windows
    return not is_plain or _is_dequantised(a, problem)


def _packs_a(problem: Problem, atom: Atom, caches: Caches) -> tuple[bool, ...]:
    """A is read in place, unless it needs converting or each step of K would miss the cache."""
    if isinstance(atom, WordAtom):
        return _packs_a_for_vectors(problem, atom)
    return tuple(
        _needs_converting(a, atom, problem) or abs(a.column_stride) * min(depth, 512) > caches.l1
        for a, _, depth in problem.terms
    )


def _packs_a_for_vectors(problem: Problem, atom: Atom) -> tuple[bool, ...]:
    """For the forms that load several steps of K from A at once."""
    operands = (term.a for term in problem.terms)
    return tuple(not a.has_contiguous_rows or _needs_converting(a, atom, problem) for a in operands)


def _longest(problem: Problem, atom: Atom, caches: Caches) -> int:
    """About what keeps a strip of A in L1, or more if a narrow B leaves room in L2.

    The cap bounds the rounding error of one running sum, and keeps an integer one within 32 bits.
    """
    if _is_pinned(problem):
        return 768  # whichever way round the product is
    size = atom.formats[1].itemsize
    fits = caches.l2 // 4 // (max(problem.columns, 4) * size)
    if problem.depth <= min(2 * fits, 6144 // size):  # a little more saves keeping the sums
        fits = max(fits, problem.depth + -problem.depth % UNIT)
    return min(max(fits, 4096 // size, 768), 2048 * atom.depth)


def _folded(steps: int, problem: Problem, target: Target, caches: Caches) -> Method | str:
    atom = Atom.widest(target, problem.dtype, steps)
    width = panel_width(target, problem.dtype) // steps
    if atom.lanes < 2 * steps or problem.columns > 3 * width:
        return "the tile is too narrow"
    if problem.depth < 64:
        return "K is too short to pay for folding"
    packs_a = _packs_a_for_vectors(problem, atom)
    tiling = OuterTiling(atom, _heights(problem.rows), (width, atom.columns))
    return Method(tiling, packs_a, (True,) * len(packs_a), _longest(problem, atom, caches))


def _dot(problem: Problem, target: Target, caches: Caches) -> Method | str:
    atom = _atom(problem, target, rows=1)
    if atom.dtype.itemsize < 4:
        return "its sums are too narrow to add across lanes"
    if problem.depth < atom.lanes:
        return "K is shorter than a vector"
    tallest = (target.registers - 1) // 5
    heights = (
        (problem.rows,) if problem.rows <= tallest else (tallest, 2 * tallest // 3, tallest // 3)
    )
    tiling = DotTiling(atom, heights, (8, 4) if problem.rows == 1 else (4, 4))
    packs_a = _packs_a_for_vectors(problem, atom)
    packs_b = tuple(
        not b.T.has_contiguous_rows or bool(b.windows) or _is_dequantised(b, problem)
        for _, b, _ in problem.terms
    )
    # Memory is fastest in long runs. With several strips, they share a block of B in L1 instead.
    is_one_pass = problem.rows <= tallest and not any(packs_b)
    longest = 16384 if is_one_pass else 1024 * atom.length // atom.lanes
    return Method(tiling, packs_a, packs_b, longest)


_FORMS: dict[str, Callable[[Problem, Target, Caches], Method | str]] = {
    "outer tiles, B packed": _outer_packed,
    "outer tiles, B in place": _outer_in_place,
    "outer tiles, K folded by 2": partial(_folded, 2),
    "outer tiles, K folded by 4": partial(_folded, 4),
    "dot tiles": _dot,
    "outer tiles, one triangle": _triangle,
}
