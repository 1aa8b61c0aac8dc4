"""Plans a kernel: picks a candidate, then sizes its blocks, its scratch and its cells."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from gemmsmith.cpu.codegen.config import Blocks, KernelConfig, Side
from gemmsmith.cpu.codegen.tiles import DotTiling, OuterTiling
from gemmsmith.cpu.hardware import Caches
from gemmsmith.cpu.launches import LaunchPlan, threads_for
from gemmsmith.cpu.plan import blocking, cells, costs
from gemmsmith.cpu.plan.candidates import Candidate, Rejection
from gemmsmith.cpu.plan.forms import candidates
from gemmsmith.cpu.plan.scratch import lay_out
from gemmsmith.cpu.plan.tile_sizes import is_batch_of_tiny, panel_width
from gemmsmith.cpu.plan.tuning import UNTUNED, Tweak
from gemmsmith.cpu.targets import Target
from gemmsmith.ir import CACHE_LINE, map_leaves
from gemmsmith.kernel.parameters import Runtime
from gemmsmith.kernel.problem import Problem
from gemmsmith.kernel.program import Program
from gemmsmith.kernel.prologues import PreparedProduct
from gemmsmith.kernel.views import View

_CHEAP_EPILOGUE = 8
"""Up to this many instructions a vector, an epilogue is unrolled over a tile's registers."""

_LONG_ROW, _LONG_COLUMN = 4096, 3072
"""Rows of A, or columns of B, of so many bytes are left to the hardware prefetcher."""


@dataclass(frozen=True, kw_only=True)
class KernelPlan(LaunchPlan):
    """One launch of the main loop."""

    config: KernelConfig
    choice: Candidate
    alternatives: tuple[Candidate | Rejection, ...]
    is_tuned: bool
    prologues: tuple[Problem, ...] = ()


