"""Plans a kernel: picks a candidate, then sizes its blocks, its scratch and its cells."""

from __future__ import annotations

from dataclasses import dataclass, replace

from gemmsmith.cpu import blocking, costs
from gemmsmith.cpu.blueprint import Blueprint
from gemmsmith.cpu.candidates import Candidate, Rejection, candidates, panel_width
from gemmsmith.cpu.hardware import Caches
from gemmsmith.cpu.scratch import lay_out
from gemmsmith.cpu.targets import Target
from gemmsmith.cpu.tiles import OuterTiling
from gemmsmith.ir import map_leaves
from gemmsmith.kernel.parameters import Runtime
from gemmsmith.kernel.problem import Problem, Stretches
from gemmsmith.kernel.program import Program
from gemmsmith.kernel.views import View

_CYCLES_FOR_A_THREAD = 12_000
"""Less work than this is over before a second core has fetched its operands."""

_CHEAP_EPILOGUE = 8
"""Up to this many instructions a vector, an epilogue is unrolled over a tile's registers."""


@dataclass(frozen=True)
class KernelPlan:
    """One launch. `scratch_bytes` is for each thread."""

    choice: Candidate
    rivals: tuple[Candidate | Rejection, ...]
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
    tiling, panel = choice.method.tiling, panel_width(target, problem.dtype)

    threads = max(min(threads, int(choice.cycles // _CYCLES_FOR_A_THREAD)), 1)
    for blocks in blocking.shrinking(blocking.blocks_for(choice, caches), choice):
        scratch, scratch_bytes = lay_out(choice, blocks, panel)
        if room is None or threads * scratch_bytes <= room:
            break
    if room is not None and scratch_bytes:
        threads = max(min(threads, room // scratch_bytes), 1)
    grid = blocking.grid_for(choice, blocks, threads)

    direct = _from_registers(choice)
    blueprint = Blueprint(
        target.machine,
        _generalised(replace(choice.problem, epilogue=direct or choice.problem.epilogue)),
        map_leaves(grid, Runtime),
        tiling,
        map_leaves(blocks, Runtime),
        scratch,
        direct is not None,
        _looks_ahead(choice),
    )
    rivals = tuple(option for option in options if option is not choice)
    return KernelPlan(choice, rivals, blueprint, min(threads, grid.cells), scratch_bytes)


def _from_registers(choice: Candidate) -> Program | None:
    """The epilogue in a form whose first sweep can run on a tile's registers, if that pays."""
    problem, tiling, program = choice.problem, choice.method.tiling, choice.problem.epilogue
    if not isinstance(tiling, OuterTiling) or tiling.atom.depth > 1 or len(problem.terms) != 1:
        return None
    if problem.column_states or not all(view.is_unit_or_broadcast for view in problem.views):
        return None
    if costs.instructions(Program(program.along[:1])) > _CHEAP_EPILOGUE:
        return None
    return program.in_place(problem.dtype, problem.planes) if program.reductions else program


def _looks_ahead(choice: Candidate) -> bool:
    """It pays when B is used in blocks, and a tile does enough with each line to hide its fetch."""
    tiling, packs_b = choice.method.tiling, choice.method.packs_b
    in_blocks = all(
        b.panel_width or (packs and (b.has_contiguous_rows or b.T.has_contiguous_rows))
        for (_, b, *_), packs in zip(choice.problem.terms, packs_b, strict=True)
    )
    return in_blocks and tiling.atom.depth == 1 and tiling.height >= 4


def _generalised(problem: Problem) -> Problem:
    """The problem with its sizes left to the launch."""
    terms = tuple(term._replace(depth=Runtime(term.depth)) for term in problem.terms)
    shape = tuple(map(Runtime, problem.shape))
    stretches = Stretches(*(length and Runtime(length) for length in problem.stretches))
    lifted = replace(problem, shape=shape, terms=terms, stretches=stretches)
    return lifted.with_views(View.generalised)
