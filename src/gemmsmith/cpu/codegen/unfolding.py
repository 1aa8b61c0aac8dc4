"""Copies a block of an image's patches into plain rows, with zeros for the padding."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.ir import I32, U32, Int, Pointer, Span, Value, Variable, blocks, branch, loop, when
from gemmsmith.kernel.matrices import Matrix, coordinates
from gemmsmith.kernel.patches import MAX_FLAT_TAPS, Axis, Patches, taps

Read = Callable[[Pointer], Value]

_CHANNELS_AHEAD = 2
_PIXELS_AHEAD = 8
_SIGN = -(2**31)


def unfold(lanes: int, source: Patches, target: Matrix, rows: Int, columns: Int) -> None:
    """`source` is not transposed. `target`'s rows have room for whole vectors."""
    generate = _by_channels if source.windows.channels_last else _by_pixels
    generate(lanes, source, target, Span(source.corner[0], rows), Span(source.corner[1], columns))


def unfold_panels(lanes: int, source: Patches, target: Matrix, rows: Int, columns: Int) -> None:
    """`unfold`, into a matrix that may have panels."""
    is_flat = source.windows.is_flat and _has_masked_loads(source)
    with blocks(Span(0, columns), target.panel_width or columns) as part:
        block, panel = source.at(0, part.start), replace(target.at(0, part.start), panel_width=0)
        if is_flat and target.panel_width:
            spans = Span(block.corner[0], rows), Span(block.corner[1], part.size)
            _by_shifts(lanes, block, panel, *spans, target.panel_width)
        else:
            unfold(lanes, block, panel, rows, part.size)


