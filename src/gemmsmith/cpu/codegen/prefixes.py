"""Scans inside vector registers, by shifts. Their operators have states of one word."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.ir import Int, Span, Value, Variable, loop, when
from gemmsmith.kernel.matrices import Matrix
from gemmsmith.kernel.scan_operators import SUM, Operator
from gemmsmith.kernel.scans import store_sums

LANES = 16
"""On every target, so that all give the same bits. LLVM splits the vectors to fit."""


class Ahead(NamedTuple):
    """How much further on to prefetch, and into which level of cache."""

    values: Int
    level: int


def prefixes(x: Value, size: int = LANES, operator: Operator = SUM) -> Value:
    """The scan of each `size` lanes.

    At each step, the upper half of a block takes in the lower half's total. Nothing is ever
    masked by a product, or subtracted, so no value reaches an earlier lane or another segment.
    """
    register = 64 if ir.machine_has("lookup") else 32
    for half in (1 << step for step in range((size - 1).bit_length())):
        lanes = [i - i % size % half - 1 if i % size & half else None for i in _lanes(x)]
        reach, totals = half * x.type.itemsize, x
        if reach == 16 and LANES % size == 0 and register == 32:
            # As one shuffle, AVX2's waits on an unrelated register, which halves the speed.
            totals = ir.fenced(ir.shuffle(x, x, [i | (half - 1) for i in _lanes(x)]))
            lanes = [i - half if i & half else None for i in _lanes(x)]
        # LLVM can drop a whole register of added -0.0, but shifts in plain zeros for nothing.
        identity = operator.identity[0] or (-0.0 if reach >= register and x.type.is_float else 0)
        totals = _picked(totals, lanes, identity)
        if operator is SUM and x.type.is_float and register == 64 and half > 1 and reach < register:
            # The same sum, on ports that AMD's shuffles and conversions leave free.
            x = ir.fused_multiply_add(totals, ir.fenced(ir.constant(1, x.type)), x)
        else:
            x = operator.merge(totals, x)
    return x


def delayed(x: Value, size: int = LANES, operator: Operator = SUM) -> Value:
    """Exclusive results, from inclusive ones."""
    return _picked(x, [i - 1 if i % size else None for i in _lanes(x)], operator.identity[0])


def _lanes(x: Value) -> range:
    return range(x.type.lanes)


def _picked(x: Value, lanes: list[int | None], identity: float) -> Value:
    """None picks the `identity`."""
    picks = (x.type.lanes + i if lane is None else lane for i, lane in enumerate(lanes))
    return ir.shuffle(x, ir.constant(identity, x.type), picks)


def scan(
    source: Matrix,
    target: Matrix,
    span: Span,
    carry: Value,
    exclusive: bool,
    ahead: Ahead | None,
    operator: Operator = SUM,
) -> None:
    """Scan part of a row, starting from `carry`. It may prefetch `ahead`."""
    type, running = carry.type.vector(LANES), Variable(carry.splat(LANES))

    def advance(offset: Int, count: Int | None) -> None:
        position = span.start + offset
        prefetch(source, position, ahead)
        acc = prefixes(source.read(type, 0, position, count).splat(LANES), LANES, operator)
        result = inclusive = operator.merge(running.value, acc)
        if exclusive:
            result = operator.merge(running.value, delayed(acc, LANES, operator))
        store_sums(target, position, result, count)
        running.value = inclusive[LANES - 1]

    by_vectors(span.size, advance)


def by_vectors(size: Int, generate: Callable[[Int, Int | None], None], lanes: int = LANES) -> None:
    """Generate for each whole vector's offset, and then for the rest with its count."""
    whole = size & -lanes
    with loop(whole, step=lanes) as offset:
        generate(offset, None)
    with when(whole < size):
        generate(whole, size - whole)


def prefetch(source: Matrix, position: Int, ahead: Ahead | None) -> None:
    if ahead is not None and not source.has_uniform_rows:
        for lane in range(0, LANES, ir.CACHE_LINE // source.itemsize):
            source.at(0, ahead.values).address(0, position + lane).prefetch(level=ahead.level)


def scan_row(source: Matrix, target: Matrix, length: Int, exclusive: bool, reverse: bool) -> None:
    """A whole row in scratch memory, for an epilogue."""
    if reverse:
        source, target = (
            replace(row.at(0, length - 1), column_stride=-row.itemsize) for row in (source, target)
        )
    zero = ir.constant(0, ir.F64 if target.format.carried.is_float else target.format.carried)
    scan(source, target, Span(0, length), zero, exclusive, None)
