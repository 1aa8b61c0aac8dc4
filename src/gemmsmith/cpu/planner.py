"""Plans a kernel: picks a candidate, then sizes its blocks, its scratch and its share of work."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from gemmsmith import ir
from gemmsmith.cpu.blueprint import Blocks, Blueprint, Region, Scratch
from gemmsmith.cpu.candidates import Candidate, Rejection, candidates, panel_width
from gemmsmith.cpu.hardware import Caches
from gemmsmith.cpu.targets import Target
from gemmsmith.cpu.tiles import DotTiling, OuterTiling, Tiling
from gemmsmith.kernel import epilogue
from gemmsmith.kernel.parameters import Runtime
from gemmsmith.kernel.problem import Problem
from gemmsmith.kernel.views import View
from gemmsmith.kernel.work import Grid

_CYCLES_FOR_A_THREAD = 20_000
"""Less work than this is over before a second core has fetched its operands."""

_CHEAP_EPILOGUE = 8
"""Up to this many instructions a vector, an epilogue is unrolled over a tile's registers."""


@dataclass(frozen=True)
class KernelPlan:
    """One launch. `scratch_bytes` is for each thread."""

    target: Target
    choice: Candidate
    losers: tuple[Rejection, ...]
    blueprint: Blueprint
    threads: int
    scratch_bytes: int

    @property
    def workspace_bytes(self) -> int:
        return self.threads * self.scratch_bytes


