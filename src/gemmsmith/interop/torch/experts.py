"""What `optimize` makes of transformers' mixtures of experts: two ragged products."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

import gemmsmith as gs
from gemmsmith.api.fused import named
from gemmsmith.interop.torch import linear
from gemmsmith.interop.torch.layers import Optimized
from gemmsmith.interop.torch.quantized import QuantizedWeight
from gemmsmith.interop.torch.subclasses import Mixin, joined

_INTERFACE = "has_gate", "has_bias", "is_transposed", "_apply_gate", "down_proj"
"""What transformers' `use_experts_implementation` promises of a class."""


def _trace_projection(x: Any, weight: Any, bias: Any, ends: Any, is_transposed: bool) -> Any:
    y = gs.grouped_matmul(x, weight.mT if is_transposed else weight, ends=ends)
    return y if bias is None else (y + gs.per_group(bias, ends)).astype(x.dtype)


_kernel = named("experts", _trace_projection)


def class_for(layer: nn.Module) -> Any:
    """None unless it is one of transformers' own, with its experts' weights in stacks."""
    kind: type = type(layer)
    is_stock = kind.__module__.startswith("transformers.models.")
    return (
        joined(Experts, kind) if is_stock and all(hasattr(layer, x) for x in _INTERFACE) else None
    )


class Experts(Mixin, Optimized):
    __module__ = "gemmsmith.torch"
    _WEIGHTS = "gate_up_proj", "up_proj", "down_proj"

    @property
    def _is_transposed(self) -> bool:  # type: ignore[override]
        """transformers uses the word the other way round."""
        return not self.is_transposed

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        routing = dict(zip(("top_k_index", "top_k_weights"), args, strict=False)) | kwargs
        if routing.keys() == {"top_k_index", "top_k_weights"} and self._takes(hidden_states):
            return _routed(self, hidden_states, **routing)
        return super().forward(hidden_states, *args, **kwargs)

    def _takes(self, x: Tensor) -> bool:
        """Under autocast or a compiler, only quantised experts are better off with us."""
        if getattr(self, "_is_expert_parallel", False) or linear.is_transforming():
            return False
        if self._quantized_weights():
            return True
        weights = (self._parameters.get(name) for name in (_first(self), "down_proj"))
        is_plain = linear.is_eager() and linear.is_dense(x) and x.dtype in linear.FLOATS
        return is_plain and all(
            w is not None and linear.matches(w, x.dtype, x.device) for w in weights
        )

    def extra_repr(self) -> str:
        return self._remark()


def _first(layer: Any) -> str:
    return "gate_up_proj" if layer.has_gate else "up_proj"


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _routed(layer: Any, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Sorts the tokens by expert. Nothing here waits for a GPU."""
    (tokens, choices), count = top_k_index.shape, layer.down_proj.shape[0]
    experts, order = top_k_index.flatten().sort(stable=True)
    ends = torch.searchsorted(experts, torch.arange(count, device=x.device), right=True)
    y = _projected(layer, _first(layer), x[order // choices], ends)
    y = layer._apply_gate(y) if layer.has_gate else layer.act_fn(y)
    y = _projected(layer, "down_proj", y, ends)
    if getattr(layer, "has_post_expert_norm", False):
        y = layer._apply_post_expert_norm(y, experts)
    y = y[order.argsort()].view(tokens, choices, y.shape[-1])
    return (y * top_k_weights[..., None]).sum(1).to(x.dtype)


def _projected(layer: Any, name: str, x: Tensor, ends: Tensor) -> Tensor:
    weight, bias = getattr(layer, name), getattr(layer, f"{name}_bias") if layer.has_bias else None
    if isinstance(weight, QuantizedWeight):
        return _kernel(x, weight.operand, bias, ends, False)  # type: ignore[no-any-return]
    return _kernel(x, weight.to(x.dtype), bias, ends, layer._is_transposed)  # type: ignore[no-any-return]
