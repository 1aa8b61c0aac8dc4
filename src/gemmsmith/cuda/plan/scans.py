"""Plans a scan: its tile, how that is moved, and what passes between its blocks.

The order of summation follows from the tile and the walk, so only `_access` looks at alignment.
"""

from __future__ import annotations

import math
from dataclasses import replace

from gemmsmith.cuda.codegen.ampere.atoms import TensorAtom
from gemmsmith.cuda.codegen.scans.config import (
    PIECE,
    VECTOR_BYTES,
    Access,
    Cuts,
    ScanConfig,
    Tile,
    Walk,
    state_bytes,
)
from gemmsmith.cuda.codegen.scans.look_back import COUNTER_BYTES, state_count
from gemmsmith.cuda.codegen.warps import WARP
from gemmsmith.cuda.launches import SHARED_BYTES
from gemmsmith.cuda.plan.kernels import Buffers, KernelPlan, Scratch
from gemmsmith.cuda.targets import Architecture
from gemmsmith.graph import tapes
from gemmsmith.kernel.parameters import Runtime
from gemmsmith.kernel.scans import ScanProblem
from gemmsmith.kernel.views import View

THREADS = 256
RUN_BYTES = 128
"""At 3 TB/s, each of an H100's SMs starts on 11 KiB a microsecond. Four to six tiles of 32 KiB
let each take over 10 microseconds to arrive, look back and leave.
"""

MOST_STATE_BYTES = 32 << 20
"""Where a state for each tile would take more, a block takes several tiles."""

MANY_STRIPS = 4096
"""So many fill a GPU several times over, if each is one block's work."""

_MOST_REPAIRING = 256  # blocks, which nearly always end at once
_LONGEST_RUN = 64  # a bit for each value fits in a word
_FEWEST_PARTS = 4  # and so children of a node in the look-back
_CACHE_LINE = 128


