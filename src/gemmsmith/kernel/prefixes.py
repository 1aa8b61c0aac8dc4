"""Prefix sums inside vector registers, by shifts and adds."""

from __future__ import annotations

from dataclasses import replace

from gemmsmith import ir
from gemmsmith.ir import Int, Span, Value, Variable, loop, when
from gemmsmith.kernel.matrices import Matrix

LANES = 16
"""On every target, so that all give the same bits. LLVM splits the vectors to fit."""


def prefixes(x: Value, size: int = LANES) -> Value:
    """The running sums of each `size` lanes.

    At each step, the upper half of a block takes in the lower half's total. Nothing is ever
    multiplied or subtracted, so no value reaches an earlier lane or another segment.
    """
    for half in (1 << step for step in range((size - 1).bit_length())):
        x += _picked(x, [i - i % size % half - 1 if i % size & half else None for i in _lanes(x)])
    return x


def delayed(x: Value, size: int = LANES) -> Value:
    """Exclusive sums, from inclusive ones."""
    return _picked(x, [i - 1 if i % size else None for i in _lanes(x)])


def _lanes(x: Value) -> range:
    return range(x.type.lanes)


def _picked(x: Value, lanes: list[int | None]) -> Value:
    """None picks a zero."""
    picks = (x.type.lanes + i if lane is None else lane for i, lane in enumerate(lanes))
    return ir.shuffle(x, ir.constant(0, x.type), picks)


def scan(
    source: Matrix, target: Matrix, span: Span, carry: Value, exclusive: bool, ahead: Int | None
) -> None:
    """Scan part of a row, starting from `carry`. Prefetches so many bytes `ahead`."""
    type, running = carry.type.vector(LANES), Variable(carry.splat(LANES))

    def advance(position: Int, count: Int | None) -> None:
        sums = prefixes(source.read(type, 0, position, count).splat(LANES))
        store(target, position, running.value + (delayed(sums) if exclusive else sums), count)
        running.value += sums[LANES - 1]

    whole = span.start + (span.size & -LANES)
    with loop(span.start, whole, step=LANES) as position:
        prefetch(source, position, ahead)
        advance(position, None)
    with when(whole < span.stop):
        prefetch(source, whole, ahead)
        advance(whole, span.stop - whole)


def prefetch(source: Matrix, position: Int, ahead: Int | None) -> None:
    if ahead is not None:
        for lane in range(0, LANES, ir.CACHE_LINE // source.itemsize):
            (source.address(0, position + lane) + ahead).prefetch(level=2)


def store(target: Matrix, position: Int, sums: Value, count: Int | None = None) -> None:
    """Wide sums are rounded once. A narrow float's format takes them as they are."""
    is_narrow = target.format.carried != target.format.stored
    target.store(0, position, sums if is_narrow else sums.to(target.format.carried), count)


def scan_row(source: Matrix, target: Matrix, length: Int, exclusive: bool, reverse: bool) -> None:
    """A whole row in scratch memory, for an epilogue."""
    if reverse:
        source, target = (
            replace(row.at(0, length - 1), column_stride=-row.itemsize) for row in (source, target)
        )
    zero = ir.constant(0, ir.F64 if target.format.carried.is_float else target.format.carried)
    scan(source, target, Span(0, length), zero, exclusive, None)
