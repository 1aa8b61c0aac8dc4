"""How reductions are split. That follows from shapes alone, since it decides the result's bits.

A kernel holds short rows whole. It cuts longer ones into splits, and takes each split as a run of
tiles whose states stay in registers. With one split it finishes the reductions. Otherwise a
further kernel merges the splits' states.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from gemmsmith.cuda.codegen import top_k
from gemmsmith.cuda.codegen.fragments import WarpTile
from gemmsmith.graph import tapes
from gemmsmith.graph.dtypes import carried
from gemmsmith.graph.nodes import Node
from gemmsmith.graph.states import ROUNDING, fields_of
from gemmsmith.kernel.problem import Problem, ReductionSplits
from gemmsmith.kernel.program import Reduction, Sweep
from gemmsmith.schedule.fusion.group import FusionGroup

_MOST_STATE_BYTES = 24 << 20
_MOST_SPLITS = 1024
_PACKED_SPLITS = 128
_LONGEST_SPLIT = 1 << 22
"""So that positions fit 31 bits, and float32 counts values exactly."""

# What these cost, as a number of columns of a run: starting and finishing it; for each of the top
# k, the insertions that it starts with; and the kernel that merges splits, for one step of K.
_RUN, _EACH_OF_TOP_K, _MERGE = 32, 400, 70_000


class Runs(NamedTuple):
    """So many runs of so many `rows` fill the device. Their length is a multiple of a `unit`.

    That is the first of the `units` that gives enough runs.
    """

    rows: int
    at_once: int
    units: tuple[int, ...]


class Extents(NamedTuple):
    """How much of a reduction a pipeline covers."""

    rows: int  # in each split of a reduction down the columns
    columns: int  # in a split of the rows that takes no run
    whole_row: int  # the longest row that it holds, so that work on every column can follow
    reduced_row: int  # the longest row that is worth holding only to finish its reduction
    runs: Runs
    prefers_runs: bool  # otherwise they only serve the top k, and save memory
    runs_reduce_columns: bool = False


def split_reductions(
    group: FusionGroup, extents: Extents, is_packed: bool
) -> tuple[FusionGroup, ReductionSplits]:
    """If B `is_packed`, a row's bits must not depend on how many rows come with it."""
    group = group if is_packed else _turned(group, extents)
    columns, ranks = group.domain[-1], any(map(group.stores_itself, group.partial))
    if ranks and not extents.runs_reduce_columns:
        group = group.regrown(reduces_columns=False)
    may_run = extents.runs_reduce_columns or not group.column_reductions
    longest = extents.whole_row if group.needs_whole_rows and not ranks else extents.reduced_row
    is_whole = group.rules.finishes_rows and columns <= (longest if may_run else extents.columns)
    if is_whole and (group.needs_whole_rows if ranks else group.reduced):
        return group, ReductionSplits(extents.rows, None, ignore_batch=is_packed)

    begun = group.regrown(finishes_rows=False) if group.reduced else group
    reductions = [x for x in begun.partial if x not in begun.column_reductions]
    state_bytes = sum(map(_state_bytes, {fields_of(x)[0] for x in reductions}))
    is_small = state_bytes * -(-columns // extents.columns) <= _MOST_STATE_BYTES
    if not (reductions and may_run) or (is_small and not ranks and not extents.prefers_runs):
        return begun, ReductionSplits(extents.rows, extents.columns)
    if is_whole and not extents.runs_reduce_columns:
        return group, ReductionSplits(extents.rows, None)
    most = max(_MOST_STATE_BYTES // max(state_bytes, 1), 4 if ranks else 1)
    length = _split_length(begun, reductions, extents.runs, most, is_packed)
    if length >= columns:
        begun = begun.regrown(finishes_rows=True, holds_whole_rows=False)
    return begun, ReductionSplits(extents.rows, length)


def _state_bytes(reduction: Node) -> int:
    """Of one split."""
    return reduction.size * sum(carried(x.dtype).itemsize for x in fields_of(reduction))


def _turned(group: FusionGroup, extents: Extents) -> FusionGroup:
    """A product that is only reduced down its columns has far fewer states if it is transposed."""
    down, seed = group.column_reductions, group.seeds[0]
    state_bytes = sum(map(_state_bytes, down)) * -(-group.domain[-2] // extents.rows)
    if state_bytes <= _MOST_STATE_BYTES or len(down) < len(group.partial) or group.reduced:
        return group
    if seed.op != "matmul" or seed.detail.cut or seed.detail.is_depthwise:
        return group
    used = {arg for x in (*group.members, *down) for arg in x.args}
    outside = group.downstream - group.members.keys() - {*down}
    is_stored = group.members.keys() - used or any(group.members.keys() & x.args for x in outside)
    if is_stored or any(x.op == "patches" for x in seed.args):
        return group
    rules = replace(group.rules, finishes_rows=False)
    return replace(group, orientation=group.orientation[::-1], rules=rules)


def _split_length(
    group: FusionGroup, reductions: list[Node], runs: Runs, most: int, is_packed: bool
) -> int:
    """The one that leaves the least of the device idle, for the fewest runs."""
    (*batch, rows, columns), seed = group.domain, group.seeds[0]
    kept = max(x.detail.size * group.stores_itself(x) for x in reductions)
    down = max(math.prod(batch) * -(-rows // runs.rows), 1)
    unit = next((x for x in runs.units if down * columns >= x * runs.at_once), runs.units[-1])
    counts = 1, min(most, _MOST_SPLITS)
    if is_packed and any(x.detail.kind in ROUNDING for x in reductions):
        unit, counts = runs.units[0], (_PACKED_SPLITS, _PACKED_SPLITS)
    depth = max(seed.args[0].shape[-1], 1) if seed.op == "matmul" else 16
    sizes = down, -(-columns // unit) * unit, depth, kept
    return tapes.derived(_best_length, *sizes, unit, *counts, runs.at_once)


@lru_cache(maxsize=256)
def _best_length(
    down: int, columns: int, depth: int, kept: int, unit: int, fewest: int, most: int, at_once: int
) -> int:
    def rounded(length: int) -> int:
        """A split that is several times k long keeps every merge shorter than the last."""
        return -(-max(min(length, _LONGEST_SPLIT), 4 * kept, 1) // unit) * unit

    def cost(length: int) -> float:
        count, insertions = -(-columns // length), kept * math.log10(length / (kept or 1))
        each = min(length, columns) + _RUN + _EACH_OF_TOP_K * insertions
        merging = _MERGE / depth + _EACH_OF_TOP_K * kept * math.log10(2 * count)
        return float(-(-down * count // at_once) * each + (count > 1) * merging)

    lengths = {rounded(-(-columns // count)) for count in range(fewest, most + 1)}
    return min(sorted(lengths), key=cost)


def with_lists_in_registers(problem: Problem, tile: WarpTile, registers: int) -> Problem:
    """Fix each k of a top k, which asks for a sorted list, if all fit so many registers."""
    program = problem.epilogue
    if sum(_list_registers(problem, x, tile) for x in program.reductions) > registers:
        return problem

    def fixed(part: Sweep | Reduction) -> Sweep | Reduction:
        if isinstance(part, Reduction) and part.kind in top_k.KINDS:
            return part._replace(size=int(part.size))
        return part

    along, after = (tuple(map(fixed, parts)) for parts in (program.along, program.after))
    return replace(problem, epilogue=program._replace(along=along, after=after))


def state_registers(problem: Problem, tile: WarpTile) -> int:
    """About how many a thread needs to carry its rows' states, and to insert into a top k."""
    total = 0
    for x in problem.epilogue.reductions:
        each = 9 if x.kind.startswith("arg") else 4
        total += each * _words(problem, x) * len(tile.row_offsets)
        if x.kind in top_k.KINDS:
            total += 32 + _list_registers(problem, x, tile) * (type(x.size) is int)
    return total


def _list_registers(problem: Problem, reduction: Reduction, tile: WarpTile) -> int:
    places = -(-reduction.size // tile.across) * (reduction.kind in top_k.KINDS)
    return 2 * _words(problem, reduction) * places * len(tile.row_offsets)


def _words(problem: Problem, reduction: Reduction) -> int:
    buffer = problem.epilogue.buffers[reduction.fields[0] - problem.accumulators]
    return 2 if buffer.dtype.itemsize > 4 and reduction.kind not in ROUNDING else 1
