"""Cuts a kernel's output into cells for the threads to claim."""

from __future__ import annotations

import math
from functools import partial

from gemmsmith.cpu.blocking import round_up
from gemmsmith.cpu.blueprint import Blocks
from gemmsmith.cpu.candidates import Candidate
from gemmsmith.cpu.hardware import Caches
from gemmsmith.kernel.work import Grid


def grid_for(choice: Candidate, blocks: Blocks, caches: Caches, threads: int) -> Grid:
    """Cells small enough for threads to finish together, and large enough to reuse operands."""
    problem, tiling = choice.problem, choice.method.tiling
    waste = partial(_waste, choice, blocks, caches, threads)
    # A stretch of a reduction belongs to one thread.
    fixed_rows, fixed_columns = problem.stretches
    if problem.epilogue.reductions:
        fixed_columns = fixed_columns or problem.columns
    row_unit = tiling.height if problem.terms and not problem.is_ragged else 1
    # Panels of B start at cells' edges, and threads should not share a line of the output.
    column_unit = max(tiling.width, 16)

    grids = [Grid.over(problem.shape, fixed_rows or blocks.rows, fixed_columns or blocks.columns)]
    while threads > 1 and grids[-1].cells < 64 * threads:
        rows, columns = grids[-1].cell_rows, grids[-1].cell_columns
        narrower = rows, fixed_columns or round_up(columns // 2, column_unit)
        shorter = fixed_rows or round_up(rows // 2, row_unit), columns
        halved = (Grid.over(problem.shape, *size) for size in (narrower, shorter) if all(size))
        if not (finer := [grid for grid in halved if grid.cells > grids[-1].cells]):
            break
        grids.append(min(finer, key=waste))
    return min(grids, key=waste)


def largest_claim(choice: Candidate, grid: Grid, threads: int) -> int:
    """Where cells differ in cost, a thread takes few at once, lest they be most of the work."""
    is_uneven = choice.problem.cut or choice.method.is_triangular
    return max(grid.cells // (8 * threads if is_uneven else 1), 1)


def _waste(choice: Candidate, blocks: Blocks, caches: Caches, threads: int, grid: Grid) -> float:
    """The share of the time that goes on fetching operands again, and on waiting at the end."""
    problem, method, cells = choice.problem, choice.method, grid.cells
    area = math.prod(problem.shape)
    # Fetching a row of A costs as much as multiplying it by so many columns; likewise for B.
    a_cost, b_cost = (14 if any(packs) else 1.5 for packs in (method.packs_a, method.packs_b))
    # Short runs are slow along the rows of a streamed B, or of an output too large for the cache.
    if choice.streams_b:
        a_cost += 500
    elif area * problem.dtype.itemsize > 4 * caches.l2:
        a_cost += 2048 / max(problem.depth, 1)

    # A claim is a fixed share of the cells that are left, and joins its cells where it can.
    claims = min(cells, 2 * threads * (1 + math.log(max(cells / (2 * threads), 1))))
    claims = max(claims, cells / largest_claim(choice, grid, threads))
    columns_cut = 1 - grid.cell_columns / blocks.columns if grid.across > 1 else 0
    rows_again = claims * grid.cell_rows * max(columns_cut, 0)
    bands = problem.matrices * grid.down
    columns_again = min(bands, claims + problem.matrices * problem.rows / blocks.rows)
    fetching = (a_cost * rows_again + b_cost * columns_again * problem.columns) / area

    # Equal shares end together but for the cores' own differences, which are several percent.
    return fetching + max(round_up(cells, threads) / cells - 1, 0.15 * (threads / cells) ** 0.6)
