"""The micro-kernels: tiles of sums that stay in registers while a segment of K goes by.

The contract of a form's `multiply`:
- `a` has one `Matrix` for each row of the tile, and `b` starts at the tile's first column.
- It reads `depth` steps of K. With a `count`, it reads only that many columns of `b`.
- It may prefetch its share of what is `ahead`.
- It returns each row's sums as vectors, left to right. Lanes beyond `count` are arbitrary.
- An element's order of summation depends on `depth` alone, not on the size of its tile.
"""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.cpu.atoms import Atom
from gemmsmith.ir import Int, Value, Variable, loop
from gemmsmith.kernel.views import Matrix

Sums = list[list[Value]]

UNROLL = 4
"""Steps of K in each turn of a whole outer tile's loop. Each turn prefetches one row."""

_BYTES_AHEAD = 256
"""How far along its rows an unpacked B is prefetched. The hardware loses track of so many."""


class Ahead(NamedTuple):
    """Part of the next block of B, to prefetch if it `is_due`. It is `1 / UNROLL` as deep."""

    block: Matrix
    is_due: Value

    def at(self, column: Int) -> Ahead:
        return Ahead(self.block.at(0, column), self.is_due)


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


@dataclass(frozen=True)
class OuterTiling(Tiling):
    """Each step of K adds a column of A times a row of B. B's rows must be contiguous."""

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
        sums = [[Variable(atom.zero()) for _ in starts] for _ in a]
        mask = None if b.panel_width else count  # panels are padded

        def advance(k: Int, steps: int, live: Int | None = None) -> None:
            a_here, b_here = [row.at(0, k) for row in a], b.at(k, 0)
            tile = [[total.value for total in row] for row in sums]
            for step in range(0, steps, atom.depth):
                if not b.panel_width and ahead is None and count is None:
                    for j in range(0, width, ir.CACHE_LINE // b.dtype.itemsize):
                        (b_here.address(step, j) + _BYTES_AHEAD).prefetch()
                vectors = [atom.vector(b_here, step, j, mask) for j in starts]
                for i, row in enumerate(a_here):
                    element = atom.broadcast(row, 0, step, live)
                    for j, vector in enumerate(vectors):
                        tile[i][j] = atom.multiply_add(element, vector, tile[i][j])
            for totals, values in zip(sums, tile, strict=True):
                for total, value in zip(totals, values, strict=True):
                    total.value = value

        def run(first: Int, stop: Int, steps: int, prefetched: Matrix | None = None) -> Int:
            with loop(first, stop, step=steps) as k:
                if prefetched is not None:
                    _prefetch_row(prefetched, k >> (UNROLL.bit_length() - 1), width)
                if steps == atom.depth or _unrolls():
                    advance(k, steps)
                else:
                    with loop(k, k + steps, step=atom.depth) as step:
                        advance(step, atom.depth)
            return stop

        done: Int = 0
        if (len(a), width) == (self.height, self.width) and count is None:
            steps = UNROLL * atom.depth
            if ahead is not None:
                done = run(0, ir.select(ahead.is_due, depth & -steps, 0), steps, ahead.block)
            done = run(done, depth & -steps, steps)
        done = run(done, depth & -atom.depth, atom.depth)
        if atom.depth > 1:
            with ir.when(done < depth):
                advance(done, atom.depth, depth - done)
        return [atom.totals([total.value for total in row]) for row in sums]


def _unrolls() -> bool:
    """On AArch64, LLVM interleaves unrolled steps until a tile no longer fits its registers."""
    return not ir.machine_is("aarch64")


def _prefetch_row(ahead: Matrix, row: Value, width: int) -> None:
    """As many lines as a row has. If it is the columns that are contiguous, they take turns."""
    per_line = ir.CACHE_LINE // ahead.dtype.itemsize
    turn = 0 if ahead.has_contiguous_rows else row & (min(per_line, width) - 1)
    for j in range(0, width, per_line):
        ahead.address(row - turn, turn + j).prefetch(level=2)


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
            rows = [atom.vector(row, 0, k, live) for row in a]
            for j, column in enumerate(columns):
                vector = atom.vector(column, 0, k, live)
                for i, row in enumerate(rows):
                    sums[i][j].value = atom.multiply_add(row, vector, sums[i][j].value)

        per_line = max(ir.CACHE_LINE // (atom.lanes * b.dtype.itemsize), 1) if _unrolls() else 1
        lines = depth & -(per_line * atom.lanes)
        with loop(lines, step=per_line * atom.lanes) as k:
            for step in range(per_line):
                advance(k + step * atom.lanes, None)
        with loop(lines, depth, step=atom.lanes) as k:
            advance(k, ir.lesser(depth - k, atom.lanes))
        return [[_totals([total.value for total in row])] for row in sums]


def _totals(vectors: Sequence[Value]) -> Value:
    """A vector with the sum of each vector's lanes. Neighbouring lanes are added first."""
    wanted = len(vectors)
    side = min(wanted, 128 // vectors[0].type.bits)
    if wanted > side:
        return ir.join([_totals(vectors[j : j + side]) for j in range(0, wanted, side)])
    rows = ir.transpose_squares(vectors)
    while len(rows) > 1:
        rows = list(map(operator.add, rows[::2], rows[1::2]))
    total = rows[0]
    while (half := total.type.lanes // 2) >= wanted:
        total = ir.part(total, 0, half) + ir.part(total, half, half)
    return total
