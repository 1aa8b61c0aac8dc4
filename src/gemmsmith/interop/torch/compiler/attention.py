"""Takes over `scaled_dot_product_attention`, before autograd gives it PyTorch's backward pass."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch._guards import TracingContext

from gemmsmith.graph import views
from gemmsmith.graph.gradients import pulled_back
from gemmsmith.graph.nodes import Node, in_order, substituted
from gemmsmith.graph.softmaxes import as_weighted_mean
from gemmsmith.graph.traced import Traced
from gemmsmith.interop.torch.compiler import costs
from gemmsmith.interop.torch.compiler.declarations import declared
from gemmsmith.interop.torch.compiler.examples import (
    Order,
    are_equal,
    example_of,
    hint,
    is_plain,
    order_of,
)
from gemmsmith.interop.torch.compiler.writes import hides_writes
from gemmsmith.interop.torch.dtypes import numpy_dtype
from gemmsmith.interop.torch.functions.attention import attention, in_groups
from gemmsmith.interop.torch.recording.programs import Outline

aten = torch.ops.aten
_PARAMETERS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
_TYPICAL_LENGTH = 512


def take_over(graph: fx.Graph) -> None:
    """In Dynamo's graph. Dropout, and a mask that is trained, stay with PyTorch."""
    hides = hides_writes(graph)
    for node in graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        given = dict(zip(_PARAMETERS, node.args, strict=False)) | node.kwargs
        operands = [given.get(name) for name in _PARAMETERS[:4]]
        settings = given.get("is_causal", False), given.get("scale")
        if given.get("dropout_p") or any(isinstance(x, fx.Node) for x in settings):
            continue
        y, (q, k, v, mask) = example_of(node), map(example_of, operands)
        if mask is not None and (not is_plain(mask, y) or mask.requires_grad):
            continue
        if is_plain(y, q, k, v) and suits(q, k, v, y.dtype):
            node.target, node.kwargs = _attend, {}
            kept = (x if y.requires_grad else None for x in (q, k, v, mask, y))
            written = [
                x is not None and (hides or x.is_inference() or x._version > 0) for x in kept
            ]
            node.args = (*operands, *settings, y.dtype, order_of(y), written)


def keep_saved_results_apart(graph: fx.Graph) -> None:
    """In a forward graph. The caller may write to a result, so the backward pass gets a copy.

    Inductor would remove a copy that was made before the two passes were parted.
    """
    if not (calls := graph.find_nodes(op="call_function", target=FORWARD)):
        return
    metadata: Any = TracingContext.get().fw_metadata
    output: Any = graph.output_node()
    results, count = list(output.args[0]), metadata.num_forward
    exposed = {_storage(example_of(x)[0]) for x in calls}
    exposed &= {_storage(example_of(x)) for x in results[:count]}
    for place, saved in enumerate(results[count:], count):
        if _storage(example := example_of(saved)) in exposed:
            with graph.inserting_before(output), example.fake_mode:
                results[place] = graph.call_function(aten.clone.default, (saved,))
                results[place].meta["val"] = example.clone()
    output.args = (tuple(results),)


def _storage(example: Any) -> int | None:
    return example.untyped_storage()._cdata if is_plain(example) else None


def suits(q: Tensor, k: Tensor, v: Tensor, dtype: torch.dtype) -> bool:
    """Whether it would be a chain. Storing the scores would be slower than PyTorch is."""
    if q.ndim < 3 or q.ndim != k.ndim or not are_equal(k.shape[:-1], v.shape[:-1]):
        return False
    is_empty = 0 in map(hint, (*q.shape, *v.shape))
    if is_empty or hint(k.shape[-2]) < 2 or not are_equal(q.shape[:-3], k.shape[:-3]):
        return False
    if hint(q.shape[-3]) % hint(k.shape[-3]):
        return False
    own, shapes = numpy_dtype(dtype), [(_TYPICAL_LENGTH, hint(x.shape[-1])) for x in (q, k, v)]
    heads = [Outline(x, own, q.device, (x[1] * own.itemsize, own.itemsize)) for x in shapes]
    return costs.has_chain(
        costs.planned(costs.request_for("attention", attention, heads), q.device)
    )


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Any, *settings: Any) -> Tensor:
    """The backward pass reads the operands and the result. Those that are `written` are copied."""
    is_causal, scale, dtype, order, written = settings
    if mask is not None and mask.is_floating_point() and torch.is_autocast_enabled(q.device.type):
        mask = mask.to(dtype)
    given = *(x.to(dtype) for x in (q, k, v)), mask
    operands = (
        x.clone() if is_written else x for x, is_written in zip(given, written, strict=False)
    )
    y: Tensor = _Attention.apply(*operands, is_causal, scale, order)  # type: ignore[no-untyped-call]
    return y.clone() if written[-1] else y


