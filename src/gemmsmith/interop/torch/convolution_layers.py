"""What `optimize` makes of convolutions. Like a linear layer, each reads its filter in place."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._prims_common import suggest_memory_format

import gemmsmith as gs
from gemmsmith.api.fused import named
from gemmsmith.interop.torch import linear

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _trace_convolution(x: Any, weight: Any, bias: Any, *settings: Any) -> Any:
    stride, padding, dilation, groups, algorithm = settings
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    y = gs.conv(x, weight, **options, algorithm=algorithm)
    return y if bias is None else y + bias.reshape(-1, *[1] * (x.ndim - 2))


_kernel = named("conv", _trace_convolution)


class _Convolution(nn.modules.conv._ConvNd):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return self._conv_forward(input, self.weight, self.bias)
        return _forward(self, input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, on gemmsmith"  # type: ignore[no-untyped-call]


def _forward(layer: _Convolution, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if linear.is_eager() and _fits(x, weight, bias):
        with suppress(ValueError):  # PyTorch has its own words for shapes that do not agree
            return _convolved(layer, x, weight, bias)
    return layer._conv_forward(x, weight, bias)


def _fits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if not (linear.is_dense(weight) and weight.dtype in linear.FLOATS):
        return False
    form = weight.dtype, weight.device
    if not (linear.matches(x, *form) and x.numel() and weight.ndim - x.ndim in (0, 1)):
        return False
    return bias is None or (linear.matches(bias, *form) and bias.shape == weight.shape[:1])


def _convolved(layer: _Convolution, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The result is laid out as PyTorch's would be, so that the same views of it are possible."""
    if x.ndim < weight.ndim:
        return _convolved(layer, x[None], weight, bias)[0]
    padding: Any = layer.padding
    if layer.padding_mode != "zeros":
        x, padding = F.pad(x, layer._reversed_padding_repeated_twice, layer.padding_mode), 0
    layout = torch.contiguous_format
    if x.ndim > 3 and (_has_channels_last(x) or _has_channels_last(weight)):
        layout = _CHANNELS_LAST[x.ndim]
    algorithm = "tf32" if linear.allows_tf32(x, torch.backends.cudnn) else None
    settings = layer.stride, padding, layer.dilation, layer.groups, algorithm
    y: Tensor = _kernel(x.contiguous(memory_format=layout), weight, bias, *settings)
    return y.contiguous(memory_format=layout)


def _has_channels_last(x: Tensor) -> bool:
    return x.stride(1) < x.stride(-1) and suggest_memory_format(x) is not torch.contiguous_format


class Conv1d(_Convolution, nn.Conv1d):
    __module__ = "gemmsmith.torch"


class Conv2d(_Convolution, nn.Conv2d):
    __module__ = "gemmsmith.torch"


class Conv3d(_Convolution, nn.Conv3d):
    __module__ = "gemmsmith.torch"


CLASSES: dict[type, type] = {nn.Conv1d: Conv1d, nn.Conv2d: Conv2d, nn.Conv3d: Conv3d}
