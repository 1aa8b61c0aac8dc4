"""Convolution and its gradients, with PyTorch's axis order and meaning."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from gemmsmith.graph import products, views
from gemmsmith.graph.dtypes import DType
from gemmsmith.graph.elementwise import convert
from gemmsmith.graph.errors import at_least
from gemmsmith.graph.nodes import Node, Shape, in_order, is_symbolic, node
from gemmsmith.graph.products import Product
from gemmsmith.graph.rounding import rounded

Kind = Literal["forward", "input", "weight"]


class Slide(NamedTuple):
    """Along one axis, output `i` meets tap `t` at `i * stride + t * dilation - before`."""

    taps: int
    outputs: int
    stride: int = 1
    dilation: int = 1
    before: int = 0


class Convolution(NamedTuple):
    """The detail of a "conv" node. Its last fields are those of a `Product`.

    Its arguments are x and w, and perhaps w as `pack_filter` lays it out; for the gradient of
    the "input", dy and w; and for that of the "weight", x and dy.
    """

    kind: Kind
    slides: tuple[Slide, ...]
    groups: int
    split_k: int | None = None
    is_serial: bool = False
    algorithm: str | None = None
    cut: None = None


class Options(NamedTuple):
    """As the user gave them, with sequences as tuples."""

    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: Any = 1


def convolve(
    kind: Kind,
    args: Sequence[Node],
    image: Shape,
    filter: Shape,
    options: Options,
    dtype: DType,
    how: Product,
) -> Node:
    """`image` and `filter` are the shapes of x and w, of which a gradient has only one at hand."""
    groups = checked_groups(filter, options.groups)
    is_single = len(image) == len(filter) - 1
    if not is_single and len(image) != len(filter):
        raise ValueError(
            f"a filter of shape {filter} needs an input with {len(filter)} axes, not shape {image}"
        )
    batch, channels, *sizes = (1, *image) if is_single else image
    if channels != filter[1] * groups:
        raise ValueError(
            f"the input has {channels} channels, but a filter of shape {filter} "
            f"in {groups} group{'s' * (groups != 1)} takes {filter[1] * groups}"
        )
    slides = _slides(sizes, filter[2:], options)
    output = (batch, filter[0], *(slide.outputs for slide in slides))
    if math.prod(size for size in output if not is_symbolic(size)) >= 2**56:
        raise ValueError(f"the output's shape {output} is too large")
    dy = {"input": args[0], "weight": args[1]}.get(kind)
    if dy and dy.shape != output[is_single:]:
        raise ValueError(f"`dy` has shape {dy.shape}, but the output's is {output[is_single:]}")
    if is_single:
        images = 2 if kind == "weight" else 1
        args = [*(views.expand_dims(x, 0) for x in args[:images]), *args[images:]]

    products.check_algorithm(how.algorithm, dtype)
    shape = {"forward": output, "input": (batch, channels, *sizes), "weight": filter}[kind]
    summed = products.summed_in(dtype)
    if all(arg.size for arg in args):
        args = [rounded(x) for x in args[: 2 if how.algorithm else None]]
        result = node("conv", args, shape, summed, Convolution(kind, slides, groups, *how[:3]))
    else:
        result = views.filled(0, shape, summed, *args[:2])
    result = convert(result, dtype)
    return views.squeeze(result, 0) if is_single and kind != "weight" else result


def depth(kind: Kind, filter: Shape, second: Shape, options: Options) -> int:
    """The most terms that a sum can have, given the shape of the `second` argument."""
    groups = checked_groups(filter, options.groups)
    if kind == "weight":  # one for each of dy's pixels
        return math.prod(second) // max(filter[0], 1)
    return (filter[1] if kind == "forward" else filter[0] // groups) * math.prod(filter[2:])


def checked_groups(filter: Shape, groups: Any) -> int:
    if not 3 <= len(filter) <= 5 or 0 in filter[2:]:
        raise ValueError(
            f"a filter's shape is (out, in / groups) and one to three sizes above 0, not {filter}"
        )
    count = at_least(1, groups, "groups") or 1
    if filter[0] % count:
        raise ValueError(f"the filter's {filter[0]} outputs cannot be cut into {count} groups")
    return count


def _slides(sizes: Sequence[int], taps: Shape, options: Options) -> tuple[Slide, ...]:
    strides = _for_each_axis(options.stride, len(taps), "stride", 1)
    dilations = _for_each_axis(options.dilation, len(taps), "dilation", 1)
    spans = [(count - 1) * dilation + 1 for count, dilation in zip(taps, dilations, strict=True)]
    if not isinstance(options.padding, str):
        margins = [2 * each for each in _for_each_axis(options.padding, len(taps), "padding", 0)]
    elif options.padding not in ("same", "valid"):
        raise ValueError(f"padding is {options.padding!r}; give numbers, 'same' or 'valid'")
    elif options.padding == "same" and max(strides) > 1:
        raise ValueError(f"padding 'same' needs a stride of 1, not {options.stride}")
    else:
        margins = [(span - 1) * (options.padding == "same") for span in spans]

    padded = [size + margin for size, margin in zip(sizes, margins, strict=True)]
    if any(map(operator.gt, spans, padded)):
        raise ValueError(
            f"the filter spans {tuple(spans)}, more than the padded input's {tuple(padded)}"
        )
    return tuple(
        Slide(taps[i], (padded[i] - spans[i]) // strides[i] + 1, strides[i], dilations[i], m // 2)
        for i, m in enumerate(margins)
    )


def _for_each_axis(value: Any, axes: int, name: str, lowest: int) -> list[int]:
    values = value if isinstance(value, tuple) else (value,)
    if len(values) not in (1, axes):
        raise ValueError(f"{name} is {value}, but the filter has {axes} spatial axes")
    if not all(hasattr(each, "__index__") for each in values):
        raise TypeError(f"{name} must be an integer, or one for each spatial axis, not {value}")
    numbers = [at_least(lowest, each, name) or 0 for each in values]
    if max(numbers) >= 2**31:
        raise ValueError(f"{name} is {value}, but must be below {2**31}")
    return numbers * (axes // len(numbers))


def is_feature_map(x: Node) -> bool:
    """Whether this is a convolution's output, or element-wise work on one."""
    sources = in_order([x], stop=lambda found: not found.is_elementwise or found.shape != x.shape)
    return any(found.op == "conv" and found.shape == x.shape for found in sources)
