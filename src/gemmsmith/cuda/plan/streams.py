"""The operands of a chain's products: copies of those that TMA cannot take, and their stages."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from gemmsmith.cuda.codegen.chains.config import Link, Stream
from gemmsmith.cuda.codegen.hopper.atoms import Atom
from gemmsmith.cuda.codegen.hopper.config import ITEMSIZE, SLAB_ROWS, Mapped, Pass, StagedOperand
from gemmsmith.cuda.launches import AnyMap
from gemmsmith.cuda.plan.kernels import Buffers
from gemmsmith.cuda.plan.operands import for_tma
from gemmsmith.cuda.plan.tensor_maps import Lines
from gemmsmith.kernel.chains import ChainProblem
from gemmsmith.kernel.problem import Problem
from gemmsmith.kernel.views import View


class Links(NamedTuple):
    streams: tuple[Stream, ...]
    firsts: tuple[Link, ...]
    seconds: tuple[Link, ...]


def padded(size: int) -> int:
    """A depth or a width, as lines of 32, 64 or 128 bytes hold it."""
    return 16 if size <= 16 else -(-size // 32) * 32


def make_loadable(problem: ChainProblem, buffers: Buffers) -> tuple[ChainProblem, list[Problem]]:
    """The chain with a copy for each operand that TMA cannot take, and the work of copying."""
    arrays: list[Lines] = []
    found: list[tuple[View, Problem | None]] = []

    def loadable(view: View, count: int, length: int) -> View:
        if (lines := Lines(view, (*problem.shape[:-2], count, length))) not in arrays:
            arrays.append(lines)
            found.append(for_tma(lines, "either", buffers))
        return found[arrays.index(lines)][0]

    rows, keys = problem.shape[-2:]
    firsts = tuple(
        x._replace(a=loadable(x.a, rows, x.depth), b=loadable(x.b.T, keys, x.depth).T)
        for x in problem.firsts
    )
    seconds = tuple(x._replace(b=loadable(x.b, keys, x.width)) for x in problem.seconds)
    return replace(problem, firsts=firsts, seconds=seconds), [copy for _, copy in found if copy]


def linked(problem: ChainProblem, keys: int, buffers: Buffers, maps: list[AnyMap]) -> Links:
    """For steps of so many keys. An array that several products read goes by only once."""
    batch, format = problem.shape[:-2], problem.firsts[0].a.format
    atom = Atom(format, format, keys)
    streams: list[Stream] = []
    arrays: list[Lines] = []

    def staged(lines: Lines, size: int) -> StagedOperand:
        """`size` of its rows, with their columns as K."""
        is_along_k, depth = lines.fit_tma(buffers), padded(lines.shape[-1])
        operand = StagedOperand(Mapped(0, ()), size, size, is_along_k, 1, depth, ITEMSIZE)
        stored = lines if is_along_k else lines.T
        return operand._replace(array=stored.mapped(operand.box, maps))

    def stream(view: View, length: int, is_early: bool) -> tuple[StagedOperand, int]:
        if (lines := Lines(view, (*batch, problem.keys, length))) not in arrays:
            operand = staged(lines, keys)
            streams.append(Stream(operand if is_early else _turned(operand), is_early))
            arrays.append(lines)
        found = streams[number := arrays.index(lines)]
        return found.operand if found.is_early == is_early else _turned(found.operand), number

    firsts, seconds = [], []
    for view, b, depth in problem.firsts:
        a = staged(Lines(view, (*batch, problem.rows, depth)), SLAB_ROWS)
        operand, number = stream(b.T, depth, is_early=True)
        firsts.append(Link(Pass(atom, a, (operand,), (), -(-depth // atom.step)), number))
    for second in problem.seconds:
        operand, number = stream(second.b, second.width, is_early=False)
        seconds.append(Link(Pass(atom, operand, (operand,), (), keys // atom.step), number))
    return Links(tuple(streams), tuple(firsts), tuple(seconds))


def _turned(operand: StagedOperand) -> StagedOperand:
    """The same stage, with its other axis as K."""
    size, depth = operand.depth, operand.size
    return operand._replace(size=size, extent=size, depth=depth, is_along_k=not operand.is_along_k)
