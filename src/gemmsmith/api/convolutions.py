"""`conv` and its gradients, which are small fused functions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, Unpack

import numpy as np

from gemmsmith.api.fused import named
from gemmsmith.api.products import ProductOptions, as_operand, finish, read_options, summed_dtype
from gemmsmith.graph import convolutions, views
from gemmsmith.graph.convolutions import Kind, Options
from gemmsmith.graph.dtypes import DType
from gemmsmith.graph.nodes import Shape
from gemmsmith.graph.products import Product
from gemmsmith.graph.traced import as_node
from gemmsmith.operands import dynamo
from gemmsmith.operands.filters import TracedFilter

Ints = int | Sequence[int]


class ConvOptions(ProductOptions, total=False):
    stride: Ints
    padding: Ints | Literal["same", "valid"]
    dilation: Ints
    groups: int


@dynamo.operation
def conv(x: Any, w: Any, **options: Unpack[ConvOptions]) -> Any:
    """PyTorch's convolution of `x`, (N, C, ...), with `w`, (O, C / groups, ...), in 1-D to 3-D.

    It takes `stride`, `padding`, `dilation`, `groups` and `matmul`'s options. The result has its
    channels last in memory if `x` has.
    """
    return _run("forward", as_operand(x, "`x`"), as_operand(w, "`w`"), (), dict(options))


@dynamo.operation
def conv_grad_input(
    dy: Any, w: Any, input_shape: Sequence[int], **options: Unpack[ConvOptions]
) -> Any:
    """The gradient of `conv` with respect to `x`, given that of its result and its options."""
    operands = as_operand(dy, "`dy`"), as_operand(w, "`w`")
    return _run("input", *operands, _as_shape(input_shape, "`input_shape`"), dict(options))


@dynamo.operation
def conv_grad_weight(
    x: Any, dy: Any, weight_shape: Sequence[int], **options: Unpack[ConvOptions]
) -> Any:
    """The gradient of `conv` with respect to `w`, given that of its result and its options."""
    operands = as_operand(x, "`x`"), as_operand(dy, "`dy`")
    return _run("weight", *operands, _as_shape(weight_shape, "`weight_shape`"), dict(options))


def _run(kind: Kind, a: Any, b: Any, shape: Shape, options: dict[str, Any]) -> Any:
    given = {name: _concrete(options.pop(name)) for name in Options._fields if name in options}
    out, result, how = read_options(_FUSED[kind]._name, **options)
    return _FUSED[kind](a, b, shape, Options(**given), result, how, out=out)


def _concrete(option: Any) -> Any:
    option = option.tolist() if type(option) is np.ndarray else option
    return tuple(option) if isinstance(option, list | tuple | range) else option


def _as_shape(given: Any, what: str) -> Shape:
    try:
        shape = views.as_shape(_concrete(given))
    except TypeError:
        raise TypeError(f"{what} must be a sequence of integers, not {given!r}") from None
    if min(shape, default=0) < 0:
        raise ValueError(f"{what} is {shape}, but no size can be negative")
    return shape


def _trace(
    kind: Kind, a: Any, b: Any, shape: Shape, options: Options, result: DType | None, how: Product
) -> Any:
    args = [as_node(a), as_node(b)]
    image, filter = shape if kind == "input" else a.shape, shape if kind == "weight" else b.shape
    depth = convolutions.depth(kind, filter, b.shape, options)
    dtype = summed_dtype(args[0], args[1], result, depth)
    is_packed = isinstance(b, TracedFilter) and b.groups == options.groups
    if kind == "forward" and is_packed and b.laid_out is not None:
        args.append(b.laid_out.node)
    return finish(
        convolutions.convolve(kind, args, image, filter, options, dtype, how), result, a, b
    )


_FUSED = {
    "forward": named("conv", partial(_trace, "forward")),
    "input": named("conv_grad_input", partial(_trace, "input")),
    "weight": named("conv_grad_weight", partial(_trace, "weight")),
}