def _by_shifts(
    lanes: int, source: Patches, panel: Matrix, depth: Span, pixels: Span, width: int
) -> None:
    """Each row of the panel is one run of a flat image, less the lanes that lie in the padding."""
    windows, type = source.windows, source.format.stored.vector(lanes)
    numbers, mask_bytes = ir.lane_numbers(width), width * I32.itemsize
    outputs = [Variable(ir.constant(0, numbers.type)) for _ in windows.axes]
    with source.runs(pixels) as run:
        along = numbers - ir.as_value(run.pixels.start - pixels.start).to(I32)
        for output, first in zip(outputs, run.outputs, strict=True):
            own = first.to(I32) + (along if output is outputs[-1] else 0)
            output.value = ir.select(along >= 0, own, output.value)

    counts = [axis.slide.taps for axis in windows.axes]
    count, masks = math.prod(counts), ir.stack(MAX_FLAT_TAPS * mask_bytes)
    offsets = ir.stack(MAX_FLAT_TAPS * ir.WORD)
    with loop(count) as number:
        exists, offset = ir.first_lanes(pixels.size, width), pixels.start * source.itemsize
        for axis, output, tap in zip(
            windows.axes, outputs, coordinates(number, (*counts,)), strict=True
        ):
            shift = ir.as_value(axis.position(0, tap))
            exists &= (output.value + shift.to(I32)).view(U32) < ir.as_value(axis.size).to(U32)
            offset += shift * axis.step
        (masks + number * mask_bytes).store(-exists.to(I32))
        (offsets + number * ir.WORD).store(offset)

    with loop(depth.start // count, (depth.stop + (count - 1)) // count) as channel:
        plane, top = source.origin + channel * windows.channel_step, channel * count - depth.start
        with loop(ir.greater(-top, 0), ir.lesser(depth.size - top, count)) as number:
            at = plane + (offsets + number * ir.WORD).load(ir.I64)
            for j in range(0, width, lanes):
                mask = (masks + number * mask_bytes + j * I32.itemsize).load(I32.vector(lanes)) < 0
                (at + j * source.itemsize + _CHANNELS_AHEAD * windows.channel_step).prefetch()
                bits = (at + j * source.itemsize).gather_where(mask, type, source.itemsize)
                panel.address(top + number, j).store(_recoded(bits, source, panel))


def _has_masked_loads(source: Matrix) -> bool:
    is_wide = source.format.stored.bits >= 32
    return ir.machine_has("masked stores") or (is_wide and ir.machine_has("masked loads"))


def _by_channels(lanes: int, source: Patches, target: Matrix, pixels: Span, depth: Span) -> None:
    """A patch is pieces of channels: one for each tap, or for each row of taps if it is dense.

    A piece's last vector may run on past it, since the next piece overwrites that.
    """
    windows, type = source.windows, source.format.stored.vector(lanes)
    (*outer, last), channels = windows.axes, windows.channels
    pieces, reach = (1, last.slide.taps) if windows.is_dense else (last.slide.taps, 1)
    length, room = channels * reach, target.row_stride // target.itemsize

    with source.runs(pixels) as run, taps(outer, run.outputs) as tap, loop(pieces) as piece:
        start = (tap.number * pieces + piece) * length - depth.start
        first, stop = ir.greater(-start, 0), ir.lesser(depth.size - start, length)
        with when(first < stop):
            origin, leftmost = run.image + tap.offset, last.position(run.outputs[-1], piece)
            rightmost = leftmost + (run.pixels.size - 1) * last.slide.stride
            may_overrun = _is_within(source, origin + rightmost * last.step, stop + (lanes - 1))
            limit = ir.lesser(ir.select(may_overrun, stop + (lanes - 1), stop), room - start)
            plain_stop = ir.select(tap.exists, first + ((limit - first) & -lanes), first)
            with loop(run.pixels.size) as i:
                x = leftmost + i * last.slide.stride
                row = target.at(run.pixels.start - pixels.start + i, start)
                patch = origin + x * last.step
                done = ir.select((x >= 0) & (x <= last.size - reach), plain_stop, first)
                with loop(first, done, step=lanes) as j:
                    at = patch + j * windows.lane_step
                    (at + _PIXELS_AHEAD * last.slide.stride * last.step).prefetch()
                    bits = at.gather(type, windows.lane_step)
                    row.address(0, j).store(_recoded(bits, source, target))
                with ir.rarely(done < stop), loop(done, stop, step=lanes) as j:
                    low, high = -x * channels, ir.lesser(last.size - x, reach) * channels
                    high = ir.select(tap.exists, high, low)
                    at = patch + j * windows.lane_step
                    bits = _read_between(source, at, low - j, high - j, lanes)
                    count = ir.lesser(room - start - j, lanes)
                    row.address(0, j).store(_recoded(bits, source, target), count)


def _is_within(source: Patches, at: Pointer, lanes: Int) -> Value:
    """Whether so many lanes end before the array does."""
    windows = source.windows
    end = at - source.base + (lanes - 1) * windows.lane_step + source.itemsize
    return (end <= windows.extent) & (windows.extent > 0)


def _read_between(source: Patches, at: Pointer, low: Int, high: Int, lanes: int) -> Value:
    type, step = source.format.stored.vector(lanes), source.windows.lane_step
    bits = Variable(ir.constant(0, type))
    with branch((high >= lanes) & (low <= 0)) as (inside, otherwise):
        with inside:
            bits.value = at.gather(type, step)
        with otherwise, when(ir.greater(low, 0) < ir.lesser(high, lanes)):
            bits.value = at.gather_where(Lanes.between(low, high, lanes).mask, type, step)
    return bits.value


def _by_pixels(lanes: int, source: Patches, target: Matrix, depth: Span, pixels: Span) -> None:
    """Each vector of pixels is put together from the rows of the image that it spans."""
    windows, (*outer, last) = source.windows, source.windows.axes
    count = math.prod(axis.slide.taps for axis in windows.axes)
    first, stop = ((k // count, k % count) for k in (depth.start, depth.stop))
    with blocks(pixels, lanes) as vector, source.runs(vector) as run:
        column, lane = target.at(0, vector.start - pixels.start), run.pixels.start - vector.start
        earlier = ir.first_lanes(lane, lanes)
        with loop(last.slide.taps) as along:
            x = last.position(run.outputs[-1] - lane, along)
            left, right = lanes_inside(last, x)
            left, right = ir.greater(left, lane), ir.lesser(right, lane + run.pixels.size)
            inside = Lanes.between(left, right, lanes)
            with taps(outer, run.outputs) as tap:
                number = tap.number * last.slide.taps + along
                low, high = (whole + (number < rest).to(ir.I64) for whole, rest in (first, stop))
                origin = run.image + tap.offset + x * last.step

                def move(read: Read) -> None:
                    with loop(low, high) as channel:
                        bits = _recoded(
                            read(origin + channel * windows.channel_step), source, target
                        )
                        at = column.address(channel * count + number - depth.start, 0)
                        at.store(ir.select(earlier, at.load(bits.type), bits))

                mask = inside._replace(size=ir.select(tap.exists, inside.size, 0)).mask
                reading(source, origin, Span(low, high - low), mask, move)


def reading(
    source: Patches, origin: Pointer, channels: Span, mask: Value, use: Callable[[Read], None]
) -> None:
    """Generate `use` with a way to read these lanes from each of some channels' rows.

    Where masked loads are slow, whole vectors are read if they lie within the array.
    """
    windows, type = source.windows, source.format.stored.vector(mask.type.lanes)
    step = windows.lane_step

    def masked(at: Pointer) -> Value:
        return at.gather_where(mask, type, step)

    if _has_masked_loads(source) and isinstance(step, int):
        use(masked)
        return
    start = origin - source.base + channels.start * windows.channel_step
    stop = start + (channels.size - 1) * windows.channel_step + (type.lanes - 1) * step
    is_within = (start >= 0) & (stop >= start) & (stop + type.itemsize <= windows.extent)
    with branch(is_within) as (within, otherwise):
        with within:
            use(lambda at: ir.select(mask, at.gather(type, step), 0))
        with otherwise:
            use(masked)


def zero_line(size: int = 8 * ir.CACHE_LINE) -> Pointer:
    """So many bytes of zeros, which a tile reads in place of the padding."""
    zeros = ir.stack(size)
    for offset in range(0, size, ir.CACHE_LINE):
        (zeros + offset).store(ir.constant(0, ir.I8.vector(ir.CACHE_LINE)))
    return zeros


def lanes_inside(axis: Axis, first: Int) -> tuple[Value, Value]:
    """The start and stop of the outputs that meet the image, if the first meets this position."""
    stride = axis.slide.stride
    bounds = [Variable(ir.as_value(ir.greater(edge - first, 0))) for edge in (0, axis.size)]
    with when(stride > 1):
        for bound in bounds:
            bound.value = (bound.value + (stride - 1)) // stride
    return bounds[0].value, bounds[1].value


class Lanes(NamedTuple):
    """Neighbouring lanes. Their mask is one comparison, as AVX2 is slow to combine masks."""

    numbers: Value  # counted from the first of them, so that those before it wrap round
    size: Value

    @classmethod
    def between(cls, low: Int, high: Int, lanes: int) -> Lanes:
        low, high = (ir.greater(ir.lesser(x, lanes), 0) for x in (low, high))
        first, size = (ir.as_value(x).to(ir.I32) for x in (low, ir.greater(high - low, 0)))
        return cls((ir.lane_numbers(lanes) - first) ^ _SIGN, size)

    @property
    def mask(self) -> Value:
        return self.numbers < (self.size ^ _SIGN)


def _recoded(bits: Value, source: Matrix, target: Matrix) -> Value:
    if source.format is target.format:
        return bits
    return target.format.encode_exact(source.format.decode_as(bits, target.format.carried))
