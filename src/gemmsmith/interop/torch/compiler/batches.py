"""Gives products back the batch axes that PyTorch folds away.

ATen has only `mm`, `addmm` and `bmm`, between reshapes. A kernel's epilogue cannot cross a reshape,
but its product can have any batch axes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from gemmsmith.interop.torch.compiler.examples import are_equal
from gemmsmith.interop.torch.compiler.operators import RESHAPES, is_fusible
from gemmsmith.interop.torch.linear import trace_linear

aten = torch.ops.aten
_FOLDED = (aten.mm.default, aten.addmm.default, aten.bmm.default)


def restore(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if node.target in RESHAPES:
            _skip_round_trip(node)
    graph.eliminate_dead_code()
    for node in graph.nodes:
        if node.target in RESHAPES and (operands := _unfolded(node)):
            _replace(node, operands)
    graph.eliminate_dead_code()


def _replace(reshape: Any, operands: tuple[Any, ...]) -> None:
    """The folded product may be saved for the backward pass, and is then a view of the new one."""
    product = reshape.args[0]
    with product.graph.inserting_before(product):
        unfolded = product.graph.call_function(trace_linear, operands)
    unfolded.meta["val"] = reshape.meta["val"]
    if is_fusible(unfolded):
        reshape.replace_all_uses_with(unfolded)
        if len(product.users) > 1:
            product.target = aten._unsafe_view.default
            product.args = unfolded, [-1, *_shape(product)[1:]]


def _skip_round_trip(reshape: fx.Node) -> None:
    """A write to a reshaped tensor leaves a reshape to its base's shape, and another back."""
    source = _like(reshape.args[0], _shape(reshape))
    if source and are_equal(source.meta["val"].stride(), reshape.meta["val"].stride()):
        reshape.replace_all_uses_with(source, lambda user: user.op != "output")


def _unfolded(reshape: Any) -> tuple[Any, ...] | None:
    """The operands and the bias of a product that has this reshape's shape, if one is its equal."""
    product, shape = reshape.args[0], _shape(reshape)
    if product.target not in _FOLDED or product.kwargs or not shape or not is_fusible(product):
        return None
    if others := product.users.keys() - {reshape}:
        is_fixed = all(type(size) is int and size for size in _shape(product)[1:])
        if not is_fixed or any(x.op != "output" for x in others):
            return None
    if product.target is aten.bmm.default and are_equal(shape[-2:], _shape(product)[1:]):
        a, b = (_like(x, (*shape[:-2], *_shape(x)[1:])) for x in product.args)
        return a and b and (_uncopied(a), _uncopied(b), None)
    if product.target is not aten.bmm.default:
        bias, a, b = (None, *product.args)[-3:]
        if are_equal(shape[-1:], _shape(b)[1:]) and (bias is None or len(_shape(bias)) < 2):
            a = _like(a, (*shape[:-1], _shape(b)[0]))
            return a and (a, b, bias)
    return None


def _like(node: Any, shape: Sequence[Any]) -> Any:
    """The node, or one of which it is a reshape, that has this shape; or None."""
    while not are_equal(_shape(node), shape):
        if node.target not in RESHAPES:
            return None
        node = node.args[0]
    return node


def _uncopied(node: Any) -> Any:
    """PyTorch copies a stack of matrices to fold it. Kernels take any strides."""
    return node.args[0] if node.target is aten.clone.default else node


def _shape(node: Any) -> tuple[Any, ...]:
    return tuple(node.meta["val"].shape)
