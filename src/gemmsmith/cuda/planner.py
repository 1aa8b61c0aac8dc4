"""Plans a GPU's kernel: its tiles, its atoms, and loads as wide as alignment allows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from gemmsmith.cuda.atoms import Atom, TensorAtom, atom_for
from gemmsmith.cuda.blueprint import (
    WARP_COLUMNS,
    Blueprint,
    KernelPlan,
    Multiplying,
    ScanBlueprint,
    Tiles,
)
from gemmsmith.cuda.loaders import Loading
from gemmsmith.cuda.stages import CHUNK, StageLayout
from gemmsmith.cuda.support import check, lacks
from gemmsmith.cuda.targets import Target
from gemmsmith.cuda.warps import WARP
from gemmsmith.ir import map_leaves
from gemmsmith.kernel.clustering import Tactics
from gemmsmith.kernel.formats import Format
from gemmsmith.kernel.parameters import Runtime
from gemmsmith.kernel.problem import Problem
from gemmsmith.kernel.scans import LONGEST_SHORT, ScanProblem
from gemmsmith.kernel.steps import Work
from gemmsmith.kernel.views import View
from gemmsmith.kernel.work import Grid

TACTICS = Tactics(most_products=4, most_sum_bytes=16, stretch=WARP_COLUMNS)
"""A thread's sums then take at most 128 of its 255 registers."""

STAGES = 3
"""Of the large tile, they fill the 48 KiB that a block can have without asking."""

RELAY_SLOT = 16
_SCAN_CHUNK = 4096
_MOST_BLOCKS = 2**31 - 1


def plan(work: Work, target: Target, addresses: Sequence[int], is_uniform: bool) -> KernelPlan:
    """Of each buffer's address, only the low four bits matter."""
    problem = check(work)
    if isinstance(problem, ScanProblem):
        planned = _scan(problem, target, len(addresses))
    else:
        planned = _tiled(problem, target, addresses, is_uniform)
    if planned.blocks > _MOST_BLOCKS:
        raise lacks(f"a launch of {planned.blocks} blocks")
    return planned


def _tiled(
    problem: Problem, target: Target, addresses: Sequence[int], is_uniform: bool
) -> KernelPlan:
    problem, cut = problem.with_unit_strides(), problem.cut
    products = () if problem.is_depthwise else problem.terms
    atoms = [atom_for(term, problem.dtype, target) for term in products]
    tiles = _tiles(problem, atoms, is_uniform)
    unit = cut.unit if cut and cut.axis == "depth" else 0

    def loading(
        view: View, rows: int, depth: int, size: int, format: Format, atom: Atom
    ) -> Loading:
        is_along_k = view.column_stride == view.itemsize or not atom.can_transpose
        lines, count = (view, rows) if is_along_k else (view.T, depth)
        alignment = _alignment(lines, count, addresses)
        alignment = math.gcd(alignment, unit * view.itemsize * is_along_k)
        layout = StageLayout(size, format.itemsize, is_along_k)
        if view.format is format and not view.scales and alignment >= max(view.itemsize, 4):
            return Loading(layout, format, alignment // view.itemsize, "cyclic", "asynchronous")
        is_turned = abs(lines.row_stride) < abs(lines.column_stride)
        vector = max(4 // format.itemsize, 1)
        return Loading(layout, format, vector, "strided" if is_turned else "cyclic", "plain")

    terms = tuple(
        Multiplying(
            atom,
            loading(a, problem.rows, depth, tiles.rows, atom.a, atom),
            loading(b.T, problem.columns, depth, tiles.columns, atom.b, atom),
        )
        for (a, b, depth), atom in zip(products, atoms, strict=True)
    )
    is_paired = tuple(
        not view.scales
        and view.block == (1, 1)
        and _alignment(view, problem.rows, addresses) >= 2 * view.itemsize
        for view in problem.views
    )
    grid = Grid.over(problem.shape, tiles.rows, tiles.columns)
    general = replace(map_leaves(grid, Runtime), cell_rows=tiles.rows, cell_columns=tiles.columns)
    is_even = problem.columns % 2 == 0
    blueprint = Blueprint(
        target, problem.for_any_size(), general, tiles, terms, STAGES, is_paired, is_even
    )
    family = atoms[0].name if atoms else "reduction" if problem.reduces else "element-wise"
    if any(view.windows for view in problem.operands):
        family = "convolution"
    return KernelPlan(blueprint, family, grid.cells, tiles.threads, len(addresses))


def _tiles(problem: Problem, atoms: Sequence[Atom], is_uniform: bool) -> Tiles:
    if not atoms and not problem.reduces:
        return Tiles(1, 256) if problem.columns > 64 and not is_uniform else Tiles(16, 16)
    is_large = min(problem.evened().shape[-2:]) > 64 and not is_uniform
    if is_large and len(atoms) == 1 and isinstance(atoms[0], TensorAtom) and not problem.reduces:
        return Tiles(128, 128, 64)
    return Tiles(64, 64, 32)


def _alignment(view: View, rows: int, addresses: Sequence[int]) -> int:
    """Of the start of every row, up to a chunk. It is 1 unless the rows are contiguous."""
    steps = [addresses[view.buffer] + view.offset, *view.strides[:-2], view.group_stride]
    if not (windows := view.windows):
        is_contiguous = view.column_stride == view.itemsize
        return math.gcd(CHUNK, *steps, view.row_stride * (rows > 1)) if is_contiguous else 1
    if not (windows.has_pixels_for_rows and windows.channels_last):
        return 1
    steps += [windows.image_step, windows.channels * view.itemsize, *(x.step for x in windows.axes)]
    return math.gcd(CHUNK, *steps) if windows.lane_step == view.itemsize else 1


def _scan(problem: ScanProblem, target: Target, buffers: int) -> KernelPlan:
    format, (_, _, _, method, size, _) = problem.source.format, problem.how
    is_narrow = format.name in ("float16", "bfloat16") and problem.target.format.bits <= 32
    if method == "matmul" and not is_narrow:
        raise lacks(f"method 'matmul' for a scan of {format}, which its tensor cores would round")
    atom = TensorAtom(format, format) if is_narrow and method != "simd" else None

    lines, chunk = math.prod(problem.shape[:-1]), _SCAN_CHUNK
    has_relay = problem.length > chunk and not 0 < size <= chunk
    if 0 < size <= chunk:
        chunk -= chunk % (size * (LONGEST_SHORT if size <= LONGEST_SHORT else 1))
    chunks = -(-(problem.segments * size if size and not has_relay else problem.length) // chunk)
    sizes = Runtime(chunk), Runtime(chunks), buffers if has_relay else None
    blueprint = ScanBlueprint(target, problem.for_any_size(), atom, *sizes)
    family = "scan on tensor cores" if atom else "scan by shuffles"
    return KernelPlan(
        blueprint, family, lines * chunks, WARP, buffers, has_relay * RELAY_SLOT * (lines + 1)
    )
