"""Where a plan for `tcgen05` differs from one for `wgmma`."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from gemmsmith.cuda.codegen.blackwell.memory import (
    ACCUMULATOR_BARRIERS,
    BUFFERS,
    COLUMNS,
    scale_columns,
)
from gemmsmith.cuda.codegen.fragments import WarpTile
from gemmsmith.cuda.codegen.hopper.config import Pass, SharedStorage, Tiling
from gemmsmith.cuda.codegen.warps import WARP
from gemmsmith.cuda.plan.kernels import Buffers
from gemmsmith.kernel.problem import Problem

_LANES = 8
"""So that a thread moves 16 bytes at a time even of 16-bit values."""


def row_for_each_thread(problem: Problem, tiling: Tiling, buffers: Buffers) -> WarpTile | None:
    """The layout for long vectors, unless the epilogue reduces or a matrix is not aligned."""
    columns = tiling.columns // tiling.consumers
    matrices = (x for x in problem.views if x.row_stride and x.column_stride == x.itemsize)
    are_aligned = all(buffers.direct_access(x, problem, _LANES) == "vectors" for x in matrices)
    fits = are_aligned and not problem.reduces and columns % _LANES == 0
    return WarpTile(WARP, columns, _LANES, across=1) if fits else None


def with_barriers(plan: SharedStorage, tiling: Tiling, product: Pass) -> SharedStorage:
    """A warp gathers each operand's scales. With none, one must still speak for a pair's stage."""
    warps = 2 if product.atom.scales else int(tiling.is_paired)
    return plan._replace(preparers=warps * tiling.blocks, accumulator_barriers=ACCUMULATOR_BARRIERS)


def most_stages(tiling: Tiling, passes: Sequence[Pass]) -> int:
    """For whose scales tensor memory has room."""
    room = COLUMNS - BUFFERS * tiling.blocks * sum(product.columns for product in passes)
    each = scale_columns(passes[0])
    return room // each if each else sys.maxsize
