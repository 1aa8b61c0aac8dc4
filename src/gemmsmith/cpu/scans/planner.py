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
from gemmsmith.ir import CACHE_LINE, F32, F64, I32, I64, WORD, Type
from gemmsmith.kernel.parameters import Runtime
from gemmsmith.kernel.scans import LONGEST_SHORT, ScanProblem

CHUNK = 1 << 14
"""Values in a cell. They wait in L2 between being added up and being scanned."""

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
    accumulator: Type
    chunk: int
    chunks: int
    width: int
    carry_buffer: int | None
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
    chunk, has_carries = CHUNK // width, False
    if 0 < size <= chunk:
        chunk = round_up(chunk // size, LONGEST_SHORT if size <= LONGEST_SHORT else 1) * size
    elif method == "side by side" and groups >= _ENOUGH_CELLS:
        chunk = size or length
    else:
        has_carries = length > chunk
    chunks = -(-(problem.segments * size if size and not has_carries else length) // chunk)

    cycles = problem.size * (4 if method == "matmul" else 0.8) + 20 * groups * problem.segments
    threads = min(threads_for(cycles / 4, threads), groups * chunks)  # memory gains less by them
    # Chunks that wait for each other go to the threads in turn, so this is a thread's next one.
    ahead = threads * chunk if has_carries else max(_VALUES_AHEAD // width, 8)
    slot_bytes = CACHE_LINE + round_up(WORD * width, CACHE_LINE)
    config = ScanConfig(
        target=target,
        problem=problem.for_any_size(),
        method=method,
        accumulator=_summed_in(problem, method),
        chunk=Runtime(chunk),
        chunks=Runtime(chunks),
        width=Runtime(width) if method == "side by side" else 1,
        carry_buffer=1 + max(view.buffer for view in problem.all_views) if has_carries else None,
        slot_bytes=Runtime(slot_bytes),
        ahead=Runtime(ahead * problem.source.column_stride),
        streams=_streams(problem, method),
    )
    return ScanPlan(
        config=config,
        cycles=cycles,
        cells=groups * chunks,
        largest_claim=1 if has_carries else groups * chunks,
        is_in_order=has_carries,
        threads=threads,
        scratch_bytes=2 * slot_bytes if method == "side by side" else 0,
        zeroed_bytes=groups * slot_bytes if has_carries else 0,
    )


def _arranged(problem: ScanProblem) -> tuple[ScanProblem, str]:
    """The problem with an axis of neighbouring lines next to last, and the method.

    On a CPU, shifts beat triangular products wherever both have been measured.
    """
    views, last = (problem.target, problem.source), len(problem.shape) - 1
    dense = [i for view in views for i in range(1, last) if abs(view.strides[i]) == view.itemsize]
    axis = dense[0] if dense and problem.how.method != "matmul" else None

    def moved(sizes: tuple[int, ...], otherwise: int) -> tuple[int, ...]:
        kept = (size for i, size in enumerate(sizes[:-1]) if i != axis)
        return (*kept, otherwise if axis is None else sizes[axis], sizes[-1])

    source, target = (replace(v, strides=moved(v.strides, 0)) for v in reversed(views))
    method = "side by side" if axis else "matmul" if problem.how.method == "matmul" else "simd"
    return replace(problem, shape=moved(problem.shape, 1), source=source, target=target), method


def _streams(problem: ScanProblem, method: str) -> bool:
    """A line that is partly streamed and partly stored is very slow, so all must be whole."""
    target, size = problem.target, problem.how.size
    if problem.how.totals or problem.size * target.itemsize < _STREAMED_BYTES:
        return False
    if method == "side by side":
        return target.row_stride == target.itemsize and problem.shape[-2] % LANES == 0
    is_whole = (
        (size % LANES == 0 or LANES % size == 0 or size >= CHUNK)
        if size
        else method == "simd" and not problem.ends
    )
    return is_whole and abs(target.column_stride) == target.itemsize


def _summed_in(problem: ScanProblem, method: str) -> Type:
    """float32 is wide enough for one chunk of a narrow float."""
    source, target = problem.source.format, problem.target.format
    if not target.carried.is_float:
        return I64 if target.bits == 64 else I32
    return F32 if max(source.bits, target.bits) <= 16 and method != "side by side" else F64
