"""`optimize`: a model's linear layers, put on our kernels and perhaps quantised."""

from __future__ import annotations

import sys
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from gemmsmith.interop.torch.layers import Linear, Optimized
from gemmsmith.interop.torch.linear import FLOATS, is_dense
from gemmsmith.interop.torch.quantized import SCHEMES, QuantizedWeight, frozen_parameter
from gemmsmith.interop.torch.tensors import to_tensor

Model = TypeVar("Model", bound=nn.Module)


def optimize(model: Model, weights: str | None = None) -> Model:
    """Change a model in place, so that its linear layers run on our kernels, and return it.

    With `weights="int8"` or `"int4"` their weights are quantised and frozen too, but for tied ones.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"optimize takes a torch.nn.Module, not {type(model).__name__}")
    if weights is not None and weights not in SCHEMES:
        raise ValueError(f"weights is {weights!r}; choose None, 'int8' or 'int4'")
    layers = {name: layer for name, layer in model.named_modules() if _optimized_class(layer)}
    for name, layer in layers.items():
        _check(f"layer {name!r}" if name else "the layer", layer._parameters.get("weight"), weights)
    tied = _tied(model) if weights else set()
    for layer in layers.values():
        layer.__class__ = kind = _optimized_class(layer)  # its hooks and all references to it hold
        weight = layer._parameters.get("weight")
        if weights and weight is not None and _can_quantize(weight) and id(weight) not in tied:
            layer.weight = QuantizedWeight.of(weight.detach(), weights, kind._is_transposed)
    return model


def _optimized_class(layer: nn.Module) -> Any:
    """None for a subclass, which may do anything with its weight."""
    kind = type(layer)
    if kind is getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None):
        return conv1d_class()
    return Linear if kind is nn.Linear else kind if issubclass(kind, Optimized) else None


def conv1d_class() -> type[Optimized]:
    from gemmsmith.interop.torch.transformers_layers import Conv1D

    return Conv1D


def _check(name: str, weight: Tensor | None, scheme: str | None) -> None:
    if isinstance(weight, QuantizedWeight) and weight.scheme != scheme:
        raise ValueError(
            f"weights is {scheme!r}, but {name} is already {weight.scheme}, and its original "
            "values are gone; optimize a fresh copy of the model"
        )
    if scheme and weight is not None and not weight.is_cpu:
        raise ValueError(f"weights are quantised on the CPU only, but {name} is on {weight.device}")


def _can_quantize(weight: Tensor) -> bool:
    return is_dense(weight) and weight.dtype in FLOATS and weight.ndim == 2


def _tied(model: nn.Module) -> set[int]:
    """The ids of the tensors whose memory overlaps another's, or that two modules hold."""
    held = (chain(x._parameters.values(), x._buffers.values()) for x in model.modules())
    tensors = (x for x in chain.from_iterable(held) if x is not None and is_dense(x) and x.numel())
    tied: set[int] = set()
    reach, furthest = 0, 0
    for start, stop, identity in sorted((x.data_ptr(), _end(x), id(x)) for x in tensors):
        if start < reach:
            tied |= {identity, furthest}
        reach, furthest = max((reach, furthest), (stop, identity))
    return tied


def _end(x: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr() + (last + 1) * x.element_size()


class PackedLinear(nn.Module):
    """The layer that pickles of release 0.1.0 name, by this path. Loads as one of `layers`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        packed, scheme, is_transposed = map(state.pop, ("_packed", "_scheme", "_is_transposed"))
        dtype, *_ = (state.pop(name, None) for name in ("_dtype", "_key", "_outputs"))
        if packed is not None and scheme:
            weight = frozen_parameter(packed, scheme, is_transposed, dtype)
        elif packed is not None:  # whether it was trainable is not stored, so it follows its bias
            values, bias = to_tensor(np.asarray(packed)), state["_parameters"]["bias"]
            values = torch.clone(
                values.T if is_transposed else values, memory_format=torch.contiguous_format
            )
            weight = nn.Parameter(values, bias is None or bias.requires_grad)
        if packed is not None:
            state["_parameters"] = {"weight": weight, **state["_parameters"]}
        self.__class__ = Linear if is_transposed else conv1d_class()  # type: ignore[assignment]
        self.__setstate__(state)
