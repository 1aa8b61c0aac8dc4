"""Short segments of one size, taken `LANES` at a time with no masked load or store.

Each function takes a span of a multiple of `LANES` segments, and may read a vector beyond either
end of it. What it reads of a neighbouring segment is masked, or its results are overwritten.
"""

from __future__ import annotations

from functools import reduce

from gemmsmith import ir
from gemmsmith.cpu.codegen import prefixes
from gemmsmith.cpu.codegen.prefixes import LANES
from gemmsmith.cpu.scans.planner import BLOCK, SHORT
from gemmsmith.cpu.scans.results import SIDE, Results
from gemmsmith.cpu.scans.scanners import Scanner, read
from gemmsmith.ir import F32, I32, Int, Span, Value, Variable, blocks, loop
from gemmsmith.kernel.matrices import Matrix
from gemmsmith.kernel.scan_operators import Running
from gemmsmith.kernel.scans import store_sums


def scan_abreast(scanner: Scanner, span: Span, size: Int, vectors: int) -> None:
    """Sums go by shifts, in so many `vectors` for each segment. With none, each has a lane."""
    results, group = Results(scanner.target, scanner.type), LANES * size
    with blocks(span, ir.greater(BLOCK // 2 // group, 1) * group) as block:
        if vectors == 1:
            assert isinstance(size, int)
            _sum_several_at_once(scanner, block, size, results)
        elif vectors:
            _sum_one_by_one(scanner, block, size, vectors, results)
        else:
            with loop(block.size, step=group) as done:  # backwards, as the lanes are stored
                _scan_in_lanes(scanner, block.start, block.size - group - done, size, results)
        results.finish(block)
    results.flush()


def total_abreast(scanner: Scanner, span: Span, size: Int, first: Int, vectors: int) -> None:
    """For the segments from `first` on. Each is so many `vectors`, the last of them masked."""
    (source,), segment = scanner.sources, Variable(first)
    lanes = SIDE if isinstance(size, int) and size <= SIDE else SHORT
    is_own = ir.first_lanes(size - (vectors - 1) * lanes, lanes)

    def vertical_sum(start: Value) -> Value:
        places = [start + i * lanes for i in range(vectors)]
        *whole, last = (source.read(scanner.type.vector(lanes), 0, x).splat(lanes) for x in places)
        return reduce(scanner.operator.merge, whole, ir.select(is_own, last, 0))

    with loop(span.start, span.stop, step=LANES * size) as start:
        for i in range(vectors * lanes):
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
    scanner: Scanner, block: Span, size: Int, vectors: int, results: Results
) -> None:
    (source,), type = scanner.sources, scanner.type.vector(SHORT)
    with loop(block.size, step=size) as offset:
        carry = None
        for place in range(0, vectors * SHORT, SHORT):
            if place % LANES == 0:
                prefixes.prefetch(source, block.start + offset + place, scanner.ahead)
            values = source.read(type, 0, block.start + offset + place).splat(SHORT)
            sums = prefixes.prefixes(values, SHORT)
            kept = prefixes.delayed(sums, SHORT) if scanner.exclusive else sums
            if carry is not None:
                sums, kept = carry + sums, carry + kept
            results.put(offset + place, kept)
            carry = sums[SHORT - 1]
        for _ in range(0, vectors * SHORT, LANES):
            results.send_some(1)


def _scan_in_lanes(
    scanner: Scanner, start: Int, offset: Value, size: Int, results: Results
) -> None:
    """Each segment has a lane. Its pieces of `SIDE` values are counted from its end."""
    operator, places = scanner.operator, ir.lane_numbers(LANES) & (SIDE - 1)
    running = Running(scanner.start(scanner.type.vector(LANES)))
    with loop(-ir.as_value(-size & (SIDE - 1)), size, step=SIDE) as step:
        is_own, columns = places + step.to(I32) >= 0, []
        for source, padding in zip(scanner.sources, operator.padding, strict=True):
            for i in range(SIDE):
                prefixes.prefetch(source, start + offset + (step + i) * LANES, scanner.ahead)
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
