"""What `optimize` makes of the decoder layers of Llama and its kin.

In generation, a layer's forty small operators take longer than reading its weights does. So a step
of one token is two fused calls, with the model's own cache and attention between them.
"""

from __future__ import annotations

import inspect
import sys
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks

import gemmsmith as gs
from gemmsmith.api.fused import named
from gemmsmith.interop.torch import linear
from gemmsmith.interop.torch.layers import Linear
from gemmsmith.interop.torch.quantized import QuantizedWeight
from gemmsmith.interop.torch.subclasses import Mixin, joined

_FAMILIES = "Llama", "Mistral", "Qwen2", "Qwen3"
_LAYERS = {
    f"transformers.models.{x.lower()}.modeling_{x.lower()}.{x}DecoderLayer" for x in _FAMILIES
}
_SILUS = (
    "torch.nn.modules.activation.SiLU.forward",
    "transformers.activations.SiLUActivation.forward",
)
_WRAPPERS = "transformers.", "kernels."
"""The packages whose decorators transformers uses. The second turns a function into a module."""


def _normalized(x: Any, weight: Any, epsilon: float, _: None) -> Any:
    wide = x.astype(np.promote_types(x.dtype, np.float32))
    squares = (wide * wide).mean(-1, keepdims=True)
    return (wide / np.sqrt(squares + epsilon) * weight).astype(x.dtype)


def _projected(x: Any, weight: Any, bias: Any, order: Any) -> Any:
    x = x if order is None else x[..., order]
    return linear.trace_linear(x, weight if isinstance(weight, gs.Quantized) else weight.T, bias)


def _rotated(x: Any, cos: Any, sin: Any) -> Any:
    half = x.shape[-1] // 2
    return x * cos + np.concatenate([-x[..., half:], x[..., :half]], -1) * sin


def _trace_heads(x: Any, cos: Any, sin: Any, *given: Any) -> tuple[Any, ...]:
    """Queries, keys and values, of shape (sequences, heads, 1, width)."""
    norm, q, k, v, *head_norms = _by_part(given)
    x, shape = _normalized(x, *norm), (len(x), -1, 1, cos.shape[-1])
    q, k, v = (_projected(x, *each).reshape(shape) for each in (q, k, v))
    if head_norms:
        q, k = _normalized(q, *head_norms[0]), _normalized(k, *head_norms[1])
    return _rotated(q, cos[:, None], sin[:, None]), _rotated(k, cos[:, None], sin[:, None]), v


def _trace_rest(x: Any, attended: Any, *given: Any) -> Any:
    norm, output, gate, up, down = _by_part(given)
    x = x + _projected(attended.reshape(len(x), 1, -1), *output)
    y = _normalized(x, *norm)
    return x + _projected(gs.silu(_projected(y, *gate)) * _projected(y, *up), *down)


def _by_part(given: tuple[Any, ...]) -> list[Any]:
    """A weight, a bias or an epsilon, and any order of inputs. A flat call is the quickest."""
    return [given[start : start + 3] for start in range(0, len(given), 3)]


_heads, _rest = named("heads", _trace_heads), named("feed_forward", _trace_rest)


def class_for(layer: nn.Module) -> Any:
    """None for other layers."""
    kind: Any = type(layer)
    if isinstance(layer, Mixin) or f"{kind.__module__}.{kind.__name__}" not in _LAYERS:
        return None
    return joined(Decoder, kind)


class Decoder(Mixin, nn.Module):
    __module__ = "gemmsmith.torch"

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if linear.is_eager() and not args and _is_a_step(hidden_states, kwargs):
            kind: Any = type(self)
            cache_kind: Any = type(kwargs.get(name := _cache_parameter(kind)))
            with torch._C.DisableTorchFunctionSubclass():
                operands = _operands(self, hidden_states.dtype)
            if operands and _takes_options(cache_kind):
                return _step(self, hidden_states, kwargs.pop(name), *operands, **kwargs)
        return super().forward(hidden_states, *args, **kwargs)


def _is_a_step(x: Tensor, options: dict[str, Any]) -> bool:
    if torch.is_grad_enabled() or not linear.is_dense(x) or not x.numel():
        return False
    is_watched = hooks._global_forward_hooks or hooks._global_forward_pre_hooks
    has_positions = options.get("position_embeddings") is not None
    return has_positions and x.ndim == 3 and x.shape[1] == 1 and not is_watched


@cache
def _cache_parameter(kind: type) -> str:
    """The name under which the layer's own `forward` takes the keys and values so far."""
    stock: Any = kind.__bases__[-1]
    parameters = inspect.signature(stock.forward).parameters.values()
    return next((x.name for x in parameters if "Cache" in str(x.annotation)), "")


