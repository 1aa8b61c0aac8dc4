"""Plans a kernel with one block for each tile: its atoms, and loads as wide as alignment allows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gemmsmith.cuda.codegen.ampere.atoms import Atom, DistanceAtom, DoubleAtom, TensorAtom, atom_for
from gemmsmith.cuda.codegen.ampere.config import AmpereConfig, BlockTile, TermConfig
from gemmsmith.cuda.codegen.ampere.loaders import LoadConfig
from gemmsmith.cuda.codegen.ampere.stages import CHUNK, STAGE_DEPTH_BYTES, StageLayout
from gemmsmith.cuda.codegen.fragments import WarpTile
from gemmsmith.cuda.codegen.warps import WARP
from gemmsmith.cuda.plan.kernels import Buffers, KernelPlan, stored_views
from gemmsmith.cuda.plan.splits import Extents, Runs, with_lists_in_registers
from gemmsmith.cuda.targets import TARGETS, Architecture
from gemmsmith.graph.dtypes import FLOAT32, DType, carried
from gemmsmith.graph.nodes import Node
from gemmsmith.ir import map_leaves
from gemmsmith.kernel.formats import Format, format_of
from gemmsmith.kernel.parameters import Runtime
from gemmsmith.kernel.problem import Problem, Term
from gemmsmith.kernel.views import View
from gemmsmith.kernel.work import Grid

STAGES = 3
"""With the large tile, these fill the 48 KiB that a block can have without asking."""

_SMALL, _LARGE = BlockTile(WarpTile(32, 32), 2, 2), BlockTile(WarpTile(64, 32), 2, 4)
_REDUCING = BlockTile(WarpTile(16, 64, lanes=8, across=8), down=2, across=2, repeats=4)

# A warp's part of the tile is one split of every reduction, so no warp waits for another. For a
# longer split of the rows, it takes a run of tiles.
_RUN_OF_PRODUCTS = BlockTile(_SMALL.warp, down=4, across=1, runs=True)
_RUN_OF_ROWS = BlockTile(WarpTile(1, 1024, lanes=8, across=WARP), down=4, across=1, runs=True)
_WHOLE_ROWS = [
    BlockTile(WarpTile(4, 64, lanes=8, across=8), 4, 1),
    *(BlockTile(WarpTile(WARP // x, 16 * x, lanes=8, across=x), 4, 1) for x in (8, 16, WARP)),
    *(BlockTile(WarpTile(1, x, lanes=8, across=WARP), 4, 1) for x in (1024, 2048)),
    *(BlockTile(WarpTile(1, x, lanes=8, across=WARP), 1, 8) for x in (512, 1024, 2048)),
]
_LIST_REGISTERS = 64

_MEDIUM = BlockTile(_SMALL.warp, 4, 2)


class _Pipeline(NamedTuple):
    tile: BlockTile
    depth_bytes: int = STAGE_DEPTH_BYTES
    stages: int = STAGES
    band: int = 1


_DOUBLE_SMALL = _Pipeline(_SMALL, 128)
_DOUBLE_MEDIUM = _Pipeline(_MEDIUM, 128, band=8)
_DOUBLE_LARGE = _Pipeline(_LARGE, 128, band=8)
"""At an H100's peak even these tiles draw 4 TB/s from L2, so smaller ones must wait for it."""

_DOUBLE_DEEP = _Pipeline(_LARGE, 256, band=8)
"""Half as many barriers, in 192 KiB."""

_SMALL_TILES_SPEED = 0.7
"""Their share of the peak, as estimated from L2's bandwidth."""

_A100_PROCESSORS = 108
_MOST_SHARED_BYTES = {90: 227 << 10, 100: 227 << 10}
_LEAST_SHARED_BYTES = 99 << 10
"""What a block can have on any of the other GPUs."""

_LONG_PROGRAM = 48
"""An element-wise kernel with more instructions is not unrolled, to keep its compile short."""


def extents(seed: Node, is_uniform: bool) -> Extents:
    """For a kernel that grows from this node. The device is taken to have 128 multiprocessors."""
    if seed.op == "matmul" and not seed.detail.is_depthwise:
        rows, columns = _SMALL.warp.rows, _SMALL.warp.columns
        runs = Runs(_RUN_OF_PRODUCTS.rows, at_once=3 * 128, units=(2 * columns,))
        return Extents(rows, columns, columns, columns, runs, prefers_runs=False)
    rows, columns = _REDUCING.warp.rows * _REDUCING.repeats, _REDUCING.warp.columns
    runs = Runs(1, at_once=32 * 128, units=(_RUN_OF_ROWS.columns,))
    if is_uniform or seed.op in ("matmul", "total"):  # each of their elements takes much code
        return Extents(rows, columns, columns, columns, runs, prefers_runs=False)
    itemsize = max(carried(x.dtype).itemsize for x in seed.args[:1] or [seed])
    longest = _WHOLE_ROWS[-2 if itemsize > 4 else -1].columns
    return Extents(rows, columns, longest, _RUN_OF_ROWS.columns, runs, prefers_runs=True)