class _Attention(torch.autograd.Function):
    """It saves its result and two numbers for each query, from which the weights follow."""

    @staticmethod
    def forward(context: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, *settings: Any) -> Any:
        results, context.settings = FORWARD(q, k, v, mask, *settings), settings[:2]
        context.save_for_backward(q, k, v, mask, *results)
        return results[0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Any, ...]:
        """Heads that share their keys and values each give a gradient, which a later pass adds."""
        saved = context.saved_tensors
        of_q, *others = BACKWARD(gradient, *saved, *context.settings)
        if (groups := saved[1].shape[-3]) != of_q.shape[-3]:
            others = [_summed(x, groups) for x in others]
        return of_q, *others, *[None] * 4


def _summed(x: Any, groups: int) -> Any:
    """Over the heads of each group. The sum keeps the order in memory, which its readers expect."""
    order, axis = order_of(x), x.ndim - 3
    place = order.index(axis)
    total = x.permute(order).unflatten(place, (groups, -1)).sum(place + 1)
    return total.permute([order.index(each) for each in range(x.ndim)])


def _traced(q: Any, k: Any, v: Any, mask: Any, is_causal: bool, scale: Any) -> Any:
    is_grouped = q.shape[-3] != k.shape[-3]
    return attention(q, k, v, mask, 0.0, is_causal, scale=scale, enable_gqa=is_grouped)


def _worth_saving(y: Any) -> tuple[Node, ...]:
    """The product of the weights and the values, and the statistics of each row."""
    product, mean = next((x, z) for x in in_order([y.node])[::-1] if (z := as_weighted_mean(x)))
    return product, *mean.softmax.statistics()


def _trace_forward(q: Any, *others: Any) -> list[Any]:
    y = _traced(q, *others[:-1])
    return [y, *(Traced(x).reshape(q.shape[:-1]) for x in _worth_saving(y)[1:])]


def _trace_backward(gradient: Any, q: Any, k: Any, v: Any, mask: Any, *others: Any) -> list[Any]:
    """It is traced on inputs of its own, since the queries, keys and values may be one array."""
    (*saved, is_causal, scale), heads = others, q.shape[:-2]
    gradient, q, k, v, mask = (in_groups(x, k.shape[-3]) for x in (gradient, q, k, v, mask))
    operands = [views.broadcast_to(x.node, (*q.shape[:-2], *x.shape[-2:])) for x in (q, k, v)]
    own = [Node("input", (), x.shape, x.dtype) for x in operands]
    q, k, v = map(Traced, own)
    y = attention(q, k, v, mask, 0.0, is_causal, scale=scale)
    known = dict(zip(own, operands, strict=True))
    for x, kept in zip(_worth_saving(y), saved, strict=True):
        known[x] = views.reshape(kept.node, x.shape)
    found = substituted(pulled_back([y.node], [gradient.node], own), known, lambda _: False)
    return [Traced(x).reshape(*heads, *x.shape[-2:]) for x in found]


def _backward_blanks(gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> list[Tensor]:
    """Each has the heads of the queries, and the order in memory of its operand."""
    return [_blank(q, (*q.shape[:-2], *x.shape[-2:]), _dense_order(x)) for x in (q, k, v)]


def _dense_order(x: Tensor) -> Order:
    """A head's values stay together, even where its operand was broadcast."""
    return *(axis for axis in order_of(x) if axis < x.ndim - 1), x.ndim - 1


def _blank(like: Tensor, shape: Any, order: Order) -> Tensor:
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


def _forward_blanks(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> list[Tensor]:
    y = _blank(q, (*q.shape[:-1], v.shape[-1]), others[-1])
    wide = torch.promote_types(q.dtype, torch.float32)
    return [y, q.new_empty(q.shape[:-1], dtype=wide), q.new_empty(q.shape[:-1], dtype=wide)]


FORWARD = declared(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? mask, bool is_causal, float? scale, "
    "int[] order) -> Tensor[]",
    _trace_forward,
    _forward_blanks,
)
BACKWARD = declared(
    "attention_backward(Tensor gradient, Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor y, "
    "Tensor shift, Tensor factor, bool is_causal, float? scale) -> Tensor[]",
    _trace_backward,
    _backward_blanks,
)


def _in_place_of(kernel: Any, *args: Any, **kwargs: Any) -> list[Any]:
    """Only its first result. These kernels differ on where a causal mask starts."""
    names = (argument.name for argument in kernel._schema.arguments)
    given, (q, k, v) = dict(zip(names, args, strict=False)) | kwargs, args[:3]
    is_causal = given.get("is_causal", False)
    if given.get("dropout_p") or (is_causal and q.shape[-2] != k.shape[-2]):
        raise TypeError("this attention is not fused")
    mask = given.get("attn_mask", given.get("attn_bias"))
    return [_traced(q, k, v, mask, is_causal, given.get("scale"))]


OF_PYTORCH = {
    kernel.default: partial(_in_place_of, kernel.default)
    for kernel in (
        aten._scaled_dot_product_flash_attention_for_cpu,
        aten._scaled_dot_product_flash_attention,
        aten._scaled_dot_product_efficient_attention,
        aten._scaled_dot_product_cudnn_attention,
    )
}
"""They come from inside `nn.MultiheadAttention`, and from Inductor's patterns."""

STAND_INS: dict[Any, Any] = {FORWARD: _trace_forward, BACKWARD: _trace_backward, **OF_PYTORCH}
