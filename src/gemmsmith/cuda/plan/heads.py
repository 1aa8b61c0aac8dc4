"""Plans the warp-specialised kernel for a problem with sections, whose tiles hold whole heads."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gemmsmith.cuda.codegen.accessors import Access
from gemmsmith.cuda.codegen.fragments import WarpTile
from gemmsmith.cuda.codegen.hopper.config import (
    ITEMSIZE,
    WARP_ROWS,
    Mapped,
    Reach,
    SharedStorage,
    Tiling,
)
from gemmsmith.cuda.launches import AnyMap
from gemmsmith.cuda.plan import costs
from gemmsmith.cuda.plan.atoms import Match
from gemmsmith.cuda.plan.costs import Workload
from gemmsmith.cuda.plan.kernels import Buffers, stored_views
from gemmsmith.cuda.plan.tensor_maps import Lines
from gemmsmith.cuda.targets import Target
from gemmsmith.graph import tapes
from gemmsmith.graph.nodes import Node
from gemmsmith.kernel.problem import Problem
from gemmsmith.schedule.fusion.heads import whole_of

_SUBTILE_COLUMNS = 32
"""Narrower than usual, since a rotation reads four matrices and writes two."""
_MOST_STAGED_VIEWS = 6
_WAITING = 3
"""An input has few subtiles, so the epilogue waits for L2: as long as so many instructions take."""
_NARROWEST_FAST_TILE = 128
_FURTHER_KERNEL = 2e-6
"""Seconds, for each section that would be finished from memory. A guess, and below the host's."""
_SMALL_WORK = 1 << 26
"""With fewer multiply-adds, a second launch costs more than any idle part of a tile."""


