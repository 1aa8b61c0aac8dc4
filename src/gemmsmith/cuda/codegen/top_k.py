"""The best k values of a row, which the lanes that share the row keep together.

Almost every piece of a long row loses to the kth best so far. That takes one comparison for each
value, and one vote. Otherwise the piece's values are inserted, best first, while any still wins.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.cuda.codegen import accessors, warps
from gemmsmith.cuda.codegen.fragments import WarpTile
from gemmsmith.cuda.codegen.reducers import PIECE, Line, Piece, combined, tree
from gemmsmith.ir import I32, I64, U32, Int, Type, Value, Variable, select
from gemmsmith.kernel import selections
from gemmsmith.kernel.matrices import Matrix

KINDS = ("largest", "smallest")


class Destination(NamedTuple):
    """Where a split's values and indices go, if that split of the row `exists`."""

    matrices: Callable[[], list[Matrix]]  # called late, so that addresses take no registers
    exists: Value


class _Ranks:
    """A value and its position as one unsigned number, which is greater for the better one.

    The high bits order the values, with NaN above infinity. The low 32 put earlier positions first,
    and end in the sign of a zero, which must not break a tie. 0 is a vacant place.
    """

    def __init__(self, type: Type, largest: bool) -> None:
        self._type, self._largest = type, largest
        self._key = Type("u", max(type.bits, 32))
        self._top_bit = 1 << (self._key.bits - 1)
        self.vacant = ir.constant(0, Type("u", 2 * self._key.bits))

    def of(self, value: Value, position: Value) -> Value:
        tag = position.view(U32) << 1
        if value.type.is_float:
            tag |= (value.view(self._key) == self._top_bit).to(U32)
            bits = (value + 0).view(self._key.signed)
            key = select(value != value, -1, bits ^ (bits >> (bits.type.bits - 1) | self._top_bit))
        else:
            key = value.to(self._key) ^ self._top_bit * (value.type.kind == "i")
        key = (key if self._largest else ~key).view(self._key)
        return key.to(self.vacant.type) << 32 | (~tag).to(self.vacant.type)

    def value(self, rank: Value) -> Value:
        key = (rank >> 32).to(self._key)
        key = key if self._largest else ~key
        if self._type.is_float:
            bits = select(key >= self._top_bit, key ^ self._top_bit, ~key)
            value = select(rank.to(U32) & 1 == 0, self._top_bit, bits).view(self._type)
        else:
            value = (key ^ self._top_bit * (self._type.kind == "i")).to(self._type)
        return select(rank == 0, selections.worst(self._type, self._largest), value)

    def position(self, rank: Value) -> Value:
        return (~rank.to(U32) >> 1).to(I64)


class TopK(ABC):
    """Every lane of a row knows the rank of the kth best, `last`, and its value."""

    _at_once = PIECE
    """How many of a thread's values compete for insertion together."""

    def __init__(self, largest: bool, line: Line, tile: WarpTile, to: Destination) -> None:
        self._largest, self._line, self._tile, self._to = largest, line, tile, to
        self._ranks, self._worst = _Ranks(line.type, largest), selections.worst(line.type, largest)
        self._last, self._threshold = Variable(self._ranks.vacant), Variable(self._worst)
        self._lane = warps.lane_number() & (tile.across - 1)
        self._first_lane = warps.lane_number() - self._lane

    def absorb(self, piece: Piece) -> None:
        """Pieces come in order, so a value that equals the threshold has lost the tie."""
        op, threshold = "maximum" if self._largest else "minimum", self._threshold.value
        best = tree(partial(combined, op), piece.values)  # padding only costs a closer look
        loses = (best <= threshold if self._largest else best >= threshold) & self._is_full
        with ir.rarely(warps.any_lane(~loses & self._to.exists)):
            own = list(zip(piece.values, piece.exists, self._line.offsets, strict=False))
            for first in range(0, len(own), self._at_once):
                self._insert_winners(own[first : first + self._at_once], piece.start)
            self._threshold.value = self._ranks.value(self._last.value)

    @abstractmethod
    def store(self) -> None:
        """Leave the values and their indices at the destination, best first."""

    @abstractmethod
    def _insert(self, rank: Value) -> None:
        """In place of the last, unless it is no better than that."""

    @property
    def _is_full(self) -> Value:
        return self._last.value != 0

    def _insert_winners(self, own: list[tuple[Value, Value | bool, int]], start: Value) -> None:
        """Each round takes away a value from every row, so there are only so many."""
        ranks = self._ranks
        remaining = [
            Variable(select(exists, ranks.of(x, start + offset), ranks.vacant))
            for x, exists, offset in own
        ]
        with ir.repeat() as leave_if:
            best = select(self._to.exists, tree(ir.greater, [x.value for x in remaining]), 0)
            best = warps.all_reduce(best, ir.greater, self._tile.along_a_row)
            leave_if(~warps.any_lane(best > self._last.value))
            self._insert(best)
            for x in remaining:  # the low bits tell a row's ranks apart
                x.value = select(x.value.to(U32) == best.to(U32), 0, x.value)


