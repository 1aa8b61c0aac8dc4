"""The forms of kernel that a problem can take, or the reason that one cannot serve.

Nothing here may depend on the number of threads, since the choice fixes the order of summation.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from gemmsmith.cpu.codegen import indirection
from gemmsmith.cpu.codegen.atoms import Atom, DistanceAtom, WordAtom
from gemmsmith.cpu.codegen.scaling import UNIT, period_of, scales_accumulators
from gemmsmith.cpu.codegen.tiles import DotTiling, OuterTiling
from gemmsmith.cpu.hardware import Caches
from gemmsmith.cpu.plan import costs
from gemmsmith.cpu.plan.candidates import Candidate, Method, Rejection, is_pinned, is_prepacked
from gemmsmith.cpu.plan.depthwise import depthwise_tiling
from gemmsmith.cpu.plan.matching import word_atom
from gemmsmith.cpu.plan.tile_sizes import (
    TALLEST,
    fitted_to_columns,
    heights_for,
    outer_tiling,
    panel_width,
    usual_tiling,
)
from gemmsmith.cpu.targets import Target
from gemmsmith.graph import tapes
from gemmsmith.kernel.problem import SMALLEST_TRIANGLE, Problem
from gemmsmith.kernel.views import View

MOST_ROWS_IN_PLACE = 8 * TALLEST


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
    prepacked = is_prepacked(problem)
    if is_uniform and problem.rows > 1:
        usual = _outer_packed(problem, target, caches)
        tiling = usual_tiling(usual.tiling.atom, target)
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
                handicap = 1 + 8 / max(tapes.coarsely(problem.depth), 100) if is_costly else 1.0
                method = found._replace(slowdown=found.slowdown * handicap)
                yield Candidate(name + suffix, oriented, method)


def _gains_by_dequantising(problem: Problem, target: Target) -> bool:
    """Where both operands become floats as they are packed, their scales come almost free."""
    is_packed_anyway = min(problem.evened().rows, problem.columns) > 3 * TALLEST
    return is_packed_anyway and period_of(*problem.terms) > 0 and not word_atom(problem, target)


def _elementwise(problem: Problem, target: Target) -> Method:
    dtypes = [problem.dtype, *(step.dtype for step in problem.epilogue.instructions)]
    atom = Atom.widest(target, max(dtypes, key=lambda dtype: dtype.itemsize))
    # A strip of a transposed matrix takes whole cache lines.
    height = 16 if any(x.row_stride == x.itemsize < x.column_stride for x in problem.views) else 8
    return Method(OuterTiling(atom, (height,), (2 * atom.lanes, atom.lanes)), (), (), 16)


def _depthwise(problem: Problem, target: Target) -> Method:
    unpacked = (False,) * len(problem.terms)
    return Method(depthwise_tiling(problem, target), unpacked, unpacked, 1 << 40)


def _atom(problem: Problem, target: Target, rows: int = 2) -> Atom:
    """A dot-product instruction, unless making its bfloat16 words would cost more than it saves."""
    if problem.is_distance:
        return DistanceAtom.widest(target, problem.dtype)
    atom = word_atom(problem, target, rows)
    if atom and atom.type.is_float and problem.evened().rows <= 3 and not _keeps_bits(problem):
        looks_up = "lookup" in target.machine.traits
        ready = (
            b.format is atom.b or (looks_up and b.panel_width and b.format.bits == 4)
            for _, b, _ in problem.terms
        )
        atom = atom if all(ready) else None
    return atom or Atom.widest(target, problem.dtype)


def _keeps_bits(problem: Problem) -> bool:
    """Whether a row's bits must not depend on how many rows there are."""
    return problem.is_repeated or any(b.panel_width and not b.scales for _, b, _ in problem.terms)