def are_worthwhile(
    parts: Sequence[Node], match: Match | None, target: Target, is_packed: bool
) -> bool:
    """`match` is for the whole products. If B `is_packed`, the rows must not decide this."""
    wholes, whole = {whole_of(part) for part in parts}, whole_of(parts[0])
    (_, _, width, in_epilogue), (a, b, *_) = parts[0].detail.columns, whole.args
    if not in_epilogue:
        return match is None and whole.size * a.shape[-1] <= _SMALL_WORK and not is_packed
    if match is None or match.must_swap or not all(map(_lies_in_fragments, parts)):
        return False
    *batch, rows, columns = whole.shape
    while rows == 1 and batch and b.ndim == 2:
        rows = batch.pop()
    passes = ((len(wholes), -(-a.shape[-1] // match.atom.depth)),)
    work = Workload(
        math.prod(batch), tapes.coarsely(rows), columns, passes, unit=math.lcm(width, 32)
    )
    work = work.multiplied_by(match.atom)
    firsts = {part.detail.columns.start // width * width for part in parts}
    tilings = [x for x in costs.tilings(work, target) if math.gcd(*firsts) % x.columns == 0]
    if not tilings or is_packed:
        return bool(tilings)
    plain = work._replace(unit=16, epilogue_bytes=4)
    plain = plain._replace(matrices=1, rows=work.rows * work.matrices) if b.ndim == 2 else plain
    size = work.matrices * work.rows * columns
    afterwards: float = costs.merge_seconds(size) + len(firsts) * _FURTHER_KERNEL
    return _seconds(work, target) <= _seconds(plain, target, may_swap=True) + afterwards


def _seconds(work: Workload, target: Target, may_swap: bool = False) -> float:
    works = [work, work._replace(rows=work.columns, columns=work.rows, scattered=1)][: 1 + may_swap]
    return min(costs.seconds(x, y, target) for x in works for y in costs.tilings(x, target))


def _lies_in_fragments(part: Node) -> bool:
    """Whether each of a thread's pairs of columns is all in it, or else gives it just one."""
    start, step, _, _ = part.detail.columns
    return bool(step <= 2 and start % 8 < step and part.shape[-1] * step % 8 == 0)


def may_join(problem: Problem) -> bool:
    """Sections whose edges would force narrow tiles are better as kernels of their own."""
    edges = _edges(problem)
    is_small = math.prod(problem.shape) * problem.depth <= _SMALL_WORK
    return is_small or math.gcd(*(x - edges[0] for x in edges)) % _NARROWEST_FAST_TILE == 0


def _edges(problem: Problem) -> list[int]:
    return [x.heads.first * x.heads.width for x in problem.sections if x.heads]


def with_heads(work: Workload, problem: Problem) -> Workload:
    """The sections' epilogues, shared out over all the product's elements."""
    instructions = nbytes = 0.0
    for section in problem.sections:
        own, share = Workload.of(section, ()), section.shape[0] * section.columns / problem.columns
        loaded = (x for i, x in enumerate(section.views) if i not in stored_views(section))
        waits = any(view.row_stride and view.column_stride for view in loaded)
        instructions += share * (own.instructions + waits * _WAITING * section.accumulators)
        nbytes += share * own.epilogue_bytes
    unit = math.lcm(problem.head_width, 32)
    changed = work._replace(unit=unit, instructions=instructions, epilogue_bytes=nbytes)
    return changed if problem.sections else work


def suits(tiling: Tiling, problem: Problem) -> bool:
    """No tile may straddle two sections. Reductions and single loads need registers to spare."""
    is_full = tiling.slabs * tiling.columns * problem.accumulators > costs.WIDEST
    is_needy = any(
        x.epilogue.reductions or (x.heads and x.heads.step > 1) for x in problem.sections
    )
    return math.gcd(*_edges(problem)) % tiling.columns == 0 and not (is_full and is_needy)


def reaches(
    problem: Problem, buffers: Buffers, maps: list[AnyMap], stages: bool
) -> Iterator[Reach]:
    """How each section reaches its views: by TMA where it can, if the kernel `stages` any."""
    columns = _subtile_columns(problem)
    for section in problem.sections:
        assert section.heads is not None
        tile = WarpTile(WARP_ROWS, section.heads.columns, lanes=2 // section.heads.step)
        accesses: list[Access] = [
            buffers.direct_access(view, section, tile.lanes) for view in section.views
        ]
        mapped: list[Mapped | None] = [None] * len(accesses)
        fitting = [x for x in _matrices(section, tile) if x[1].fit_tma(buffers)]
        for number, lines in fitting[:_MOST_STAGED_VIEWS] if stages and columns >= 16 else ():
            array = lines.mapped((columns, WARP_ROWS), maps)
            if lines.view.strides[0] == 0:  # the kernel may know this, and read it once
                array = array._replace(plane_steps=(0, *array.plane_steps[1:]))
            accesses[number], mapped[number] = "TMA", array
        yield Reach(tuple(accesses), tuple(mapped), tile)


def _matrices(section: Problem, tile: WarpTile) -> Iterator[tuple[int, Lines]]:
    """The views of 16-bit values that a thread takes in pairs, the stored ones first."""
    wide = [x for sweep in section.epilogue.sweeps if not sweep.width for x in sweep.instructions]
    steps = [x for op in ("store", "load") for x in wide if x.op == op]
    each = {x.detail: max(len(x.inputs), 1) for x in steps if x.detail < len(section.views)}
    for number, planes in each.items():
        view = section.views[number]
        is_plain = view.itemsize == ITEMSIZE and not view.scales and view.block == (1, 1)
        is_matrix = view.column_stride == planes * ITEMSIZE and view.row_stride and section.rows > 1
        if is_plain and is_matrix and planes * tile.lanes == 2:
            dense = replace(view, strides=(*view.strides[:-1], ITEMSIZE))
            yield number, Lines(dense, (*section.shape[:-1], planes * section.columns))


def _subtile_columns(problem: Problem) -> int:
    widths = (x.heads.columns * x.heads.step for x in problem.sections if x.heads)
    return math.gcd(_SUBTILE_COLUMNS, *widths)


def with_subtiles(plan: SharedStorage, problem: Problem, own: Sequence[Reach]) -> SharedStorage:
    """The least room that serves each section."""
    if not problem.sections:
        return plan
    staged = [{i for i, x in enumerate(reach.mapped) if x} for reach in own]
    stored = list(map(stored_views, problem.sections))
    return plan._replace(
        subtile_bytes=WARP_ROWS * _subtile_columns(problem) * ITEMSIZE,
        output_subtiles=max(len(x & y) for x, y in zip(staged, stored, strict=True)),
        inputs=max(len(x - y) for x, y in zip(staged, stored, strict=True)),
    )
