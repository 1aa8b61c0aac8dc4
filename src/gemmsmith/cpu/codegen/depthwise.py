"""The direct kernels for depthwise convolution, in which no patch is used twice.

Those whose vectors hold channels also take groups of a few inputs and as many outputs. A tap is
then a step for each member of a group, whose value goes to all the group's lanes.

They fill a strip of accumulators, as the main loop's tiles do, and share its epilogue.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product

from gemmsmith import ir
from gemmsmith.cpu.codegen.sinks import Sink
from gemmsmith.cpu.codegen.tiles import DepthwiseTiling, Tiling
from gemmsmith.cpu.codegen.unfolding import Lanes, Read, lanes_inside, reading, zero_line
from gemmsmith.ir import Int, Pointer, Span, Type, Value, Variable, blocks, loop, when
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
    if tiling.kernel == "along rows" and tiling.together > 1:
        _by_bands(tiling, image, a.at(rows.start, 0), acc, rows, columns)
    elif tiling.kernel == "along rows":
        with image.runs(columns) as run:
            strip = acc.at(0, run.pixels.start - columns.start)
            _along_rows(tiling, image, run, a.at(rows.start, 0), strip, rows)
    elif tiling.kernel == "weight gradient":
        _weight_gradient(tiling, image, b, acc, rows, columns, depth)
    else:
        last, weights = image.windows.axes[-1], b.at(0, columns.start)
        with image.runs(rows) as run:
            for parity in range(1 + last.is_spread):
                with when(not last.is_spread or last.position(run.outputs[-1], 0) & 1 == parity):
                    _across_channels(tiling, image, run, weights, acc, sink, columns, parity)


def _across_channels(
    tiling: DepthwiseTiling,
    image: Patches,
    run: Run,
    weights: Matrix,
    acc: Matrix,
    sink: Sink,
    channels: Span,
    parity: int,
) -> None:
    """Vectors hold channels. Where the last axis's taps are compiled in, pixels share loads.

    If that axis is spread, the `parity` of the run's first position tells which places are gaps.
    """
    (*outer, last), step = image.windows.axes, image.windows.lane_step
    atom, slide, group = tiling.atom, last.slide, image.windows.channels
    is_compiled = isinstance(slide.taps, int)
    together = slide.taps if is_compiled else 1
    uses = _uses(tiling.height, together, slide.stride, slide.dilation)
    uses = [use for use in uses if not last.is_spread or (use[0] + parity) % 2 == 0]

    # In memory, since LLVM would otherwise redo each test in the inner loop, and spill.
    zeros, table = zero_line(), ir.stack(ir.as_value(len(uses) * 2 * ir.WORD))
    entries = [table + i * 2 * ir.WORD for i in range(len(uses))]

    def locate(along: Int) -> None:
        """Where each use reads, and a mask for offsets from there. The padding stays on `zeros`."""
        for entry, (place, _) in zip(entries, uses, strict=True):
            x = last.position(run.outputs[-1], along) + place
            entry.store(ir.select(last.has(x), (run.image + last.offset(x)).address, zeros.address))
            (entry + ir.WORD).store(-last.has(x).to(ir.I64))

    def tile(column: Int, starts: range, count: Int | None) -> None:
        first = channels.start + column
        sink.prefetch(tiling.height, column, len(starts) * atom.lanes)
        if tiling.prefetches and not last.is_spread:
            _prefetch_unread(image, run, first * step, tiling)
        totals = [[Variable(atom.zero()) for _ in starts] for _ in range(tiling.height)]

        def add(members: Sequence[Int]) -> None:
            offset = tap.offset + _first_read(first, group, atom.lanes) * step
            for member in members:
                filter = weights.at(number * group + member, column)
                w = [
                    [filter.read(atom.type, t * group, j, count) for j in starts]
                    for t in range(together)
                ]
                for entry, (_place, users) in zip(entries, uses, strict=True):
                    at, mask = entry.load_pointer(), (entry + ir.WORD).load(ir.I64)
                    own = step if isinstance(step, int) else step & mask
                    pixel = Matrix(at + (offset & mask), image.format, 0, own)
                    for v, j in enumerate(starts):
                        values = _of_member(pixel, j, atom.type, count, group, member)
                        for i, t in users:
                            total = totals[i][v]
                            total.value = atom.multiply_add(values, w[t][v], total.value)

        with taps(outer, run.outputs) as tap, when(tap.exists):
            with loop(slide.taps, step=together) as along:
                number = tap.number * slide.taps + along
                if not is_compiled:
                    locate(along)
                _each_member(group, 1, atom.lanes, add)
        for i, row in enumerate(totals):
            if sink.from_registers and count is None:
                with when(i < run.pixels.size):
                    sink.take([total.value for total in row], i, column, acc)
            else:
                for start, total in zip(starts, row, strict=True):
                    acc.store(i, column + start, total.value)

    if is_compiled:
        locate(0)
    _by_tiles(tiling, channels.size, tile)


def _each_member(group: int, together: int, lanes: int, use: Callable[[list[Int]], None]) -> None:
    """So many at a time. Within a vector they are picked by shuffles, which must be compiled in."""
    if group < lanes:
        for first in range(0, group, together):
            use([*range(first, first + together)])
        return
    with loop(group, step=together) as start:
        use([start + i for i in range(together)])


def _first_read(channel: Int, group: int, lanes: int) -> Int:
    """The first channel of the groups in the vector that starts with this one."""
    return channel & -group if group > lanes else channel


def _of_member(
    pixel: Matrix, start: int, type: Type, count: Int | None, group: int, member: Int
) -> Value:
    """For each channel from `start` on, the value of the numbered member of its group."""
    pixel = pixel.at(0, _first_read(start, group, type.lanes))
    if group >= type.lanes:
        return pixel.read(type.scalar, 0, member).splat(type.lanes)
    assert isinstance(member, int)
    values = pixel.read(type, 0, 0, count).splat(type.lanes)
    return ir.shuffle(values, values, [lane & -group | member for lane in range(type.lanes)])


def _prefetch_unread(image: Patches, run: Run, offset: Int, tiling: Tiling) -> None:
    """Prefetch a share of what the next strips will be the first to read, in memory order.

    `offset` is that of this tile's channels. Any other order defeats the hardware prefetcher.
    """
    axes = image.windows.axes
    corner = zip(axes, run.outputs, strict=True)
    unread = run.image
    for axis, output in corner:
        unread += axis.offset(axis.position(output, axis.slide.taps - 1))
    pixels, above = tiling.height * axes[-1].slide.stride, axes[-2:][0]
    with loop(ir.lesser(above.slide.stride, above.slide.taps) if axes[1:] else 1) as up:
        start = unread + (2 * pixels * axes[-1].step + pixels * offset - up * above.step)
        size = ir.lesser(pixels, 4 * tiling.height) * tiling.width * image.itemsize
        with loop(size, step=ir.CACHE_LINE) as line:
            (start + line).prefetch()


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


def _by_bands(
    tiling: DepthwiseTiling,
    image: Patches,
    weights: Matrix,
    acc: Matrix,
    channels: Span,
    pixels: Span,
) -> None:
    """Vectors hold pixels. A tile is a band of rows of one channel, which share their loads."""
    windows, (*outer, down, last) = image.windows, image.windows.axes
    type, width, slide = tiling.atom.type, last.slide.outputs, down.slide
    uses = _uses(tiling.together, slide.taps, slide.stride, slide.dilation)

    def tile(first: Value) -> None:
        totals = [Variable(tiling.atom.zero()) for _ in range(tiling.together)]
        # The band after the next is prefetched, which in the end is the next channel's.
        unread = plane + (top + uses[-1][0] + 1) * down.step + first * windows.lane_step
        with loop(rows * slide.stride, 2 * rows * slide.stride) as row:
            for lane in range(0, type.lanes, 8):
                (unread + row * down.step + lane * windows.lane_step).prefetch(level=2)
        with taps(outer, run.outputs) as tap, when(tap.exists), loop(last.slide.taps) as along:
            x = last.position(run.outputs[-1] + first, along)
            mask = Lanes.between(*lanes_inside(last, x), type.lanes).mask
            filter = weights.at(channel, tap.number * slide.taps * last.slide.taps + along)
            w = [
                ir.fenced(filter.load(0, t * last.slide.taps).splat(type.lanes))
                for t in range(slide.taps)
            ]
            origin = plane + tap.offset + top * down.step + x * last.step

            def add(at: Pointer, users: list[tuple[int, int]], read: Read) -> None:
                values = image.format.decode_as(read(at), type)
                for i, t in users:
                    totals[i].value = ir.multiply_add(values, w[t], totals[i].value)

            for place, users in uses:
                with when(down.has(top + place)):
                    at = origin + place * down.step
                    reading(image, at, Span(0, 1), mask, partial(add, at, users))
        for i, total in enumerate(totals):
            with when(i < rows):
                acc.store(channel, run.pixels.start - pixels.start + i * width + first, total.value)

    with image.bands(pixels, tiling.together) as (run, rows), loop(channels.size) as channel:
        plane = run.image + (channels.start + channel) * windows.channel_step
        top, vectors = down.position(run.outputs[-2], 0), (run.pixels.size - 1) & -type.lanes
        # From the right, since the last vector of a row runs on into the next row.
        with loop(vectors + 1, step=type.lanes) as done:
            tile(vectors - done)


def _weight_gradient(
    tiling: DepthwiseTiling,
    image: Patches,
    dy: Matrix,
    acc: Matrix,
    rows: Span,
    channels: Span,
    depth: Int,
) -> None:
    """A row of accumulators for each tap and output of a group. K is the pixels."""
    (*outer, last), step = image.windows.axes, image.windows.lane_step
    atom, pixels, group = tiling.atom, Span(image.corner[1], depth), image.windows.channels
    together = last.slide.taps if isinstance(last.slide.taps, int) else 1

    def tile(column: Int, starts: range, count: Int | None, members: list[Int]) -> None:
        first, pairs = channels.start + column, list(product(starts, members))
        totals = [[Variable(atom.zero()) for _ in pairs] for _ in range(together)]
        with loop(run.pixels.size) as i:
            pixel = dy.at(
                run.pixels.start - pixels.start + i, _first_read(first, group, atom.lanes)
            )
            factors = [_of_member(pixel, j, atom.type, count, group, m) for j, m in pairs]
            for t, own in enumerate(totals):
                x = last.position(run.outputs[-1] + i, along + t)
                seen = Matrix(run.image + tap.offset + x * last.step, image.format, 0, step)
                with when(last.has(x)):
                    for (j, _), factor, total in zip(pairs, factors, own, strict=True):
                        values = seen.at(0, first).read(atom.type, 0, j, count)
                        total.value = ir.multiply_add(values, factor, total.value)
        for t, own in enumerate(totals):
            for (j, member), total in zip(pairs, own, strict=True):
                row = top + t * group + member
                with when((row >= 0) & (row < rows.size)):
                    acc.store(row, column + j, acc.load(row, column + j, atom.lanes) + total.value)

    def tiles(column: Int, starts: range, count: Int | None) -> None:
        _each_member(group, tiling.together, atom.lanes, partial(tile, column, starts, count))

    with loop(rows.size) as i, loop(channels.size, step=atom.lanes) as column:
        acc.store(i, column, atom.zero())
    with image.runs(pixels) as run, taps(outer, run.outputs) as tap:
        with loop(last.slide.taps, step=together) as along:
            top = (tap.number * last.slide.taps + along) * group - rows.start
            with when(tap.exists & (top > -together * group) & (top < rows.size)):
                _by_tiles(tiling, channels.size, tiles)
