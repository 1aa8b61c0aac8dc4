"""Writes the gradient of a convolution's input as convolutions with the flipped filter."""

from __future__ import annotations

import itertools
import math
import operator
from typing import NamedTuple

from gemmsmith.graph import views
from gemmsmith.graph.convolutions import Convolution, Slide
from gemmsmith.graph.nodes import Node, node
from gemmsmith.graph.products import Product
from gemmsmith.kernel.patches import MAX_TAPS_COMPILED
from gemmsmith.schedule.convolutions import (
    FlatForm,
    Image,
    forward_product,
    is_depthwise,
    product_of,
    thin_product,
)

_MAX_PHASES = 27
"""Up to a stride of 3 in 3-D, each phase has a product of its own, which needs no further copy."""


def input_gradient(conv: Node, dy: Image, w: Node) -> tuple[FlatForm | None, Node]:
    how: Convolution = conv.detail
    axes = zip(conv.shape[2:], w.shape[2:], how.slides, strict=True)
    is_tiled = all(size % n == 0 and slide == Slide(n, size // n, n) for size, n, slide in axes)
    if is_tiled and how.groups == 1 and math.prod(w.shape[2:]) > 1:
        return None, _tiles_gradient(conv, dy, w)
    if dy.is_thin and all(x.stride <= 2 and x.taps <= MAX_TAPS_COMPILED for x in how.slides):
        return _spread_gradient(conv, dy, w)
    if _has_many_phases(conv):
        return None, _subpixel_gradient(conv, dy, w)
    return _by_phases(conv, dy, w)


def _spread_gradient(conv: Node, dy: Image, w: Node) -> tuple[FlatForm, Node]:
    """One convolution for all the phases: that of dy, spread out by the stride."""
    forward = conv.detail.slides
    slides = [
        Slide(x.taps, size, 1, x.dilation, (x.taps - 1) * x.dilation - x.before)
        for size, x in zip(conv.shape[2:], forward, strict=True)
    ]
    flipped = views.index(
        _transposed(w, conv.detail.groups), (..., *[slice(None, None, -1)] * len(slides))
    )
    return thin_product(conv, dy, flipped, slides, tuple(x.stride for x in forward))


def _tiles_gradient(conv: Node, dy: Image, w: Node) -> Node:
    """Where windows tile the image, as in a patch embedding, one product serves all the phases."""
    (images, channels, *_), taps, counts = conv.shape, w.shape[2:], dy.node.shape[2:]
    pixels = views.reshape(views.moveaxis(dy.node, 1, -1), (images, -1, w.shape[0]))
    filter = views.reshape(w, (w.shape[0], -1))
    how = Product(conv.detail.split_k, conv.detail.is_serial)
    product = product_of(pixels, filter, (*pixels.shape[:2], filter.shape[1]), conv.dtype, how)
    tiles = views.reshape(product, (images, *counts, channels, *taps))
    after = len(taps) + 1
    paired = (axis for i in range(1, after) for axis in (i, after + i))
    return views.reshape(views.transpose(tiles, (0, after, *paired)), conv.shape)


class _Phase(NamedTuple):
    """The inputs from `first` on, a stride apart, which all meet the same `taps` of the filter."""

    first: int
    taps: range
    slide: Slide


def _by_phases(conv: Node, dy: Image, w: Node) -> tuple[FlatForm | None, Node]:
    """A convolution of dy with the filter flipped and transposed, for each phase of the stride."""
    how: Convolution = conv.detail
    transposed = _transposed(w, how.groups)
    is_whole, is_last = all(slide.stride == 1 for slide in how.slides), dy.is_channels_last
    pieces, places = [], []
    for phases in itertools.product(*map(_phases, conv.shape[2:], how.slides)):
        slides = [phase.slide for phase in phases]
        picks = (slice(phase.taps[-1], None, -phase.taps.step) for phase in phases)
        filter = views.index(transposed, (..., *picks))
        form, flat = forward_product(conv, dy, filter, slides, _by_rows(filter, how.groups))
        if is_whole:
            return form, flat
        piece = form.restored(flat)
        steps = [(phase.first, s.stride) for phase, s in zip(phases, how.slides, strict=True)]
        pieces.append(views.moveaxis(piece, 1, -1) if is_last else piece)
        places.append(((0, 1), *steps, (0, 1)) if is_last else ((0, 1), (0, 1), *steps))
    shape = (conv.shape[0], *conv.shape[2:], conv.shape[1]) if is_last else conv.shape
    whole = node("assemble", pieces, shape, conv.dtype, tuple(places))
    return None, views.moveaxis(whole, -1, 1) if is_last else whole


def _has_many_phases(conv: Node) -> bool:
    """Whether a product for each phase is too many, and `_subpixel_gradient` can serve."""
    axes = list(zip(conv.shape[2:], conv.detail.slides, strict=True))
    are_dense = all(x.dilation == 1 and x.stride <= size + x.taps for size, x in axes)
    return are_dense and math.prod(min(x.taps, x.stride) for _, x in axes) > _MAX_PHASES


def _subpixel_gradient(conv: Node, dy: Image, w: Node) -> Node:
    """Phases with equally many taps are the output channels of one convolution.

    Each axis is split into periods of the stride, and the phases within a period.
    """
    how: Convolution = conv.detail
    (images, channels, *sizes), axes = conv.shape, len(how.slides)
    transposed, strides = _transposed(w, how.groups), [x.stride for x in how.slides]
    filter_split = [(-(-x.taps // x.stride), min(x.taps, x.stride)) for x in how.slides]
    padded = (*transposed.shape[:2], *map(math.prod, filter_split))
    transposed = node("assemble", [transposed], padded, w.dtype, (((0, 1),) * w.ndim,))
    transposed = views.reshape(transposed, (*padded[:2], *itertools.chain(*filter_split)))
    starts = [x.before % x.stride for x in how.slides]
    periods = [-(-(i + n) // s) for i, n, s in zip(starts, sizes, strides, strict=True)]
    pieces, places = [], []
    for bands in itertools.product(*map(_bands, how.slides, periods)):
        picks = ((slice(x.taps - 1, None, -1), slice(r.start, r.stop)) for r, x in bands)
        filter = views.index(transposed, (..., *itertools.chain(*picks)))
        filter = views.transpose(
            filter, (0, *range(3, filter.ndim, 2), 1, *range(2, filter.ndim, 2))
        )
        filter = views.reshape(filter, (-1, *filter.shape[1 + axes :]))
        form, flat = forward_product(conv, dy, filter, [slide for _, slide in bands])
        shape = (images, channels, *(len(phases) for phases, _ in bands), *periods)
        paired = itertools.chain(*((2 + axes + i, 2 + i) for i in range(axes)))
        pieces.append(views.transpose(views.reshape(form.restored(flat), shape), (0, 1, *paired)))
        places.append(
            ((0, 1), (0, 1), *itertools.chain(*(((0, 1), (r.start, 1)) for r, _ in bands)))
        )
    shape = (images, channels, *itertools.chain(*zip(periods, strides, strict=True)))
    whole = node("assemble", pieces, shape, conv.dtype, tuple(places))
    whole = views.reshape(whole, (images, channels, *map(operator.mul, periods, strides)))
    return views.index(whole, (..., *(slice(i, i + n) for i, n in zip(starts, sizes, strict=True))))


def _bands(forward: Slide, periods: int) -> list[tuple[range, Slide]]:
    """The phases that meet one tap more than the rest, and the rest if they meet any."""
    fewest, more = divmod(forward.taps, forward.stride)
    bands = (range(more), fewest + 1), (range(more, forward.stride), fewest)
    skipped = forward.before // forward.stride
    return [
        (phases, Slide(taps, periods, before=taps - 1 - skipped))
        for phases, taps in bands
        if phases and taps
    ]


def _transposed(w: Node, groups: int) -> Node:
    """With the inputs and outputs of each group exchanged."""
    split = views.reshape(w, (groups, -1, *w.shape[1:]))
    return views.reshape(views.swapaxes(split, 1, 2), (groups * w.shape[1], -1, *w.shape[2:]))


def _by_rows(w: Node, groups: int) -> Node | None:
    """`for_channels_last`, with its outputs contiguous, as a transposed filter's often are."""
    if is_depthwise(w.shape, groups):
        return None
    split = views.reshape(w, (groups, -1, *w.shape[1:]))
    moved = views.transpose(split, (0, *range(3, split.ndim), 2, 1))
    return views.reshape(moved, (groups, 1, -1, split.shape[1]))


def _phases(size: int, forward: Slide) -> list[_Phase]:
    """Only those that meet a tap. The gradient of the others is zero."""
    count, _, stride, dilation, before = forward
    common, phases = math.gcd(stride, dilation), []
    for tap in range(min(count, stride // common)):
        first, taps = (tap * dilation - before) % stride, range(tap, count, stride // common)
        if first < size:
            behind = (taps[-1] * dilation - first - before) // stride
            outputs = len(range(first, size, stride))
            phases.append(
                _Phase(first, taps, Slide(len(taps), outputs, 1, dilation // common, behind))
            )
    return phases
