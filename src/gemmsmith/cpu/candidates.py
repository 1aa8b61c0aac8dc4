"""The ways to compute a problem, each with an estimate of its cost or the reason it cannot serve.

Nothing here may depend on the number of threads, since the choice fixes the order of summation.
Costs are in cycles, for a core that starts two multiply-adds and two loads each cycle. They only
have to rank the candidates, and were fitted by timing every candidate on an AVX2 core.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gemmsmith.cpu.atoms import Atom
from gemmsmith.cpu.hardware import Caches
from gemmsmith.cpu.targets import Target
from gemmsmith.cpu.tiles import DotTiling, OuterTiling, Tiling
from gemmsmith.graph.dtypes import DType
from gemmsmith.kernel import epilogue
from gemmsmith.kernel.problem import Problem, Term
from gemmsmith.kernel.views import View

_LATENCY = 4
_TALLEST = 6
"""Six rows leave registers for two vectors across out of 16, and for four out of 32."""


@dataclass(frozen=True)
class Candidate:
    name: str
    problem: Problem
    tiling: Tiling
    packs_a: tuple[bool, ...]
    packs_b: tuple[bool, ...]
    segment: int
    cycles: float


class Rejection(NamedTuple):
    name: str
    reason: str


def panel_width(target: Target, dtype: DType) -> int:
    """Columns in the usual tile, which is the width of the panels that B is packed in."""
    return (target.registers - 1) // (_TALLEST + 1) * Atom.widest(target, dtype).lanes


def candidates(problem: Problem, target: Target, caches: Caches) -> Iterator[Candidate | Rejection]:
    if not problem.terms:
        yield _elementwise(problem, target)
        return
    prepacked = any(term.b.panel_width for term in problem.terms)
    for oriented, suffix in ((problem, ""), (problem.transposed(), ", transposed")):
        for name, build in _FORMS.items():
            if prepacked and (suffix or build is not _outer_packed):
                found: Candidate | str = "B is already packed"
            else:
                found = build(name + suffix, oriented, target, caches)
            yield Rejection(name + suffix, found) if isinstance(found, str) else found


def _elementwise(problem: Problem, target: Target) -> Candidate:
    widest = max([problem.dtype, *(step.dtype for step in problem.epilogue)], key=_itemsize)
    atom = Atom.widest(target, widest)
    tiling = OuterTiling(atom, heights=(8,), widths=(2 * atom.lanes, atom.lanes))
    return Candidate("element-wise", problem, tiling, (), (), 1, _finishing(problem, atom))


def _itemsize(dtype: DType) -> int:
    return dtype.itemsize


def _outer_packed(name: str, problem: Problem, target: Target, caches: Caches) -> Candidate:
    width = panel_width(target, problem.dtype)
    packs_b = [(t.b.panel_width, t.b.dtype) != (width, problem.dtype) for t in problem.terms]
    # A strip of A takes under half of L1, and leaves the rest to the stream from B.
    segment = caches.l1 // (16 * problem.dtype.itemsize)
    return _outer(name, problem, target, caches, tuple(packs_b), segment, 1.0)


def _outer_in_place(name: str, problem: Problem, target: Target, caches: Caches) -> Candidate | str:
    if not all(term.b.has_contiguous_rows for term in problem.terms):
        return "B's rows are not contiguous"
    stride = max(abs(term.b.row_stride) for term in problem.terms)
    segment, slowdown = caches.l1 // (16 * problem.dtype.itemsize), 1.0
    if stride * problem.depth > caches.l1:
        slowdown = 1.1
        if stride >= 512:  # few enough rows for the hardware to follow each as a stream
            segment, slowdown = 16, 1.3
    packs_b = (False,) * len(problem.terms)
    return _outer(name, problem, target, caches, packs_b, segment, slowdown)


def _outer(
    name: str,
    problem: Problem,
    target: Target,
    caches: Caches,
    packs_b: tuple[bool, ...],
    segment: int,
    slowdown: float,
) -> Candidate:
    tiling = _outer_tiling(problem, target)
    lanes = tiling.atom.lanes

    def packs_a(term: Term) -> bool:
        is_small = abs(term.a.column_stride) * term.depth <= caches.l1
        is_convenient = term.a.has_contiguous_rows or is_small or problem.rows < _TALLEST
        return term.a.dtype != problem.dtype or not is_convenient

    def tile(height: int, width: int) -> float:
        vectors = width // lanes
        step = max(height * vectors / 2, (height + vectors) / 2, _LATENCY)
        return step * problem.depth * slowdown + height * vectors + 8

    packs = tuple(map(packs_a, problem.terms))
    cycles = _over_tiles(problem, tiling, tile) + _finishing(problem, tiling.atom)
    for term, pack_a, pack_b in zip(problem.terms, packs, packs_b, strict=True):
        cycles += pack_a * _packing(term.a, problem.rows, term.depth, lanes)
        cycles += pack_b * _packing(term.b, term.depth, problem.columns, lanes)
    return Candidate(name, problem, tiling, packs, packs_b, _even(problem, segment, 16), cycles)


def _outer_tiling(problem: Problem, target: Target) -> OuterTiling:
    atom, panel = Atom.widest(target, problem.dtype), panel_width(target, problem.dtype)
    rows = problem.rows
    if rows <= 3:  # short tiles are wide, to have enough sums in flight
        wide = max(panel, atom.lanes * (8 if rows == 1 else 4))
        return OuterTiling(atom, (rows,), _distinct(wide, 2 * atom.lanes, atom.lanes))
    heights = (4,) if rows in (4, 7, 8) else (_TALLEST, 4, 2)  # 4 + 4 beats 6 + 2
    return OuterTiling(atom, heights, (panel, atom.lanes))


def _dot(name: str, problem: Problem, target: Target, caches: Caches) -> Candidate | str:
    atom = Atom.widest(target, problem.dtype)
    if problem.dtype.itemsize < 4:
        return "its sums are too narrow to add across lanes"
    tallest = (target.registers - 1) // 5
    heights = (
        (problem.rows,) if problem.rows <= tallest else _distinct(tallest, (tallest + 1) // 2, 1)
    )
    if target.registers == 16 and problem.rows > tallest:
        heights = (3, 2, 1)
    tiling = DotTiling(atom, heights, (8, 4) if problem.rows == 1 else (4, 4))
    segment = _even(problem, 1024, 16)
    segments = max(-(-problem.depth // segment), 1)

    def tile(height: int, width: int) -> float:
        step = max(height * width / 2, (height + width) / 2, _LATENCY)
        return step * -(-problem.depth // atom.lanes) * 1.15 + segments * (2 * height * width + 16)

    packs_a = tuple(not t.a.has_contiguous_rows or t.a.dtype != atom.dtype for t in problem.terms)
    packs_b = tuple(not term.b.T.has_contiguous_rows for term in problem.terms)
    cycles = _over_tiles(problem, tiling, tile) + _finishing(problem, atom)
    for term, pack_a, pack_b in zip(problem.terms, packs_a, packs_b, strict=True):
        cycles += pack_a * _packing(term.a, problem.rows, term.depth, atom.lanes)
        cycles += pack_b * _packing(term.b.T, problem.columns, term.depth, atom.lanes)
    return Candidate(name, problem, tiling, packs_a, packs_b, segment, cycles)


_FORMS = {
    "outer tiles, B packed": _outer_packed,
    "outer tiles, B in place": _outer_in_place,
    "dot tiles": _dot,
}


def _distinct(*sizes: int) -> tuple[int, ...]:
    return tuple(dict.fromkeys(sizes))


def _even(problem: Problem, longest: int, multiple: int) -> int:
    """The length of equal segments of K, none longer than `longest`."""
    count = max(-(-problem.depth // longest), 1)
    return max(-(-problem.depth // (count * multiple)), 1) * multiple


def _over_tiles(problem: Problem, tiling: Tiling, cost) -> float:
    """The sum of `cost(height, width)` over all the tiles."""
    whole, rest = divmod(problem.rows, tiling.height)
    strips = [(tiling.height, whole), (min(h for h in tiling.heights if h >= rest), rest > 0)]
    across, left = [], problem.columns
    for width in tiling.widths[:-1]:
        across.append((width, left // width))
        left %= width
    across.append((tiling.widths[-1], -(-left // tiling.widths[-1])))
    one = sum(m * n * cost(height, width) for height, m in strips for width, n in across if m and n)
    return problem.groups * len(problem.terms) * (one + 30 * (whole + 1))


def _packing(source: View, rows: int, columns: int, lanes: int) -> float:
    per_vector = 2.5 if source.has_contiguous_rows else 0.6 * lanes
    if not source.has_contiguous_rows and not source.T.has_contiguous_rows:
        per_vector = 1.5 * lanes
    return per_vector * rows * -(-columns // lanes) + 4 * rows * source.has_contiguous_rows + 30


def _finishing(problem: Problem, atom: Atom) -> float:
    strided = sum(view.column_stride not in (0, view.dtype.itemsize) for view in problem.views)
    vectors = -(-problem.columns // atom.lanes)
    per_row = vectors * epilogue.cost(problem.epilogue) / 2 + 1.5 * strided * problem.columns
    return problem.groups * problem.rows * (per_row + 6 * (problem.columns % atom.lanes > 0))
