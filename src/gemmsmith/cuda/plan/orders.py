"""The order in which a warp-specialised kernel takes its tiles."""

from __future__ import annotations

from typing import Literal

from gemmsmith.cuda.codegen.hopper.config import FastDivmod, TileOrder, Tiling
from gemmsmith.kernel.parameters import Runtime
from gemmsmith.kernel.problem import Problem

_RESIDENT_BYTES = 16 << 20
"""An operand of this size stays in L2 while the other streams by."""
_BAND_ROWS = 2048

Ragged = Literal["rows", "columns", "depth"] | None


def tile_order(problem: Problem, tiling: Tiling, ragged: Ragged, slice_depth: int) -> TileOrder:
    """Along the rows if B stays in L2, and down the columns if A does."""
    run = problem.splits.columns if problem.epilogue.reductions else None
    sizes = tiling.rows * tiling.cluster[0], run or tiling.columns * tiling.cluster[1]
    way = -1 if ragged == "columns" else 1
    (height, width), (rows, columns) = sizes[::way], problem.shape[-2:][::way]
    down, across = -(-rows // height), -(-columns // width)
    b = problem.terms[0].b
    line = -(-(slice_depth or problem.depth) * b.itemsize // b.block[0])
    if columns * problem.accumulators * line <= _RESIDENT_BYTES:
        band = 1
    else:
        band = min(max(_BAND_ROWS, _RESIDENT_BYTES // line) // height, down)
    tiles = problem.matrices * down * across
    if ragged in ("rows", "columns"):  # at most; each group may end in a tile of its own
        tiles = (down + min(problem.matrices, rows - 1)) * across
    return TileOrder(
        Runtime(tiles),
        tuple(map(FastDivmod.of, problem.shape[1:-2])),
        each=FastDivmod.of(down * across),
        band=FastDivmod.of(band * across),
        height=FastDivmod.of(band),
        last_height=FastDivmod.of(down % band or band),
        whole_bands=Runtime(down // band),
        across=Runtime(across),
        slice_depth=Runtime(slice_depth) if slice_depth else None,
        ragged=ragged,
        run_columns=Runtime(run) if run else None,
    )
