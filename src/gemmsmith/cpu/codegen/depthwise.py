"""The direct kernels for depthwise convolution, in which no patch is used twice.

They fill a strip of accumulators, as the main loop's tiles do, and share its epilogue.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gemmsmith import ir
from gemmsmith.cpu.codegen.sinks import Sink
from gemmsmith.cpu.codegen.tiles import DepthwiseTiling, Tiling
from gemmsmith.cpu.codegen.unfolding import Lanes, Read, lanes_inside, reading
from gemmsmith.ir import Int, Pointer, Span, Value, Variable, blocks, loop, when
from gemmsmith.kernel.matrices import Matrix
from gemmsmith.kernel.patches import Patches, Run, taps


@contextmanager
def strips(a: Matrix, rows: Span, height: int) -> Iterator[Span]:
    """Run the body for each strip. A strip of pixels stays within a row of the output."""
    if isinstance(a, Patches) and a.windows.has_pixels_for_rows:
        with a.runs(rows) as run, blocks(run.pixels, height) as strip:
            yield strip
    else:
        with blocks(rows, height) as strip:
            yield strip


@ir.subroutine
def convolve_strip(
    tiling: DepthwiseTiling,
    a: Matrix,
    b: Matrix,
    acc: Matrix,
    sink: Sink,
    rows: Span,
    columns: Span,
    depth: Int,
) -> None:
    """`acc` and `sink` start at the strip's corner. `acc` has room for one extra tile."""
    image = b if tiling.kernel == "along rows" else a
    assert isinstance(image, Patches)
    if tiling.kernel == "along rows":
        with image.runs(columns) as run:
            strip = acc.at(0, run.pixels.start - columns.start)
            _along_rows(tiling, image, run, a.at(rows.start, 0), strip, rows)
    elif tiling.kernel == "weight gradient":
        _weight_gradient(tiling, image, b.at(0, columns.start), acc, rows, columns, depth)
    else:
        with image.runs(rows) as run:
            _across_channels(tiling, image, run, b.at(0, columns.start), acc, sink, columns)


def _across_channels(
    tiling: Tiling,
    image: Patches,
    run: Run,
    weights: Matrix,
    acc: Matrix,
    sink: Sink,
    channels: Span,
) -> None:
    """Vectors hold channels. Where the last axis's taps are compiled in, pixels share loads."""
    (*outer, last), step = image.windows.axes, image.windows.lane_step
    atom, slide = tiling.atom, last.slide
    is_compiled = isinstance(slide.taps, int)
    together = slide.taps if is_compiled else 1
    uses = _uses(tiling.height, together, slide.stride, slide.dilation)

    def places(along: Int) -> list[tuple[Pointer, Value]]:
        """Where each use reads, and its mask. One in the padding reads the row's start instead."""
        xs = [last.position(run.outputs[-1], along) + place for place, _ in uses]
        return [
            (
                run.image + ir.select(last.has(x), x * last.step, 0),
                ir.first_lanes(ir.select(last.has(x), atom.lanes, 0), atom.lanes),
            )
            for x in xs
        ]

    def tile(column: Int, _: range, count: Int | None) -> None:
        offset = (channels.start + column) * step
        sink.prefetch(tiling.height, column, atom.lanes)
        _prefetch_unread(image, run, offset, tiling)
        totals = [Variable(atom.zero()) for _ in range(tiling.height)]
        with taps(outer, run.outputs) as tap, when(tap.exists):
            with loop(slide.taps, step=together) as along:
                filter = weights.at(tap.number * slide.taps + along, column)
                w = [filter.read(atom.type, t, 0, count) for t in range(together)]
                for (at, mask), (_place, users) in zip(hoisted or places(along), uses, strict=True):
                    row = Matrix(at + (tap.offset + offset), image.format, 0, step)
                    values = ir.select(mask, row.read(atom.type, 0, 0, count), 0)
                    for i, t in users:
                        totals[i].value = atom.multiply_add(values, w[t], totals[i].value)
        for i, total in enumerate(totals):
            if sink.from_registers and count is None:
                with when(i < run.pixels.size):
                    sink.take([total.value], i, column, acc)
            else:
                acc.store(i, column, total.value)

    hoisted = places(0) if is_compiled else None
    _by_tiles(tiling, channels.size, tile)


