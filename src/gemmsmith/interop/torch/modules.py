"""`optimize`: a model's linear layers, with their weights packed for inference."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np
import torch

import gemmsmith as gs
from gemmsmith.api.fused import named
from gemmsmith.interop.torch import calls
from gemmsmith.interop.torch.read_only import ReadOnly
from gemmsmith.interop.torch.tensors import to_array, to_tensor

Model = TypeVar("Model", bound=torch.nn.Module)

_SCHEMES: dict[str, tuple[str, tuple[int | None, int]]] = {
    "int8": ("int8", (None, 1)),
    "int4": ("uint4", (32, 1)),
}
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_keys = itertools.count()
PACKED: WeakValueDictionary[int, gs.Packed] = WeakValueDictionary()
"""By the keys that stand for them in a compiled graph, which can hold only numbers and tensors."""


def optimize(model: Model, weights: str | None = None) -> Model:
    """Change a model in place, so that its linear layers run on packed weights, and return it.

    With `weights="int8"` or `"int4"` they are quantised too. A tied weight stays as it is.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"optimize takes a torch.nn.Module, not {type(model).__name__}")
    if weights is not None and weights not in _SCHEMES:
        raise ValueError(f"weights is {weights!r}; choose None, 'int8' or 'int4'")
    owners = Counter(
        parameter.untyped_storage().data_ptr()
        for module in model.modules()
        for parameter in module.parameters(recurse=False)
    )
    for module in filter(_is_linear, model.modules()):
        is_tied = owners[module.get_parameter("weight").untyped_storage().data_ptr()] > 1
        PackedLinear.take_over(module, weights, is_tied)
    return model


def _is_linear(module: torch.nn.Module) -> bool:
    """A subclass may do anything with its weight, so it is left alone."""
    kind, weight = type(module), module._parameters.get("weight")
    is_conv1d = kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")
    if weight is None or not (kind is torch.nn.Linear or is_conv1d):
        return False
    return weight.is_cpu and weight.dtype in _DTYPES


def _trace_linear(x: Any, w: Any, bias: Any) -> Any:
    y = x @ w
    return y if bias is None else y + bias


_linear = named("linear", _trace_linear)


@torch.library.custom_op("gemmsmith::linear", mutates_args=())
def linear_by_key(
    x: torch.Tensor, key: int, bias: torch.Tensor | None, outputs: int
) -> torch.Tensor:
    return _linear(x, PACKED[key], bias)  # type: ignore[no-any-return]


@linear_by_key.register_fake
def _(x: torch.Tensor, key: int, bias: torch.Tensor | None, outputs: int) -> torch.Tensor:
    return x.new_empty(*x.shape[:-1], outputs)


class PackedLinear(torch.nn.Module):
    """`weight` is a read-only stand-in for the packed values, unless it is tied."""

    _packed: gs.Packed | None
    _is_transposed: bool  # whether `weight` is (outputs, inputs)
    _scheme: str | None
    _dtype: torch.dtype

    @classmethod
    def take_over(cls, module: Any, scheme: str | None, is_tied: bool) -> None:
        """The module stays the same object, so that its hooks and all references to it hold."""
        module._is_transposed, module._scheme = type(module) is torch.nn.Linear, scheme
        module._packed, module.__class__ = None, cls
        if not is_tied:
            module._pack(module._parameters.pop("weight"))

    def _pack(self, weight: torch.Tensor) -> None:
        values = to_array(weight.T if self._is_transposed else weight)
        if self._scheme:
            format, block = _SCHEMES[self._scheme]
            values = gs.quantize(values, format, block=block)
        self._packed, self._dtype = gs.pack(values), weight.dtype
        self._register()

    def _register(self) -> None:
        if self._packed is not None:
            self._key, self._outputs = next(_keys), self._packed.shape[1]
            PACKED[self._key] = self._packed

    def _unpacked(self) -> torch.Tensor:
        weight: torch.Tensor = to_tensor(np.asarray(self._packed)).to(self._dtype)
        return weight.T.contiguous() if self._is_transposed else weight

    def forward(self, x: torch.Tensor) -> Any:
        if self._packed is None:
            weight = self.weight.T if self._is_transposed else self.weight
            return (_trace_linear if torch.compiler.is_compiling() else _linear)(
                x, weight, self.bias
            )
        if torch.compiler.is_compiling():
            return linear_by_key(x, self._key, self.bias, self._outputs)
        return calls.call(_linear, (x, self._packed, self.bias), {}, None)

    def __getattr__(self, name: str) -> Any:
        if name == "weight" and (packed := self.__dict__.get("_packed")) is not None:
            shape = packed.shape[:: -1 if self._is_transposed else 1]
            return ReadOnly(self._unpacked, shape, self._dtype)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and self._packed is not None:
            self._pack(value.detach())
        else:
            super().__setattr__(name, value)

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._register()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """What `.to` and `.half` call."""
        changed = fn(torch.empty(0, dtype=self._dtype)) if self._packed is not None else None
        if changed is not None and not changed.is_cpu:
            raise RuntimeError(f"packed weights stay on the CPU, and cannot go to {changed.device}")
        if changed is not None and changed.dtype != self._dtype:
            self._pack(fn(self._unpacked()))
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self._packed is not None:
            destination[f"{prefix}weight"] = self._unpacked()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state: Any,
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: Any,
        unexpected: Any,
        errors: Any,
    ) -> None:
        key, rest = f"{prefix}weight", dict(state)
        if self._packed is not None:
            if (weight := rest.pop(key, None)) is None:
                missing.append(key)
            elif weight.shape != self.weight.shape:
                errors.append(f"size mismatch for {key}: {weight.shape}, not {self.weight.shape}")
            else:
                self._pack(weight.detach().to("cpu", self._dtype))
        super()._load_from_state_dict(rest, prefix, metadata, strict, missing, unexpected, errors)

    def extra_repr(self) -> str:
        return "a tied weight" if self._packed is None else repr(self._packed)
