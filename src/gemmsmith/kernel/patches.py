"""An image as the matrix that a convolution multiplies: a patch for each pixel of the output."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from gemmsmith import ir
from gemmsmith.graph.convolutions import Slide
from gemmsmith.ir import Int, Pointer, Span, Value
from gemmsmith.kernel.layout import Layout
from gemmsmith.kernel.matrices import Matrix, coordinates, is_fixed
from gemmsmith.kernel.parameters import Record, Runtime

MAX_TAPS_COMPILED = 7
MAX_FLAT_TAPS = 64


class Unfolding(NamedTuple):
    """The detail of a "patches" node. `batch` names its first axes: "image", "group" or "".

    With the channels last, each tap's may be followed by so many zeros: their `padding`.
    For the direct kernels, the image may be spread out with gaps, by 1 or 2 along each axis.
    """

    slides: tuple[Slide, ...]
    groups: int
    is_channels_last: bool
    batch: tuple[str, ...]
    is_transposed: bool = False
    padding: int = 0
    spreads: tuple[int, ...] = ()


class Axis(NamedTuple):
    """One spatial axis of an image, with its `step` in bytes, and how a filter slides along it."""

    size: int
    step: int
    slide: Slide
    is_spread: bool = False  # its values are at the even positions

    def position(self, output: Int, tap: Int) -> Int:
        return output * self.slide.stride + tap * self.slide.dilation - self.slide.before

    def has(self, position: Int) -> Value:
        if self.is_spread:  # an odd one turns negative
            position = position >> 1 | position << 63
        return ir.as_value(position).view(ir.U64) < ir.as_value(self.size).view(ir.U64)

    def offset(self, position: Int) -> Int:
        return (position >> 1 if self.is_spread else position) * self.step


class Windows(NamedTuple):
    """Where the patches of an image lie. Pixels are numbered on from one image to the next.

    With `channels_last`, a row is a pixel's patch, tap by tap. Otherwise a column is, channel by
    channel. Either way the image is read in the order of its memory. `is_transposed` swaps them.
    """

    channels_last: bool
    is_transposed: bool
    channels: int
    channel_step: int
    image_step: int
    axes: tuple[Axis, ...]
    lane_step: int  # between the neighbours in a row that is not transposed
    is_dense: bool  # the channels of the last axis's taps follow on from each other
    is_direct: bool  # the patches are read where they lie, and never unfolded
    extent: int  # every byte from the buffer's first image up to this one may be read
    padding: int = 0
    is_flat: bool = False  # in each channel, a tap meets all of an image's pixels side by side

    @classmethod
    def over(cls, image: Layout, how: Unfolding) -> Windows:
        slides, groups, last, batch, is_transposed, padding, spreads = how
        channels, is_direct = image.shape[1] // groups, "group" not in batch
        image_step, channel_step, *steps = image.strides
        axes = tuple(
            map(Axis, image.shape[2:], steps, slides, [x > 1 for x in spreads or [1] * len(steps)])
        )
        (_, step, slide, _), size = axes[-1], image.dtype.itemsize
        if last and image.shape[1] == 1:
            channel_step = step
        lane_step = channel_step if last else step * slide.stride
        is_dense = last and slide.dilation == 1 and step == channels * channel_step
        reach = size + sum((n - 1) * s for n, s in zip(image.shape, image.strides, strict=True))
        extent = reach if min(image.strides) >= 0 else 0
        is_flat = not last and not is_direct and "image" in batch and _is_flat(axes, size)
        layout = last, is_transposed, channels, channel_step, image_step, axes, lane_step
        return cls(*layout, is_dense, is_direct, extent, padding, is_flat)

    @property
    def has_pixels_for_rows(self) -> bool:
        return self.channels_last != self.is_transposed

    def generalised(self, itemsize: int) -> Windows:
        general = _at_run_time(self)
        if self.is_direct:
            # Tiles reuse their loads along the last axis, or down the rows if lanes are pixels.
            known = min(1 if self.channels_last else 2, len(self.axes))
            axes = (*general.axes[:-known], *map(_with_known_taps, self.axes[-known:]))
            general = general._replace(axes=axes, channels=self.channels)
        general = general._replace(padding=self.padding and general.padding)
        is_special = self.lane_step in (itemsize, 2 * itemsize)
        return general._replace(lane_step=self.lane_step) if is_special else general


def _is_flat(axes: Sequence[Axis], itemsize: int) -> bool:
    steps = [*(axis.step * axis.slide.outputs for axis in axes[1:]), itemsize]
    is_even = all(
        x.slide.stride == 1 and x.step == step for x, step in zip(axes, steps, strict=True)
    )
    is_small = all(
        x.size + x.slide.taps * x.slide.dilation + x.slide.outputs < 1 << 30 for x in axes
    )
    return is_even and is_small and math.prod(axis.slide.taps for axis in axes) <= MAX_FLAT_TAPS


def _at_run_time(record: Record) -> Record:
    return ir.map_leaves(record, lambda x: x if isinstance(x, bool) else Runtime(x))


def _with_known_taps(axis: Axis) -> Axis:
    general, (taps, _, stride, dilation, _) = _at_run_time(axis), axis.slide
    slide = general.slide._replace(taps=taps, stride=stride, dilation=dilation)
    return general._replace(slide=slide) if taps <= MAX_TAPS_COMPILED else general


class Run(NamedTuple):
    """Pixels of the output that lie along the last axis, and the first one's coordinates."""

    pixels: Span
    image: Pointer
    outputs: list[Value]


