"""How a kernel finds the elements of its operands and results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gemmsmith import ir
from gemmsmith.graph.dtypes import DType
from gemmsmith.ir import Int, Pointer, Value
from gemmsmith.kernel.formats import format_of
from gemmsmith.kernel.parameters import Runtime


@dataclass(frozen=True)
class View:
    """A batch of matrices in one of a launch's buffers, as a plan records it.

    `strides` has an entry for each batch axis, then for rows, then for columns.
    """

    buffer: int
    dtype: DType
    strides: tuple[int, ...]
    offset: int = 0
    panel_width: int = 0
    panel_stride: int = 0
    group_stride: int = 0  # from one group of a problem's `cut` to the next

    @property
    def row_stride(self) -> int:
        return self.strides[-2]

    @property
    def column_stride(self) -> int:
        return self.strides[-1]

    @property
    def has_contiguous_rows(self) -> bool:
        return self.column_stride == self.dtype.itemsize

    @property
    def is_unit_or_broadcast(self) -> bool:
        """Whether a vector of a row is one plain load."""
        return self.column_stride in (0, self.dtype.itemsize)

    @property
    def T(self) -> View:
        return replace(self, strides=(*self.strides[:-2], self.column_stride, self.row_stride))

    def generalised(self, keep_strides: bool = False) -> View:
        """Leave to the launch every number but the strides that change how to load."""
        *batch, row, column = self.strides
        fixed = (0, self.dtype.itemsize, 2 * self.dtype.itemsize)
        row = row if keep_strides or row in fixed or self.panel_width else Runtime(row)
        column = column if keep_strides or column in fixed else Runtime(column)
        return replace(
            self,
            strides=(*map(Runtime, batch), row, column),
            offset=Runtime(self.offset),
            panel_stride=Runtime(self.panel_stride),
            group_stride=self.group_stride and Runtime(self.group_stride),
        )

    def matrix(self, buffer: Pointer, batch: Sequence[Int], group: Int = 0) -> Matrix:
        """In generated code, the matrix at these batch coordinates, for this group of a cut."""
        origin = buffer + self.offset + _times(group, self.group_stride)
        for coordinate, stride in zip(batch, self.strides[:-2], strict=True):
            origin += coordinate * stride
        panels = self.panel_width, self.panel_stride
        return Matrix(origin, self.dtype, self.row_stride, self.column_stride, *panels)


@dataclass(frozen=True)
class Matrix:
    """One matrix in generated code.

    With a `panel_width`, its columns come in panels that lie `panel_stride` bytes apart, and no
    vector may straddle two of them.
    """

    origin: Pointer
    dtype: DType
    row_stride: Int
    column_stride: Int
    panel_width: int = 0
    panel_stride: Int = 0

    @property
    def has_contiguous_rows(self) -> bool:
        return is_fixed(self.column_stride, self.dtype.itemsize)

    @property
    def has_dense_rows(self) -> bool:
        """Contiguous, or one plane of interleaved complex numbers."""
        return self.has_contiguous_rows or is_fixed(self.column_stride, 2 * self.dtype.itemsize)

    @property
    def T(self) -> Matrix:
        return Matrix(self.origin, self.dtype, self.column_stride, self.row_stride)

    def address(self, row: Int, column: Int) -> Pointer:
        start = self.origin + _times(row, self.row_stride)
        if not self.panel_width:
            return start + _times(column, self.column_stride)
        index = column.view(ir.U64) if isinstance(column, Value) else column
        panel, within = (_signed(x) for x in (index // self.panel_width, index % self.panel_width))
        return start + _times(panel, self.panel_stride) + _times(within, self.column_stride)

    def at(self, row: Int, column: Int) -> Matrix:
        """The part of the matrix from this element on."""
        return replace(self, origin=self.address(row, column))

    def load(self, row: Int, column: Int, lanes: int = 1, count: Int | None = None) -> Value:
        """`lanes` neighbours in a row, of which only `count` need exist.

        A row of one repeated value gives a scalar.
        """
        format, at = format_of(self.dtype), self.address(row, column)
        if is_fixed(self.column_stride, 0):
            return format.decode(at.load(format.stored))
        type = format.stored.vector(lanes)
        if self.has_contiguous_rows:
            return format.decode(at.load(type, count))
        return format.decode(at.gather(type, self.column_stride, count))

    def store(self, row: Int, column: Int, value: Value, count: Int | None = None) -> None:
        bits, at = format_of(self.dtype).encode(value), self.address(row, column)
        if self.has_contiguous_rows:
            at.store(bits, count)
        else:
            at.scatter(bits, self.column_stride, count)

    def store_pairs(self, column: Int, real: Value, imag: Value, count: Int | None) -> None:
        """Write interleaved complex numbers, whose real parts are this matrix's first row."""
        size, lanes = self.dtype.itemsize, real.type.lanes
        if lanes == 1 or not is_fixed(self.column_stride, 2 * size):
            self.store(0, column, real, count)
            replace(self, origin=self.origin + size).store(0, column, imag, count)
            return
        pairs = ir.shuffle(real, imag, [i + half for i in range(lanes) for half in (0, lanes)])
        self.address(0, column).store(pairs, None if count is None else 2 * count)


def is_fixed(number: Int | None, value: int) -> bool:
    """Whether the number is known to have this value while generating."""
    return isinstance(number, int) and number == value


def _times(index: Int, stride: Int) -> Int:
    return 0 if is_fixed(index, 0) or is_fixed(stride, 0) else index * stride


def _signed(index: Int) -> Int:
    return index.view(ir.I64) if isinstance(index, Value) else index