def plan(
    problem: Problem,
    target: Target,
    caches: Caches,
    threads: int,
    room: int | None = None,
    tweak: Tweak = UNTUNED,
    is_uniform: bool = False,
    private_bytes: int = 0,
) -> KernelPlan:
    """A pure function of its arguments. `threads`, `room` and `tweak` never change any bits.

    The plan's workspace fits in `room` bytes, or else is the smallest there is.
    """
    problem = problem.with_tall_product()
    options = list(candidates(problem.with_unit_strides(), target, caches, is_uniform))
    best = min((c for c in options if isinstance(c, Candidate)), key=lambda c: c.cycles)
    threads = max(
        threads_for(max(best.cycles, costs.streaming(best.problem)), threads) >> -tweak.threads, 1
    )

    alternatives = tuple(option for option in options if option is not best)
    for choice, blocks, panel in _smaller_variants(best, target, caches, tweak):
        scratch, scratch_bytes = lay_out(choice, blocks, panel, private_bytes)
        if room is None or threads * scratch_bytes <= room:
            break
        tiling = choice.method.tiling
        if room >= scratch_bytes and (blocks.rows, blocks.b_columns) == (
            tiling.height,
            tiling.width,
        ):
            break  # fewer threads lose less than narrower tiles
    if room is not None and scratch_bytes:
        threads = max(min(threads, room // scratch_bytes), 1)
    grid = cells.grid_for(choice, blocks, caches, threads)

    direct = _from_registers(choice)
    is_fixed = is_batch_of_tiny(problem) and grid.down == grid.across == 1 and not problem.sections
    fitted = replace(choice.problem, epilogue=direct or choice.problem.epilogue)
    general = _for_any_batch(fitted) if is_fixed else fitted.for_any_size()
    config = KernelConfig(
        target=target,
        problem=general,
        grid=replace(grid, shape=general.shape) if is_fixed else map_leaves(grid, Runtime),
        tiling=choice.method.tiling,
        blocks=blocks if is_fixed else map_leaves(blocks, Runtime),
        scratch=scratch,
        from_registers=direct is not None,
        is_triangular=choice.method.is_triangular,
        looks_ahead=_looks_ahead(choice, caches),
        streamed=None if is_uniform else _streamed(choice, caches),
    )
    threads = min(threads, grid.cells)
    return KernelPlan(
        config=config,
        cycles=choice.cycles,
        cells=grid.cells,
        largest_claim=cells.largest_claim(choice, grid, threads),
        threads=threads,
        scratch_bytes=scratch_bytes,
        choice=choice,
        alternatives=alternatives,
        is_tuned=tweak != UNTUNED,
    )


def plan_prepared(
    work: PreparedProduct,
    target: Target,
    caches: Caches,
    threads: int,
    room: int | None,
    tweak: Tweak,
) -> KernelPlan:
    """Its kernels take turns with the scratch that follows the private memory."""
    size = work.private_bytes
    main = plan(work.product, target, caches, threads, room, tweak, private_bytes=size)
    share = room and room // main.threads
    first = [plan(x, target, caches, 1, share, private_bytes=size) for x in work.prologues]
    scratch_bytes = max(x.scratch_bytes for x in (*first, main))
    return replace(
        main,
        config=replace(main.config, prologues=tuple(x.config for x in first)),
        threads=main.threads if room is None else max(min(main.threads, room // scratch_bytes), 1),
        scratch_bytes=scratch_bytes,
        prologues=work.prologues,
    )


def _smaller_variants(
    choice: Candidate, target: Target, caches: Caches, tweak: Tweak
) -> Iterator[tuple[Candidate, Blocks, int]]:
    """Blocks and widths of panels that give the same bits. At last the tiles narrow too."""
    preferred = blocking.tweaked(blocking.blocks_for(choice, caches), choice, tweak)
    tiling = choice.method.tiling
    for blocks in blocking.shrinking(preferred, choice):
        yield choice, blocks, panel_width(target, tiling.atom.dtype)
    is_prepacked = any(term.b.panel_width for term in choice.problem.terms)
    if isinstance(tiling, OuterTiling) and not tiling.atom.splits_lanes and not is_prepacked:
        narrow = replace(tiling, widths=tiling.widths[-1:] * 2)
        choice = replace(choice, method=choice.method._replace(tiling=narrow))
        for smaller in blocking.shrinking(blocks, choice):
            yield choice, smaller, narrow.width


def _from_registers(choice: Candidate) -> Program | None:
    """The epilogue in a form whose first sweep can run on a tile's registers, if that pays."""
    problem, tiling, program = choice.problem, choice.method.tiling, choice.problem.epilogue
    if (
        not tiling.can_finish_in_registers
        or problem.accumulators != 1
        or choice.method.is_triangular
        or problem.column_states
        or problem.sections
        or not all(view.is_unit_or_broadcast for view in problem.views)
    ):
        return None
    if costs.instructions(Program(program.along[:1])) > _CHEAP_EPILOGUE:
        return None
    return program.in_place(problem.dtype, problem.accumulators) if program.reductions else program


def _looks_ahead(choice: Candidate, caches: Caches) -> bool:
    """Whether to prefetch B's next block. A tile must do enough with a line to hide its fetch."""
    problem, (tiling, _, packs_b, *_) = choice.problem, choice.method
    if isinstance(tiling, DotTiling):  # memory would be idle during all but a block's first strip
        size = sum(b.format.bits * k for _, b, k in problem.terms) * problem.columns // 8
        is_far = problem.matrices * size > 16 * caches.l2 and _streamed(choice, caches) != "b"
        return problem.rows > tiling.height and is_far and not any(packs_b)
    if not isinstance(tiling, OuterTiling) or tiling.atom.splits_lanes or tiling.height < 4:
        return False
    if problem.is_depthwise or any(term.b.windows for term in problem.terms):
        return False
    if choice.streams_b or (is_batch_of_tiny(problem) and problem.depth <= 16):
        return False
    return all(
        b.has_contiguous_rows or (packs and b.T.has_contiguous_rows)
        for (_, b, _), packs in zip(problem.terms, packs_b, strict=True)
    )


def _streamed(choice: Candidate, caches: Caches) -> Side | None:
    """The operand, if any, that is read in place from far away, in short and adjacent runs of K."""
    problem, (tiling, packs_a, packs_b, *_) = choice.problem, choice.method
    if not problem.terms or problem.is_depthwise or problem.depth > choice.segment:
        return None

    def is_stream(x: View, rows: int, depth: int, longest: int) -> bool:
        padded = depth * x.format.bits // 8 + CACHE_LINE
        is_adjacent = 2 * CACHE_LINE <= x.row_stride < min(longest, padded)
        size = problem.matrices * rows * x.row_stride
        return x.has_contiguous_rows and is_adjacent and size > 8 * caches.l2

    takes_b = isinstance(tiling, DotTiling) and not any(packs_b)
    if takes_b and all(
        is_stream(b.T, problem.columns, k, _LONG_COLUMN) for _, b, k in problem.terms
    ):
        return "b"
    # Beside a wider B, the wait for each strip of A is nothing.
    takes_a = problem.columns <= 32 * tiling.width and not any(packs_a)
    if takes_a and all(is_stream(a, problem.rows, k, _LONG_ROW) for a, _, k in problem.terms):
        return "a"
    return None


def _for_any_batch(problem: Problem) -> Problem:
    """The problem with its matrices' sizes and strides compiled in, so that its loops vanish."""
    shape = (*map(Runtime, problem.shape[:-2]), *problem.shape[-2:])
    return replace(problem, shape=shape).with_views(partial(View.generalised, keep_strides=True))
