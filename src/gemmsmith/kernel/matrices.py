"""Matrices in generated code: how to find, read and write their elements."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from gemmsmith import ir
from gemmsmith.ir import U8, U16, U32, Int, Pointer, Type, Value
from gemmsmith.kernel.formats import Format

_MAX_SELECTS = 4
"""A vector that spans more blocks than this is gathered."""


@dataclass(frozen=True)
class Matrix:
    """One strided matrix, whose values are `(codes - zeros) * scales` if it has those.

    With a `panel_width`, its columns come in panels that lie `panel_stride` bytes apart, and no
    vector may straddle two of them.
    """

    origin: Pointer
    format: Format
    row_stride: Int
    column_stride: Int
    panel_width: int = 0
    panel_stride: Int = 0
    scales: Matrix | None = None
    zeros: Matrix | None = None

    is_folded: ClassVar[bool] = False

    @property
    def itemsize(self) -> int:
        return self.format.itemsize

    @property
    def is_plain(self) -> bool:
        return self.scales is None and self.zeros is None

    @property
    def has_contiguous_rows(self) -> bool:
        return self.is_folded or is_fixed(self.column_stride, self.itemsize)

    @property
    def has_dense_rows(self) -> bool:
        """Contiguous, or one plane of interleaved complex numbers."""
        return self.has_contiguous_rows or is_fixed(self.column_stride, 2 * self.itemsize)

    @property
    def has_uniform_rows(self) -> bool:
        return self.is_plain and is_fixed(self.column_stride, 0)

    @property
    def T(self) -> Self:
        return replace(
            self,
            row_stride=self.column_stride,
            column_stride=self.row_stride,
            scales=self.scales and self.scales.T,
            zeros=self.zeros and self.zeros.T,
        )

    def address(self, row: Int, column: Int) -> Pointer:
        start = self.origin + times(row, self.row_stride)
        if not self.panel_width:
            return start + times(column, self.column_stride)
        panel, within = _divided(column, self.panel_width)
        return start + times(panel, self.panel_stride) + times(within, self.column_stride)

    def at(self, row: Int, column: Int) -> Self:
        """The part of the matrix from this element on."""
        if self.is_plain:
            return self._moved(row, column)
        scales, zeros = (part and part.at(row, column) for part in (self.scales, self.zeros))
        return replace(self._moved(row, column), scales=scales, zeros=zeros)

    def _moved(self, row: Int, column: Int) -> Self:
        return replace(self, origin=self.address(row, column))

    def repeated_row(self, row: Int) -> Self:
        """A matrix that has this row all the way down."""
        return replace(self.at(row, 0), row_stride=0)

    def load(self, row: Int, column: Int, lanes: int = 1, count: Int | None = None) -> Value:
        """`read`, in the type that kernels compute this format in."""
        return self.read(self.format.carried.vector(lanes), row, column, count)

    def read(self, type: Type, row: Int, column: Int, count: Int | None = None) -> Value:
        """A vector from a row. With a `count`, the lanes beyond it are not read, and are zero.

        A row of one repeated value gives a scalar.
        """
        value = self._decoded(type, row, column, count)
        if self.zeros is not None:
            value -= self.zeros.read(type, row, column, count)
        if self.scales is not None:
            value *= self.scales.read(type, row, column, count)
        return value if self.is_plain else _padded(value, type.lanes, count)

    def total(self, slices: Int, stride: Int, column: Int, lanes: int, count: Int | None) -> Value:
        """The sum of the first rows of this matrix and those that follow it, `stride` apart."""
        total = ir.Variable(self.load(0, column, lanes, count))
        with ir.loop(1, slices) as i:
            later = replace(self, origin=self.origin + i * stride)
            total.value += later.load(0, column, lanes, count)
        return total.value

    def recoded(
        self, format: Format, row: Int, column: Int, lanes: int, count: Int | None = None
    ) -> Value:
        """What `read` gives, always as a vector, in the bits of a format that holds it exactly."""
        if format is self.format and self.is_plain and not self.is_folded:
            bits = self._bits(row, column, lanes, count)
        else:
            bits = format.encode_exact(self.read(format.carried.vector(lanes), row, column, count))
        return bits if bits.type.lanes == lanes else _padded(bits, lanes, count)

    def _decoded(self, type: Type, row: Int, column: Int, count: Int | None) -> Value:
        return self.format.decode_as(self._bits(row, column, type.lanes, count), type)

    def _bits(self, row: Int, column: Int, lanes: int, count: Int | None) -> Value:
        return self._fetch(self.address(row, column), lanes, count)

    def _fetch(self, at: Pointer, lanes: int, count: Int | None) -> Value:
        if is_fixed(self.column_stride, 0):
            return at.load(self.format.stored)
        type = self.format.stored.vector(lanes)
        if self.has_contiguous_rows:
            return at.load(type, count)
        return at.gather(type, self.column_stride, count)

    def store(self, row: Int, column: Int, value: Value, count: Int | None = None) -> None:
        bits, at = self.format.encode(value), self.address(row, column)
        if self.has_contiguous_rows:
            at.store(bits, count)
        else:
            at.scatter(bits, self.column_stride, count)

    def store_pairs(self, column: Int, real: Value, imag: Value, count: Int | None) -> None:
        """Write interleaved complex numbers, whose real parts are this matrix's first row."""
        size, lanes = self.itemsize, real.type.lanes
        if lanes == 1 or not is_fixed(self.column_stride, 2 * size):
            self.store(0, column, real, count)
            replace(self, origin=self.origin + size).store(0, column, imag, count)
            return
        pairs = ir.shuffle(real, imag, [i + half for i in range(lanes) for half in (0, lanes)])
        self.address(0, column).store(
            self.format.encode(pairs), None if count is None else 2 * count
        )


