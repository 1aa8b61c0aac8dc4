"""Estimates of a kernel's cycles on one core, good enough to rank candidates and count threads.

They assume two multiply-adds and two loads each cycle. The other constants were fitted by timing
every candidate on random shapes on an AVX2 core.
"""

from __future__ import annotations

from gemmsmith.cpu.codegen.scaling import period_of, scales_accumulators
from gemmsmith.cpu.codegen.tiles import DotTiling, OuterTiling, Tiling
from gemmsmith.graph.operations import OPERATIONS
from gemmsmith.kernel.formats import Format
from gemmsmith.kernel.problem import Problem
from gemmsmith.kernel.program import Program
from gemmsmith.kernel.views import View

COPY = 2.5
"""To move a vector into scratch memory."""

_LATENCY = 4
_BYTES_FROM_MEMORY = 4  # in a cycle, for one core
_OF_CLASS = {"simple": 1, "division": 4, "remainder": 20, "transcendental": 20}
_INSTRUCTIONS = {
    **{op: _OF_CLASS[operation.cost] for op, operation in OPERATIONS.items()},
    **dict.fromkeys(("accumulator", "constant"), 0),
    **dict.fromkeys(("round", "accumulate"), 4),
    "logsumexp": 20,
}


def multiplying(problem: Problem, tiling: Tiling, segment: int, decoding: float) -> float:
    """`decoding` is the cycles that a tile spends converting each vector of B."""
    whole, rest = divmod(problem.rows, tiling.height)
    strips = [(tiling.height, whole), (min(h for h in tiling.heights if h >= rest), min(rest, 1))]
    if whole and 0 < rest <= tiling.most_shared:
        strips = [(tiling.height, whole - 1), (tiling.heights[1], 2)]
    across, left = [], problem.columns
    for width in tiling.widths:
        across.append((width, left // width))
        left %= width
    across.append((tiling.widths[-1], min(left, 1)))

    segments = max(-(-problem.depth // segment), 1)
    cycles = 40.0 * segments * (whole + 1)
    if scales_accumulators(problem) and (period := period_of(*problem.terms)):
        segment = min(period, segment)
    periods = max(-(-problem.depth // segment), 1)
    for height, down in strips:
        for width, count in across:
            step, ending, steps = _tile(tiling, height, width, decoding)
            turns = max(-(-problem.depth // steps), periods)
            cycles += down * count * (step * turns + ending * periods)
    return cycles * problem.matrices * len(problem.terms)


def _tile(tiling: Tiling, height: int, width: int, decoding: float) -> tuple[float, float, int]:
    """Cycles for a step of the K loop, cycles to end a segment, and how much of K a step takes."""
    atom = tiling.atom
    is_dot = isinstance(tiling, DotTiling)
    vectors = width if is_dot else width // atom.columns
    height //= atom.rows
    chains = tiling.chains if isinstance(tiling, OuterTiling) else 1
    step = max((height / 2 + decoding) * vectors, (height + vectors) / 2, _LATENCY / chains)
    if is_dot:  # its operands come from L2 as fast as L2 can give them
        return 1.2 * step, 2.5 * height * vectors + 20, atom.length
    return step, height * vectors * (2 if atom.splits_lanes else 1) + 10, atom.depth


def decoding(source: View, tiling: Tiling) -> float:
    """To make a vector of B for a tile out of its stored form."""
    atom = tiling.atom
    is_in_order = source.panel_width or atom.depth == 1 or isinstance(tiling, DotTiling)
    if source.format is atom.formats[1] and is_in_order:
        return 0.0
    return conversion(source.format) * (atom.length // atom.lanes)


def conversion(format: Format) -> float:
    """To widen one vector."""
    return 0.5 if format.bits == 16 else 1.0 if format.whole or format.bits == 4 else 2.5


def packing(source: View, rows: int, columns: int, lanes: int) -> float:
    """To pack one matrix into contiguous rows."""
    vectors = rows * -(-columns // lanes)
    if source.windows:  # unfolded in its own order, and then perhaps transposed
        return (2 * COPY + 0.6 * lanes * source.windows.is_transposed) * vectors + 30 * rows
    dense = (source.itemsize, 2 * source.itemsize)
    if source.column_stride in dense or source.panel_width:
        return COPY * vectors + 6 * rows + 30
    return (0.6 if source.row_stride in dense else 1.5) * lanes * vectors + 30


def instructions(program: Program) -> int:
    """Roughly how many instructions the epilogue takes for each vector."""
    steps = program.instructions
    return sum(s.detail[1] if s.op == "total" else _INSTRUCTIONS.get(s.op, 1) for s in steps) + sum(
        _INSTRUCTIONS.get(reduction.kind, 3) for reduction in program.reductions
    )


def shares_cache_sets(stride: int) -> bool:
    """Whether lines this far apart compete for the same few places in L1."""
    return abs(stride) > 2048 and (stride + 16) % 4096 <= 32


def finishing(problem: Problem, lanes: int) -> float:
    if problem.sections:
        return sum(finishing(section, lanes) for section in problem.sections)
    strided = sum(
        3 if shares_cache_sets(view.column_stride) else 1
        for view in problem.views
        if not 0 <= view.column_stride <= 2 * view.itemsize
    )
    vectors = -(-problem.columns // lanes)
    per_row = vectors * instructions(problem.epilogue) / 2 + 2 * strided * problem.columns
    per_row += 40 * len(problem.epilogue.reductions)
    return problem.matrices * problem.rows * (per_row + 8 * (problem.columns % lanes > 0))


def streaming(problem: Problem) -> float:
    """To read packed weights, which in a model have left the caches since their last use."""
    bits = sum(b.format.bits * depth for _, b, depth in problem.terms if b.panel_width)
    return bits * problem.columns / 8 / _BYTES_FROM_MEMORY
