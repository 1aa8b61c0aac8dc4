"""The micro-kernels: tiles of accumulators that stay in registers while a segment of K goes by.

The contract of a tiling's `multiply`:
- `a` has one `Matrix` for each row of the tile, and `b` starts at the tile's first column. An
  outer tile also takes the `Pieces` of an image.
- The tile reads `depth` steps of K. With a `count`, it reads only that many columns of `b`; in an
  outer tile, those reach into its last vector.
- It may prefetch its share of the `next_block` of B, and of the `stream`.
- It returns each row's accumulators as vectors, left to right. Lanes beyond `count` are arbitrary.
- An element's order of summation depends on `depth` alone, not on the size of its tile.
"""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import cycle
from typing import Literal

from gemmsmith import ir
from gemmsmith.cpu.codegen.atoms import Accumulators, Atom, WordAtom
from gemmsmith.cpu.codegen.indirection import Pieces
from gemmsmith.cpu.codegen.prefetching import (
    UNROLL,
    NextBlock,
    Stream,
    prefetch_along,
    prefetch_down,
)
from gemmsmith.ir import Int, Value, Variable, loop
from gemmsmith.kernel.matrices import Matrix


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

    @property
    def most_shared(self) -> int:
        """Up to so many rows left over join the strip before, and the two go as short strips."""
        return 2 * self.heights[1] - self.height if len(self.heights) > 1 else 0

    @property
    def can_finish_in_registers(self) -> bool:
        """Whether a tile's accumulators are whole vectors of a row, as an epilogue takes them."""
        return False

    @abstractmethod
    def multiply(
        self,
        a: Sequence[Matrix] | Pieces,
        b: Matrix,
        next_block: NextBlock | None,
        stream: Stream | None,
        width: int,
        depth: Int,
        count: Int | None,
    ) -> Accumulators: ...

    @abstractmethod
    def vectors(self, width: int) -> list[int]:
        """The lanes of each vector in a row of accumulators."""