def _outer_packed(problem: Problem, target: Target, caches: Caches) -> Method:
    atom = _atom(problem, target)
    strips = -(-problem.evened().rows // TALLEST)

    def is_ready(b: View) -> bool:
        is_as_wanted = b.format is atom.formats[1] and not (b.zeros and atom.type.is_float)
        fits = b.panel_width == panel_width(target, atom.dtype) and not _is_dequantised(b, problem)
        # Few strips do better to convert it in their own registers, each for itself.
        return fits and (is_as_wanted or (strips - 1) * costs.conversion(b.format) <= costs.COPY)

    packs_a = _sparing_images(_packs_a(problem, atom, caches), problem, atom)
    packs_b = tuple(not is_ready(term.b) for term in problem.terms)
    tiling = outer_tiling(problem, atom, target)
    longest = _longest(problem, atom, caches)
    is_few = problem.evened().rows <= MOST_ROWS_IN_PLACE
    if is_few and not _keeps_bits(problem) and _comes_from_memory(problem, caches):
        longest = 128  # a shallow block is a wide one, which is read in long runs
    return Method(tiling, packs_a, packs_b, longest)


def _comes_from_memory(problem: Problem, caches: Caches) -> bool:
    """Whether B is plain, with long rows, and too large for a core's caches."""
    return all(
        b.has_contiguous_rows
        and not (b.panel_width or b.windows or b.scales)
        and problem.columns * b.itemsize >= 2048
        and problem.columns * b.itemsize * depth > 16 * caches.l2
        for _, b, depth in problem.terms
    )


def _outer_in_place(problem: Problem, target: Target, caches: Caches) -> Method | str:
    if not all(term.b.has_contiguous_rows and not term.b.windows for term in problem.terms):
        return "B's rows are not contiguous"
    if problem.evened().rows > MOST_ROWS_IN_PLACE:
        return "enough strips reuse B to pay for packing it"
    if any(_is_dequantised(term.b, problem) for term in problem.terms):
        return "B's scales must be applied as it is packed"
    atom = _atom(problem, target, rows=1)
    stride = max(abs(term.b.row_stride) for term in problem.terms)
    strips = -(-problem.evened().rows // TALLEST)
    longest, slowdown = _longest(problem, atom, caches), 1.05 if strips <= 3 else 1.25
    if stride * problem.depth > caches.l1:
        slowdown = 1.4 if strips > 2 and costs.shares_cache_sets(stride) else 1.1
        if stride >= 512:  # few enough rows to be followed as streams, and fewer if each has pages
            fewer = 8 if problem.rows <= 2 else 16
            longest = fewer if stride >= 4096 and strips <= 2 else 32
    tiling = fitted_to_columns(outer_tiling(problem, atom, target), problem)
    packs_b = (False,) * len(problem.terms)
    return Method(tiling, _packs_a(problem, atom, caches), packs_b, longest, slowdown)


def _triangle(problem: Problem, target: Target, caches: Caches) -> Method | str:
    if problem.reduces or problem.is_ragged:
        return "the epilogue needs the rows whole and in order"
    if problem.rows < SMALLEST_TRIANGLE:
        return "the diagonal is most of it"
    return _outer_packed(problem, target, caches)._replace(is_triangular=True)


def _is_dequantised(operand: View, problem: Problem) -> bool:
    """Whether packing must apply its scales."""
    return operand.scales is not None and not scales_accumulators(problem)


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


def _sparing_images(packs_a: tuple[bool, ...], problem: Problem, atom: Atom) -> tuple[bool, ...]:
    """Outer tiles read patches where they lie, if each tap has enough channels side by side."""

    def is_in_place(a: View, b: View) -> bool:
        if not (windows := a.windows) or not windows.channels_last or windows.is_transposed:
            return False
        is_plain = a.format is atom.formats[0] and windows.lane_step == a.itemsize and not b.scales
        is_whole = windows.channels % indirection.UNIT == 0 and not windows.padding
        is_bare = not (isinstance(atom, WordAtom) and atom.offset) and problem.slices == 1
        return is_plain and is_whole and is_bare and windows.channels >= 32 and not problem.cut

    terms = zip(packs_a, problem.terms, strict=True)
    return tuple(packs and not is_in_place(a, b) for packs, (a, b, _) in terms)


def _longest(problem: Problem, atom: Atom, caches: Caches) -> int:
    """About what keeps a strip of A in L1, or more if a narrow B leaves room in L2.

    The cap bounds the rounding error of one running sum, and keeps an integer one within 32 bits.
    """
    if is_pinned(problem):
        return 768  # whichever way round the product is
    size = atom.formats[1].itemsize
    fits = caches.l2 // 4 // (max(problem.columns, 4) * size)
    if problem.depth <= min(3 * fits, 6144 // size):  # a little more saves storing the accumulators
        fits = max(fits, problem.depth + -problem.depth % UNIT)
    return min(max(fits, 4096 // size, 768), 2048 * atom.depth)


def _folded(steps: int, problem: Problem, target: Target, caches: Caches) -> Method | str:
    atom = (DistanceAtom if problem.is_distance else Atom).widest(target, problem.dtype, steps)
    width = panel_width(target, problem.dtype) // steps
    if atom.lanes < 2 * steps or problem.columns > 3 * width:
        return "the tile is too narrow"
    if problem.depth < 64:
        return "K is too short to pay for folding"
    packs_a = _sparing_images(_packs_a_for_vectors(problem, atom), problem, atom)
    tiling = OuterTiling(atom, heights_for(problem.rows), (width, atom.columns))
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
    packs_a = _packs_a_for_vectors(problem, atom)
    packs_b = tuple(
        not b.T.has_contiguous_rows or bool(b.windows) or _is_dequantised(b, problem)
        for _, b, _ in problem.terms
    )
    tiling = DotTiling(atom, heights, (8, 4) if problem.rows == 1 else (4, 4))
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