class Tap(NamedTuple):
    """`offset` is in bytes from the image's start. A tap in the padding does not exist."""

    number: Int
    offset: Int
    exists: Value


@dataclass(frozen=True, kw_only=True)
class Patches(Matrix):
    """The im2col matrix, which exists nowhere in memory. `corner` is its first row and column."""

    windows: Windows
    base: Pointer  # where the windows' `extent` starts
    corner: tuple[Int, Int] = (0, 0)

    @property
    def T(self) -> Self:
        windows = self.windows._replace(is_transposed=not self.windows.is_transposed)
        return replace(self, windows=windows, corner=self.corner[::-1])

    def _moved(self, row: Int, column: Int) -> Self:
        return replace(self, corner=(self.corner[0] + row, self.corner[1] + column))

    def element(self, row: Int, column: Int) -> tuple[Pointer, Value]:
        """Where one element is, and whether it exists or lies in the padding."""
        windows, place = self.windows, (self.corner[0] + row, self.corner[1] + column)
        pixel, k = map(ir.as_value, place if windows.has_pixels_for_rows else place[::-1])
        image, *outputs = coordinates(pixel, (0, *(axis.slide.outputs for axis in windows.axes)))
        counts = [axis.slide.taps for axis in windows.axes]
        if windows.channels_last:
            *numbers, channel = coordinates(k, (*counts, windows.channels + windows.padding))
        else:
            channel, *numbers = coordinates(k, (0, *counts))
        at = self.origin + image * windows.image_step + channel * windows.channel_step
        exists = ir.as_value(True) if is_fixed(windows.padding, 0) else channel < windows.channels
        for axis, output, tap in zip(windows.axes, outputs, numbers, strict=True):
            position = axis.position(output, tap)
            at, exists = at + position * axis.step, exists & axis.has(position)
        return at, exists

    @contextmanager
    def runs(self, pixels: Span) -> Iterator[Run]:
        """Run the body for each run of these pixels that stays in one row of the output."""
        with self.bands(pixels, 1) as (run, _):
            yield run

    @contextmanager
    def bands(self, pixels: Span, most: int) -> Iterator[tuple[Run, Int]]:
        """`runs`, each with a number of rows. A whole row stands for up to `most` of its plane."""
        counts = [axis.slide.outputs for axis in self.windows.axes]
        cursor = ir.Variable(pixels.start)
        with ir.repeat() as leave_if:
            start = cursor.value
            leave_if(start >= pixels.stop)
            image, *outputs = coordinates(start, (0, *counts))
            size = ir.lesser(pixels.stop - start, counts[-1] - outputs[-1])
            rows: Int = 1
            if most > 1:
                left = ir.lesser((pixels.stop - start) // counts[-1], counts[-2] - outputs[-2])
                rows = ir.select(size == counts[-1], ir.lesser(left, most), 1)
            cursor.value += size * rows
            origin = self.origin + image * self.windows.image_step
            yield Run(Span(start, size), origin, outputs), rows


@contextmanager
def taps(axes: Sequence[Axis], outputs: Sequence[Int]) -> Iterator[Tap]:
    """Run the body for each tap along these axes, for one pixel of the output."""
    tap = Tap(0, 0, ir.as_value(True))
    with ExitStack() as loops:
        for axis, output in zip(axes, outputs, strict=False):
            number = loops.enter_context(ir.loop(axis.slide.taps))
            position = axis.position(output, number)
            offset, exists = tap.offset + axis.offset(position), tap.exists & axis.has(position)
            tap = Tap(tap.number * axis.slide.taps + number, offset, exists)
        yield tap
