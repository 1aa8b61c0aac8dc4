"""Pass: turns convolutions into matrix products (implicit GEMM).

`convolutions.py` and `input_gradients.py` build each product, whose result has all pixels on one
axis. The element-wise work and the reductions that follow are flattened to match, and still fuse.
"""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from gemmsmith.graph import states, views
from gemmsmith.graph.convolutions import Convolution
from gemmsmith.graph.nodes import Node, Shape, in_order, node, with_args
from gemmsmith.kernel.layout import Axes, Layout
from gemmsmith.schedule import convolutions
from gemmsmith.schedule.convolutions import MAX_COPIED, FlatForm, Image, Order
from gemmsmith.schedule.fusion.policy import FusionPolicy
from gemmsmith.schedule.input_gradients import input_gradient
from gemmsmith.schedule.orders import Orders


class _Flat(NamedTuple):
    """A node's flat version. `axes` maps the original's axes to those of the convolution."""

    node: Node
    form: FlatForm
    axes: Axes


def lower_convolutions(
    roots: Sequence[Node],
    inputs: Mapping[Node, Layout],
    policy: FusionPolicy,
) -> list[Node]:
    order = in_order(roots)
    if all(old.op != "conv" for old in order):
        return list(roots)
    orders = Orders(order, inputs)
    new: dict[Node, Node] = {}
    flats: dict[Node, _Flat] = {}
    for old in order:
        if old.op == "conv":
            a, b = (_image(arg, new[arg], orders, flats) for arg in old.args[:2])
            if unit := policy.channel_unit(old):
                a, b = convolutions.with_layout(old, a, b, "last")
                a = a._replace(padding=-a.node.shape[1] % unit)
            laid_out = (new[arg] for arg in old.args[2:])
            form, value = _lowered(old, a, b, policy.direct_groups, *laid_out)
            flat = form and _Flat(value, form, tuple(range(old.ndim)))
        else:
            flat = _flat_consumer(old, new, flats)
            value = _pixel_reduction(old, flats) or with_args(old, [new[arg] for arg in old.args])
        if flat:
            flats[old] = flat
            value = views.rearrange(flat.form.restored(flat.node), flat.axes)
        new[old] = value
    return [new[root] for root in roots]


def _lowered(
    conv: Node, a: Image, b: Image, direct_groups: Container[int], laid_out: Node | None = None
) -> tuple[FlatForm | None, Node]:
    """The convolution as products, with their flat form, or None if they have its own shape.

    `laid_out` is the filter as `pack_filter` stores it.
    """
    how: Convolution = conv.detail
    images = (a, b) if how.kind == "weight" else (a,)
    outputs, inputs, *_ = conv.shape if how.kind == "weight" else b.node.shape
    is_thin = how.groups > 1 and outputs == how.groups * inputs and inputs in direct_groups
    gains_by_copy = 1 < inputs <= (16 if how.kind == "weight" else 4)
    is_thin = is_thin and (a.is_channels_last or gains_by_copy)
    layout = "last" if is_thin else _better_layout(conv)
    if layout and all(x.node.size <= MAX_COPIED for x in images):
        a, b = convolutions.with_layout(conv, a, b, layout)
    a = a._replace(is_thin=is_thin and a.is_channels_last)
    if how.kind == "weight":
        return None, convolutions.weight_gradient(conv, a, b)
    if how.kind == "forward":
        return convolutions.forward_product(conv, a, b.node, how.slides, laid_out)
    return input_gradient(conv, a, b.node)


def _better_layout(conv: Node) -> Order | None:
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


def _image(old: Node, new: Node, orders: Orders, flats: Mapping[Node, _Flat]) -> Image:
    """A convolution's operand. If it is computed, it is stored in the order that `orders` has."""
    is_last = orders.is_channels_last(old)
    if is_last and old.is_elementwise and old not in flats:
        new = convolutions.copy_with_channels_last(new)
    elif old in orders.packed:  # slicing forces it to be unpacked
        new = node("slice", [new], new.shape, new.dtype, ((0, 1),) * new.ndim)
    return Image(new, is_last)


def _flat_consumer(
    old: Node, new: Mapping[Node, Node], flats: Mapping[Node, _Flat]
) -> _Flat | None:
    """The flat form of element-wise work on a flat node, or of its transpose."""
    lead = next((flats[arg] for arg in old.args if arg in flats and arg.size == old.size), None)
    if lead and old.op == "axes":
        return lead._replace(axes=tuple(None if i is None else lead.axes[i] for i in old.detail))
    if not lead or not old.is_elementwise or len(lead.axes) != old.ndim:
        return None

    def flattened(arg: Node) -> Node:
        if arg in flats and flats[arg][1:] == lead[1:]:
            return flats[arg].node
        own = {axis: i for i, axis in enumerate(lead.axes[old.ndim - arg.ndim :])}
        aligned = views.rearrange(new[arg], map(own.get, range(len(lead.form.shape))))
        return lead.form.flattened(aligned) if arg.ndim else new[arg]

    value = node(old.op, map(flattened, old.args), lead.node.shape, old.dtype, old.detail)
    return lead._replace(node=value)


def _pixel_reduction(old: Node, flats: Mapping[Node, _Flat]) -> Node | None:
    """If `old` reduces all the pixels of a flat node, the same reduction of the flat version."""
    if old.op != "reduce" or old.detail.kind in states.SELECTIONS or old.detail.block:
        return None
    (x,) = old.args
    for source in (x, *x.args[:1]):
        if source in flats and flats[source].axes == tuple(range(source.ndim)):
            flat, form, _ = flats[source]
            if old.detail.axis == 2 and x is views.reshape(source, _pixels_last(form.shape)):
                field = states.reduce(old.detail.kind, flat, form.pixel_axis)[old.detail.field]
                return views.reshape(field, old.shape)
    return None


def _pixels_last(shape: Shape) -> Shape:
    return (*shape[:2], math.prod(shape[2:]))