def _prefetch_unread(image: Patches, run: Run, offset: Int, tiling: Tiling) -> None:
    """Prefetch a share of what the next strips will be the first to read, in memory order.

    `offset` is that of this tile's channels. Any other order defeats the hardware prefetcher.
    """
    axes = image.windows.axes
    corner = zip(axes, run.outputs, strict=True)
    unread = run.image
    for axis, output in corner:
        unread += axis.position(output, axis.slide.taps - 1) * axis.step
    pixels, above = tiling.height * axes[-1].slide.stride, axes[-2:][0]
    with loop(ir.lesser(above.slide.stride, above.slide.taps) if axes[1:] else 1) as up:
        start = unread + (2 * pixels * axes[-1].step + pixels * offset - up * above.step)
        size = ir.lesser(pixels, 4 * tiling.height) * tiling.width * image.itemsize
        with loop(size, step=ir.CACHE_LINE) as line:
            (start + line).prefetch(level=2)


def _uses(
    pixels: int, count: int, stride: Int, dilation: Int
) -> list[tuple[Int, list[tuple[int, int]]]]:
    """Each place that a tile reads along the row, with the pixels and taps that use it."""
    if not isinstance(stride, int) or not isinstance(dilation, int):
        return [(i * stride, [(i, 0)]) for i in range(pixels)]
    users = [(i * stride + t * dilation, (i, t)) for i in range(pixels) for t in range(count)]
    places = sorted({place for place, _ in users})
    return [(place, [use for there, use in users if there == place]) for place in places]


def _by_tiles(
    tiling: Tiling, channels: Int, tile: Callable[[Int, range, Int | None], None]
) -> None:
    lanes, whole = tiling.atom.lanes, channels & -tiling.width
    with loop(whole, step=tiling.width) as column:
        tile(column, range(0, tiling.width, lanes), None)
    with blocks(Span(whole, channels - whole), lanes) as edge:
        tile(edge.start, range(1), edge.size)


def _along_rows(
    tiling: Tiling, image: Patches, run: Run, weights: Matrix, acc: Matrix, channels: Span
) -> None:
    """Vectors hold pixels, and a tile's channels share their masks."""
    windows, (*outer, last) = image.windows, image.windows.axes
    type = tiling.atom.type.vector(tiling.width)
    rows = [ir.lesser(channels.size - 1, i) for i in range(tiling.height)]
    planes = run.image + channels.start * windows.channel_step
    with loop(run.pixels.size, step=type.lanes) as first:
        totals = [Variable(ir.constant(0, type)) for _ in rows]
        with loop(last.slide.taps) as along:
            x = last.position(run.outputs[-1] + first, along)
            mask = Lanes.between(*lanes_inside(last, x), type.lanes).mask
            with taps(outer, run.outputs) as tap, when(tap.exists):
                origin = planes + tap.offset + x * last.step
                filter = weights.at(0, tap.number * last.slide.taps + along)

                def add(read: Read) -> None:
                    for row, total in zip(rows, totals, strict=True):
                        bits, w = read(origin + row * windows.channel_step), filter.load(row, 0)
                        values = image.format.decode_as(bits, type)
                        total.value = ir.multiply_add(values, w, total.value)

                reading(image, origin, Span(0, channels.size), mask, add)
        for i, total in enumerate(totals):
            acc.store(i, first, total.value)


def _weight_gradient(
    tiling: Tiling, image: Patches, dy: Matrix, acc: Matrix, rows: Span, channels: Span, depth: Int
) -> None:
    """A row of accumulators for each tap, and vectors of channels. K is the pixels."""
    (*outer, last), step = image.windows.axes, image.windows.lane_step
    atom, pixels = tiling.atom, Span(image.corner[1], depth)
    with loop(rows.size) as i, loop(channels.size, step=atom.lanes) as column:
        acc.store(i, column, atom.zero())
    with image.runs(pixels) as run, taps(outer, run.outputs) as tap, loop(last.slide.taps) as along:
        row = tap.number * last.slide.taps + along - rows.start
        origin = run.image + tap.offset + channels.start * step

        def tile(column: Int, starts: range, count: Int | None) -> None:
            totals = [Variable(atom.zero()) for _ in starts]
            with loop(run.pixels.size) as i:
                x = last.position(run.outputs[-1] + i, along)
                seen = Matrix(origin + x * last.step, image.format, 0, step).at(0, column)
                gradients = dy.at(run.pixels.start - pixels.start + i, column)
                with when(last.has(x)):
                    for j, total in zip(starts, totals, strict=True):
                        factors = (m.read(atom.type, 0, j, count) for m in (seen, gradients))
                        total.value = ir.multiply_add(next(factors), next(factors), total.value)
            for j, total in zip(starts, totals, strict=True):
                acc.store(row, column + j, acc.load(row, column + j, atom.lanes) + total.value)

        with when(tap.exists & (row >= 0) & (row < rows.size)):
            _by_tiles(tiling, channels.size, tile)
