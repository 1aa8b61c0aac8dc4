"""Writes a convolution, or its filter's gradient, as products with an image's patches."""

from __future__ import annotations

import math
from collections.abc import Sequence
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

Order = Literal["first", "last"]


class Image(NamedTuple):
    node: Node
    is_channels_last: bool
    padding: int = 0  # zeros to follow each tap's channels
    is_thin: bool = False  # its groups are among the policy's `direct_groups`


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


def with_layout(conv: Node, a: Image, b: Image, layout: Order) -> tuple[Image, Image]:
    """Its operands, with copies of the images that have the other layout."""
    return _laid_out(a, layout), _laid_out(b, layout) if conv.detail.kind == "weight" else b


def _laid_out(x: Image, layout: Order) -> Image:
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


def forward_product(
    conv: Node, x: Image, w: Node, slides: Sequence[Slide], laid_out: Node | None = None
) -> tuple[FlatForm, Node]:
    groups, images, is_last = conv.detail.groups, x.node.shape[0], x.is_channels_last
    form = FlatForm((images, w.shape[0], *(slide.outputs for slide in slides)), groups, is_last)
    pixels, each = math.prod(form.shape[2:]), w.shape[0] // groups
    if x.is_thin and 1 < each == w.shape[1]:
        return thin_product(conv, x, w, slides)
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
        product = product_of(patches, weights, (groups, images, pixels, each), conv.dtype, how)
        return form, views.transpose(product, (1, 2, 3, 0) if depthwise else (1, 2, 0, 3))
    product = product_of(weights, patches, (images, groups, each, pixels), conv.dtype, how)
    return form, views.swapaxes(product, 1, 2) if depthwise else product


def thin_product(
    conv: Node, x: Image, w: Node, slides: Sequence[Slide], spreads: tuple[int, ...] = ()
) -> tuple[FlatForm, Node]:
    """All the groups' channels lie side by side, as if they were one group."""
    form = FlatForm((x.node.shape[0], w.shape[0], *(slide.outputs for slide in slides)), 1, True)
    how = Unfolding(tuple(slides), conv.detail.groups, True, ("", "image"), spreads=spreads)
    by_taps = copy_of(views.transpose(w, (*range(2, w.ndim), 1, 0)), carried(conv.dtype))
    patches, weights = _patches(x.node, how), views.reshape(by_taps, (-1, w.shape[0]))
    shape = (*patches.shape[:-1], w.shape[0])
    product = product_of(patches, weights, shape, conv.dtype, Product(1, is_depthwise=True))
    return form, views.transpose(product, (1, 2, 0, 3))


def product_of(a: Node, b: Node, shape: Shape, dtype: DType, how: Product) -> Node:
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


def weight_gradient(conv: Node, x: Image, dy: Image) -> Node:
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
        product = product_of(a, b, (a.shape[0], outputs), conv.dtype, slices)
        split = views.reshape(product, (-1, channels, how.groups, channels))  # outputs, then inputs
        return views.reshape(views.transpose(split, (2, 1, 3, 0)), conv.shape)
    a = operand(dy, [Slide(1, slide.outputs) for slide in how.slides], False)
    b = operand(x, how.slides, True)
    slices = _split_k(conv, b.shape[-2])
    product = product_of(a, b, (*a.shape[:-1], b.shape[-1]), conv.dtype, slices)
    if x.is_channels_last:
        padded = views.reshape(product, (outputs, *taps, channels + x.padding))
        return views.moveaxis(views.index(padded, (..., slice(channels))), -1, 1)
    return views.reshape(product, conv.shape)


def _split_k(conv: Node, pixels: int) -> Product:
    most = min(_MAX_SLICES, _MAX_SLICES_BYTES // (8 * conv.size), pixels // _SHORTEST_SLICE)
    return Product(conv.detail.split_k or max(most, 1), conv.detail.is_serial)
