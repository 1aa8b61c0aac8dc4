"""The ATen operators that the back end fuses, each with what stands in for it on traced arrays."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

import gemmsmith as gs
from gemmsmith.graph import dtypes
from gemmsmith.graph import views as graph_views
from gemmsmith.graph.operations import OPERATIONS
from gemmsmith.interop.torch import keyed  # noqa: F401  (registers its operators)
from gemmsmith.interop.torch.compiler import attention, losses
from gemmsmith.interop.torch.compiler.examples import example_of, is_plain, stand_in
from gemmsmith.interop.torch.functions import ATEN, FUNCTIONS, layers, products, views
from gemmsmith.interop.torch.functions.factories import FACTORIES
from gemmsmith.interop.torch.linear import trace_linear
from gemmsmith.interop.torch.promotion import cast, converted

aten = torch.ops.aten
Table = dict[Any, Callable[..., Any]]

QUANTIZED_LINEAR = torch.ops.gemmsmith.quantized_linear.default
RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)


def _like_functions(spellings: str) -> Table:
    """Operators that take the arguments of the function in `torch` with their name."""
    pairs = (spelling.split(".") for spelling in spellings.split())
    return {
        getattr(getattr(aten, x), overload): FUNCTIONS[getattr(torch, x)] for x, overload in pairs
    }


def _convolution(
    x: Any,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    is_transposed: bool,
    output_padding: Any,
    groups: int,
) -> Any:
    if is_transposed:
        raise TypeError("a transposed convolution is not fused")
    return products.conv(weight.ndim - 2, x, weight, bias, stride, padding, dilation, groups)


def _to_copy(x: Any, *, dtype: Any = None, layout: Any = None, device: Any = None) -> Any:
    """Only dense tensors that stay on their device come here."""
    return cast(x, dtype)


def _layer_norm(x: Any, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    """On a CPU, PyTorch may give narrow statistics. It is then not fused, if they are read."""
    y, *statistics = layers.layer_norm_with_statistics(x, shape, weight, bias, eps)
    return y, *(converted(each, dtypes.carried(x.dtype)) for each in statistics)


def _batch_norm(
    x: Any, weight: Any, bias: Any, mean: Any, variance: Any, momentum: float, eps: float
) -> Any:
    """Outside training, the other two results are empty."""
    y = layers.batch_norm(x, mean, variance, weight, bias, False, momentum, eps)
    return y, mean[:0], mean[:0]


def _var_mean(x: Any, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    variance = FUNCTIONS[torch.var](x, dim, keepdim=keepdim, correction=correction)
    return variance, FUNCTIONS[torch.mean](x, dim, keepdim)


def _slice(x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    return x.viewed(graph_views.part, views.axis_of(x, dim), slice(start, end, step))


def _through(name: str, gradient: Any, x: Any, y: Any = None) -> Any:
    """The gradient of an activation's argument. Its derivative reads `x`, its result, or both."""
    return converted(gradient * OPERATIONS[name].derivatives[0](y, x), gradient.dtype)


_GRADIENTS: Table = {
    aten.silu_backward.default: lambda g, x: _through("silu", g, x, gs.silu(x)),
    aten.gelu_backward.default: lambda g, x, approximate="none": _through(
        "gelu_tanh" if approximate == "tanh" else "gelu", g, x
    ),
    aten.sigmoid_backward.default: lambda g, y: _through("sigmoid", g, None, y),
    aten.tanh_backward.default: lambda g, y: _through("tanh", g, None, y),
    aten.threshold_backward.default: lambda g, x, bound: FUNCTIONS[torch.where](x <= bound, 0, g),
}
"""Inductor's graphs have formulas in their place."""

PRODUCTS: Table = {
    aten.mm.default: products.mm,
    aten.bmm.default: products.bmm,
    aten.mv.default: products.mv,
    aten.dot.default: products.dot,
    aten.addmm.default: products.addmm,
    aten.baddbmm.default: FUNCTIONS[torch.baddbmm],
    trace_linear: trace_linear,  # what `batches` makes of the above
    aten.convolution.default: _convolution,
    QUANTIZED_LINEAR: lambda x, packed, bias, outputs: trace_linear(x, packed, bias),
    **attention.STAND_INS,
    **losses.STAND_INS,
}

