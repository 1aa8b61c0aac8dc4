"""The heights and widths of outer tiles, from a target's registers and a problem's shape."""

from __future__ import annotations

from dataclasses import replace

from gemmsmith.cpu.codegen.atoms import Atom
from gemmsmith.cpu.codegen.tiles import OuterTiling
from gemmsmith.cpu.targets import Target
from gemmsmith.graph.dtypes import DType
from gemmsmith.kernel.problem import Problem

TALLEST = 6
"""Six rows leave registers for two vectors across out of 16, and for four out of 32."""

_HEIGHTS = (TALLEST, 4, 2)


def panel_width(target: Target, dtype: DType) -> int:
    """Columns in the usual tile, which is the width of the panels that B is packed in."""
    return (target.registers - 1) // (TALLEST + 1) * Atom.widest(target, dtype).lanes


def is_batch_of_tiny(problem: Problem) -> bool:
    """Whether the matrices are so many and so small that they deserve a kernel of their size."""
    is_tiny = max(problem.rows, problem.columns, problem.depth) <= 32
    return is_tiny and problem.matrices >= 1024 and bool(problem.terms) and not problem.cut


def usual_tiling(atom: Atom, target: Target) -> OuterTiling:
    if atom.rows == 2:  # each vector of B takes a shuffle, which more rows share
        return OuterTiling(atom, (8, 4, 2), (2 * atom.lanes, atom.lanes))
    return OuterTiling(atom, _HEIGHTS, (panel_width(target, atom.dtype), atom.lanes))


def outer_tiling(problem: Problem, atom: Atom, target: Target) -> OuterTiling:
    usual, rows = usual_tiling(atom, target), problem.rows
    panel, lanes = usual.widths
    if atom.rows == 2:
        return usual if rows > 2 else OuterTiling(atom, (2,), (2 * panel, lanes))
    if is_batch_of_tiny(problem) and problem.columns <= lanes and rows <= 8 and atom.depth == 1:
        lanes = max(1 << (problem.columns - 1).bit_length(), 16 // problem.dtype.itemsize)
        return OuterTiling(replace(atom, lanes=lanes), (rows,), (lanes, lanes))
    if (
        rows == 1
        and atom.type.is_float
        and all(b.panel_width and b.scales for _, b, _ in problem.terms)
    ):
        # One panel at a time is one stream from memory, and leaves threads even shares.
        return OuterTiling(atom, (1,), (panel, lanes), chains=8 * lanes // panel)
    if rows <= 3:  # short tiles are wide, to have enough accumulators in flight
        wide = max(panel, lanes * (8 if rows == 1 else 4))
        return OuterTiling(atom, (rows,), (wide, 2 * lanes, lanes))
    if rows > 4 and lanes < problem.columns <= panel - lanes:  # narrow tiles are tall
        return OuterTiling(atom, (8, 4, 2), (-(-problem.columns // lanes) * lanes, lanes))
    return replace(usual, heights=heights_for(rows))


def fitted_to_columns(tiling: OuterTiling, problem: Problem) -> OuterTiling:
    """One short tile across all of a deep and narrow B, which is then read only once."""
    atom, is_plain = tiling.atom, not any(a.scales or b.scales for a, b, _ in problem.terms)
    if problem.rows > 3 or problem.depth < 64 or atom.depth > 1 or not is_plain:
        return tiling
    if problem.columns >= tiling.width or is_batch_of_tiny(problem):
        return tiling
    vectors = -(-problem.columns // atom.lanes)
    chains = 4 if problem.rows * vectors <= 2 else 2 if problem.rows * vectors <= 4 else 1
    return replace(tiling, widths=(vectors * atom.lanes,) * 2, chains=chains)


def heights_for(rows: int) -> tuple[int, ...]:
    return (4,) if rows in (4, 7, 8) else _HEIGHTS  # every strip is then a tall one
