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

RUN = 4
"""Neighbouring values that one lane takes, in a scan by runs."""

BLOCK = 1 << 12
"""The most values whose masks are worked out at a time. Longer segments go one by one."""

STAGED = 1 << 11
"""The most results of short segments that wait in L1 to be stored."""

SHORT = 8
"""Lanes in the vectors that short segments are summed in."""

STATES = 3
"""A thread keeps so many for each line of a cell."""

_SHORTEST_IN_RUNS = 128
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
    pieces: tuple[int, ...]  # the lanes of each vector of a segment that is summed abreast
    lanes: int  # runs that are scanned side by side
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
    elif size and method == "masked runs":
        chunk = round_up(chunk // 2, size * (RUN * LANES if size <= _SHORTEST_IN_RUNS else LANES))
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
    near = max(_VALUES_AHEAD // width, 8)
    row_bytes, words = round_up(WORD * width, 2 * CACHE_LINE), len(problem.operator.identity)
    slot_bytes = CACHE_LINE + (words + problem.is_checked) * row_bytes
    is_sum, lanes = problem.how.operator == "cumsum", _lanes_of_runs(problem, method, target)
    config = ScanConfig(
        target=target,
        problem=problem.for_any_size(LONGEST_SHORT if is_sum and not lanes else 0),
        method=method,
        is_abreast=is_abreast,
        pieces=_pieces(size, problem.how.totals) if is_abreast and is_sum else (),
        lanes=lanes,
        accumulator=problem.wide if method == "side by side" else problem.narrowest,
        chunk=Runtime(chunk),
        chunks=Runtime(chunks),
        width=Runtime(width) if method == "side by side" else 1,
        carry_buffer=1 + max(view.buffer for view in problem.all_views) if has_carries else None,
        row_bytes=Runtime(row_bytes),
        slot_bytes=Runtime(slot_bytes),
        # Chunks that wait for each other go to the threads in turn, so this is a thread's next one.
        ahead=Runtime(threads * chunk if has_carries else near),
        streams=_streams(problem, method, is_abreast),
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
    if method == "side by side":
        return groups >= _ENOUGH_CELLS
    return groups * (problem.segments if problem.how.size else 1) >= 2 * _ENOUGH_CELLS


def _arranged(problem: ScanProblem) -> tuple[ScanProblem, str]:
    """The problem with an axis of lines next to last, and the method."""
    how, last = problem.how, len(problem.shape) - 1
    views = problem.target, *problem.sources
    if len(problem.sources) > 1:  # one that is broadcast along the lines has no say
        views = tuple(view for view in views if view.column_stride)
    dense = [i for view in views for i in range(1, last) if abs(view.strides[i]) == view.itemsize]
    if _needs_runs(problem) and last > 1 and problem.length < _SHORTEST_IN_RUNS:
        dense.append(max(range(1, last), key=problem.shape.__getitem__))
    if dense and how.method != "matmul":
        order = [*(i for i in range(last) if i != dense[0]), dense[0], last]
        return problem.transposed(order), "side by side"

    lone = (replace(x, strides=(*x.strides[:-1], 0, x.column_stride)) for x in problem.arrays)
    problem = replace(problem.with_arrays(lone), shape=(*problem.shape[:-1], 1, problem.length))
    return problem, "matmul" if how.method == "matmul" else _along_lines(problem)


def _needs_runs(problem: ScanProblem) -> bool:
    return problem.is_checked or len(problem.operator.identity) > 1


def _along_lines(problem: ScanProblem) -> str:
    """On a CPU, shifts beat triangular products wherever both have been measured."""
    size, is_sum = problem.how.size, problem.how.operator == "cumsum"
    if problem.how.totals or (problem.length < _SHORTEST_IN_RUNS and not _needs_runs(problem)):
        return "simd"
    whole = "runs" if _needs_runs(problem) else "simd"
    if size >= min(problem.length, BLOCK) or (is_sum and _fills_vectors(size)):
        return whole
    if size > STAGED // LANES and size % (RUN * LANES) == 0:
        return whole
    return whole if _is_abreast(problem, whole) else "masked runs"


def _lanes_of_runs(problem: ScanProblem, method: str, target: Target) -> int:
    """A vector of them, or several where that hides a long chain of arithmetic."""
    if method not in ("runs", "masked runs"):
        return 0
    lanes = target.vector_bytes // problem.narrowest.itemsize
    if problem.how.operator == "logcumsumexp":
        return max(4 * lanes if target.registers > 16 else 2 * lanes, 4)
    return max(lanes, 8 if method == "runs" else 4)


def _pieces(size: int, totals: bool) -> tuple[int, ...]:
    """The lanes of the vectors that cover a short segment."""
    whole, rest = divmod(size - 1, SHORT)
    return (*[SHORT] * whole, SHORT if totals else 1 << rest.bit_length())


def _is_abreast(problem: ScanProblem, method: str) -> bool:
    """Sums of segments that fill vectors, or that lose little by one masked vector, need not be."""
    size, is_sum = problem.how.size, problem.how.operator == "cumsum"
    if method not in ("simd", "runs") or problem.segments < 4 * LANES or size < 2:
        return False
    if problem.how.totals:
        return size < _LONGEST_TOTALLED and size & (size - 1) != 0
    return size <= STAGED // LANES and not (is_sum and _fills_vectors(size))


def _fills_vectors(size: int) -> bool:
    return size > 0 and (size % LANES == 0 or LANES % size == 0)


def _streams(problem: ScanProblem, method: str, is_abreast: bool) -> bool:
    """A line that is partly streamed and partly stored is very slow, so all must be whole."""
    target, size = problem.target, problem.how.size
    if problem.how.totals or problem.size * target.itemsize < _STREAMED_BYTES:
        return False
    if method == "side by side":
        return target.row_stride == target.itemsize and problem.shape[-2] % LANES == 0
    if is_abreast or method == "masked runs":
        is_whole = problem.length >= STAGED or problem.length % LANES == 0
    else:
        is_whole = _fills_vectors(size) or size >= CHUNK
    return is_whole and abs(target.column_stride) == target.itemsize
