"""The direct kernel for depthwise convolution, in which no patch is used twice.

It fills a strip of sums, as the main loop's tiles do, and leaves them to the same epilogue.
"""

from __future__ import annotations

from gemmsmith import ir
from gemmsmith.cpu.atoms import Atom
from gemmsmith.cpu.unfolding import Read, lanes_inside, reading
from gemmsmith.ir import Int, Span, Variable, blocks, branch, loop, when
from gemmsmith.kernel.matrices import Matrix
from gemmsmith.kernel.patches import Patches, Run, taps

_PIXELS, _VECTORS = 4, 2
"""The tile for channels that are last. Its pixels share each load of the filter."""


@ir.subroutine
def convolve_strip(
    atom: Atom, height: int, a: Matrix, b: Matrix, sums: Matrix, rows: Span, columns: Span
) -> None:
    """`sums` starts at the strip's corner, and has room for `height` rows and a vector more."""
    if isinstance(a, Patches):
        with a.runs(rows) as run:
            strip = sums.at(run.pixels.start - rows.start, 0)
            _across_channels(atom, a, run, b.at(0, columns.start), strip, columns)
    else:
        assert isinstance(b, Patches)
        with b.runs(columns) as run:
            strip = sums.at(0, run.pixels.start - columns.start)
            _along_rows(atom, height, b, run, a.at(rows.start, 0), strip, rows)


def _across_channels(
    atom: Atom, image: Patches, run: Run, weights: Matrix, sums: Matrix, channels: Span
) -> None:
    """Vectors hold channels. Away from the image's edges, no tap needs checking along the row."""
    (*outer, last), step, size = image.windows.axes, image.windows.lane_step, run.pixels.size

    def tile(first: Int, pixels: int, column: Int, vectors: int, count: Int | None) -> None:
        totals = [[Variable(atom.zero()) for _ in range(vectors)] for _ in range(pixels)]
        with taps(outer, run.outputs) as tap, when(tap.exists), loop(last.slide.taps) as along:
            x = last.position(run.outputs[-1] + first, along)
            origin = run.image + tap.offset + x * last.step + (channels.start + column) * step
            seen = Matrix(origin, image.format, last.slide.stride * last.step, step)
            filter = weights.at(tap.number * last.slide.taps + along, column)
            with when(pixels > 1 or last.has(x)):
                for j in range(vectors):
                    w = filter.read(atom.type, 0, j * atom.lanes, count).splat(atom.lanes)
                    for i, row in enumerate(totals):
                        values = seen.read(atom.type, i, j * atom.lanes, count)
                        row[j].value = atom.multiply_add(values, w, row[j].value)
        for i, row in enumerate(totals):
            for j, total in enumerate(row):
                sums.store(first + i, column + j * atom.lanes, total.value)

    def across(first: Int, pixels: int, vectors: int) -> None:
        whole = channels.size & -(vectors * atom.lanes)
        with loop(whole, step=vectors * atom.lanes) as column:
            tile(first, pixels, column, vectors, None)
        with blocks(Span(whole, channels.size - whole), atom.lanes) as edge:
            tile(first, pixels, edge.start, 1, edge.size)

    done = Variable(0)
    with ir.repeat() as leave_if:
        leave_if(done.value >= size)
        first = ir.greater(ir.lesser(done.value, size - _PIXELS), 0)  # the last tile may overlap
        left = last.position(run.outputs[-1] + first, 0)
        right = last.position(run.outputs[-1] + first + (_PIXELS - 1), last.slide.taps - 1)
        with branch((size >= _PIXELS) & (left >= 0) & (right < last.size)) as (inside, otherwise):
            with inside:
                across(first, _PIXELS, _VECTORS)
                done.value = first + _PIXELS
            with otherwise:
                across(done.value, 1, _VECTORS)
                done.value += 1


def _along_rows(
    atom: Atom, height: int, image: Patches, run: Run, weights: Matrix, sums: Matrix, channels: Span
) -> None:
    """Vectors hold pixels, and a tile's channels share their masks. A lone channel's is wide."""
    windows, (*outer, last) = image.windows, image.windows.axes
    type = atom.type.vector(atom.lanes * (4 if height == 1 else 1))
    rows = [ir.lesser(channels.size - 1, i) for i in range(height)]
    planes = run.image + channels.start * windows.channel_step
    with loop(run.pixels.size, step=type.lanes) as first:
        totals = [Variable(ir.constant(0, type)) for _ in rows]
        with loop(last.slide.taps) as along:
            x = last.position(run.outputs[-1] + first, along)
            mask = lanes_inside(last, x, type.lanes)
            with taps(outer, run.outputs) as tap, when(tap.exists):
                origin = planes + tap.offset + x * last.step
                filter = weights.at(0, tap.number * last.slide.taps + along)

                def add(read: Read) -> None:
                    for row, total in zip(rows, totals, strict=True):
                        values = image.format.decode_as(
                            read(origin + row * windows.channel_step), type
                        )
                        total.value = ir.multiply_add(
                            values, filter.read(type.scalar, row, 0), total.value
                        )

                reading(image, origin, Span(0, channels.size), mask, add)
        for i, total in enumerate(totals):
            sums.store(i, first, total.value)