@cache
def _takes_options(kind: type) -> bool:
    """Whether it is a cache whose `update` is given the layer's options, and needs no others."""
    return hasattr(kind, "update") and "kwargs" in inspect.signature(kind.update).parameters


def _step(
    layer: nn.Module,
    x: Tensor,
    cache: Any,
    before: list[Any],
    after: list[Any],
    /,
    *,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor | None = None,
    **options: Any,
) -> Any:
    attention: Any = layer._modules["self_attn"]
    model, config = sys.modules[type(layer).__module__], attention.config
    q, k, v = _heads(x, *position_embeddings, *before)
    k, v = cache.update(k, v, attention.layer_idx, kwargs=options)
    if type(layer).__name__ != "LlamaDecoderLayer":
        window = getattr(config, "sliding_window", None)
        options["sliding_window"] = vars(attention).get("sliding_window", window)
    attend = model.ALL_ATTENTION_FUNCTIONS.get_interface(
        config._attn_implementation, model.eager_attention_forward
    )
    attended, _ = attend(
        attention, q, k, v, attention_mask, dropout=0.0, scaling=attention.scaling, **options
    )
    return _rest(x, attended, *after)


def _operands(layer: Any, dtype: torch.dtype) -> tuple[list[Any], list[Any]] | None:
    """Those of the two calls. None if any part of the layer is replaced, patched or hooked."""
    found: tuple[list[Any], list[Any]] = [], []
    for owner, name, forwards, call in _parts(layer.__class__):
        part = (layer._modules[owner] if owner else layer)._modules[name]
        state = part.__dict__
        if state["_forward_hooks"] or state["_forward_pre_hooks"] or state["training"]:
            return None
        if "forward" in state or _name_of(type(part).forward) not in forwards:
            return None
        if call is None:
            continue
        weight, bias = state["_parameters"].get("weight"), state["_parameters"].get("bias")
        if "variance_epsilon" not in state and "bias" not in state["_parameters"]:
            return None
        is_quantized = type(weight) is QuantizedWeight and weight.is_transposed
        if not (is_quantized or type(weight) is nn.Parameter) or weight.dtype is not dtype:
            return None
        if is_quantized:
            found[call].extend((weight.operand, bias, weight.order))
        else:
            found[call].extend((weight, state.get("variance_epsilon", bias), None))
    return None if _is_patched(layer.__class__) else found


def _is_patched(kind: type) -> bool:
    """Whether the class of the layer, or its module's rotary embedding, has other code now."""
    stock: Any = kind.__bases__[-1]
    model = sys.modules[stock.__module__]
    return not _are_stock(stock, stock.forward, model.rotate_half, model.apply_rotary_pos_emb)


@cache
def _are_stock(kind: type, forward: Any, half: Any, rotate: Any) -> bool:
    names = f"{kind.__name__}.forward", "rotate_half", "apply_rotary_pos_emb"
    return all(
        _name_of(x) == f"{kind.__module__}.{name}" or type(x).__module__.startswith(_WRAPPERS)
        for x, name in zip((forward, half, rotate), names, strict=True)
    )


@cache
def _parts(kind: type) -> list[tuple[str, str, tuple[str, ...], int | None]]:
    """Each one's owner and name, the `forward` that it may have, and the call that reads it."""
    family = kind.__name__.removesuffix("DecoderLayer")
    attention, mlp, norm = (
        (f"{kind.__module__}.{family}{part}.forward",) for part in ("Attention", "MLP", "RMSNorm")
    )
    ours = (_name_of(Linear.forward),)
    return [
        ("", "self_attn", attention, None),
        ("", "input_layernorm", norm, 0),
        *(("self_attn", f"{x}_proj", ours, 0) for x in "qkv"),
        *(("self_attn", f"{x}_norm", norm, 0) for x in "qk" if family == "Qwen3"),
        ("", "post_attention_layernorm", norm, 1),
        ("self_attn", "o_proj", ours, 1),
        ("", "mlp", mlp, None),
        ("mlp", "act_fn", _SILUS, None),
        *(("mlp", f"{x}_proj", ours, 1) for x in ("gate", "up", "down")),
    ]


@cache
def _name_of(function: Any) -> str:
    """Empty for another library's wrapper, which `functools.wraps` names after what it wraps."""
    if not inspect.isfunction(function):
        return ""
    if inner := getattr(function, "__wrapped__", None):
        return _name_of(inner) if function.__globals__["__name__"].startswith(_WRAPPERS) else ""
    return f"{function.__module__}.{function.__qualname__}"
