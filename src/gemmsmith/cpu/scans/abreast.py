"""Short segments of one size, taken `LANES` at a time with no masked load or store.

Each function takes a span of a multiple of `LANES` segments, and may read a vector beyond either
end of it. What it reads of a neighbouring segment is masked, or its results are overwritten.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from gemmsmith import ir
from gemmsmith.cpu.codegen import prefixes
from gemmsmith.cpu.codegen.prefixes import LANES
from gemmsmith.cpu.scans.planner import SHORT, STAGED
from gemmsmith.cpu.scans.results import SIDE, Results
from gemmsmith.cpu.scans.scanners import Scanner, read
from gemmsmith.ir import F32, I32, Int, Span, Value, Variable, blocks, loop
from gemmsmith.kernel.matrices import Matrix
from gemmsmith.kernel.scan_operators import Running
from gemmsmith.kernel.scans import store_sums


def scan_abreast(scanner: Scanner, span: Span, size: Int, pieces: Sequence[int]) -> None:
    """Sums go by shifts, in vectors of these sizes for each segment. With none, each has a lane."""
    results, group = Results(scanner.target, scanner.type), LANES * size
    with blocks(span, ir.greater(STAGED // 2 // group, 1) * group) as block:
        if len(pieces) == 1:
            assert isinstance(size, int)
            _sum_several_at_once(scanner, block, size, results)
        elif pieces:
            _sum_one_by_one(scanner, block, size, pieces, results)
        else:
            with loop(block.size, step=group) as done:  # backwards, as the lanes are stored
                _scan_in_lanes(scanner, block, done, size, results)
        results.finish(block)
    results.flush()


def total_abreast(scanner: Scanner, span: Span, size: Int, first: Int, vectors: int) -> None:
    """For the segments from `first` on. Each is so many `vectors`, the last of them masked."""
    (source,), segment = scanner.sources, Variable(first)
    lanes = SIDE if isinstance(size, int) and size <= SIDE else SHORT
    is_own = ir.first_lanes(size - (vectors - 1) * lanes, lanes)

    def vertical_sum(start: Value) -> Value:
        places = [start + i * lanes for i in range(vectors)]
        for place in places[::2] if vectors > 1 else ():
            prefixes.prefetch(source, place, scanner.ahead)
        *whole, last = (source.read(scanner.type.vector(lanes), 0, x).splat(lanes) for x in places)
        return reduce(scanner.operator.merge, whole, ir.select(is_own, last, 0))

    with loop(span.start, span.stop, step=LANES * size) as start:
        for i in range(lanes if vectors == 1 else 0):
            prefixes.prefetch(source, start + i * LANES, scanner.ahead)
        totals = [
            _lane_totals([vertical_sum(start + i * size) for i in range(group, group + lanes)])
            for group in range(0, LANES, lanes)
        ]
        store_sums(scanner.target, segment.value, ir.join(totals))
        segment.value += LANES


def _lane_totals(vectors: list[Value]) -> Value:
    """Of as many vectors as each has lanes. Every addition fills a whole vector."""
    lanes = range(len(vectors))
    while half := len(vectors) // 2:
        lower = [i + len(lanes) - half if i & half else i for i in lanes]
        vectors = [
            ir.shuffle(x, y, lower) + ir.shuffle(x, y, [i + half for i in lower])
            for x, y in zip(vectors[:half], vectors[half:], strict=True)
        ]
    return vectors[0]


def _sum_several_at_once(scanner: Scanner, block: Span, size: int, results: Results) -> None:
    """As many segments in a vector as fit."""
    (source,) = scanner.sources
    with loop(block.size, step=LANES - LANES % size) as offset:
        prefixes.prefetch(source, block.start + offset, scanner.ahead)
        sums = prefixes.prefixes(read(source, scanner.type, 0, block.start + offset, None), size)
        results.put(offset, prefixes.delayed(sums, size) if scanner.exclusive else sums)
        results.send_some(1)


def _sum_one_by_one(
    scanner: Scanner, block: Span, size: Int, pieces: Sequence[int], results: Results
) -> None:
    (source,) = scanner.sources
    with loop(block.size, step=size) as offset:
        carry = None
        for number, lanes in enumerate(pieces):
            place = offset + number * SHORT
            if number * SHORT % LANES == 0:
                prefixes.prefetch(source, block.start + place, scanner.ahead)
            values = source.read(scanner.type.vector(lanes), 0, block.start + place).splat(lanes)
            kept = sums = prefixes.prefixes(values, lanes)
            if scanner.exclusive:
                kept = prefixes.delayed(sums, lanes) if lanes > 1 else ir.constant(0, sums.type)
            if carry is not None:
                sums, kept = carry + sums, carry + kept
            results.put(place, kept)
            carry = sums[SHORT - 1] if lanes == SHORT else None
        for _ in range(0, sum(pieces), LANES):
            results.send_some(1)


def _scan_in_lanes(scanner: Scanner, block: Span, done: Value, size: Int, results: Results) -> None:
    """Each segment has a lane. Its pieces of `SIDE` values are counted from its end."""
    operator, places = scanner.operator, ir.lane_numbers(LANES) & (SIDE - 1)
    start, offset = block.start, block.size - LANES * size - done
    running = Running(scanner.start(scanner.type.vector(LANES)))
    with loop(-ir.as_value(-size & (SIDE - 1)), size, step=SIDE) as step:
        is_own, columns = places + step.to(I32) >= 0, []
        for source, padding in zip(scanner.sources, operator.padding, strict=True):
            for i in range(SIDE):  # in the order of memory
                prefixes.prefetch(source, start + done + (step + i) * LANES, scanner.ahead)
            rows = _pieces(source.at(0, start + offset + step), size)
            rows = [x if x.type.scalar == F32 else x.to(scanner.type) for x in rows]
            columns.append(ir.transpose_squares([ir.select(is_own, x, padding) for x in rows]))
        steps = []
        for values in zip(*columns, strict=True):
            before = running.state
            running.state = operator.step(before, *(x.to(scanner.type) for x in values))
            steps.append(operator.result(before if scanner.exclusive else running.state))
        results.put_steps(offset + step, size, steps)


def _pieces(source: Matrix, size: Int) -> list[Value]:
    """Vector i has a piece of each of the segments i, i + `SIDE` and so on."""
    format = source.format
    bits = [source.recoded(format, 0, segment * size, SIDE) for segment in range(LANES)]
    return [format.decode(ir.join(bits[i::SIDE])) for i in range(SIDE)]
