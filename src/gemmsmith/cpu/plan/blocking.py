"""Sizes a kernel's blocks for the caches."""

from __future__ import annotations

import math
from collections.abc import Iterator

from gemmsmith.cpu.codegen.config import Blocks
from gemmsmith.cpu.codegen.tiles import DotTiling
from gemmsmith.cpu.hardware import Caches
from gemmsmith.cpu.plan.candidates import Candidate
from gemmsmith.cpu.plan.forms import MOST_ROWS_IN_PLACE
from gemmsmith.cpu.plan.tuning import Tweak

_FEW_ROWS = 128
_SMALL_L2 = 512 << 10
_SHARE_OF_L3 = 12 << 20
_EVERY_WIDTH = 128
"""A multiple of the width of every tile."""


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def blocks_for(choice: Candidate, caches: Caches) -> Blocks:
    problem, tiling = choice.problem, choice.method.tiling
    program, depth, size = problem.epilogue, choice.segment, problem.dtype.itemsize
    rows, columns, b_columns = _for_caches(choice, caches)
    width = problem.splits.columns or problem.columns
    if program.needs_whole_rows:
        columns = round_up(width, tiling.width)
        rows = min(rows, 256 if any(choice.method.packs_b) else 96)
    elif program.reductions and problem.terms and not (choice.streams_b or problem.is_depthwise):
        columns = _piece_length(choice, caches)
    elif problem.sections:
        columns = _share(width, columns, math.lcm(problem.head_width, tiling.width))
    if problem.is_depthwise:
        columns = b_columns = (
            columns if program.reductions else _share(width, columns, tiling.width)
        )
    elif program.reductions or problem.sections:
        b_columns = _share(columns, b_columns, tiling.width)
    else:
        b_columns = _share(width, b_columns, tiling.width)
        columns = _share(width, columns, b_columns)

    kept = sum((b.width or 0) * b.dtype.itemsize for b in program.buffers if b.kept)
    if problem.depth > depth or columns > b_columns:  # then the whole block is accumulated
        kept += columns * size * problem.accumulators
    budget = (8 if program.needs_whole_rows else 2) << 20
    rows = round_up(min(rows, max(budget // max(kept, 1), 1)), tiling.height)
    height = problem.splits.rows or problem.rows
    return Blocks(_share(height, rows, tiling.height), columns, depth, b_columns)


def _for_caches(choice: Candidate, caches: Caches) -> tuple[int, int, int]:
    """The most rows and columns for a block of the output, and columns for a block of B."""
    problem, (tiling, packs_a, packs_b, *_) = choice.problem, choice.method
    if not problem.terms:
        contiguous = all(view.is_unit_or_broadcast for view in problem.views)
        columns = 2048 if problem.reduces else 1 << 14 if contiguous else 256
        return 256, columns, problem.columns if problem.reduces else columns

    if problem.is_depthwise:
        columns = 4096 if problem.terms[0].b.windows else 1024  # pixels are read in long runs
        return 256, columns, columns

    # Half of L2 holds the blocks of B, and half of L1 a strip's accumulators before the epilogue.
    size = problem.dtype.itemsize
    fits_l2 = _columns_in_l2(choice, caches)
    b_columns = min(fits_l2, caches.l1 // 2 // (tiling.height * size * problem.accumulators))
    if isinstance(tiling, DotTiling) and not any(packs_b):
        return 96, 256, tiling.width if problem.rows > tiling.height else 256  # strips share it
    if choice.streams_b:
        rows = min(problem.rows, MOST_ROWS_IN_PLACE)
        fits = min(fits_l2, caches.l2 // 2 // (rows * size * problem.accumulators))
        columns = round_up(max(fits, 1), tiling.width)
        return rows, columns, columns
    if any(packs_a) and not choice.packs_strips:
        if problem.columns > b_columns:  # a packed block of A waits in L3 for many blocks of B
            return 512, 1024, b_columns
        return max(fits_l2 // 2, 48), b_columns, b_columns
    if not any(packs_a) and not any(view.windows for view in problem.operands):
        # A is cheap to read again, and a large L2 can then hold B's next block too.
        b_columns = min(b_columns, fits_l2 * max(caches.l2 // 2, _SMALL_L2) // caches.l2)
    is_far = problem.evened().rows * problem.depth * size > _SHARE_OF_L3
    if is_far and problem.columns > b_columns and not problem.reduces and not choice.packs_strips:
        return 512, 1024, b_columns  # A would come from memory again for every block of B
    if problem.evened().rows <= _FEW_ROWS and problem.columns > b_columns:
        # Leave room in L2 for B's next block.
        b_columns = min(b_columns, fits_l2 // 2)
    return 2048, b_columns, b_columns


def _columns_in_l2(choice: Candidate, caches: Caches) -> int:
    """How wide a segment of each distinct B can be, for them all to fit in half of L2."""
    blocks = len(set(choice.problem.first_term_with("b")))
    return (
        caches.l2 // 2 // (choice.segment * choice.method.tiling.atom.formats[1].itemsize * blocks)
    )


def _piece_length(choice: Candidate, caches: Caches) -> int:
    """How much of a row is reduced at once. This must not depend on the number of rows."""
    problem = choice.problem
    fits_l2 = _columns_in_l2(choice, caches)
    most = min(max(fits_l2 // _EVERY_WIDTH, 1) * _EVERY_WIDTH, 512)
    return min(most, round_up(problem.columns, _EVERY_WIDTH))


def tweaked(blocks: Blocks, choice: Candidate, tweak: Tweak) -> Blocks:
    tiling, (rows, columns, depth, b_columns) = choice.method.tiling, blocks
    scaled = round_up(math.ceil(b_columns * 2**tweak.columns), tiling.width)
    if not (choice.problem.epilogue.reductions or choice.problem.sections):
        columns = scaled if columns == b_columns else round_up(columns, scaled)
    rows = round_up(math.ceil(rows * 2**tweak.rows), tiling.height)
    return Blocks(rows, columns, depth, min(scaled, round_up(columns, tiling.width)))


def shrinking(blocks: Blocks, choice: Candidate) -> Iterator[Blocks]:
    """The blocks, then ever smaller ones that give the same bits."""
    tiling, (rows, columns, depth, b_columns) = choice.method.tiling, blocks
    keeps_columns = bool(choice.problem.epilogue.reductions or choice.problem.sections)
    yield blocks
    while (rows, b_columns) != (tiling.height, tiling.width) or (
        columns > b_columns and not keeps_columns
    ):
        if columns > b_columns and not keeps_columns:
            columns = b_columns
        elif rows > tiling.height and (rows > b_columns or b_columns == tiling.width):
            rows = round_up(rows // 2, tiling.height)
        else:
            b_columns = round_up(b_columns // 2, tiling.width)
            columns = columns if keeps_columns else b_columns
        yield Blocks(rows, columns, depth, b_columns)


def _share(total: int, most: int, unit: int) -> int:
    """The size of equal parts of `total`, in whole units and about `most` or less."""
    units = -(-total // unit)
    parts = -(-units // max(round(most / unit), 1))
    return -(-units // parts) * unit
