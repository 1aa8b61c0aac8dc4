"""Estimates of a kernel's cycles on one core, good enough to rank candidates and count threads.

They assume two multiply-adds and two loads each cycle. The other constants were fitted by timing
every candidate on random shapes on an AVX2 core.
"""

from __future__ import annotations

from gemmsmith.cpu.tiles import DotTiling, Tiling
from gemmsmith.graph.elementwise import TRANSCENDENTAL
from gemmsmith.kernel.problem import Problem
from gemmsmith.kernel.program import Program
from gemmsmith.kernel.views import View

_LATENCY = 4
_INSTRUCTIONS = {
    **dict.fromkeys(("sum", "constant"), 0),
    **dict.fromkeys(("divide", "sqrt", "reciprocal", "round", "hardswish", "accumulate"), 4),
    **dict.fromkeys(("floor_divide", "remainder", "fmod", "logsumexp", *TRANSCENDENTAL), 20),
}


def multiplying(problem: Problem, tiling: Tiling, segment: int) -> float:
    whole, rest = divmod(problem.rows, tiling.height)
    strips = [(tiling.height, whole), (min(h for h in tiling.heights if h >= rest), min(rest, 1))]
    across, left = [], problem.columns
    for width in tiling.widths:
        across.append((width, left // width))
        left %= width
    across.append((tiling.widths[-1], min(left, 1)))

    segments = max(-(-problem.depth // segment), 1)
    cycles = 40.0 * segments * (whole + 1)
    for height, down in strips:
        for width, count in across:
            step, ending, steps = _tile(tiling, height, width)
            cycles += down * count * (step * -(-problem.depth // steps) + ending * segments)
    return cycles * problem.matrices * len(problem.terms)


def _tile(tiling: Tiling, height: int, width: int) -> tuple[float, float, int]:
    """Cycles for a step of the K loop, cycles to end a segment, and how much of K a step takes."""
    atom = tiling.atom
    is_dot = isinstance(tiling, DotTiling)
    vectors = width if is_dot else width // atom.columns
    step = max(height * vectors / 2, (height + vectors) / 2, _LATENCY)
    if is_dot:  # its operands come from L2 as fast as L2 can give them
        return 1.2 * step, 2.5 * height * vectors + 20, atom.lanes
    return step, height * vectors * (1 if atom.depth == 1 else 2) + 10, atom.depth


def packing(source: View, rows: int, columns: int, lanes: int) -> float:
    """To pack one matrix into contiguous rows."""
    vectors = rows * -(-columns // lanes)
    dense = (source.dtype.itemsize, 2 * source.dtype.itemsize)
    if source.column_stride in dense:
        return 2.5 * vectors + 6 * rows + 30
    return (0.6 if source.row_stride in dense else 1.5) * lanes * vectors + 30


def instructions(program: Program) -> int:
    """Roughly how many instructions the epilogue takes for each vector."""
    steps = program.instructions
    return sum(s.detail[1] if s.op == "total" else _INSTRUCTIONS.get(s.op, 1) for s in steps) + sum(
        _INSTRUCTIONS.get(reduction.kind, 3) for reduction in program.reductions
    )


def finishing(problem: Problem, lanes: int) -> float:
    strided = sum(not 0 <= view.column_stride <= 2 * view.dtype.itemsize for view in problem.views)
    vectors = -(-problem.columns // lanes)
    per_row = vectors * instructions(problem.epilogue) / 2 + 1.5 * strided * problem.columns
    per_row += 40 * len(problem.epilogue.reductions)
    return problem.matrices * problem.rows * (per_row + 8 * (problem.columns % lanes > 0))