@dataclass(frozen=True)
class Number(Matrix):
    """One value everywhere, whose bits stand in place of its origin."""

    def _fetch(self, at: Pointer, lanes: int, count: Int | None) -> Value:
        return (at - ir.null()).to(self.format.stored.unsigned).view(self.format.stored)


@dataclass(frozen=True)
class Streamed(Matrix):
    """Contiguous rows, forwards or backwards, written with non-temporal stores."""

    def store(self, row: Int, column: Int, value: Value, count: Int | None = None) -> None:
        lanes = value.type.lanes
        if count is not None or lanes * self.itemsize < 16:
            super().store(row, column, value, count)
        elif self.has_contiguous_rows:
            self.address(row, column).stream(self.format.encode(value))
        else:
            backwards = ir.shuffle(value, value, reversed(range(lanes)))
            self.address(row, column + (lanes - 1)).stream(self.format.encode(backwards))


@dataclass(frozen=True)
class Folded(Matrix):
    """Padded panels in which each column keeps `format.fold` rows in a word.

    `at` and `address` take only the first row of a word.
    """

    is_folded: ClassVar[bool] = True

    def words(self, row: Int, column: Int, lanes: int) -> tuple[Value, Int]:
        """The words that hold this row, and which of their steps it is."""
        fold = self.format.fold
        return self.address(row & -fold, column).load(U32.vector(lanes)), row & (fold - 1)

    def _decoded(self, type: Type, row: Int, column: Int, count: Int | None) -> Value:
        return self.format.decode_step(*self.words(row, column, type.lanes), type)


