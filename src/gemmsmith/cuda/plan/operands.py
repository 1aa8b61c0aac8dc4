"""Brings a problem's operands into the form that the warp-specialised kernel loads."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from gemmsmith.cuda.codegen.hopper.atoms import Atom
from gemmsmith.cuda.plan import ampere, gathers, images
from gemmsmith.cuda.plan.kernels import Buffers, KernelPlan
from gemmsmith.cuda.plan.tensor_maps import Lines
from gemmsmith.cuda.targets import Architecture
from gemmsmith.kernel.problem import Problem
from gemmsmith.kernel.views import View

Direction = Literal["along K", "across K", "either"]
"""Which way an operand's lines must run in memory."""

_SHORTEST_LINE = 64


def with_groups_as_batch(problem: Problem) -> Problem:
    """Ragged rows as a batch with a matrix for each group. Each has all rows, but uses its own."""

    def batched(view: View) -> View:
        return replace(view, strides=(view.group_stride, *view.strides), group_stride=0)

    assert problem.cut is not None
    shape = (problem.cut.groups, *problem.shape)
    return replace(problem.with_views(batched), shape=shape, cut=problem.cut)


def lines_of(problem: Problem, view: View, count: int, depth: int) -> Lines:
    """What TMA sees of an operand whose columns are K: its codes, 4-bit ones as pairs."""
    stored = replace(view, block=(1, 1), scales=None, zeros=None)
    return Lines(stored, (*problem.shape[:-2], count, -(-depth // view.block[1])))


def make_loadable(
    problem: Problem, atom: Atom, architecture: Architecture, buffers: Buffers
) -> tuple[Problem, list[KernelPlan]]:
    """The problem with a copy for each operand that TMA cannot take, and the kernels that copy."""
    known: dict[tuple[Lines, Direction], View] = {}
    copies: list[KernelPlan] = []
    cut = problem.cut and problem.cut.axis
    # Several decoded products leave registers only for tiles that are too narrow to transpose.
    is_crowded = bool(atom.codes) and len(problem.terms) > 1

    def loadable(view: View, count: int, depth: int, is_ragged: bool = False) -> View:
        if cut != "depth" and gathers.can_gather(view, count, depth, atom, architecture, buffers):
            return view
        direction: Direction = "either"
        if cut == "depth":
            direction = "across K"
        elif is_ragged or view.itemsize == 1 or is_crowded or not atom.can_transpose:
            direction = "along K"
        if (key := (lines_of(problem, view, count, depth), direction)) not in known:
            known[key], copy = for_tma(*key, buffers)
            copies.extend([ampere.plan(copy, architecture, buffers, False)] if copy else [])
        return replace(known[key], block=view.block, scales=view.scales, zeros=view.zeros)

    terms = tuple(
        x._replace(
            a=loadable(x.a, problem.rows, x.depth, is_ragged=cut == "rows"),
            b=loadable(x.b.T, problem.columns, x.depth).T,
        )
        for x in problem.terms
    )
    return replace(problem, terms=terms), copies


def for_tma(lines: Lines, direction: Direction, buffers: Buffers) -> tuple[View, Problem | None]:
    """The view itself if TMA can take it, or else a copy and the kernel that makes it."""
    view = lines.view
    if view.windows:
        return images.loadable(lines, buffers)
    if direction != "across K" and lines.fit_tma(buffers):
        return view, None
    if direction != "along K" and lines.T.fit_tma(buffers):
        return view, None
    is_across = direction == "across K"
    if direction == "either":  # short lines would be mostly padding
        is_long = lines.shape[-2] >= _SHORTEST_LINE
        is_across = is_long and 0 < abs(view.row_stride) < abs(view.column_stride)
    copy, problem = (lines.T if is_across else lines).copied(buffers)
    return copy.view.T if is_across else copy.view, problem
