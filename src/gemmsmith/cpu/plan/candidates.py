"""A way to compute a problem, with its segments of K and its estimated cost."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from gemmsmith.cpu.codegen.scaling import UNIT, period_of
from gemmsmith.cpu.codegen.tiles import DotTiling, OuterTiling, Tiling
from gemmsmith.cpu.plan import costs
from gemmsmith.graph import tapes
from gemmsmith.kernel.problem import Problem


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
        if is_pinned(self.problem) and depth > longest and self.problem.slices == 1:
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

        A whole block of A would have to wait in L3, at twice its size, with its accumulators.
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
        """Estimated for rounder sizes, so that all sizes near these rank the candidates alike."""
        coarse = _coarse(self.problem)
        share = tapes.roughly(_volume(self.problem)) / _volume(coarse)
        return round(tapes.fixed(replace(self, problem=coarse)._estimate())) * share

    def _estimate(self) -> float:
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
        if self.method.is_triangular:  # half the results are stored a second time, down the columns
            share = (1 + (tiling.width + tiling.height) / rows) / 2
            multiplying = share * multiplying + problem.matrices * rows * columns
        return problem.matrices * packing + multiplying + costs.finishing(problem, lanes)


def _coarse(problem: Problem) -> Problem:
    return replace(
        problem,
        shape=tuple(map(tapes.coarsely, problem.shape)),
        terms=tuple(x._replace(depth=tapes.coarsely(x.depth)) for x in problem.terms),
        sections=tuple(map(_coarse, problem.sections)),
    )


def _volume(problem: Problem) -> int:
    return max(problem.matrices * problem.rows * problem.columns, 1) * max(problem.depth, 1)


class Rejection(NamedTuple):
    name: str
    reason: str


def is_prepacked(problem: Problem) -> bool:
    return any(term.b.panel_width for term in problem.terms)


def is_pinned(problem: Problem) -> bool:
    """Whether its segments must match another kernel's. A packed B sees to that by itself."""
    return problem.is_repeated and not is_prepacked(problem)
