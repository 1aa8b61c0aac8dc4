"""Plans a chain: which axis of a tile runs along the vectors, the tile's size, and its scratch."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from gemmsmith.cpu.codegen.atoms import Atom
from gemmsmith.cpu.codegen.config import Region
from gemmsmith.cpu.launches import LaunchPlan, threads_for
from gemmsmith.cpu.plan.blocking import round_up
from gemmsmith.cpu.plan.tile_sizes import panel_width
from gemmsmith.cpu.targets import Target
from gemmsmith.graph.dtypes import DType, is_float
from gemmsmith.ir import CACHE_LINE, WORD
from gemmsmith.kernel.chains import ChainProblem, ChainSizes, ChainTiling
from gemmsmith.kernel.formats import format_of
from gemmsmith.kernel.parameters import Runtime
from gemmsmith.kernel.views import View

_TILE_KEYS = 64
"""A tile, a block of keys and a tile's rows of a head of 64 then fit in L1 together."""

_WIDEST = 256
"""Beyond this, a tile's operands crowd each other out of L1, and two kernels are as fast."""

_BOUND_BY_THE_MIDDLE = 64
"""With up to so many multiply-adds for each element, the products are the lesser part."""

_ENOUGH_CELLS = 32
_SHORTEST_SPLIT = 1024
_MOST_SPLITS = 16


class Scratch(NamedTuple):
    """Each thread's matrices. Those with a value for each row lie as the tiles do."""

    a: tuple[Region, ...]  # a tile's rows of each first product
    blocks: tuple[Region | None, ...]  # a block of each `b`, unless that is read in place
    tiles: tuple[Region, ...]  # the first products, which the middle overwrites
    sums: tuple[Region, ...]
    views: tuple[Region, ...]  # a tile of each of the middle's views, or the sums turned back
    statistics: Region  # a row of peaks, one of totals, and one of factors for the sums


@dataclass(frozen=True)
class ChainConfig:
    """A cell is a tile of rows, with all its keys. There are so many `down` each matrix."""

    target: Target
    problem: ChainProblem
    atom: Atom
    has_rows_in_lanes: bool
    down: int
    scratch: Scratch


def chain_tiling(target: Target, sizes: ChainSizes) -> ChainTiling | None:
    if max((*sizes.depths, *sizes.widths)) > _WIDEST or not all(map(is_float, sizes.operands)):
        return None
    *batch, rows, keys = sizes.shape
    tile_rows, lanes = rows, Atom.widest(target, sizes.dtype).lanes
    if _has_rows_in_lanes(target, sizes.dtype, rows):
        tile_rows = min(panel_width(target, sizes.dtype), max(1 << (rows - 1).bit_length(), lanes))
    cells = math.prod(batch) * -(-rows // tile_rows)
    splits = max(min(_ENOUGH_CELLS // cells, keys // _SHORTEST_SPLIT, _MOST_SPLITS), 1)
    if not sizes.is_online and _loses_to_two_kernels(target, sizes, cells * splits):
        return None
    split_keys = round_up(-(-keys // splits), _TILE_KEYS) if splits > 1 else 0
    return ChainTiling(tile_rows, _TILE_KEYS, split_keys)


def _loses_to_two_kernels(target: Target, sizes: ChainSizes, cells: int) -> bool:
    """They share few rows among threads better, and can multiply bfloat16 twice as fast."""
    rows = sizes.shape[-2]
    if sizes.is_masked or sum((*sizes.depths, *sizes.widths)) <= _BOUND_BY_THE_MIDDLE:
        return not _has_rows_in_lanes(target, sizes.dtype, rows)
    has_dots = any(not dot.x.whole for dot in target.instructions)
    fits_dots = all(format_of(dtype).fits_bfloat16 for dtype in sizes.operands)
    return (has_dots and fits_dots) or rows < 128 or 2 * cells < _ENOUGH_CELLS


def _has_rows_in_lanes(target: Target, dtype: DType, rows: int) -> bool:
    """Otherwise the keys run along the vectors, which takes sums across lanes."""
    return 2 * rows > Atom.widest(target, dtype).lanes


def plan(problem: ChainProblem, target: Target, threads: int, room: int | None) -> LaunchPlan:
    atom, down = Atom.widest(target, problem.dtype), -(-problem.rows // problem.tile_rows)
    has_rows_in_lanes = _has_rows_in_lanes(target, problem.dtype, problem.rows)
    scratch, scratch_bytes = _lay_out(problem, atom, has_rows_in_lanes)
    steps = sum(term.depth for term in problem.firsts) + sum(x.width for x in problem.seconds)
    steps += len(problem.middle.instructions) + 16
    cells, keys = problem.matrices * down, problem.split_keys or problem.keys
    cycles = cells * keys * max(problem.tile_rows, 4) * steps / (2 * atom.lanes)
    threads = min(threads_for(cycles, threads), cells)
    return LaunchPlan(
        config=ChainConfig(
            target, problem.for_any_size(), atom, has_rows_in_lanes, Runtime(down), scratch
        ),
        cycles=cycles,
        cells=cells,
        largest_claim=down if problem.ranges else cells,  # masks make cells unequal
        threads=threads if room is None else max(min(threads, room // scratch_bytes), 1),
        scratch_bytes=scratch_bytes,
    )


def _lay_out(problem: ChainProblem, atom: Atom, has_rows_in_lanes: bool) -> tuple[Scratch, int]:
    rows, keys, size, used = problem.tile_rows, problem.tile_keys, problem.dtype.itemsize, 0

    def matrix(lines: int, length: int, itemsize: int = size) -> Region:
        nonlocal used
        stride = round_up(length, atom.lanes) * itemsize
        offset, used = used, used + round_up(lines * stride, CACHE_LINE)
        return Region(offset, stride, itemsize)

    def for_rows(length: int) -> Region:
        """A strip of a product may run a few lines over."""
        if has_rows_in_lanes:
            return matrix(length + 4, rows)._replace(panel_width=rows)
        return matrix(rows, length)

    def block(b: View, length: int) -> Region | None:
        if not has_rows_in_lanes:
            return None if b.has_contiguous_rows else matrix(keys, length)
        # Keys that lie a large power of two apart would all want the same sets of the cache.
        is_clashing = any(stride and stride % 2048 == 0 for stride in b.strides[-2:])
        is_ready = b.format is format_of(problem.dtype) and not is_clashing
        return None if is_ready else matrix(keys, length)

    widths = [second.width for second in problem.seconds]
    views = [matrix(keys, rows, WORD) for _ in problem.middle.views if has_rows_in_lanes]
    scratch = Scratch(
        a=tuple(for_rows(term.depth) for term in problem.firsts),
        blocks=(
            *(block(term.b.T, term.depth) for term in problem.firsts),
            *(block(second.b, second.width) for second in problem.seconds),
        ),
        tiles=tuple(for_rows(keys) for _ in range(max(len(problem.firsts), problem.tiles))),
        sums=tuple(map(for_rows, widths)),
        views=(*views, matrix(rows, max(widths))),
        statistics=matrix(3, rows),
    )
    return scratch, used
