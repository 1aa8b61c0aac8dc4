"""The layers that `optimize` leaves in a model."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gemmsmith.interop.torch import quantized
from gemmsmith.interop.torch.linear import FLOATS, linear
from gemmsmith.interop.torch.quantized import QuantizedWeight


class Optimized(nn.Module):
    """Their common base. Unless its weight is quantised, such a layer has no state of its own."""

    __constants__ = ["_is_transposed"]  # for TorchScript  # noqa: RUF012
    _is_transposed = True  # whether the weight is (outputs, inputs)

    if TYPE_CHECKING:  # TorchScript would fail to read these
        weight: Tensor
        bias: Any

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return F.linear(
                input, self.weight if self._is_transposed else self.weight.t(), self.bias
            )
        weight = self.weight
        if type(weight) is QuantizedWeight and weight.is_transposed == self._is_transposed:
            return quantized.apply(input, weight, self.bias)
        return linear(input, weight, self.bias, self._is_transposed)

    def _quantized_weight(self) -> Any:
        weight: Any = self._parameters.get("weight")
        return weight if isinstance(weight, QuantizedWeight) else None

    def _remark(self) -> str:
        weight = self._quantized_weight()
        return "on gemmsmith" if weight is None else f"{weight.scheme} on gemmsmith"

    def __setattr__(self, name: str, value: Any) -> None:
        """A parameter is taken as it is, so that it can be tied. Another tensor is copied."""
        is_values = isinstance(value, Tensor) and not isinstance(value, nn.Parameter)
        if name == "weight" and is_values and (old := self._parameters.get(name)) is not None:
            if isinstance(old, QuantizedWeight):
                value = QuantizedWeight.of(value.detach().clone(), old.scheme, old.is_transposed)
            else:
                value = nn.Parameter(value.detach().clone(), old.requires_grad)
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """What `.to` and `.half` call. A quantised weight keeps its codes."""
        if (weight := self._quantized_weight()) is None:
            return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        wanted = fn(torch.empty(0, dtype=weight.dtype, device="cpu"))
        if not wanted.is_cpu or wanted.dtype not in FLOATS:
            raise RuntimeError(
                "a quantised weight stands for floats on the CPU, "
                f"and cannot become {wanted.dtype} on {wanted.device}"
            )
        self._parameters["weight"] = None
        try:
            return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            is_same = wanted.dtype == weight.dtype
            self._parameters["weight"] = weight if is_same else weight.as_dtype(wanted.dtype)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if (weight := self._quantized_weight()) is not None and not keep_vars:
            destination[f"{prefix}weight"] = weight.for_state_dict()

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """A quantised layer stays so with `assign=True`."""
        old = self._quantized_weight()
        super()._load_from_state_dict(*args, **kwargs)
        if old is not None and self._quantized_weight() is None:
            self.weight = QuantizedWeight.of(
                self.weight.detach().cpu(), old.scheme, old.is_transposed
            )


class Linear(Optimized, nn.Linear):
    """An `nn.Linear` that runs on our kernels."""

    __module__ = "gemmsmith.torch"

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._remark()}"