class SortedList(TopK):
    """In registers. Each lane has as many neighbouring places as the others."""

    def __init__(
        self, largest: bool, line: Line, tile: WarpTile, to: Destination, size: int
    ) -> None:
        super().__init__(largest, line, tile, to)
        self._size = size
        self._places = [Variable(self._ranks.vacant) for _ in range(-(-size // tile.across))]
        if len(self._places) > PIECE:  # such a list leaves few registers
            self._at_once = PIECE // 4

    def _insert(self, rank: Value) -> None:
        own = [place.value for place in self._places]
        before = select(self._lane == 0, -1, warps.shuffled(own[-1], "up", 1))
        for place, earlier, old in zip(self._places, [before, *own], own, strict=False):
            place.value = select(rank > old, select(rank > earlier, earlier, rank), old)
        lane, last = divmod(self._size - 1, len(own))
        self._last.value = warps.shuffled(self._places[last].value, "idx", self._first_lane + lane)

    def store(self) -> None:
        ranks, to, (values, indices) = self._ranks, self._to, self._to.matrices()
        for place, rank in enumerate(self._places):
            column = self._lane * len(self._places) + place
            index = ranks.position(rank.value) + self._line.origin
            for matrix, value in (values, ranks.value(rank.value)), (indices, index):
                at, bits = matrix.address(0, column.to(I64)), matrix.format.encode(value)
                accessors.store(at, bits, to.exists & (column < self._size))


class Heap(TopK):
    """For a k that registers cannot hold. A row's first lane keeps it at the destination."""

    def __init__(
        self, largest: bool, line: Line, tile: WarpTile, to: Destination, size: Int
    ) -> None:
        super().__init__(largest, line, tile, to)
        values, indices = to.matrices()
        self._heap = selections.Top(largest, values, indices, size)
        self._keeps_it = to.exists & (self._lane == 0)
        with ir.when(self._keeps_it):
            self._heap.begin()
        warps.sync_warp()

    def _insert(self, rank: Value) -> None:
        ranks, origin = self._ranks, self._line.origin
        with ir.when(self._keeps_it & (rank > self._last.value)):
            self._heap.replace_worst(ranks.value(rank), ranks.position(rank) + origin)
            value, index, is_vacant = self._heap.worst()
            self._last.value = select(is_vacant, 0, ranks.of(value, (index - origin).to(I32)))
        self._last.value = warps.shuffled(self._last.value, "idx", self._first_lane)

    def store(self) -> None:
        with ir.when(self._keeps_it):
            self._heap.end()
        warps.sync_warp()


def state(kind: str, line: Line, tile: WarpTile, to: Destination, size: Int) -> TopK:
    """A planner asks for registers by fixing the size while the kernel is generated."""
    if isinstance(size, int):
        return SortedList(kind == "largest", line, tile, to, size)
    return Heap(kind == "largest", line, tile, to, size)