def plan(problem: ScanProblem, architecture: Architecture, buffers: Buffers) -> list[KernelPlan]:
    if problem.length * problem.shape[-2] < THREADS * PIECE:  # too little for a block
        problem = problem.lengthened()
    atom, tile = _atom(problem), _tile(problem)
    walk, is_carried = _walk(problem, tile)
    strips, cuts = math.prod(problem.shape[:-2]) * walk.strips, _cuts(problem, tile, walk)
    looks_back = is_carried and walk.chunks > 1
    is_checked = problem.is_checked and cuts.reach != "thread" and problem.length > tile.run
    states = Runtime(state_count(walk.chunks, tile.parts)) if looks_back else 0
    nbytes = COUNTER_BYTES + strips * tile.lines * states * state_bytes(problem)
    shared = buffers.add(Scratch(nbytes, is_zeroed=True)) if looks_back or is_checked else None
    config = ScanConfig(
        architecture,
        problem.for_any_size(),
        atom,
        tile,
        tuple(_access(view, tile, walk, buffers) for view in problem.sources),
        Access() if problem.how.totals else _access(problem.target, tile, walk, buffers),
        cuts,
        walk,
        shared if looks_back else None,
        states,
        shared if is_checked else None,
    )
    family = "scan on tensor cores" if atom else "scan by shuffles"
    scan = KernelPlan(config, family, strips * walk.chunks, tile.threads, _shared_bytes(config))
    if not is_checked:
        return [scan]
    segments = problem.size // problem.length * problem.segments
    blocks = min(-(-segments // tile.threads), _MOST_REPAIRING)
    repair = replace(config, repairers=Runtime(blocks * tile.threads))
    return [
        scan,
        KernelPlan(repair, "scan by the sequential loop, if needed", blocks, tile.threads),
    ]


def _shared_bytes(config: ScanConfig) -> int:
    """A scan that is little more than a copy asks for so much that an SM holds only two blocks.

    With more loads in flight than that, an H100's memory is up to 2% slower.
    """
    problem, accesses = config.problem, (*config.loads, config.stores)
    is_copy = problem.how.operator == "cumsum" and all(x.is_vector for x in accesses)
    is_copy &= config.cuts.reach != "block" and config.row_bytes == RUN_BYTES and not config.atom
    is_copy &= (
        config.tile.threads == THREADS and problem.sources[0].itemsize == problem.target.itemsize
    )
    return (
        SHARED_BYTES // 3 + 1 if is_copy and config.architecture.has_wgmma else config.shared_bytes
    )


def _atom(problem: ScanProblem) -> TensorAtom | None:
    """Plain additions already keep up with memory, so "auto" gains nothing from tensor cores.

    They would round wider values, and sum in no more than float32.
    """
    format = problem.sources[0].format
    is_exact = format.name in ("float16", "bfloat16") and problem.target.itemsize <= 4
    return TensorAtom(format, format) if is_exact and problem.how.method == "matmul" else None


def _tile(problem: ScanProblem) -> Tile:
    """It takes several lines if they are neighbours in memory, or too short to fill it."""
    is_sparse = problem.how.totals and _grain(problem, PIECE) == PIECE
    views = [*problem.sources] if is_sparse else [*problem.sources, problem.target]
    widest = max(view.itemsize for view in views)
    run = min(max(RUN_BYTES // widest // len(problem.sources), PIECE), _LONGEST_RUN)
    most = _power_of_two(problem.shape[-2])
    if most == 1:
        return Tile(THREADS, 1, run)
    run = min(run, max(_power_of_two(problem.length), PIECE))
    parts = min(_power_of_two(-(-problem.length // run)), THREADS)
    lines = THREADS // parts
    if any(map(_is_across, views)):
        lines = max(lines, min(max(_CACHE_LINE // widest, WARP), THREADS // _FEWEST_PARTS))
    lines = min(lines, most)
    return Tile(min(max(lines * parts, WARP), THREADS), lines, run)


def _walk(problem: ScanProblem, tile: Tile) -> tuple[Walk, bool]:
    """Also whether any segment runs on from one tile into the next.

    Reversed lines are cut from their far end, where their memory and their segments start.
    """
    length, step = problem.length, tile.span
    is_carried = length > step
    if is_carried and not problem.ends:
        spare = step % tapes.derived(math.lcm, problem.how.size, VECTOR_BYTES)
        if spare <= step // 4:
            step, is_carried = step - spare, False
    tiles, strips = -(-length // step), -(-problem.shape[-2] // tile.lines)
    repeats = 1
    if is_carried:
        all_strips = math.prod(problem.shape[:-2]) * strips
        room = MOST_STATE_BYTES // (all_strips * tile.lines * state_bytes(problem))
        leaves = room * (tile.parts - 1) // tile.parts
        is_busy = tile.lines > 1 and all_strips >= MANY_STRIPS
        repeats = tiles if is_busy else -(-tiles // max(leaves, 1))
    lead = Runtime(-length % step) if problem.how.reverse else 0
    sizes = Runtime(strips), Runtime(tiles), Runtime(step), lead, Runtime(-(-tiles // repeats))
    return Walk(*sizes, Runtime(repeats) if repeats > 1 else None), is_carried


def _cuts(problem: ScanProblem, tile: Tile, walk: Walk) -> Cuts:
    size, grain = problem.how.size, _grain(problem, tile.run)
    if problem.ends or problem.segments == 1:
        return Cuts(grain, "block", is_whole=not problem.ends)
    shortfall = -problem.length % size if problem.how.reverse else 0
    pattern = sum(1 << i for i in range(0, _LONGEST_RUN, min(size, _LONGEST_RUN)))
    numbers = Runtime((shortfall - walk.lead) % size), Runtime(pattern - (pattern >> 63 << 64))
    if tile.run % size == 0:
        return Cuts(grain, "thread", False, *numbers)
    return Cuts(grain, "block" if tile.warp_parts * tile.run % size else "warp", False, *numbers)


def _grain(problem: ScanProblem, run: int) -> int:
    if problem.ends:
        return 1
    return next(x for x in (run, PIECE, 1) if problem.segments == 1 or problem.how.size % x == 0)


def _access(view: View, tile: Tile, walk: Walk, buffers: Buffers) -> Access:
    lanes, stride = VECTOR_BYTES // view.itemsize, view.column_stride
    if tile.lines > 1 and _is_across(view):
        # A few lines fill a warp's request only if it takes them at several positions.
        return Access(lanes if tile.lines >= WARP // 2 else 1, is_across=True)
    is_flipped = stride == -view.itemsize
    corner = buffers.remainders[view.buffer] + view.offset - walk.lead * stride
    edge = corner + view.itemsize * is_flipped
    is_aligned = tapes.derived(math.gcd, VECTOR_BYTES, edge, *view.strides[:-1]) == VECTOR_BYTES
    if is_aligned and abs(stride) == view.itemsize:
        return Access(lanes, is_vector=True, is_flipped=is_flipped)
    return Access(is_flipped=is_flipped)


def _is_across(view: View) -> bool:
    return 0 < abs(view.row_stride) < abs(view.column_stride)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
