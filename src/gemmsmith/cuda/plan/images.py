"""Which convolutions TMA's im2col mode can unfold, and the tensor maps of their images."""

from __future__ import annotations

import math

from gemmsmith.cuda.codegen.hopper.atoms import LINE_BYTES, WORTH_SPLITTING
from gemmsmith.cuda.codegen.hopper.config import FastDivmod, Mapped, Unfolded, UnfoldedAxis
from gemmsmith.cuda.launches import AnyMap, Im2colMap
from gemmsmith.cuda.plan.kernels import ALIGNED, Buffers
from gemmsmith.cuda.plan.tensor_maps import LONGEST_AXIS, LONGEST_STRIDE, Lines
from gemmsmith.cuda.targets import Architecture
from gemmsmith.graph.convolutions import Slide
from gemmsmith.graph.nodes import Node
from gemmsmith.kernel.parameters import Runtime
from gemmsmith.kernel.problem import Problem
from gemmsmith.kernel.views import View

_FIELD_BITS = {1: 16, 2: 8, 3: 5}
"""Of a corner or a tap's offset, by the number of spatial axes."""

_LINES = {2: (64, 32, 16), 4: (32,)}
"""By itemsize, the channels that a line may have. float32 is split into pieces by whole lines."""
_FEWEST_CHANNELS = 16
_WIDE = 256
"""TMA takes as long over any line, so the shortest beat padding only with so many outputs."""
_LONGEST_STEP = 8
_TYPES = "float16", "bfloat16", "float32"


def can_unfold(patches: Node) -> bool:
    """A line must not straddle two taps, so the channels and their padding fill whole lines."""
    how, (images, channels, *sizes) = patches.detail, patches.args[0].shape
    if not how.is_channels_last or "group" not in how.batch or patches.dtype.name not in _TYPES:
        return False
    limit = 1 << _FIELD_BITS[len(sizes)]
    fits = (
        all(-limit <= 2 * corner < limit for corner in _corners(size, slide))
        and (slide.taps - 1) * slide.dilation < limit
        and slide.stride <= _LONGEST_STEP
        and 0 < size <= LONGEST_AXIS
        for size, slide in zip(sizes, how.slides, strict=True)
    )
    fills_lines = (channels // how.groups + how.padding) % _LINES[patches.dtype.itemsize][-1] == 0
    return all(fits) and fills_lines and max(images, channels) <= LONGEST_AXIS


def channel_unit(conv: Node, architecture: Architecture) -> int:
    """The channels of a line, if it could be unfolded and is not already a plain product.

    TMA pads only beyond the last channel, so groups must fill their lines as they are.
    """
    how, image = conv.detail, conv.args[0]
    filter = conv.shape if how.kind == "weight" else conv.args[1].shape
    channels, inputs, outputs = image.shape[1] // how.groups, filter[1], filter[0] // how.groups
    is_plain = all(x == Slide(1, x.outputs) for x in how.slides)
    are_alike = all(x.dtype == image.dtype and x.op != "dequantize" for x in conv.args[:2])
    if is_plain or not are_alike or image.dtype.name not in _TYPES or channels < _FEWEST_CHANNELS:
        return 0
    is_split = architecture.has_wgmma and math.prod(filter) >= WORTH_SPLITTING * how.groups
    if not (is_split if image.dtype.itemsize == 4 else architecture.has_tma_kernel):
        return 0
    shortest = _LINES[image.dtype.itemsize][-1]
    if how.groups > 1:
        return shortest * (channels % shortest == 0 and min(inputs, outputs) >= _FEWEST_CHANNELS)
    is_wide = (inputs if how.kind == "input" else outputs) >= _WIDE
    return shortest if channels == shortest or (is_wide and channels % shortest == 0) else 32


def line_bytes(patches: View) -> int:
    """The longest lines that a tap's channels fill."""
    assert patches.windows is not None
    channels = patches.windows.channels + patches.windows.padding
    return next(x for x in _LINES[patches.itemsize] if channels % x == 0) * patches.itemsize


def lines_for(operand: View) -> int:
    """How many lines of patches are as long as one of the widest. 0 if it has none."""
    return LINE_BYTES // line_bytes(operand) if operand.windows else 0


def overlap(operand: View) -> int:
    """About how many times its patches have each value of the image."""
    slides = (axis.slide for axis in operand.windows.axes) if operand.windows else ()
    return math.prod(max(x.taps // x.stride, 1) for x in slides)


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
    group, moved = _group_axis(patches), (image_step, windows.channels * channel_step)
    batch = (moved[axis == group] * bool(step) for axis, step in enumerate(view.strides[:-2]))
    strides = *batch, *view.strides[-2:]
    return View(copy.view.buffer, view.format, strides, windows=windows), problem


def mapped(patches: Lines, box: tuple[int, int], maps: list[AnyMap]) -> tuple[Mapped, Unfolded]:
    """Add its tensor map to the list. TMA counts axes from the innermost out."""
    (view, shape), windows = _image(patches), patches.view.windows
    assert windows is not None
    axes = windows.axes[::-1]
    lower, upper = zip(*(_corners(x.size, x.slide) for x in axes), strict=True)
    pairs = zip(view.strides[-2::-1], shape[-2::-1], strict=True)
    strides = tuple(step if size > 1 else LINE_BYTES for step, size in pairs)
    steps = tuple(x.slide.stride for x in axes)
    how = box, lower, upper, steps, view.itemsize
    maps.append(Im2colMap(view.buffer, view.offset, shape[::-1], strides, *how))
    slides = (
        UnfoldedAxis(
            FastDivmod.of(x.outputs),
            FastDivmod.of(x.taps),
            *map(Runtime, (x.stride, x.dilation, x.before)),
        )
        for x in (axis.slide for axis in axes)
    )
    group, batch = _group_axis(patches), enumerate(patches.view.strides[:-2])
    image_steps = tuple(Runtime(bool(step) and axis != group) for axis, step in batch)
    channels = FastDivmod.of(windows.channels + windows.padding)
    return Mapped(len(maps) - 1, image_steps), Unfolded(channels, tuple(slides), group)


def _group_axis(patches: Lines) -> int | None:
    """The axis of the batch along which each matrix has the channels that follow the last one's."""
    view, windows = patches.view, patches.view.windows
    assert windows is not None
    step = 0 if windows.padding else windows.channels * windows.channel_step
    axes = enumerate(zip(patches.shape[:-2], view.strides, strict=False))
    return next((axis for axis, (size, own) in axes if size > 1 and own == step != 0), None)


def _image(patches: Lines) -> Lines:
    """As (images, *sizes, channels). The images lie along the pixels, or along a batch axis."""
    view, (*batch, rows, columns) = patches
    windows = view.windows
    assert windows is not None
    pixels = rows if windows.has_pixels_for_rows else columns
    images = pixels // math.prod(axis.slide.outputs for axis in windows.axes)
    groups = 1 if (axis := _group_axis(patches)) is None else batch[axis]
    matrices = math.prod(size for size, step in zip(batch, view.strides, strict=False) if step)
    images *= matrices // groups
    strides = windows.image_step, *(axis.step for axis in windows.axes), windows.channel_step
    shape = images, *(axis.size for axis in windows.axes), groups * windows.channels
    return Lines(View(view.buffer, view.format, strides, view.offset), shape)