def plan(
    problem: Problem, architecture: Architecture, buffers: Buffers, is_uniform: bool
) -> KernelPlan:
    problem, cut = problem.with_unit_strides(), problem.cut
    products = () if problem.is_depthwise else [_bare(x, problem.dtype) for x in problem.terms]
    atoms = [atom_for(term, problem.dtype, architecture) for term in products]
    if problem.is_distance:
        atoms = [DistanceAtom(*[format_of(problem.dtype)] * 2)] * len(atoms)
    room = _MOST_SHARED_BYTES.get(architecture.capability, _LEAST_SHARED_BYTES)
    if is_double := bool(atoms) and isinstance(atoms[0], DoubleAtom):
        pipeline = _for_doubles(problem, atoms, architecture, room, is_uniform)
    elif atoms:
        pipeline = _Pipeline(_for_products(problem, atoms, is_uniform))
    elif problem.reduces:
        pipeline = _Pipeline(_for_reducing(problem))
    else:
        pipeline = _Pipeline(_for_streaming(problem, buffers, is_uniform))
    tile, depth_bytes, stages, band = pipeline
    problem = with_lists_in_registers(problem, tile.warp, _LIST_REGISTERS)
    unit = cut.unit if cut and cut.axis == "depth" else 0

    def loading(
        view: View, rows: int, depth: int, size: int, format: Format, atom: Atom
    ) -> LoadConfig:
        is_along_k = view.column_stride == view.itemsize or not atom.can_transpose
        if is_double and view.itemsize not in view.strides[-2:] and not view.windows:
            is_along_k = abs(view.column_stride) <= abs(view.row_stride)
        lines, count = (view, rows) if is_along_k else (view.T, depth)
        alignment = math.gcd(buffers.alignment(lines, count), unit * view.itemsize * is_along_k)
        if is_double and view.itemsize == format.itemsize and not view.windows:
            alignment = max(alignment, view.itemsize)  # one element at a time, with any strides
        chunk = 4 * format.itemsize if is_double else CHUNK
        layout = StageLayout(size, format.itemsize, is_along_k, depth_bytes, chunk)
        if view.format is format and not view.scales and alignment >= max(view.itemsize, 4):
            return LoadConfig(layout, format, alignment // view.itemsize, "cyclic", "asynchronous")
        is_transposed = abs(lines.row_stride) < abs(lines.column_stride)
        vector = max(4 // format.itemsize, 1)
        return LoadConfig(layout, format, vector, "strided" if is_transposed else "cyclic", "plain")

    terms = tuple(
        TermConfig(
            atom,
            loading(a, problem.rows, depth, tile.rows, atom.a, atom),
            loading(b.T, problem.columns, depth, tile.columns, atom.b, atom),
            scales_last=(a, b, depth) != whole,
        )
        for (a, b, depth), atom, whole in zip(products, atoms, problem.terms, strict=False)
    )
    accesses = tuple(buffers.direct_access(x, problem, tile.warp.lanes) for x in problem.views)
    width = Runtime(problem.splits.columns or 0) if tile.runs else tile.columns
    grid = Grid.over(problem.shape, tile.rows, width)
    general = replace(map_leaves(grid, Runtime), cell_rows=tile.rows, cell_columns=width)
    sized = problem.for_any_size()
    is_convolution = any(view.windows for view in problem.operands)
    are_copies = all(x.mechanism == "asynchronous" for term in terms for x in (term.a, term.b))
    is_strided = not (is_convolution or any(view.indices for view in problem.operands))
    interleaves = is_double and are_copies and is_strided
    # A complex operand's planes then reach L1 together, since they lie in the same sectors.
    share_stages = (
        interleaves
        and not is_uniform
        and len({term.depth for term in products}) == 1
        and stages * sum(term.stage_bytes for term in terms) <= room
    )
    options = interleaves, share_stages, band
    config = AmpereConfig(architecture, sized, general, tile, terms, stages, accesses, *options)
    family = atoms[0].name if atoms else "reduction" if problem.reduces else "element-wise"
    if is_convolution:
        family = "convolution"
    return KernelPlan(config, family, grid.cells, tile.threads, config.shared_bytes)


def _bare(term: Term, dtype: DType) -> Term:
    """Without its scales, if they can wait and tensor cores can then take it."""
    for floats, codes in ((term.a, term.b.T), (term.b, term.a)):
        is_half = floats.format.name in ("float16", "bfloat16") and not floats.windows
        can_wait = codes.scales and not (codes.scales.column_stride or codes.zeros or codes.windows)
        if (
            dtype == FLOAT32
            and is_half
            and not floats.scales
            and can_wait
            and codes.format.bits <= 8
        ):
            return term._replace(a=replace(term.a, scales=None), b=replace(term.b, scales=None))
    return term


def _for_products(problem: Problem, atoms: Sequence[Atom], is_uniform: bool) -> BlockTile:
    if problem.epilogue.reductions and problem.splits.columns not in (None, _SMALL.warp.columns):
        return _RUN_OF_PRODUCTS
    is_large = min(problem.evened().shape[-2:]) > 64 and not is_uniform
    fits = len(atoms) == 1 and isinstance(atoms[0], TensorAtom) and not problem.reduces
    return _LARGE if is_large and fits else _SMALL


def _for_reducing(problem: Problem) -> BlockTile:
    """Many rows for each thread keep memory busy, but heavier work would spill."""
    program, width = problem.epilogue, _REDUCING.warp.columns
    is_light = (
        all(len(x.fields) == 1 for x in program.reductions) and len(program.instructions) < 12
    )
    suits_many_rows = problem.columns <= width and (is_light or problem.column_states)
    if problem.splits.columns is None and not suits_many_rows:
        dtypes = (step.dtype for step in program.instructions if step.op == "load")
        most = 1024 if any(dtype.itemsize > 4 for dtype in dtypes) else 2048
        fitting = [tile for tile in _WHOLE_ROWS if tile.columns >= problem.columns]
        return next((tile for tile in fitting if tile.warp.columns <= most), fitting[0])
    return _REDUCING if problem.splits.columns in (None, width) else _RUN_OF_ROWS


def _for_doubles(
    problem: Problem, atoms: Sequence[Atom], architecture: Architecture, room: int, is_uniform: bool
) -> _Pipeline:
    """The largest tile that the registers allow, unless it would leave multiprocessors idle.

    Every tile adds along K in the same order, so the choice changes no bits.
    """
    if (usual := _for_products(problem, atoms, is_uniform)).runs:
        return _DOUBLE_SMALL._replace(tile=usual)
    if len(problem.terms) > 1 or problem.reduces:
        large = _DOUBLE_MEDIUM
    else:
        deep = _DOUBLE_DEEP
        fits = (deep.tile.rows + deep.tile.columns) * deep.depth_bytes * deep.stages <= room
        large = deep if fits else _DOUBLE_LARGE
    processors = TARGETS[architecture.name].room_for(1) or _A100_PROCESSORS

    def time(tile: BlockTile) -> int:
        blocks = Grid.over(problem.evened().shape, tile.rows, tile.columns).cells
        return -(-blocks // processors) * tile.rows * tile.columns

    is_faster = time(large.tile) * _SMALL_TILES_SPEED < time(_SMALL)
    return large if is_faster and not is_uniform else _DOUBLE_SMALL


def _for_streaming(problem: Problem, buffers: Buffers, is_uniform: bool) -> BlockTile:
    """Fragments as wide as the stores allow, and several of them, to keep memory busy."""
    steps = problem.epilogue.instructions
    adds_slices = any(step.op == "total" for step in steps)  # those want many threads instead
    is_long = len(steps) > _LONG_PROGRAM or bool(problem.terms)
    lanes = 1 if is_long or is_uniform else 4 if adds_slices else 8
    stored = (problem.views[number] for number in stored_views(problem))
    if any(buffers.direct_access(view, problem, lanes) != "vectors" for view in stored):
        lanes = 1
    count = 1 if is_long or adds_slices else 4 if lanes > 1 else 8
    if problem.rows < 8 and not is_uniform:
        return BlockTile(WarpTile(1, WARP * lanes * count, lanes, WARP), down=1, across=4)
    across = WARP if lanes == 1 and problem.columns >= WARP and not is_uniform else 8
    return BlockTile(WarpTile(WARP // across * count, across * lanes, lanes, across), 2, 2)
