"""Cuts a kernel's output into cells for the threads to claim."""

from __future__ import annotations

import math
from functools import partial

from gemmsmith.cpu.codegen.config import Blocks
from gemmsmith.cpu.hardware import Caches
from gemmsmith.cpu.plan.blocking import round_up
from gemmsmith.cpu.plan.candidates import Candidate
from gemmsmith.graph.tapes import roughly
from gemmsmith.kernel.work import Grid


def grid_for(choice: Candidate, blocks: Blocks, caches: Caches, threads: int) -> Grid:
    """Cells small enough for threads to finish together, and large enough to reuse operands."""
    problem, tiling = choice.problem, choice.method.tiling
    # A split of a reduction belongs to one thread.
    fixed_rows, fixed_columns = problem.splits.rows, problem.splits.columns
    if problem.epilogue.reductions:
        fixed_columns = fixed_columns or problem.columns
    row_unit = tiling.height if problem.terms and not problem.is_ragged else 1
    # Panels of B start at cells' edges, and threads should not share a line of the output.
    column_unit = max(tiling.width, 16)
    if problem.sections:
        column_unit = math.lcm(column_unit, problem.head_width)

    first = Grid.over(problem.shape, fixed_rows or blocks.rows, fixed_columns or blocks.columns)
    if threads == 1:
        return first
    heights = [fixed_rows] if fixed_rows else _halvings(first.cell_rows, row_unit)
    widths = [fixed_columns] if fixed_columns else _halvings(first.cell_columns, column_unit)
    grids = (Grid.over(problem.shape, rows, columns) for rows in heights for columns in widths)
    options = [first, *(grid for grid in grids if roughly(grid.cells) < 128 * threads)]
    waste = partial(_waste, roughly(choice), roughly(blocks), caches, threads)
    return min(options, key=lambda grid: waste(roughly(grid)))


def _halvings(size: int, unit: int) -> list[int]:
    sizes = [size]
    while sizes[-1] > unit and len(sizes) < 10:
        sizes.append(round_up(sizes[-1] // 2, unit))
    return sizes


def largest_claim(choice: Candidate, grid: Grid, threads: int) -> int:
    """Where cells differ in cost, a thread takes few at once, or they could be most of the work."""
    is_uneven = choice.problem.cut or choice.method.is_triangular
    return max(grid.cells // (8 * threads if is_uneven else 1), 1)


def _waste(choice: Candidate, blocks: Blocks, caches: Caches, threads: int, grid: Grid) -> float:
    """The share of the time that goes on fetching operands again, and on waiting at the end."""
    problem, method, cells = choice.problem, choice.method, grid.cells
    area = math.prod(problem.shape)
    size = problem.dtype.itemsize

    def cost(packs: tuple[bool, ...], length: int) -> float:
        """Fetching a row of A takes as long as multiplying it by so many columns; likewise B."""
        is_far = length * problem.depth * size > caches.l2
        return (20 if is_far else 4) if any(packs) else 1.5

    # Columns cut apart also put threads on neighbouring lines of the output.
    a_cost = cost(() if choice.packs_strips else method.packs_a, problem.rows) + 2
    b_cost = cost(method.packs_b, problem.columns)
    # Short runs are slow along the rows of a streamed B, or of the output.
    if choice.streams_b:
        is_in_memory = problem.cut or problem.columns * problem.depth * size > 16 * caches.l2
        a_cost += 500 if is_in_memory else 60
    else:
        a_cost += (2048 if area * size > 4 * caches.l2 else 512) / max(problem.depth, 1)

    if any(view.column_stride > abs(view.row_stride) > 0 for view in problem.views):
        b_cost += 512 / max(problem.depth, 1)  # the output's runs go down the columns

    # A claim is a fixed share of the cells that are left, and joins its cells where it can.
    claims = min(cells, 2 * threads * (1 + math.log(max(cells / (2 * threads), 1))))
    claims = max(claims, cells / largest_claim(choice, grid, threads))
    columns_cut = 1 - grid.cell_columns / blocks.columns if grid.across > 1 else 0
    rows_again = claims * grid.cell_rows * max(columns_cut, 0)
    bands = problem.matrices * grid.down
    columns_again = min(bands, claims + problem.matrices * problem.rows / blocks.rows)
    fetching = (a_cost * rows_again + b_cost * columns_again * problem.columns) / area

    # Equal shares end together but for the cores' own differences, which are several percent.
    return fetching + max(round_up(cells, threads) / cells - 1, 0.09 * (threads / cells) ** 0.6)
