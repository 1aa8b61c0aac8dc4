"""Which operands the warp-specialised kernel gathers for itself. The others are copied first."""

from __future__ import annotations

from gemmsmith.cuda.codegen.hopper.atoms import LINE_BYTES, Atom
from gemmsmith.cuda.codegen.hopper.config import Tiling
from gemmsmith.cuda.plan.kernels import ALIGNED, Buffers
from gemmsmith.cuda.targets import Architecture
from gemmsmith.graph.nodes import VIEWS, Node
from gemmsmith.kernel.problem import Problem
from gemmsmith.kernel.views import View

_MOST_LINES = 128
"""A thread keeps the address of each of its lines in registers."""

_MOST_ACCUMULATORS = 256
_LONGEST_LINE = 2**31 - 4096
_THIN = 16


def can_gather(
    view: View, rows: int, depth: int, atom: Atom, architecture: Architecture, buffers: Buffers
) -> bool:
    """For a view whose columns are K."""
    if view.indices is None or view.lookup is None or not architecture.has_wgmma or atom.splits:
        return False
    is_whole = atom.depth * view.itemsize % LINE_BYTES == 0 and not view.indices.column_stride
    reach = abs(view.lookup.step) * view.lookup.length + abs(view.row_stride) * rows
    is_near = depth * view.itemsize < _LONGEST_LINE and reach < _LONGEST_LINE * ALIGNED
    return is_whole and is_near and buffers.alignment(view, 2) == ALIGNED


def suits(problem: Problem, tiling: Tiling) -> bool:
    """It must leave the registers that gathering takes, and not count on multicasting the rows."""
    rows = sum(bool(term.a.indices) for term in problem.terms)
    columns = sum(bool(term.b.indices) for term in problem.terms)
    lines = tiling.rows * bool(rows) + tiling.columns * columns
    accumulators = tiling.slabs * tiling.columns * len(problem.terms)
    is_small = lines <= _MOST_LINES and accumulators <= _MOST_ACCUMULATORS
    sharers = tiling.cluster[1] if rows else tiling.cluster[0]
    is_alone = sharers == 1 or problem.splits.columns is None
    return not lines or (is_small and is_alone and tiling.consumers < 3)


def picks_matrices(product: Node) -> bool:
    """Whether it multiplies whole gathered matrices by so little that a copy would cost most."""

    def is_picked(x: Node) -> bool:
        while x.op in VIEWS:
            x = x.args[0]
        return x.op == "indexed" and x.detail < x.args[0].ndim - 2

    return min(product.shape[-2:]) < _THIN and any(map(is_picked, product.args[:2]))
