"""Views: where a kernel's operands and results are, and how their elements are stored."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from gemmsmith.ir import Int, Pointer, null
from gemmsmith.kernel.formats import Format, format_of
from gemmsmith.kernel.layout import Layout
from gemmsmith.kernel.lookups import Indexed, Lookup
from gemmsmith.kernel.matrices import Folded, Matrix, Number, Paired, Spread, times
from gemmsmith.kernel.parameters import Runtime
from gemmsmith.kernel.patches import Patches, Windows
from gemmsmith.kernel.rulers import Ruler


@dataclass(frozen=True)
class View:
    """A batch of matrices in one of a launch's buffers. Its values may have `scales` and `zeros`.

    `strides` has an entry for each batch axis, then for rows, then for columns. They lead from one
    `block` to the next: the elements that share a scale, or the two that share a byte.
    """

    buffer: int
    format: Format
    strides: tuple[int, ...]
    offset: int = 0
    panel_width: int = 0
    panel_stride: int = 0
    group_stride: int = 0  # from one group of a problem's `cut` to the next
    block: tuple[int, int] = (1, 1)
    scales: View | None = None
    zeros: View | None = None
    windows: Windows | None = None  # for an image's patches; the last two strides are only hints
    is_ruler: bool = False  # its offsets are its values, and its buffer is never touched
    indices: View | None = None  # each element lies as far on as its index says, by the `lookup`
    lookup: Lookup | None = None
    is_number: bool = False  # its one value comes in place of its buffer's address

    @classmethod
    def of(cls, layout: Layout) -> View:
        panels = layout.panel_width, layout.panel_stride
        return cls(layout.buffer, format_of(layout.dtype), layout.strides, layout.offset, *panels)

    @property
    def itemsize(self) -> int:
        return self.format.itemsize

    @property
    def row_stride(self) -> int:
        return self.strides[-2]

    @property
    def column_stride(self) -> int:
        return self.strides[-1]

    @property
    def has_contiguous_rows(self) -> bool:
        return self.column_stride == self.itemsize or bool(self.panel_width)

    @property
    def is_unit_or_broadcast(self) -> bool:
        """Whether a vector of a row is one plain load."""
        return self.column_stride in (0, self.itemsize)

    @property
    def parts(self) -> list[View]:
        """This view, with those of its scales and its zeros, or of its indices."""
        scales = self.scales.parts if self.scales else []
        return [part for part in (self, *scales, self.zeros, self.indices) if part]

    def with_parts(self, change: Callable[[View], View]) -> View:
        if self.indices is not None:
            return replace(change(self), indices=change(self.indices))
        if self.scales is None:
            return change(self)
        scales, zeros = self.scales.with_parts(change), self.zeros and change(self.zeros)
        return replace(change(self), scales=scales, zeros=zeros)

    def moved(self, place_of: Callable[[int], tuple[int, int]]) -> View:
        """This part, once each buffer lies in another, from an offset on. `place_of` gives both."""
        (buffer, distance), lookup = place_of(self.buffer), self.lookup
        if self.indices and lookup:
            _, start = place_of(self.indices.buffer)
            lookup = lookup._replace(first=lookup.first + start, last=lookup.last + start)
        offset = self.offset if self.is_ruler else self.offset + distance
        return replace(self, buffer=buffer, offset=offset, lookup=lookup)

    @property
    def T(self) -> View:
        def transposed(part: View) -> View:
            strides = (*part.strides[:-2], part.column_stride, part.row_stride)
            windows = part.windows and part.windows._replace(
                is_transposed=not part.windows.is_transposed
            )
            return replace(part, strides=strides, block=part.block[::-1], windows=windows)

        return self.with_parts(transposed)

    def generalised(self, keep_strides: bool = False) -> View:
        """Mark as `Runtime` every number but the strides that change the generated loads."""
        *batch, row, column = self.strides
        if not keep_strides and not self.panel_width:
            fixed = (0, self.itemsize, 2 * self.itemsize, -self.itemsize)
            row, column = (step if step in fixed else Runtime(step) for step in (row, column))
        return replace(
            self,
            strides=(*map(Runtime, batch), row, column),
            offset=Runtime(self.offset),
            panel_stride=Runtime(self.panel_stride),
            group_stride=self.group_stride and Runtime(self.group_stride),
            windows=self.windows and self.windows.generalised(self.itemsize),
            lookup=self.lookup and Lookup(*map(Runtime, self.lookup)),
        )

    def matrix(
        self, buffer: Callable[[Int], Pointer], batch: Sequence[Int], group: Int = 0
    ) -> Matrix:
        """In generated code, the matrix at these batch coordinates, for this group of a cut."""
        origin = null() if self.is_ruler else buffer(self.buffer)
        origin = origin + self.offset + times(group, self.group_stride)
        for coordinate, stride in zip(batch, self.strides[:-2], strict=True):
            origin += coordinate * stride
        if self.is_ruler:
            return Ruler(origin, self.format, self.row_stride, self.column_stride)
        if self.is_number:
            return Number(buffer(self.buffer), self.format, 0, 0)
        if self.indices and self.lookup:
            plain = Matrix(origin, self.format, self.row_stride, self.column_stride)
            indices = self.indices.matrix(buffer, batch)
            return Indexed.of(plain, indices, self.lookup, buffer(self.indices.buffer))
        if self.windows:
            base = buffer(self.buffer) + self.offset
            return Patches(origin, self.format, 0, 0, windows=self.windows, base=base)
        parts = self.scales, self.zeros
        scales, zeros = (None if x is None else x.matrix(buffer, batch, group) for x in parts)
        panels = self.panel_width, self.panel_stride
        fields = origin, self.format, self.row_stride, self.column_stride, *panels, scales, zeros
        if self.block != (1, 1):
            return (Paired if self.format.bits == 4 else Spread)(*fields, block=self.block)
        return (Folded if self.panel_width and self.format.fold > 1 else Matrix)(*fields)
