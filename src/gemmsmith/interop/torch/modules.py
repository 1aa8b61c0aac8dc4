"""`optimize`: a model's layers, put on our kernels and perhaps quantised."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from gemmsmith.interop.torch import convolution_layers, decoders, experts
from gemmsmith.interop.torch.layers import Linear, Optimized
from gemmsmith.interop.torch.linear import FLOATS, is_dense
from gemmsmith.interop.torch.quantized import QuantizedWeight, frozen_parameter
from gemmsmith.interop.torch.quantizing import SCHEMES, most_sensitive
from gemmsmith.interop.torch.tensors import to_tensor

Model = TypeVar("Model", bound=nn.Module)

_CLASSES = {nn.Linear: Linear, **convolution_layers.CLASSES}


class _Slot(NamedTuple):
    """Where a weight that may be quantised is. `path` is its layer's, in the model."""

    path: str
    layer: nn.Module
    name: str

    @property
    def weight(self) -> Any:
        return self.layer._parameters[self.name]

    @property
    def called(self) -> str:
        return f"layer {self.path!r}" if self.path else "the layer"

    @property
    def is_adapter(self) -> bool:
        """By the names that PEFT, and others after it, give to what they train."""
        names = self.path.lower().split(".")
        return any(x.startswith("lora_") or x in ("lora", "modules_to_save") for x in names)


def optimize(model: Model, weights: str | None = None) -> Model:
    """Change a model in place, so that its layers run on our kernels, and return it.

    With `weights="int8"` or `"int4"`, the weights of its linear layers and experts are quantised
    and frozen too, but for tied ones and LoRA adapters.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"optimize takes a torch.nn.Module, not {type(model).__name__}")
    if weights is not None and weights not in SCHEMES:
        raise ValueError(f"weights is {weights!r}; choose None, 'int8' or 'int4'")
    slots = list(_slots(model))
    _check(slots, weights)
    for layer in model.modules():
        if kind := _optimized_class(layer):
            layer.__class__ = kind  # its hooks and all references to it hold
    if weights:
        tied = _tied(model)
        _quantize([x for x in slots if _can_quantize(x) and id(x.weight) not in tied], weights)
    return model


def _optimized_class(layer: nn.Module) -> Any:
    """None for a subclass, which may do anything with its weight."""
    kind = type(layer)
    if issubclass(kind, Optimized):
        return kind
    if kind is getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None):
        return conv1d_class()
    return _CLASSES.get(kind) or experts.class_for(layer) or decoders.class_for(layer)


def conv1d_class() -> type[Optimized]:
    from gemmsmith.interop.torch.transformers_layers import Conv1D

    return Conv1D


def _slots(model: nn.Module) -> Iterator[_Slot]:
    for path, layer in model.named_modules():
        names = getattr(_optimized_class(layer), "_WEIGHTS", ())
        yield from (_Slot(path, layer, x) for x in names if layer._parameters.get(x) is not None)


def _check(slots: list[_Slot], scheme: str | None) -> None:
    """A checkpoint's weights stay as they are. Beside "int4", some weights have 8 bits."""
    ours = [x for x in slots if getattr(x.weight, "scheme", None) in SCHEMES]
    narrowest = min(ours, key=lambda x: x.weight.scheme, default=None)
    if narrowest and narrowest.weight.scheme != scheme:
        raise ValueError(
            f"weights is {scheme!r}, but {narrowest.called} is already {narrowest.weight.scheme}, "
            "and its original values are gone; optimize a fresh copy of the model"
        )
    for slot in slots if scheme else ():
        if (device := slot.weight.device).type not in ("cpu", "cuda"):
            raise ValueError(
                f"weights are quantised on the CPU or a GPU only, but {slot.called} is on {device}"
            )


def _can_quantize(slot: _Slot) -> bool:
    weight, axes = slot.weight, 3 if isinstance(slot.layer, experts.Experts) else 2
    is_matrix = is_dense(weight) and weight.dtype in FLOATS and weight.ndim == axes
    return is_matrix and not slot.is_adapter


def _quantize(slots: list[_Slot], scheme: str) -> None:
    """Each weight's floats are freed before the next is read."""
    wide = most_sensitive([x.weight.numel() for x in slots])
    for slot, is_wide in zip(slots, wide, strict=True):
        form: Any = "int8" if is_wide else scheme, slot.layer._is_transposed
        setattr(slot.layer, slot.name, QuantizedWeight.of(slot.weight.detach(), *form))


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