def plan(
    problem: Problem, target: Target, caches: Caches, threads: int, room: int | None = None
) -> KernelPlan:
    """A pure function of its arguments. `threads` and `room` never change the result's bits.

    The plan's workspace fits in `room` bytes, or else is the smallest there is.
    """
    options = list(candidates(problem.with_unit_strides(), target, caches))
    choice = min((c for c in options if isinstance(c, Candidate)), key=lambda c: c.cycles)
    losers = tuple(
        Rejection(c.name, f"estimated to take {c.cycles / choice.cycles:.2f} times as long")
        if isinstance(c, Candidate)
        else c
        for c in options
        if c is not choice
    )
    threads = max(min(threads, int(choice.cycles // _CYCLES_FOR_A_THREAD)), 1)
    panel = panel_width(target, problem.dtype)
    for blocks in _shrinking(_blocks(choice, caches), choice.tiling):
        scratch, scratch_bytes = _scratch(choice, blocks, panel)
        if room is None or threads * scratch_bytes <= room:
            break
    else:
        threads = max(room // max(scratch_bytes, 1), 1) if room else 1
    grid = _grid(choice, blocks, threads)
    blueprint = Blueprint(
        target.machine,
        _generalised(choice.problem),
        ir.map_leaves(grid, Runtime),
        choice.tiling,
        ir.map_leaves(blocks, Runtime),
        scratch,
        _finishes_from_registers(choice),
    )
    return KernelPlan(target, choice, losers, blueprint, min(threads, grid.cells), scratch_bytes)


def _blocks(choice: Candidate, caches: Caches) -> Blocks:
    problem, tiling, size = choice.problem, choice.tiling, choice.problem.dtype.itemsize
    depth, packs_a = choice.segment, any(choice.packs_a)
    if not problem.terms:
        contiguous = all(view.column_stride in (0, view.dtype.itemsize) for view in problem.views)
        columns = _share(problem.columns, 1 << 14 if contiguous else 256, tiling.width)
        return Blocks(_share(problem.rows, 256, tiling.height), columns, depth, columns)

    b_columns = caches.l2 // 2 // (depth * size * len(problem.terms))
    # A strip's sums wait in L1 for the epilogue.
    b_columns = min(b_columns, caches.l1 // 2 // (tiling.height * size * problem.planes))
    columns, rows = b_columns, 1024
    if isinstance(tiling, DotTiling) and not any(choice.packs_b):
        columns, b_columns = 256, tiling.width
    elif packs_a:
        columns, rows = 1024, (512 if problem.columns > b_columns else 192)
    b_columns = _share(problem.columns, b_columns, tiling.width)
    columns = _share(problem.columns, columns, b_columns)
    return Blocks(_share(problem.rows, rows, tiling.height), columns, depth, b_columns)


def _shrinking(blocks: Blocks, tiling: Tiling) -> Iterator[Blocks]:
    """The blocks, then ever smaller ones, down to a single tile."""
    rows, columns, depth, b_columns = blocks
    yield blocks
    while (rows, columns) != (tiling.height, tiling.width):
        if columns > b_columns:
            columns = b_columns
        elif rows > columns or columns == tiling.width:
            rows = _round_up(rows // 2, tiling.height)
        else:
            columns = b_columns = _round_up(columns // 2, tiling.width)
        yield Blocks(rows, columns, depth, b_columns)


def _share(total: int, most: int, unit: int) -> int:
    """The size of equal parts of `total`, in whole units and about `most` or less."""
    units = -(-total // unit)
    parts = -(-units // max(round(most / unit), 1))
    return -(-units // parts) * unit


def _grid(choice: Candidate, blocks: Blocks, threads: int) -> Grid:
    """Cells small enough for threads to finish together, and large enough to reuse operands.

    Each cell fetches, and may pack, its rows of A and its columns of B. Against the cost of its
    multiply-adds, that is some columns' worth for A and some rows' worth for B.
    """
    problem, tiling = choice.problem, choice.tiling
    a_cost, b_cost = (8 if any(packs) else 2 for packs in (choice.packs_a, choice.packs_b))

    def overhead(grid: Grid) -> float:
        return a_cost / grid.cell_columns + b_cost / grid.cell_rows

    grid = Grid.over(problem.shape, blocks.rows, blocks.columns)
    allowed = overhead(grid) + 0.03
    while threads > 1 and grid.cells < 32 * threads:
        rows, columns = grid.cell_rows, grid.cell_columns
        shorter = _round_up(rows // 2, tiling.height), columns
        narrower = rows, _round_up(columns // 2, max(tiling.width, 16))
        halved = (Grid.over(problem.shape, *size) for size in (shorter, narrower) if all(size))
        finer = min((new for new in halved if new.cells > grid.cells), key=overhead, default=None)
        balanced = grid.cells >= 4 * threads or grid.cells % threads == 0
        if finer is None or (balanced and overhead(finer) > allowed):
            break
        grid = finer
    return grid


def _scratch(choice: Candidate, blocks: Blocks, panel: int) -> tuple[Scratch, int]:
    problem, tiling, size = choice.problem, choice.tiling, choice.problem.dtype.itemsize
    used = 0

    def reserve(length: int) -> Runtime:
        nonlocal used
        offset, used = used, used + _round_up(length, ir.CACHE_LINE)
        return Runtime(offset)

    def padded(elements: int) -> Runtime:
        """An odd number of cache lines, so that rows fall in different cache sets."""
        return Runtime((-(-elements * size // ir.CACHE_LINE) | 1) * ir.CACHE_LINE)

    def rows_of(rows: int, columns: int) -> Region:
        return Region(reserve(rows * padded(columns)), padded(columns), size)

    def b_block() -> Region:
        if isinstance(tiling, DotTiling):
            columns = rows_of(blocks.b_columns, blocks.depth)
            return Region(columns.offset, size, columns.row_stride)
        stride = padded(blocks.depth * panel)
        return Region(
            reserve(-(-blocks.b_columns // panel) * stride), panel * size, size, panel, stride
        )

    b = tuple(b_block() if packs else None for packs in choice.packs_b)
    a = tuple(rows_of(blocks.rows, blocks.depth) if packs else None for packs in choice.packs_a)
    one_pass = problem.depth <= blocks.depth and blocks.columns == blocks.b_columns
    height = tiling.height if one_pass else blocks.rows
    sums = tuple(rows_of(height, blocks.columns) for _ in range(problem.planes))
    return Scratch(a, b, sums, Runtime(0 if one_pass else padded(blocks.columns))), used


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _finishes_from_registers(choice: Candidate) -> bool:
    problem = choice.problem
    return (
        isinstance(choice.tiling, OuterTiling)
        and len(problem.terms) == 1
        and epilogue.cost(problem.epilogue) <= _CHEAP_EPILOGUE
        and all(view.column_stride in (0, view.dtype.itemsize) for view in problem.views)
    )


def _generalised(problem: Problem) -> Problem:
    terms = tuple(term._replace(depth=Runtime(term.depth)) for term in problem.terms)
    shape = tuple(map(Runtime, problem.shape))
    return replace(problem, shape=shape, terms=terms).with_views(View.generalised)
