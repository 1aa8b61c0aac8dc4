"""Which convolutions TMA's im2col mode can unfold, and the tensor maps of their images."""

from __future__ import annotations

import math
from dataclasses import replace

from gemmsmith.cuda.codegen.hopper.atoms import LINE_BYTES
from gemmsmith.cuda.codegen.hopper.config import FastDivmod, Mapped, Unfolded, UnfoldedAxis
from gemmsmith.cuda.launches import AnyMap, Im2colMap
from gemmsmith.cuda.plan.kernels import ALIGNED, Buffers
from gemmsmith.cuda.plan.tensor_maps import LONGEST_AXIS, LONGEST_STRIDE, Lines
from gemmsmith.graph.convolutions import Slide
from gemmsmith.graph.nodes import Node
from gemmsmith.kernel.parameters import Runtime
from gemmsmith.kernel.problem import Problem
from gemmsmith.kernel.views import View

_FIELD_BITS = {1: 16, 2: 8, 3: 5}
"""Of a corner or a tap's offset, by the number of spatial axes."""

_LINE = LINE_BYTES // 2
_FEWEST_CHANNELS = 24
"""TMA reads zeros beyond the last, and with fewer the tensor cores would mostly multiply those."""
_LONGEST_STEP = 8
_HALVES = "float16", "bfloat16"


def can_unfold(patches: Node) -> bool:
    """A line must not straddle two taps, so the channels and their padding fill whole lines."""
    how, (images, channels, *sizes) = patches.detail, patches.args[0].shape
    if not how.is_channels_last or how.groups > 1 or patches.dtype.itemsize != 2:
        return False
    limit = 1 << _FIELD_BITS[len(sizes)]
    fits = (
        all(-limit <= 2 * corner < limit for corner in _corners(size, slide))
        and (slide.taps - 1) * slide.dilation < limit
        and slide.stride <= _LONGEST_STEP
        and 0 < size <= LONGEST_AXIS
        for size, slide in zip(sizes, how.slides, strict=True)
    )
    return all(fits) and (channels + how.padding) % _LINE == 0 and images <= LONGEST_AXIS


def channel_unit(conv: Node) -> int:
    """The channels of a line, if it could be unfolded and is not already a plain product."""
    how, image = conv.detail, conv.args[0]
    is_plain = all(x == Slide(1, x.outputs) for x in how.slides)
    are_narrow = all(x.dtype == image.dtype and x.dtype.name in _HALVES for x in conv.args[:2])
    is_wide = how.groups == 1 and image.shape[1] >= _FEWEST_CHANNELS
    return _LINE if are_narrow and is_wide and not is_plain else 0


def _corners(size: int, slide: Slide) -> tuple[int, int]:
    """Where the first tap starts and ends up, from the axis's first and last element."""
    return -slide.before, (slide.outputs - 1) * slide.stride - slide.before - (size - 1)


def loadable(patches: Lines, buffers: Buffers) -> tuple[View, Problem | None]:
    """The view of patches, on a dense copy of its image if TMA cannot take the original."""
    view, windows, image = patches.view, patches.view.windows, _image(patches)
    assert windows is not None
    steps = (step for step, size in zip(image.view.strides, image.shape, strict=True) if size > 1)
    is_aligned = buffers.alignment(image.view, image.shape[-2]) == ALIGNED
    if is_aligned and all(0 < step < LONGEST_STRIDE for step in steps):
        return view, None
    copy, problem = image.copied(buffers, keeps_broadcasts=False)
    image_step, *steps_of_axes, channel_step = copy.view.strides
    axes = tuple(x._replace(step=step) for x, step in zip(windows.axes, steps_of_axes, strict=True))
    windows = windows._replace(image_step=image_step, channel_step=channel_step, axes=axes)
    return replace(view, buffer=copy.view.buffer, offset=0, windows=windows), problem


def mapped(patches: Lines, box: tuple[int, int], maps: list[AnyMap]) -> tuple[Mapped, Unfolded]:
    """Add its tensor map to the list. TMA counts axes from the innermost out."""
    (view, shape), windows = _image(patches), patches.view.windows
    assert windows is not None
    axes = windows.axes[::-1]
    lower, upper = zip(*(_corners(x.size, x.slide) for x in axes), strict=True)
    pairs = zip(view.strides[-2::-1], shape[-2::-1], strict=True)
    strides = tuple(step if size > 1 else LINE_BYTES for step, size in pairs)
    steps = tuple(x.slide.stride for x in axes)
    maps.append(Im2colMap(view.buffer, view.offset, shape[::-1], strides, box, lower, upper, steps))
    slides = (
        UnfoldedAxis(
            FastDivmod.of(x.outputs),
            FastDivmod.of(x.taps),
            *map(Runtime, (x.stride, x.dilation, x.before)),
        )
        for x in (axis.slide for axis in axes)
    )
    image_steps = tuple(Runtime(bool(step)) for step in patches.view.strides[:-2])
    channels = FastDivmod.of(windows.channels + windows.padding)
    return Mapped(len(maps) - 1, image_steps), Unfolded(channels, tuple(slides))


def _image(patches: Lines) -> Lines:
    """As (images, *sizes, channels). The images lie along the pixels, or along a batch axis."""
    view, (*batch, rows, columns) = patches
    windows = view.windows
    assert windows is not None
    pixels = rows if windows.has_pixels_for_rows else columns
    images = pixels // math.prod(axis.slide.outputs for axis in windows.axes)
    images *= math.prod(size for size, step in zip(batch, view.strides, strict=False) if step)
    strides = windows.image_step, *(axis.step for axis in windows.axes), windows.channel_step
    shape = images, *(axis.size for axis in windows.axes), windows.channels
    return Lines(View(view.buffer, view.format, strides, view.offset), shape)
