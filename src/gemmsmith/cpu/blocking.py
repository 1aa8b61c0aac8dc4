"""Sizes a kernel's blocks for the caches, and its cells for the threads."""

from __future__ import annotations

from collections.abc import Iterator

from gemmsmith.cpu.blueprint import Blocks
from gemmsmith.cpu.candidates import Candidate
from gemmsmith.cpu.hardware import Caches
from gemmsmith.cpu.tiles import DotTiling, Tiling
from gemmsmith.kernel.work import Grid

FEW_ROWS = 128


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def blocks_for(choice: Candidate, caches: Caches) -> Blocks:
    problem, (tiling, packs_a, packs_b, *_) = choice.problem, choice.method
    depth, size = choice.segment, problem.dtype.itemsize
    if not problem.terms:
        contiguous = all(view.is_unit_or_broadcast for view in problem.views)
        columns = _share(problem.columns, 1 << 14 if contiguous else 256, tiling.width)
        return Blocks(_share(problem.rows, 256, tiling.height), columns, depth, columns)

    # Half of L2 holds the blocks of B, and half of L1 a strip's sums on their way to the epilogue.
    fits_l2 = caches.l2 // 2 // (depth * size * len(problem.terms))
    b_columns = min(fits_l2, caches.l1 // 2 // (tiling.height * size * problem.planes))
    if isinstance(tiling, DotTiling) and not any(packs_b):
        rows, columns, b_columns = 96, 256, tiling.width
    elif choice.streams_b:
        rows = problem.rows
        columns = b_columns = min(fits_l2, caches.l2 // 4 // (rows * size * problem.planes))
    elif problem.rows <= FEW_ROWS and not any(packs_a):  # leave room in L2 for B's next block
        rows = problem.rows
        columns = b_columns = min(b_columns, fits_l2 // 2)
    elif not any(packs_a):
        rows, columns = 2048, b_columns
    elif problem.columns > b_columns:  # a packed block of A waits in L3 for many blocks of B
        rows, columns = 512, 1024
    else:
        rows, columns = max(fits_l2 // 2, 48), b_columns
    b_columns = _share(problem.columns, b_columns, tiling.width)
    columns = _share(problem.columns, columns, b_columns)
    if problem.depth > depth or columns > b_columns:  # then the whole block's sums are kept
        rows = min(rows, (2 << 20) // (columns * size * problem.planes))
    return Blocks(_share(problem.rows, rows, tiling.height), columns, depth, b_columns)


def shrinking(blocks: Blocks, tiling: Tiling) -> Iterator[Blocks]:
    """The blocks, then ever smaller ones, down to a single tile."""
    rows, columns, depth, b_columns = blocks
    yield blocks
    while (rows, columns) != (tiling.height, tiling.width):
        if columns > b_columns:
            columns = b_columns
        elif rows > tiling.height and (rows > columns or columns == tiling.width):
            rows = round_up(rows // 2, tiling.height)
        else:
            columns = b_columns = round_up(columns // 2, tiling.width)
        yield Blocks(rows, columns, depth, b_columns)


def grid_for(choice: Candidate, blocks: Blocks, threads: int) -> Grid:
    """Cells small enough for threads to finish together, and large enough to reuse operands.

    A claim fetches, and may pack, its rows of A and its columns of B. Against the cost of its
    multiply-adds, that is some columns' worth for A and some rows' worth for B.
    """
    shape, (tiling, packs_a, packs_b, *_) = choice.problem.shape, choice.method
    a_cost, b_cost = (10 if any(packs) else 2 for packs in (packs_a, packs_b))
    # Short runs along the rows of a streamed B, or of a shallow product's output, are slow too.
    a_cost += 500 if choice.streams_b else 2048 // max(choice.problem.depth, 1)

    def waste(grid: Grid) -> float:
        claim = max(grid.cells / (6 * threads), 1)  # most cells are claimed with their neighbours
        columns = min(grid.cell_columns * claim, blocks.columns)
        rows = min(grid.cell_rows * max(claim / grid.across, 1), blocks.rows)
        idle = round_up(grid.cells, threads) / grid.cells - 1
        return a_cost / columns + b_cost / rows + max(idle, threads / (2 * grid.cells))

    grids = [Grid.over(shape, blocks.rows, blocks.columns)]
    while threads > 1 and grids[-1].cells < 64 * threads:
        rows, columns = grids[-1].cell_rows, grids[-1].cell_columns
        # Panels of B start at cells' edges, and threads should not share a line of the output.
        narrower = rows, round_up(columns // 2, max(tiling.width, 16))
        shorter = round_up(rows // 2, tiling.height), columns
        halved = (Grid.over(shape, *size) for size in (narrower, shorter) if all(size))
        if not (finer := [grid for grid in halved if grid.cells > grids[-1].cells]):
            break
        grids.append(min(finer, key=waste))
    return min(grids, key=waste)


def _share(total: int, most: int, unit: int) -> int:
    """The size of equal parts of `total`, in whole units and about `most` or less."""
    units = -(-total // unit)
    parts = -(-units // max(round(most / unit), 1))
    return -(-units // parts) * unit
