"""Plans a scan: its method, and how to cut them into cells.

The cells depend on the shape alone, since they fix the order of summation.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from gemmsmith.cpu.codegen.prefixes import LANES
from gemmsmith.cpu.launches import LaunchPlan, threads_for
from gemmsmith.cpu.plan.blocking import round_up
from gemmsmith.cpu.targets import Target
from gemmsmith.ir import CACHE_LINE, WORD, Type
from gemmsmith.kernel.parameters import Runtime
from gemmsmith.kernel.scans import LONGEST_SHORT, ScanProblem

CHUNK = 1 << 14
"""Values in a cell. They wait in L2 between being added up and being scanned."""

BLOCK = 1 << 11
"""The most values that are scanned as stripes at a time. They and their results stay in L1."""

SHORT = 8
"""Lanes in the vectors that short segments are summed in."""

STATES = 3
"""A thread keeps so many for each line of a cell."""

_SHORTEST_STRIPED = 128
_LONGEST_TOTALLED = 64

_SIDE_BY_SIDE = range(256, 1024)
"""Lines in a cell. Memory is slow in shorter runs, and the sums of more would crowd L1."""

_ENOUGH_CELLS = 16
_VALUES_AHEAD = 1024
_STREAMED_BYTES = 32 << 20


@dataclass(frozen=True)
class ScanConfig:
    """A cell is a `chunk` of each of `width` neighbouring lines.

    With a `carry_buffer`, segments may run on from one chunk to the next, and that buffer passes
    their totals forward. It has a slot of `slot_bytes` for each group of lines.
    """

    target: Target
    problem: ScanProblem
    method: str
    is_abreast: bool  # if so, the method is only for the ends of each line
    vectors: int  # of `SHORT` lanes, in each segment that is summed abreast
    accumulator: Type
    chunk: int
    chunks: int
    width: int
    carry_buffer: int | None
    row_bytes: int  # for a word of the state of each line
    slot_bytes: int
    ahead: int
    streams: bool  # the result goes past the caches


@dataclass(frozen=True, kw_only=True)
class ScanPlan(LaunchPlan):
    config: ScanConfig


def plan(problem: ScanProblem, target: Target, threads: int) -> ScanPlan:
    problem, method = _arranged(problem)
    *batch, lines, length = problem.shape
    share = round_up(math.prod(batch) * lines // _ENOUGH_CELLS, LANES)
    width = min(lines, max(share, _SIDE_BY_SIDE.start), _SIDE_BY_SIDE.stop)
    groups, size = math.prod(batch) * -(-lines // width), problem.how.size
    chunk, has_carries, is_abreast = CHUNK // width, False, _is_abreast(problem, method)
    if is_abreast:
        chunk -= chunk % (size * LANES)
    elif 0 < size <= chunk:
        chunk = round_up(chunk // size, LONGEST_SHORT if size <= LONGEST_SHORT else 1) * size
    elif _has_enough_segments(problem, method, groups):
        chunk = size or length
    else:
        has_carries = length > chunk
    chunks = -(-(problem.segments * size if size and not has_carries else length) // chunk)

    each = 4 if method == "matmul" or problem.how.operator == "logcumsumexp" else 0.8
    cycles = problem.size * each * len(problem.sources) + 20 * groups * problem.segments
    threads = min(threads_for(cycles / 4, threads), groups * chunks)  # memory gains less by them
    near = BLOCK if method == "stripes" else max(_VALUES_AHEAD // width, 8)
    row_bytes, words = round_up(WORD * width, 2 * CACHE_LINE), len(problem.operator.identity)
    slot_bytes = CACHE_LINE + (words + problem.is_checked) * row_bytes
    config = ScanConfig(
        target=target,
        problem=problem.for_any_size(LONGEST_SHORT if problem.how.operator == "cumsum" else 0),
        method=method,
        is_abreast=is_abreast,
        vectors=-(-size // SHORT) if is_abreast and problem.how.operator == "cumsum" else 0,
        accumulator=problem.wide if method == "side by side" else problem.narrowest,
        chunk=Runtime(chunk),
        chunks=Runtime(chunks),
        width=Runtime(width) if method == "side by side" else 1,
        carry_buffer=1 + max(view.buffer for view in problem.all_views) if has_carries else None,
        row_bytes=Runtime(row_bytes),
        slot_bytes=Runtime(slot_bytes),
        # Chunks that wait for each other go to the threads in turn, so this is a thread's next one.
        ahead=Runtime(threads * chunk if has_carries else near),
        streams=_streams(problem, "stripes" if is_abreast else method),
    )
    return ScanPlan(
        config=config,
        cycles=cycles,
        cells=groups * chunks,
        largest_claim=1 if has_carries else groups * chunks,
        is_in_order=has_carries,
        threads=threads,
        scratch_bytes=STATES * words * row_bytes if method == "side by side" else 0,
        zeroed_bytes=groups * slot_bytes if has_carries else 0,
    )


def _has_enough_segments(problem: ScanProblem, method: str, groups: int) -> bool:
    """Whether each cell can take a whole one, or whole lines, and so pass nothing on."""
    if method == "stripes":
        return groups * (problem.segments if problem.how.size else 1) >= 2 * _ENOUGH_CELLS
    return method == "side by side" and groups >= _ENOUGH_CELLS


def _arranged(problem: ScanProblem) -> tuple[ScanProblem, str]:
    """The problem with an axis of lines next to last, and the method.

    On a CPU, shifts beat triangular products wherever both have been measured.
    """
    how, last = problem.how, len(problem.shape) - 1
    views = problem.target, *problem.sources
    if len(problem.sources) > 1:  # one that is broadcast along the lines has no say
        views = tuple(view for view in views if view.column_stride)
    dense = [i for view in views for i in range(1, last) if abs(view.strides[i]) == view.itemsize]
    needs_stripes = problem.is_checked or len(problem.operator.identity) > 1
    if needs_stripes and last > 1 and problem.length < _SHORTEST_STRIPED:
        dense.append(max(range(1, last), key=problem.shape.__getitem__))
    if dense and how.method != "matmul":
        order = [*(i for i in range(last) if i != dense[0]), dense[0], last]
        return problem.transposed(order), "side by side"

    lone = (replace(x, strides=(*x.strides[:-1], 0, x.column_stride)) for x in problem.arrays)
    problem = replace(problem.with_arrays(lone), shape=(*problem.shape[:-1], 1, problem.length))
    if how.method == "matmul":
        return problem, "matmul"
    is_ragged = problem.ends and not how.totals and problem.length >= _SHORTEST_STRIPED
    return problem, "stripes" if needs_stripes or is_ragged else "simd"


def _is_abreast(problem: ScanProblem, method: str) -> bool:
    """Sums of segments that fill vectors, or that lose little by one masked vector, need not be."""
    size, is_sum = problem.how.size, problem.how.operator == "cumsum"
    if method not in ("simd", "stripes") or problem.segments < 4 * LANES or size < 2:
        return False
    if problem.how.totals:
        return size < _LONGEST_TOTALLED and size & (size - 1) != 0
    return size <= BLOCK // LANES and not (is_sum and _fills_vectors(size))


def _fills_vectors(size: int) -> bool:
    return size > 0 and (size % LANES == 0 or LANES % size == 0)


def _streams(problem: ScanProblem, method: str) -> bool:
    """A line that is partly streamed and partly stored is very slow, so all must be whole."""
    target, size = problem.target, problem.how.size
    if problem.how.totals or problem.size * target.itemsize < _STREAMED_BYTES:
        return False
    if method == "side by side":
        return target.row_stride == target.itemsize and problem.shape[-2] % LANES == 0
    if method == "stripes":
        is_whole = problem.length >= BLOCK or problem.length % LANES == 0
    else:
        is_whole = _fills_vectors(size) or size >= CHUNK
    return is_whole and abs(target.column_stride) == target.itemsize
