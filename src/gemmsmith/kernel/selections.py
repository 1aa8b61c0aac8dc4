"""The code for the reductions that keep several of a row's values: the top k, `take`, `scatter`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.ir import Int, Span, Type, Value, Variable, blocks, loop, repeat, select, when
from gemmsmith.kernel.matrices import Matrix
from gemmsmith.kernel.reducers import Piece

_SHORT = 16
_VACANT = 2**63 - 1
"""The index of a place in a heap that no value has filled. It loses every tie."""


class _Entry(NamedTuple):
    value: Value
    column: Value


_Entries = Callable[[], AbstractContextManager[_Entry]]


@contextmanager
def _each_entry(piece: Piece, group: Span, lanes: Value) -> Iterator[_Entry]:
    """Run the body for each value of the group whose bit is set."""
    left = Variable(lanes)
    with repeat() as leave_if:
        leave_if(left.value == 0)
        lane = ir.lowest_bit(left.value)
        leave_if(lane >= group.size)
        left.value &= left.value - 1
        position = group.start + lane
        yield _Entry(piece.load(position), piece.columns.start + position)


@dataclass(frozen=True)
class Top:
    """The best `size` values so far, in a heap with the worst at its root.

    Almost every value of a long row loses to the root, which one vector comparison shows.
    """

    largest: bool
    values: Matrix
    indices: Matrix
    size: Int

    def begin(self) -> None:
        vacant = worst(self.values.format.carried, self.largest)
        with loop(self.size) as place:
            self._put(place, _Entry(vacant, ir.as_value(_VACANT)))

    def absorb(self, piece: Piece) -> None:
        wide = min(4 * piece.lanes, 64)
        with blocks(Span(0, piece.columns.size), wide) as group:
            root, x = self._get(0), piece.load(group.start, wide)
            loses = x <= root.value if self.largest else x >= root.value
            candidates = select(root.column == _VACANT, -1, ir.lane_bits(~loses))
            entries = partial(_each_entry, piece, group, candidates)
            if ir.machine_has("masked stores"):
                with when(candidates != 0), ir.branch(self.size <= _SHORT) as (short, long):
                    with short:
                        self._insert(entries)
                    with long:
                        self._sift(entries)
            else:
                self._sift(entries)

    def _sift(self, entries: _Entries) -> None:
        with entries() as entry, when(self._is_worse(self._get(0), entry)):
            _replace_root(self, entry, self.size)

    def _insert(self, entries: _Entries) -> None:
        """A heap that fits in a vector is kept sorted, which takes no unpredictable branch."""
        rows, exists = (self.values, self.indices), ir.first_lanes(self.size, _SHORT)
        kept = [Variable(row.load(0, 0, _SHORT, self.size).splat(_SHORT)) for row in rows]
        with entries() as entry:
            is_worse = self._is_worse(_Entry(*(x.value for x in kept)), entry) & exists
            moves = ir.shuffle(is_worse, ir.constant(0, is_worse.type), range(1, _SHORT + 1))
            for row, new in zip(kept, entry, strict=True):
                following = ir.shuffle(row.value, row.value, range(1, _SHORT + 1))
                row.value = select(moves, following, select(is_worse, new, row.value))
        for matrix, vector in zip(rows, kept, strict=True):
            matrix.store(0, 0, vector.value, self.size)

    def worst(self) -> tuple[Value, Value, Value]:
        """The root's value, its column, and whether it is vacant."""
        root = self._get(0)
        return root.value, root.column, root.column == _VACANT

    def replace_worst(self, value: Value, column: Value) -> None:
        _replace_root(self, _Entry(value, column), self.size)

    def end(self) -> None:
        """Sort the heap, best first."""
        with loop(1, self.size) as removed:
            last = self.size - removed
            entry = self._get(last)
            self._put(last, self._get(0))
            _replace_root(self, entry, last)

    def _get(self, place: Int) -> _Entry:
        return _Entry(self.values.load(0, place), self.indices.load(0, place))

    def _put(self, place: Int, entry: _Entry) -> None:
        self.values.store(0, place, entry.value)
        self.indices.store(0, place, entry.column)

    def _is_worse(self, x: _Entry, y: _Entry) -> Value:
        low, high = (x.value, y.value) if self.largest else (y.value, x.value)
        return _sorts_before(low, high) | (~_sorts_before(high, low) & (x.column > y.column))


@ir.subroutine
def _replace_root(heap: Top, entry: _Entry, size: Int) -> None:
    """Drop the root, and let `entry` sink from there to its place."""
    place = Variable(0)
    with repeat() as leave_if:
        left = 2 * place.value + 1
        leave_if(left >= size)
        right = ir.lesser(left + 1, size - 1)
        child = select(heap._is_worse(heap._get(right), heap._get(left)), right, left)
        leave_if(~heap._is_worse(heap._get(child), entry))
        heap._put(place.value, heap._get(child))
        place.value = child
    heap._put(place.value, entry)


def _sorts_before(x: Value, y: Value) -> Value:
    """As in `np.sort`, where NaN comes last."""
    return ~(x >= y) & (x == x)


def worst(type: Type, largest: bool) -> Value:
    if type.is_float:
        return ir.constant(-math.inf if largest else math.nan, type)
    lowest = -(2 ** (type.bits - 1)) if type.kind == "i" else 0
    return ir.constant(lowest if largest else lowest - 1, type)


def take(piece: Piece, indices: Matrix, taken: Matrix, size: Int) -> None:
    """Copy those of the wanted columns that this piece has."""
    with loop(size) as place:
        position = indices.load(0, place) - piece.columns.start
        with when((position >= 0) & (position < piece.columns.size)):
            taken.store(0, place, piece.load(position))


def scatter(piece: Piece, indices: Matrix, totals: Matrix, size: Int, is_first: Value) -> None:
    """Add each of a piece's values to the total that its index names."""
    type = totals.format.carried
    with when(is_first), loop(size) as place:
        totals.store(0, place, ir.constant(0, type))
    with loop(piece.columns.size) as position:
        place = indices.load(0, position)
        totals.store(0, place, totals.load(0, place) + piece.load(position).to(type))