@dataclass(frozen=True)
class Spread(Matrix):
    """Each stored value serves a `block` of elements. `corner` is the first element's place."""

    block: tuple[int, int] = (1, 1)
    corner: tuple[Int, Int] = (0, 0)

    @property
    def T(self) -> Self:
        return replace(super().T, block=self.block[::-1], corner=self.corner[::-1])

    def address(self, row: Int, column: Int) -> Pointer:
        (down, across), (top, left) = self.block, self.corner
        return super().address(_divided(top + row, down)[0], _divided(left + column, across)[0])

    def _moved(self, row: Int, column: Int) -> Self:
        (down, across), (top, left) = self.block, self.corner
        origin = super().address(row if down == 1 else 0, column if across == 1 else 0)
        corner = 0 if down == 1 else top + row, 0 if across == 1 else left + column
        return replace(self, origin=origin, corner=corner)

    def repeated_row(self, row: Int) -> Self:
        origin = super().address(_divided(self.corner[0] + row, self.block[0])[0], 0)
        block, corner = (1, self.block[1]), (0, self.corner[1])
        return replace(self, origin=origin, row_stride=0, block=block, corner=corner)

    def _decoded(self, type: Type, row: Int, column: Int, count: Int | None) -> Value:
        across, lanes = self.block[1], type.lanes
        if across == 1 or lanes == 1:
            return super()._decoded(type, row, column, count)
        last = (lanes if count is None else count) - 1

        def of_lane(lane: int) -> Value:
            return self._decoded(type.scalar, row, column + ir.lesser(last, lane), None)

        blocks = -(-(lanes - 1) // across) + 1
        if blocks > _MAX_SELECTS:
            return ir.join([of_lane(lane) for lane in range(lanes)])
        value, behind = of_lane(0), _divided(self.corner[1] + column, across)[1]
        for later in range(across, blocks * across, across):
            is_earlier = ir.first_lanes(later - behind, lanes)
            value = ir.select(is_earlier, value, of_lane(min(later, lanes - 1)))
        return value


@dataclass(frozen=True)
class Paired(Spread):
    """Four-bit codes, two to a byte, the earlier in the low half."""

    def _decoded(self, type: Type, row: Int, column: Int, count: Int | None) -> Value:
        return Matrix._decoded(self, type, row, column, count)

    def _bits(self, row: Int, column: Int, lanes: int, count: Int | None) -> Value:
        def codes(column: Int, lanes: int, count: Int | None) -> Value:
            place = self.corner[0] + row if self.block[0] == 2 else self.corner[1] + column
            pairs = self._fetch(self.address(row, column), lanes, count).to(U16).splat(lanes)
            return (pairs >> ir.as_value(4 * (place & 1)).to(U16)) & 15

        if self.block[0] == 2 or lanes == 1:
            return codes(column, lanes, count).to(U8)
        if count is None:
            even, odd = (codes(column + i, lanes // 2, None) for i in (0, 1))
            return (even | odd << 8).view(U8)
        even = codes(column, lanes // 2, (count + 1) >> 1)
        odd = codes(column + ir.lesser(count - 1, 1), lanes // 2, count >> 1)
        return _padded((even | odd << 8).view(U8), lanes, count)


def is_fixed(number: Int | None, value: int) -> bool:
    """Whether the number is known to have this value while generating."""
    return isinstance(number, int) and number == value


def times(index: Int, stride: Int) -> Int:
    return 0 if is_fixed(index, 0) or is_fixed(stride, 0) else index * stride


def coordinates(number: Value, sizes: tuple[Int, ...]) -> list[Value]:
    """`np.unravel_index`, in generated code. The first size is never looked at."""
    found = []
    for size in reversed(sizes[1:]):
        found.append(number % size)
        number //= size
    return [number, *reversed(found)]


def _divided(index: Int, size: int) -> tuple[Int, Int]:
    """`divmod`. The index is never negative, which makes it cheaper."""
    if isinstance(index, int) or size == 1:
        return index // size, index % size if size > 1 else 0
    unsigned = index.view(ir.U64)
    return (unsigned // size).view(ir.I64), (unsigned % size).view(ir.I64)


def _padded(value: Value, lanes: int, count: Int | None) -> Value:
    if count is None or lanes == 1:
        return value.splat(lanes)
    return ir.select(ir.first_lanes(count, lanes), value, 0)
