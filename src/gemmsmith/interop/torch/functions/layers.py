"""Softmax, normalisation and dropout."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import special

import gemmsmith as gs
from gemmsmith.graph import dtypes
from gemmsmith.graph.errors import case_refusal
from gemmsmith.interop.torch.functions.elementwise import add, rsqrt
from gemmsmith.interop.torch.functions.products import by_channel, with_bias
from gemmsmith.interop.torch.functions.table import stands_for
from gemmsmith.interop.torch.functions.views import axes_of
from gemmsmith.interop.torch.promotion import applied, cast, converted, floats


def _shifted(x: Any, dim: int | None, dtype: Any) -> tuple[Any, tuple[int, ...]]:
    """A softmax's input less its maximum, and the axis."""
    x = floats(cast(x, dtype), "softmax")
    axes = axes_of(x, dim if dim is not None else 0 if x.ndim in (0, 1, 3) else 1)
    return (x - x.max(axes, keepdims=True) if x.size else x), axes


@stands_for("softmax", F.softmax, special.softmax)
def softmax(input: Any, dim: Any = None, dtype: Any = None, _stacklevel: int = 0) -> Any:
    shifted, axes = _shifted(input, dim, dtype)
    powers = np.exp(shifted)
    return powers / powers.sum(axes, keepdims=True)


@stands_for("log_softmax", F.log_softmax, special.log_softmax)
def log_softmax(input: Any, dim: Any = None, dtype: Any = None, _stacklevel: int = 0) -> Any:
    shifted, axes = _shifted(input, dim, dtype)
    return shifted - gs.logsumexp(shifted, axes, keepdims=True)


def _affine(x: Any, weight: Any, bias: Any) -> Any:
    scaled = x if weight is None else converted(applied(np.multiply, x, weight), x.dtype)
    return with_bias(scaled, bias)


def _normalised_axes(name: str, x: Any, normalized_shape: Any, *others: Any) -> tuple[int, ...]:
    shape = tuple(np.ravel(normalized_shape).tolist())
    shapes = [x.shape[-len(shape) :], *(each.shape for each in others if each is not None)]
    if not shape or any(each != shape for each in shapes):
        raise ValueError(f"{name} over shape {shape} was given shapes {shapes}")
    return tuple(range(-len(shape), 0))


def layer_norm_with_statistics(
    x: Any, normalized_shape: Any, weight: Any, bias: Any, eps: float
) -> tuple[Any, Any, Any]:
    """The result, the mean and the reciprocal of the standard deviation."""
    axes = _normalised_axes("layer_norm", x, normalized_shape, weight, bias)
    mean = floats(x, "layer_norm").mean(axes, keepdims=True)
    centred = x - mean
    scale = rsqrt(add(np.square(centred).mean(axes, keepdims=True), eps))
    return _affine(centred * scale, weight, bias), mean, scale


@stands_for(F.layer_norm, torch.layer_norm)
def _layer_norm(
    input: Any,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    return layer_norm_with_statistics(input, normalized_shape, weight, bias, eps)[0]


@stands_for(F.rms_norm, torch.rms_norm)
def _rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    axes = _normalised_axes("rms_norm", input, normalized_shape, weight)
    mean = np.square(floats(input, "rms_norm")).mean(axes, keepdims=True)
    if eps is None:
        eps = float(np.finfo(dtypes.carried(input.dtype)).eps)
    return _affine(input * rsqrt(add(mean, eps)), weight, None)


@stands_for(F.group_norm, torch.group_norm)
def _group_norm(
    input: Any,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Any:
    if input.ndim < 2 or num_groups < 1 or input.shape[1] % num_groups:
        raise ValueError(f"the channels of shape {input.shape} do not make {num_groups} groups")
    groups = input.reshape(len(input), num_groups, math.prod(input.shape[1:]) // num_groups)
    normalised = _layer_norm(groups, groups.shape[-1], eps=eps).reshape(input.shape)
    return _affine(normalised, *(by_channel(x, input.shape[1], input.ndim) for x in (weight, bias)))


@stands_for(F.batch_norm)
def batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if training:
        way_out = "Call `.eval()` on the model, or do this step outside the fused function."
        raise case_refusal("F.batch_norm", "in training, when it updates its statistics", way_out)
    if running_mean is None or running_var is None or eps < 0:
        raise ValueError("batch_norm needs running statistics, and an `eps` that is not negative")
    if not input.size:
        return input.copy()
    mean, variance, weight, bias = (
        by_channel(each, input.shape[1], input.ndim)
        for each in (running_mean, running_var, weight, bias)
    )
    scale = applied(np.divide, 1 if weight is None else weight, np.sqrt(add(variance, eps)))
    return _affine(with_bias(floats(input, "batch_norm"), -mean), scale, bias)


@stands_for(torch.batch_norm)
def _batch_norm_with_weights_first(
    input: Any,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Any:
    return batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)


@stands_for(
    F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout
)
def dropout(input: Any, p: float = 0.5, training: bool = True) -> Any:
    if not 0 <= p <= 1:
        raise ValueError(f"dropout's probability is {p}, but must be from 0 to 1")
    if training and p:
        way_out = "Call `.eval()` on the model, or multiply by a mask that is an argument."
        raise case_refusal("F.dropout", "in training", way_out)
    return input


@stands_for("dropout")
def dropout_if(input: Any, p: float, train: bool) -> Any:
    return dropout(input, p, train)
