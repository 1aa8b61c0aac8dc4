"""The micro-kernels: tiles of sums that stay in registers while a segment of K goes by.

The contract of a form's `multiply`:
- `a` has one `Matrix` for each row of the tile, and `b` starts at the tile's first column.
- It reads `depth` steps of K. With a `count`, it reads only that many columns of `b`; in an outer
  tile, those reach into its last vector.
- It may prefetch its share of what is `ahead`.
- It returns each row's sums as vectors, left to right. Lanes beyond `count` are arbitrary.
- An element's order of summation depends on `depth` alone, not on the size of its tile.
"""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.cpu.atoms import Atom, Sums, WordAtom
from gemmsmith.ir import Int, Value, Variable, loop
from gemmsmith.kernel.matrices import Matrix

UNROLL = 4
"""Steps of K in each turn of a whole outer tile's loop. Each turn prefetches for one."""

_BYTES_AHEAD = 256
"""How far along its rows an unpacked B is prefetched. The hardware loses track of so many."""


class Ahead(NamedTuple):
    """What to prefetch: the next `strip` of A, and if it `is_due`, part of the next `block` of B.

    That part is `1 / UNROLL` as deep as the segment.
    """

    block: Matrix
    is_due: Value
    strip: Matrix | None

    def at(self, k: Int, column: Int) -> Ahead:
        strip = self.strip and self.strip.at(0, k)
        return Ahead(self.block.at(k // UNROLL, column), self.is_due, strip)


@dataclass(frozen=True)
class Tiling(ABC):
    """A form of tile, and the sizes in which it is compiled, largest first."""

    atom: Atom
    heights: tuple[int, ...]
    widths: tuple[int, ...]

    @property
    def height(self) -> int:
        return self.heights[0]

    @property
    def width(self) -> int:
        return self.widths[0]

    @abstractmethod
    def multiply(
        self,
        a: Sequence[Matrix],
        b: Matrix,
        ahead: Ahead | None,
        width: int,
        depth: Int,
        count: Int | None,
    ) -> Sums: ...

    @abstractmethod
    def vectors(self, width: int) -> list[int]:
        """The lanes of each vector in a row of the sums."""


@dataclass(frozen=True)
class OuterTiling(Tiling):
    """Each step of K adds a column of A times a row of B. B's rows must be contiguous.

    With several `chains`, steps take turns among that many sets of sums, which are added at the
    end. A small tile would otherwise wait for each multiply-add in turn.
    """

    chains: int = 1

    def multiply(
        self,
        a: Sequence[Matrix],
        b: Matrix,
        ahead: Ahead | None,
        width: int,
        depth: Int,
        count: Int | None,
    ) -> Sums:
        atom, starts = self.atom, range(0, width, self.atom.columns)
        groups = [a[i : i + atom.rows] for i in range(0, len(a), atom.rows)]
        sums = [[Variable(atom.zero()) for _ in starts] for _ in groups * self.chains]
        mask = None if b.panel_width and b.is_plain else count  # panels are padded
        masks = [None] * (len(starts) - 1) + [None if mask is None else mask - starts[-1]]
        is_mere_reading = len(a) <= 2 and b.itemsize >= 4  # which the hardware does best alone
        prefetches_along = not (b.panel_width or is_mere_reading or ahead) and count is None
        word = max(atom.depth, b.format.fold if b.is_folded else 1)
        # Sums that are not updated in place wander between registers when unrolled, and spill.
        wanders = isinstance(atom, WordAtom) and not atom.instruction.is_fused
        unrolls = self.chains > 1 or (_unrolls() and (word > atom.depth or not wanders))

        def advance(k: Int, steps: Iterable[Int], live: Int | None = None) -> None:
            """`k` is the start of a word of B, and `steps` count from there."""
            a_here, b_here = [[row.at(0, k) for row in rows] for rows in groups], b.at(k, 0)
            tile = [[total.value for total in row] for row in sums]
            for step in steps:
                if prefetches_along:
                    _prefetch_along(b_here.at(step, 0), atom.depth, width)
                vectors = [
                    atom.of_b(b_here, step, *at, live) for at in zip(starts, masks, strict=True)
                ]
                chain = step % self.chains if isinstance(step, int) else 0
                for i, rows in enumerate(a_here, chain * len(groups)):
                    element = atom.of_a(rows, step, live)
                    for j, vector in enumerate(vectors):
                        tile[i][j] = atom.multiply_add(element, vector, tile[i][j])
            for totals, values in zip(sums, tile, strict=True):
                for total, value in zip(totals, values, strict=True):
                    total.value = value

        def run(first: Int, stop: Int, steps: int, prefetched: Matrix | None = None) -> Int:
            with loop(first, stop, step=steps) as k:
                if prefetched is not None:
                    _prefetch_rows(
                        prefetched, k >> (UNROLL.bit_length() - 1), steps // UNROLL, width
                    )
                if ahead is not None and ahead.strip is not None:
                    _prefetch_strip(ahead.strip, k, steps)
                if steps == atom.depth or unrolls:
                    advance(k, range(0, steps, atom.depth))
                else:
                    with loop(k, k + steps, step=atom.depth) as step:
                        advance(*_in_word(step, word, atom))
            return stop

        done: Int = 0
        if self.chains > 1 or ((len(a), width) == (self.height, self.width) and count is None):
            steps = max(UNROLL * atom.depth, word)
            if ahead is not None:
                done = run(0, ir.select(ahead.is_due, depth & -steps, 0), steps, ahead.block)
            done = run(done, depth & -steps, steps)
        whole = depth & -atom.depth
        with loop(done, whole, step=atom.depth) as k:
            advance(*_in_word(k, word, atom))
        if atom.depth > 1:
            with ir.when(whole < depth):
                advance(*_in_word(whole, word, atom), depth - whole)
        tile = [_added(sums[i :: len(groups)]) for i in range(len(groups))]
        return [row for totals in tile for row in atom.totals(totals)]

    def vectors(self, width: int) -> list[int]:
        return [width] if self.atom.splits_lanes else [self.atom.lanes] * (width // self.atom.lanes)


def _added(chains: Sequence[Sequence[Variable]]) -> list[Value]:
    return [reduce(operator.add, (x.value for x in same)) for same in zip(*chains, strict=True)]


def _in_word(k: Int, word: int, atom: Atom) -> tuple[Int, list[Int]]:
    return (k, [0]) if word == atom.depth else (k & -word, [k & (word - 1)])


def _unrolls() -> bool:
    """On AArch64, LLVM interleaves unrolled steps until a tile no longer fits its registers."""
    return not ir.machine_is("aarch64")


def _prefetch_along(b: Matrix, rows: int, width: int) -> None:
    for i in range(rows):
        for j in range(0, width, _per_line(b)):
            (b.address(i, j) + _BYTES_AHEAD).prefetch()


def _prefetch_rows(ahead: Matrix, first: Value, rows: int, width: int) -> None:
    """As many lines as these rows have. If the columns are contiguous, they take turns."""
    per_line = _per_line(ahead)
    if ahead.panel_width:
        for offset in range(0, rows * width * ahead.format.bits // 8, ir.CACHE_LINE):
            (ahead.address(first, 0) + offset).prefetch(level=2)
        return
    for row in (first + i for i in range(rows)):
        turn = 0 if ahead.has_contiguous_rows else row & (min(per_line, width) - 1)
        for j in range(0, width, per_line):
            ahead.address(row - turn, turn + j).prefetch(level=2)


def _prefetch_strip(strip: Matrix, k: Value, steps: int) -> None:
    """Eight rows take turns, so that each is asked for once in every line."""
    each = -(-8 * steps // _per_line(strip))
    first = (k >> (steps.bit_length() - 1)) * each
    for i in range(min(each, 8)):
        strip.address((first + i) & 7, k).prefetch(level=2)


def _per_line(matrix: Matrix) -> int:
    return 8 * ir.CACHE_LINE // matrix.format.bits


@dataclass(frozen=True)
class DotTiling(Tiling):
    """Each sum is a dot product, a vector of K at a time. K must be contiguous in A and B.

    It reads a transposed B where it lies, and pays for that by adding up lanes at the end.
    """

    def multiply(
        self,
        a: Sequence[Matrix],
        b: Matrix,
        ahead: Ahead | None,
        width: int,
        depth: Int,
        count: Int | None,
    ) -> Sums:
        atom = self.atom
        columns = [b.T.at(j if count is None else ir.lesser(count - 1, j), 0) for j in range(width)]
        sums = [[Variable(atom.zero()) for _ in columns] for _ in a]

        def advance(k: Int, live: Int | None) -> None:
            rows = [atom.along_a(row, k, live) for row in a]
            for j, column in enumerate(columns):
                vector = atom.along_b(column, k, live)
                for i, row in enumerate(rows):
                    sums[i][j].value = atom.multiply_add(row, vector, sums[i][j].value)

        steps = max(ir.CACHE_LINE // atom.formats[1].itemsize, atom.length)
        steps = steps if _unrolls() else atom.length
        with loop(depth & -steps, step=steps) as k:
            for step in range(0, steps, atom.length):
                advance(k + step, None)
        with loop(depth & -steps, depth, step=atom.length) as k:
            advance(k, ir.lesser(depth - k, atom.length))
        return [[lane_totals([total.value for total in row])] for row in sums]

    def vectors(self, width: int) -> list[int]:
        return [width]


def lane_totals(vectors: Sequence[Value]) -> Value:
    """A vector with the sum of each vector's lanes. Neighbouring lanes are added first."""
    wanted = len(vectors)
    side = min(wanted, 128 // vectors[0].type.bits)
    if wanted > side:
        return ir.join([lane_totals(vectors[j : j + side]) for j in range(0, wanted, side)])
    rows = ir.transpose_squares(vectors)
    while len(rows) > 1:
        rows = list(map(operator.add, rows[::2], rows[1::2]))
    total = rows[0]
    while (half := total.type.lanes // 2) >= wanted:
        total = ir.part(total, 0, half) + ir.part(total, half, half)
    return total
