"""Lets tiles read an image's patches where they lie, with its channels last.

K goes by in pieces, each within one tap's channels. A table has the address of each piece of each
of a strip's rows, or that of some zeros if the tap lies in the padding.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gemmsmith import ir
from gemmsmith.cpu.codegen.unfolding import zero_line
from gemmsmith.ir import I64, WORD, Int, Span, Variable, loop
from gemmsmith.kernel.matrices import Matrix, coordinates
from gemmsmith.kernel.patches import Patches

UNIT = 16
"""The channels are a multiple of this, as the segments of K are. So no piece ends inside a word."""

_LONGEST = 128
_ROWS = 8
_ENTRY = (_ROWS + 1) * WORD  # the addresses, and the length


class Pieces:
    """Of these rows of the patches, over `depth` steps of K."""

    def __init__(self, patches: Patches, rows: Sequence[Int], depth: Int) -> None:
        self._format, self._rows = patches.format, len(rows)
        self._table = ir.stack(ir.as_value(depth // UNIT + 1) * _ENTRY)
        windows, (top, left) = patches.windows, patches.corner
        zeros = zero_line(_LONGEST * patches.itemsize) - ir.null()
        counts = (0, *(axis.slide.outputs for axis in windows.axes))
        places = [coordinates(ir.as_value(top + row), counts) for row in rows]
        places += places[-1:] * (_ROWS - len(rows))
        images, *outputs = (ir.join(column) for column in zip(*places, strict=True))
        origins = images * windows.image_step + (patches.origin - ir.null())
        corners = [axis.position(x, 0) for axis, x in zip(windows.axes, outputs, strict=True)]
        for axis, corner in zip(windows.axes, corners, strict=True):
            origins += corner * axis.step

        sizes = (*(axis.slide.taps for axis in windows.axes), windows.channels)
        entry, done = Variable(0), Variable(0)
        with ir.repeat() as leave_if:
            leave_if(done.value >= depth)
            *taps, channel = coordinates(done.value + left, sizes)
            offset, exists = channel * patches.itemsize, ir.as_value(True)
            for axis, corner, tap in zip(windows.axes, corners, taps, strict=True):
                offset += tap * axis.slide.dilation * axis.step
                exists &= axis.has(corner + tap * axis.slide.dilation)
            size = ir.lesser(ir.lesser(depth - done.value, windows.channels - channel), _LONGEST)
            (self._table + entry.value).store(ir.select(exists, origins + offset, zeros))
            (self._table + entry.value + _ROWS * WORD).store(size)
            entry.value, done.value = entry.value + _ENTRY, done.value + size
        self._end = entry.value

    def __len__(self) -> int:
        return self._rows

    @contextmanager
    def each(self) -> Iterator[tuple[list[Matrix], Span]]:
        """Run the body for each piece, with its rows and its place along K."""
        start, size = Variable(0), self._format.itemsize
        with loop(self._end, step=_ENTRY) as entry:
            at = self._table + entry
            rows = [(at + i * WORD).load_pointer() for i in range(self._rows)]
            span = Span(start.value, (at + _ROWS * WORD).load(I64) & -UNIT)
            start.value = span.stop
            yield [Matrix(row, self._format, 0, size) for row in rows], span