@dataclass(frozen=True)
class OuterTiling(Tiling):
    """Each step of K adds a column of A times a row of B. B's rows must be contiguous.

    With several `chains`, steps take turns among that many sets of accumulators, which are added
    at the end. A small tile would otherwise wait for each multiply-add in turn.
    """

    chains: int = 1

    @property
    def can_finish_in_registers(self) -> bool:
        return not self.atom.splits_lanes

    def multiply(
        self,
        a: Sequence[Matrix] | Pieces,
        b: Matrix,
        next_block: NextBlock | None,
        stream: Stream | None,
        width: int,
        depth: Int,
        count: Int | None,
    ) -> Accumulators:
        tile = _OuterTile(self, len(a), b, next_block, stream, width, count)
        if isinstance(a, Pieces):
            with a.each() as (rows, piece):
                ahead = next_block and next_block.at(piece.start, 0)
                tile.add(rows, b.at(piece.start, 0), ahead, piece.size)
        else:
            tile.add(a, b, next_block, depth)
        return tile.totals()

    def vectors(self, width: int) -> list[int]:
        return [width] if self.atom.splits_lanes else [self.atom.lanes] * (width // self.atom.lanes)


@dataclass(frozen=True, kw_only=True)
class DepthwiseTiling(OuterTiling):
    """The tiles of a depthwise convolution, and which of the kernels in `depthwise` runs them."""

    kernel: Literal["across channels", "along rows", "weight gradient"]
    together: int = 1  # rows of the image in a tile along rows, or outputs of a weight gradient
    prefetches: bool = True

    @property
    def can_finish_in_registers(self) -> bool:
        return self.kernel == "across channels"


class _OuterTile:
    """Generates the steps of one outer tile, whose accumulators stay in registers."""

    def __init__(
        self,
        tiling: OuterTiling,
        height: int,
        b: Matrix,
        next_block: NextBlock | None,
        stream: Stream | None,
        width: int,
        count: Int | None,
    ) -> None:
        self.atom = atom = tiling.atom
        self.stream, self.width = stream, width
        is_main = (height, width) == (tiling.height, tiling.width) and count is None
        self.unrolls = tiling.chains > 1 or is_main
        self.counts: dict[int, Int | None] = dict.fromkeys(range(0, width, atom.columns))
        if count is not None and not (b.panel_width and b.is_plain):  # panels are padded
            self.counts[width - atom.columns] = count - (width - atom.columns)
        self.chains = [
            [[Variable(atom.zero()) for _ in self.counts] for _ in range(0, height, atom.rows)]
            for _ in range(tiling.chains)
        ]
        self.word = max(atom.depth, b.format.fold if b.is_folded else 1)
        self.unrolled = max(UNROLL * atom.depth, self.word)
        is_memory_bound = height <= 2 and b.itemsize >= 4  # hardware prefetching is enough
        is_covered = b.panel_width or is_memory_bound or next_block
        self.prefetches_down = tiling.height <= 3 and b.is_folded
        self.prefetches_along = not is_covered and count is None

    def add(self, a: Sequence[Matrix], b: Matrix, next_block: NextBlock | None, depth: Int) -> None:
        self.a, self.b = [a[i : i + self.atom.rows] for i in range(0, len(a), self.atom.rows)], b
        done: Int = 0
        if self.unrolls:
            unrolled = depth & -self.unrolled
            if next_block is not None:
                done = ir.select(next_block.is_due, unrolled, 0)
                self.take_unrolled(0, done, next_block)
            self.take_unrolled(done, unrolled)
            done = unrolled
        whole = depth & -self.atom.depth
        self.take_steps(done, whole)
        if self.atom.depth > 1:
            with ir.when(whole < depth):
                self.step(whole, live=depth - whole)

    def advance(self, k: Int, steps: Sequence[Int], live: Int | None = None) -> None:
        """`k` is the start of a word of B, and `steps` count from there."""
        atom, a, b = self.atom, [[row.at(0, k) for row in x] for x in self.a], self.b.at(k, 0)
        if self.stream:
            self.stream.prefetch(len(steps) * atom.depth)
        if self.prefetches_down and len(steps) > 1:
            prefetch_down(b, len(steps) * atom.depth, self.width)
        for step, acc in zip(steps, cycle(self.chains)):
            if self.prefetches_along:
                prefetch_along(b.at(step, 0), atom.depth, self.width)
            vectors = [atom.of_b(b, step, j, count, live) for j, count in self.counts.items()]
            for rows, totals in zip(a, acc, strict=True):
                element = atom.of_a(rows, step, live)
                for vector, total in zip(vectors, totals, strict=True):
                    total.value = atom.multiply_add(element, vector, total.value)

    def step(self, k: Int, live: Int | None = None) -> None:
        if self.word == self.atom.depth:
            self.advance(k, [0], live)
        else:
            self.advance(k & -self.word, [k & (self.word - 1)], live)

    def take_steps(self, first: Int, stop: Int) -> None:
        with loop(first, stop, step=self.atom.depth) as k:
            self.step(k)

    def take_unrolled(self, first: Int, stop: Int, next_block: NextBlock | None = None) -> None:
        """Several steps in each iteration, with a share of the prefetching."""
        atom = self.atom
        # Unrolled, accumulators that are not updated in place move between registers, and spill.
        spills = isinstance(atom, WordAtom) and not atom.instruction.is_fused
        with loop(first, stop, step=self.unrolled) as k:
            if next_block is not None:
                next_block.prefetch(k, self.unrolled, self.width)
            if len(self.chains) > 1 or (_unrolls() and (self.word > atom.depth or not spills)):
                self.advance(k, range(0, self.unrolled, atom.depth))
            else:
                self.take_steps(k, k + self.unrolled)

    def totals(self) -> Accumulators:
        tile = [
            [reduce(operator.add, (x.value for x in same)) for same in zip(*rows, strict=True)]
            for rows in zip(*self.chains, strict=True)
        ]
        return [row for acc in tile for row in self.atom.totals(acc)]


def _unrolls() -> bool:
    """On AArch64, LLVM interleaves unrolled steps until a tile no longer fits its registers."""
    return not ir.machine_is("aarch64")


@dataclass(frozen=True)
class DotTiling(Tiling):
    """Each element is a dot product, a vector of K at a time. K must be contiguous in A and B.

    This form reads a transposed B in place, and pays for that by adding up lanes at the end.
    """

    def multiply(
        self,
        a: Sequence[Matrix] | Pieces,
        b: Matrix,
        next_block: NextBlock | None,
        stream: Stream | None,
        width: int,
        depth: Int,
        count: Int | None,
    ) -> Accumulators:
        assert not isinstance(a, Pieces)
        atom = self.atom
        columns = [b.T.at(j if count is None else ir.lesser(count - 1, j), 0) for j in range(width)]
        acc = [[Variable(atom.zero()) for _ in columns] for _ in a]

        def advance(k: Int, live: Int | None) -> None:
            rows = [atom.along_a(row, k, live) for row in a]
            for j, column in enumerate(columns):
                vector = atom.along_b(column, k, live)
                for i, row in enumerate(rows):
                    acc[i][j].value = atom.multiply_add(row, vector, acc[i][j].value)

        steps = max(ir.CACHE_LINE // atom.formats[1].itemsize, atom.length)
        steps = steps if _unrolls() else atom.length
        with loop(depth & -steps, step=steps) as k:
            if stream:
                stream.prefetch(steps)
            if next_block:
                next_block.prefetch(k, steps, width)
            for step in range(0, steps, atom.length):
                advance(k + step, None)
        with loop(depth & -steps, depth, step=atom.length) as k:
            if stream:
                stream.prefetch(atom.length)
            advance(k, ir.lesser(depth - k, atom.length))
        return [[lane_totals([total.value for total in row])] for row in acc]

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