ELEMENTWISE: Table = {
    **ATEN,
    **_GRADIENTS,
    **_like_functions("where.self maximum.default minimum.default"),
    **_like_functions("eq.Scalar ne.Scalar lt.Scalar le.Scalar gt.Scalar ge.Scalar"),
    **_like_functions("eq.Tensor ne.Tensor lt.Tensor le.Tensor gt.Tensor ge.Tensor"),
    aten.clamp_min.default: lambda x, bound: ATEN[aten.clamp.default](x, min=bound),
    aten.clamp_max.default: lambda x, bound: ATEN[aten.clamp.default](x, max=bound),
    aten.full.default: FACTORIES[torch.full],
    aten._to_copy.default: _to_copy,
    torch.ops.prims.convert_element_type.default: cast,
}

WHOLE_VIEWS: Table = {
    **_like_functions("t.default transpose.int permute.default unsqueeze.default squeeze.dim"),
    **dict.fromkeys(RESHAPES, FUNCTIONS[torch.reshape]),
    **dict.fromkeys([aten.alias.default, aten.detach.default], FUNCTIONS[torch.Tensor.contiguous]),
    aten.expand.default: FUNCTIONS[torch.Tensor.expand],
}
"""They cost nothing inside a region, and may cost a call outside."""

VIEWS: Table = {
    **WHOLE_VIEWS,
    **_like_functions("split.Tensor split_with_sizes.default unbind.int"),
    aten.slice.Tensor: _slice,
    aten.select.int: lambda x, dim, i: x.viewed(graph_views.part, views.axis_of(x, dim), i),
}

FOLLOWERS: Table = {
    **ELEMENTWISE,
    **VIEWS,
    **_like_functions("cat.default sum.dim_IntList mean.dim amax.default argmax.default"),
    aten.clone.default: lambda x, memory_format=None: x,  # a region's results get their own strides
    aten.var_mean.correction: _var_mean,
    aten._softmax.default: lambda x, dim, half_to_float: layers.softmax(x, dim),
    aten.native_layer_norm.default: _layer_norm,
    aten._native_batch_norm_legit_no_training.default: _batch_norm,
    operator.getitem: operator.getitem,
}
"""Operators that may join the product whose result they read."""

OPERATORS = PRODUCTS | FOLLOWERS

BETTER_WHOLE = {
    *PRODUCTS,
    *(getattr(aten, x).default for x in ("gelu", "silu", "mish", "softplus", "native_layer_norm")),
    aten._native_batch_norm_legit_no_training.default,
}
"""Our kernels are faster for these than for the formulas that Inductor would write for them."""


def is_view(node: Any) -> bool:
    return node.target in VIEWS or (node.target is operator.getitem and is_view(node.args[0]))


def is_fusible(node: fx.Node) -> bool:
    """Whether a node can be traced, with the shapes and dtypes that PyTorch gives."""
    if node.op != "call_function" or node.target not in OPERATORS:
        return False
    if node.target is QUANTIZED_LINEAR:
        return is_plain(example_of(node), example_of(node.args[0]))
    wanted, given = example_of(node), fx.map_arg((node.args, node.kwargs), example_of)
    results, tensors = _read(node, wanted), [x for x in tree_leaves(given) if torch.is_tensor(x)]
    if not results or not is_plain(*results, *tensors):
        return False
    if node.target in attention.OF_PYTORCH:
        q, k, v, *_ = tensors
        if not attention.suits(q, k, v, q.dtype):
            return False
    try:
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: stand_in(example_of(x)))
        found = _read(node, OPERATORS[node.target](*args, **kwargs))
        return _forms(found) == _forms(stand_in(results))
    except (TypeError, ValueError, OverflowError, IndexError):
        return False


def _read(node: Any, results: Any) -> list[Any]:
    """Those of its results that the graph reads."""
    if not isinstance(example_of(node), tuple | list):
        return [results]
    return [results[x.args[1]] for x in node.users if x.target is operator.getitem]


def _forms(results: Any) -> list[Any]:
    return [(x.shape, x.dtype) if x.size else x.shape for x in results]
