"""Writes one convolution, or a gradient of one, as products with an image's patches (im2col)."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Container, Sequence
from typing import Any, Literal, NamedTuple

from gemmsmith.graph import views
from gemmsmith.graph.convolutions import Convolution, Slide
from gemmsmith.graph.dtypes import DType, carried
from gemmsmith.graph.nodes import Node, Shape, node
from gemmsmith.graph.products import Product
from gemmsmith.graph.traced import Traced
from gemmsmith.kernel.patches import Unfolding

_SHORTEST_SLICE = 2048
_MAX_SLICES = 64
_MAX_SLICES_BYTES = 16 << 20
MAX_COPIED = 4 << 20
_MAX_PHASES = 27
"""Up to a stride of 3 in 3-D, each phase has a product of its own, which needs no further copy."""

_Layout = Literal["first", "last"]


class Image(NamedTuple):
    node: Node
    is_channels_last: bool
    padding: int = 0  # zeros to follow each tap's channels
    is_thin: bool = False  # the depthwise kernels take its groups, though each has several channels


class FlatForm(NamedTuple):
    """How a product holds an output: as (image, pixel, group, channel), or with the pixels last."""

    shape: Shape
    groups: int
    is_channels_last: bool

    @property
    def pixel_axis(self) -> int:
        return 1 if self.is_channels_last else 3

    def flattened(self, x: Node) -> Node:
        """`x` has the output's rank, and can be broadcast to its shape."""
        images, channels, *sizes = x.shape
        if math.prod(sizes) > 1:
            x = views.broadcast_to(x, (images, channels, *self.shape[2:]))
        split = (self.groups, channels // self.groups) if channels > 1 else (1, 1)
        if self.is_channels_last:
            return views.reshape(views.moveaxis(x, 1, -1), (images, -1, *split))
        return views.reshape(x, (images, *split, -1))

    def restored(self, flat: Node) -> Node:
        images, channels, *sizes = self.shape
        if self.is_channels_last:
            return views.moveaxis(views.reshape(flat, (images, *sizes, channels)), -1, 1)
        return views.reshape(flat, self.shape)


def lowered(
    conv: Node, a: Image, b: Image, direct_groups: Container[int], laid_out: Node | None = None
) -> tuple[FlatForm | None, Node]:
    """The convolution as products, with their flat form, or None if they have its own shape.

    `laid_out` is the filter as `pack_filter` stores it.
    """
    how: Convolution = conv.detail
    images = (a, b) if how.kind == "weight" else (a,)
    outputs, inputs, *_ = conv.shape if how.kind == "weight" else b.node.shape
    is_thin = how.groups > 1 and outputs == how.groups * inputs and inputs in direct_groups
    is_thin = is_thin and (a.is_channels_last or inputs <= (16 if how.kind == "weight" else 4))
    layout = "last" if is_thin else _better_layout(conv)
    if layout and all(x.node.size <= MAX_COPIED for x in images):
        a, b = with_layout(conv, a, b, layout)
    a = a._replace(is_thin=is_thin and a.is_channels_last)
    if how.kind == "weight":
        return None, _weight_gradient(conv, a, b)
    if how.kind == "forward":
        return _forward(conv, a, b.node, how.slides, laid_out)
    axes = zip(conv.shape[2:], b.node.shape[2:], how.slides, strict=True)
    is_tiled = all(size % n == 0 and slide == Slide(n, size // n, n) for size, n, slide in axes)
    if is_tiled and how.groups == 1 and math.prod(b.node.shape[2:]) > 1:
        return None, _tiles_gradient(conv, a, b.node)
    if _has_many_phases(conv):
        return None, _subpixel_gradient(conv, a, b.node)
    return _input_gradient(conv, a, b.node)


def with_layout(conv: Node, a: Image, b: Image, layout: _Layout) -> tuple[Image, Image]:
    """Its operands, with copies of the images that have the other layout."""
    return _laid_out(a, layout), _laid_out(b, layout) if conv.detail.kind == "weight" else b


def _better_layout(conv: Node) -> _Layout | None:
    """Where the channels should be, if groups are so thin that copying an image pays."""
    kind, groups = conv.detail.kind, conv.detail.groups
    outputs, inputs, *_ = conv.shape if kind == "weight" else conv.args[1].shape
    outputs //= groups
    fewest = min(inputs, outputs)
    if groups == 1 or fewest > 16:
        return None
    if kind == "weight":  # with channels first, each vector of pixels serves too few of them
        return "last" if fewest >= 8 or inputs * outputs == 1 else "first"
    is_direct = (inputs if kind == "forward" else outputs) == 1
    return None if is_direct or fewest == 16 else "first"


def _laid_out(x: Image, layout: _Layout) -> Image:
    is_last = layout == "last"
    if x.is_channels_last == is_last:
        return x
    return Image(copy_with_channels_last(x.node) if is_last else copy_of(x.node), is_last)


def is_depthwise(filter: Shape, groups: int) -> bool:
    """Whether too few outputs share each patch for unfolding it to pay."""
    return filter[1] == 1 and (groups > 1 or filter[0] < 4)


def for_channels_last(w: Any, groups: int) -> Any:
    """A filter, real or traced, as the right operand for an image with its channels last."""
    taps_first = w.transpose(0, *range(2, w.ndim), 1).reshape(groups, 1, len(w) // groups, -1)
    return taps_first.transpose((2, 1, 3, 0) if is_depthwise(w.shape, groups) else (0, 1, 3, 2))


def copy_of(x: Node, dtype: DType | None = None) -> Node:
    """A copy in C order. As the operand of a product, it gets a kernel of its own."""
    return node("cast", [x], x.shape, dtype or x.dtype)


def copy_with_channels_last(x: Node) -> Node:
    return views.moveaxis(copy_of(views.moveaxis(x, 1, -1)), -1, 1)


def _forward(
    conv: Node, x: Image, w: Node, slides: Sequence[Slide], laid_out: Node | None = None
) -> tuple[FlatForm, Node]:
    groups, images, is_last = conv.detail.groups, x.node.shape[0], x.is_channels_last
    form = FlatForm((images, w.shape[0], *(slide.outputs for slide in slides)), groups, is_last)
    pixels, each = math.prod(form.shape[2:]), w.shape[0] // groups
    if x.is_thin and each == w.shape[1]:
        patches = _patches(x.node, Unfolding(tuple(slides), groups, True, ("", "image")))
        by_taps = copy_of(views.transpose(w, (*range(2, w.ndim), 1, 0)), carried(conv.dtype))
        weights, shape = views.reshape(by_taps, (-1, w.shape[0])), (1, images, pixels, w.shape[0])
        product = _product(patches, weights, shape, conv.dtype, Product(1, is_depthwise=True))
        return form._replace(groups=1), views.transpose(product, (1, 2, 0, 3))
    padding = 0 if _are_pixels(slides, x.node) else x.padding
    if padding:
        padded, places = (w.shape[0], *w.shape[2:], w.shape[1] + padding), (((0, 1),) * w.ndim,)
        wider = node("assemble", [views.moveaxis(w, 1, -1)], padded, w.dtype, places)
        weights = for_channels_last(Traced(views.moveaxis(wider, -1, 1)), groups).node
    elif is_last:
        weights = laid_out or for_channels_last(Traced(w), groups).node
    else:
        weights = views.reshape(w, (groups, each, -1))

    how = Product(conv.detail.split_k, conv.detail.is_serial)
    if depthwise := is_depthwise(w.shape, groups):
        how, batch = Product(1, is_depthwise=True), ("", "image") if is_last else ("image", "")
        if not is_last:
            weights = views.swapaxes(weights, 0, 1)
        if (is_last and not laid_out) or weights.dtype != carried(conv.dtype):
            weights = copy_of(weights, carried(conv.dtype))
        groups, each = each, groups  # the channels lie side by side, and their filters in a batch
    else:
        batch = ("group", "image") if is_last else ("image", "group")

    patches = _patches(
        x.node, Unfolding(tuple(slides), form.groups, is_last, batch, False, padding)
    )
    if is_last:
        product = _product(patches, weights, (groups, images, pixels, each), conv.dtype, how)
        return form, views.transpose(product, (1, 2, 3, 0) if depthwise else (1, 2, 0, 3))
    product = _product(weights, patches, (images, groups, each, pixels), conv.dtype, how)
    return form, views.swapaxes(product, 1, 2) if depthwise else product


def _product(a: Node, b: Node, shape: Shape, dtype: DType, how: Product) -> Node:
    how = how._replace(split_k=how.split_k and min(how.split_k, a.shape[-1]))
    return node("matmul", [a, b], shape, dtype, how)


def _are_pixels(slides: Sequence[Slide], image: Node) -> bool:
    """Whether each patch is just one pixel, and each pixel a patch."""
    return list(slides) == [Slide(1, size) for size in image.shape[2:]]


def _patches(x: Node, how: Unfolding) -> Node:
    """Without an "image" in the batch, the pixels of all images are one axis."""
    (images, channels, *_), is_last = x.shape, how.is_channels_last
    counts = {"image": images, "group": how.groups, "": 1}
    pixels = math.prod(slide.outputs for slide in how.slides)
    pixels *= 1 if "image" in how.batch else images
    depth = (channels // how.groups + how.padding) * math.prod(slide.taps for slide in how.slides)
    matrix = (pixels, depth) if is_last != how.is_transposed else (depth, pixels)

    is_itself = _are_pixels(how.slides, x) and "group" in how.batch
    if not is_itself or not (is_last or "image" in how.batch):
        return node("patches", [x], (*map(counts.__getitem__, how.batch), *matrix), x.dtype, how)
    plain = FlatForm(x.shape, how.groups, is_last).flattened(x)
    if "image" not in how.batch:
        plain = views.swapaxes(views.reshape(plain, (pixels, how.groups, depth)), 0, 1)
    elif is_last:
        plain = views.transpose(plain, (2, 0, 1, 3))
    return views.swapaxes(plain, -2, -1) if how.is_transposed else plain


def _weight_gradient(conv: Node, x: Image, dy: Image) -> Node:
    """The output is small, and K, the pixels of all images, is deep. So K is split."""
    how: Convolution = conv.detail
    outputs, channels, *taps = conv.shape

    def operand(image: Image, slides: Sequence[Slide], has_pixels_for_rows: bool) -> Node:
        is_transposed = image.is_channels_last != has_pixels_for_rows
        unfolding = Unfolding(
            tuple(slides),
            how.groups,
            image.is_channels_last,
            ("group",),
            is_transposed,
            image.padding,
        )
        return _patches(image.node, unfolding)

    if x.is_thin or (how.groups == outputs > 1 == channels and x.is_channels_last):
        a = _patches(x.node, Unfolding(how.slides, how.groups, True, (), is_transposed=True))
        b = views.reshape(views.moveaxis(dy.node, 1, -1), (-1, outputs))
        slices = _split_k(conv, b.shape[0])._replace(is_serial=False, is_depthwise=True)
        product = _product(a, b, (a.shape[0], outputs), conv.dtype, slices)
        split = views.reshape(product, (-1, channels, how.groups, channels))  # outputs, then inputs
        return views.reshape(views.transpose(split, (2, 1, 3, 0)), conv.shape)
    a = operand(dy, [Slide(1, slide.outputs) for slide in how.slides], False)
    b = operand(x, how.slides, True)
    slices = _split_k(conv, b.shape[-2])
    product = _product(a, b, (*a.shape[:-1], b.shape[-1]), conv.dtype, slices)
    if x.is_channels_last:
        padded = views.reshape(product, (outputs, *taps, channels + x.padding))
        return views.moveaxis(views.index(padded, (..., slice(channels))), -1, 1)
    return views.reshape(product, conv.shape)


def _split_k(conv: Node, pixels: int) -> Product:
    most = min(_MAX_SLICES, _MAX_SLICES_BYTES // (8 * conv.size), pixels // _SHORTEST_SLICE)
    return Product(conv.detail.split_k or max(most, 1), conv.detail.is_serial)


def _tiles_gradient(conv: Node, dy: Image, w: Node) -> Node:
    """Where windows tile the image, as in a patch embedding, one product serves all the phases."""
    (images, channels, *_), taps, counts = conv.shape, w.shape[2:], dy.node.shape[2:]
    pixels = views.reshape(views.moveaxis(dy.node, 1, -1), (images, -1, w.shape[0]))
    filter = views.reshape(w, (w.shape[0], -1))
    how = Product(conv.detail.split_k, conv.detail.is_serial)
    product = _product(pixels, filter, (*pixels.shape[:2], filter.shape[1]), conv.dtype, how)
    tiles = views.reshape(product, (images, *counts, channels, *taps))
    after = len(taps) + 1
    paired = (axis for i in range(1, after) for axis in (i, after + i))
    return views.reshape(views.transpose(tiles, (0, after, *paired)), conv.shape)


class _Phase(NamedTuple):
    """The inputs from `first` on, a stride apart, which all meet the same `taps` of the filter."""

    first: int
    taps: range
    slide: Slide


def _input_gradient(conv: Node, dy: Image, w: Node) -> tuple[FlatForm | None, Node]:
    """A convolution of dy with the filter flipped and transposed, for each phase of the stride."""
    how: Convolution = conv.detail
    transposed = _transposed(w, how.groups)
    is_whole, is_last = all(slide.stride == 1 for slide in how.slides), dy.is_channels_last
    pieces, places = [], []
    for phases in itertools.product(*map(_phases, conv.shape[2:], how.slides)):
        slides = [phase.slide for phase in phases]
        picks = (slice(phase.taps[-1], None, -phase.taps.step) for phase in phases)
        filter = views.index(transposed, (..., *picks))
        form, flat = _forward(conv, dy, filter, slides, _by_rows(filter, how.groups))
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
        form, flat = _forward(conv, dy, filter, [slide for _, slide in bands])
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
