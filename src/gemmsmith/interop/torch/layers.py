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
from gemmsmith.interop.torch.symbols import STAND_INS, Symbol

_ONLY_WEIGHT: tuple[str, ...] = ("weight",)


class Optimized(nn.Module):
    """Their common base. Unless a weight is quantised, such a layer has no state of its own."""

    __constants__ = ["_is_transposed"]  # for TorchScript  # noqa: RUF012
    _is_transposed = True  # whether a weight is (outputs, inputs)
    _WEIGHTS = _ONLY_WEIGHT  # those that may be quantised

    def _quantized_weights(self) -> dict[str, QuantizedWeight]:
        parameters: dict[str, Any] = self._parameters
        return {name: x for name, x in parameters.items() if isinstance(x, QuantizedWeight)}

    def _remark(self) -> str:
        schemes = " and ".join(sorted({x.scheme for x in self._quantized_weights().values()}))
        return f"{schemes} on gemmsmith".lstrip()

    def __setattr__(self, name: str, value: Any) -> None:
        """A parameter is taken as it is, so that it can be tied. Another tensor is copied."""
        is_values = isinstance(value, Tensor) and not isinstance(value, nn.Parameter)
        if name in self._WEIGHTS and is_values and (old := self._parameters.get(name)) is not None:
            if isinstance(old, QuantizedWeight):
                value = old.holding(value.detach().clone())
            else:
                value = nn.Parameter(value.detach().clone(), old.requires_grad)
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """What `.to` and `.half` call. A quantised weight keeps its codes."""
        moved = {name: _moved(weight, fn) for name, weight in self._quantized_weights().items()}
        self._parameters.update(dict.fromkeys(moved))
        try:
            return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._parameters.update(moved)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, weight in () if keep_vars else self._quantized_weights().items():
            destination[prefix + name] = weight.for_state_dict()

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """A quantised layer stays so with `assign=True`."""
        before = self._quantized_weights()
        super()._load_from_state_dict(*args, **kwargs)
        for name in before.keys() - self._quantized_weights():
            setattr(self, name, before[name].holding(getattr(self, name).detach().clone()))


def _moved(weight: QuantizedWeight, fn: Callable[[Tensor], Tensor]) -> Any:
    wanted = fn(torch.empty(0, dtype=weight.dtype, device=weight.device))
    if not (wanted.is_cpu or wanted.is_cuda) or wanted.dtype not in FLOATS:
        raise RuntimeError(
            "a quantised weight stands for floats on the CPU or a GPU, "
            f"and cannot become {wanted.dtype} on {wanted.device}"
        )
    is_same = (wanted.dtype, wanted.device) == (weight.dtype, weight.device)
    return weight if is_same else weight.like(wanted)


class Product(Optimized):
    """A layer that multiplies by one matrix."""

    if TYPE_CHECKING:  # TorchScript would fail to read these
        weight: Tensor
        bias: Any

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return F.linear(
                input, self.weight if self._is_transposed else self.weight.t(), self.bias
            )
        weight = self.weight
        if type(input) is Symbol or (not torch.compiler.is_compiling() and STAND_INS.get()):
            return F.linear(input, weight if self._is_transposed else weight.T, self.bias)
        if type(weight) is QuantizedWeight and weight.is_transposed == self._is_transposed:
            return quantized.apply(input, weight, self.bias)
        return linear(input, weight, self.bias, self._is_transposed)


class Linear(Product, nn.Linear):
    """An `nn.Linear` that runs on our kernels."""

    __module__ = "gemmsmith.torch"

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._remark()}"
