"""Activations, losses and small helpers that are formulas of other operations."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import gemmsmith as gs
from gemmsmith.graph import dtypes, elementwise, joins, views
from gemmsmith.graph.errors import case_refusal
from gemmsmith.graph.traced import Traced
from gemmsmith.interop.torch.functions.elementwise import add, clamp, div, scaled, sub
from gemmsmith.interop.torch.functions.products import by_channel
from gemmsmith.interop.torch.functions.table import stands_for
from gemmsmith.interop.torch.functions.views import axis_of, chunk
from gemmsmith.interop.torch.promotion import applied, converted, fitted, floats, promoted

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _times(x: Any, y: Any) -> Any:
    return applied(np.multiply, x, y)


@stands_for("F.glu")
def _glu(input: Any, dim: int = -1) -> Any:
    if not input.ndim or input.shape[axis_of(input, dim)] % 2:
        raise ValueError(f"glu cannot halve axis {dim} of shape {input.shape}")
    values, gates = chunk(floats(input, "glu"), 2, dim)
    return values * gs.sigmoid(gates)


def _exponential_below(x: Any, alpha: float, width: float = 1) -> Any:
    """A large `x` never reaches the exponential, whose overflow would spoil the gradient."""
    below = np.where(floats(x, "elu") > 0, converted(0, x.dtype), x)
    return np.where(x > 0, x, scaled(np.expm1(below if width == 1 else div(below, width)), alpha))


stands_for("F.elu")(lambda input, alpha=1.0: _exponential_below(input, alpha))
stands_for("F.celu", "celu")(lambda input, alpha=1.0: _exponential_below(input, alpha, alpha))
stands_for("F.selu", "selu")(
    lambda input: scaled(_exponential_below(input, _SELU_ALPHA), _SELU_SCALE)
)
stands_for(F.logsigmoid)(lambda input: -gs.softplus(-floats(input, "logsigmoid")))


@stands_for(F.hardsigmoid)
def _hardsigmoid(input: Any) -> Any:
    zero, one = (converted(x, input.dtype) for x in (0, 1))
    line = div(add(floats(input, "hardsigmoid"), 3), 6)
    return np.where(input <= -3, zero, np.where(input >= 3, one, line))


@stands_for(F.threshold, torch.threshold)
def _threshold(input: Any, threshold: float, value: float) -> Any:
    return np.where(input <= converted(threshold, input.dtype), fitted(value, input.dtype), input)


@stands_for(F.hardshrink, torch.Tensor.hardshrink)
def _hardshrink(input: Any, lambd: float = 0.5) -> Any:
    return np.where(abs(floats(input, "hardshrink")) <= lambd, converted(0, input.dtype), input)


@stands_for(F.softshrink)
def _softshrink(input: Any, lambd: float = 0.5) -> Any:
    if lambd < 0:
        raise ValueError(f"lambd is {lambd}, but must not be negative")
    kept = _hardshrink(input, lambd)
    return kept - scaled(np.sign(kept), lambd)


@stands_for("xlogy", torch.special.xlogy)
def _xlogy(input: Any, other: Any) -> Any:
    """It is 0 where the factor is, unless the other is NaN."""
    x, y = promoted(input, other, to_float=True)
    is_moot = (x == 0) & ((y <= 0) | (y == np.inf))
    return x * np.log(np.where(is_moot, converted(1, y.dtype), y))


@stands_for("prelu")
def _prelu(input: Any, weight: Any) -> Any:
    channels = input.shape[1] if input.ndim > 1 else 1
    slope = weight.reshape(()) if weight.size == 1 else by_channel(weight, channels, input.ndim)
    return np.where(floats(input, "prelu") > 0, input, converted(_times(input, slope), input.dtype))


stands_for("clamp_min")(lambda input, min: clamp(input, min=min))
stands_for("clamp_max")(lambda input, max: clamp(input, max=max))


@stands_for("addcmul")
def _addcmul(input: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Any:
    x, y, z = promoted(input, tensor1, tensor2)
    return x + scaled(y, value) * z


@stands_for("addcdiv")
def _addcdiv(input: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Any:
    x, y, z = promoted(input, tensor1, tensor2)
    return x + floats(scaled(y, value), "addcdiv") / z


@stands_for("lerp")
def _lerp(input: Any, end: Any, weight: Any) -> Any:
    """From the nearer end, so that a weight of 0 or 1 gives that end exactly."""
    start, stop, share = promoted(floats(input, "lerp"), end, weight)
    from_stop = stop - (stop - start) * sub(1, share)
    return np.where(abs(share) < 0.5, start + share * (stop - start), from_stop)


@stands_for("nan_to_num")
def _nan_to_num(input: Any, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Any:
    if input.dtype.kind == "c":
        raise elementwise.complex_refusal("torch.nan_to_num")
    if not dtypes.rank(input.dtype):
        return input.copy()
    largest, x = torch.finfo(getattr(torch, input.dtype.name)).max, input
    for is_it, given, usual in (
        (np.isnan(input), nan, 0),
        (input == np.inf, posinf, largest),
        (input == -np.inf, neginf, -largest),
    ):
        x = np.where(is_it, fitted(usual if given is None else given, input.dtype), x)
    return x


@stands_for(torch.complex)
def _complex(real: Any, imag: Any) -> Any:
    if real.dtype != imag.dtype or real.dtype not in (dtypes.FLOAT32, dtypes.FLOAT64):
        raise TypeError(f"complex parts are float32 or float64, not {real.dtype} and {imag.dtype}")
    shape = elementwise.broadcast(real.shape, imag.shape)
    return Traced(
        elementwise.complex_from(*(views.broadcast_to(x.node, shape) for x in (real, imag)))
    )


stands_for(torch.polar)(lambda abs, angle: _complex(abs * np.cos(angle), abs * np.sin(angle)))


@stands_for(torch.view_as_complex)
def _view_as_complex(input: Any) -> Any:
    if input.shape[-1:] != (2,):
        raise ValueError(f"shape {input.shape} does not end in pairs")
    return input.viewed(lambda _: _complex(input[..., 0], input[..., 1]).node)


@stands_for(torch.view_as_real)
def _view_as_real(input: Any) -> Any:
    if input.dtype.kind != "c":
        raise TypeError(f"a tensor of {input.dtype} has no imaginary part")
    return input.viewed(lambda _: joins.stack([input.real.node, input.imag.node], -1))


def _loss(
    of_each: Callable[..., Any], input: Any, target: Any, reduction: str = "mean", **options: Any
) -> Any:
    if any(options.pop(name, None) is not None for name in ("size_average", "reduce")):
        raise case_refusal("a loss", "with `size_average` or `reduce`", "Give `reduction`.")
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"reduction is {reduction!r}; choose 'none', 'mean' or 'sum'")
    each = floats(of_each(*promoted(input, target), **options), "a loss")
    return each if reduction == "none" else getattr(each, reduction)()


def _unweighted(of_difference: Callable[..., Any]) -> Callable[..., Any]:
    def of_each(x: Any, y: Any, weight: Any = None, **options: Any) -> Any:
        if weight is not None:
            raise case_refusal("a loss", "with `weight`", "Multiply the loss of each element.")
        return of_difference(x - y, **options)

    return of_each


def _huber(difference: Any, delta: float = 1.0) -> Any:
    if delta <= 0:
        raise ValueError(f"delta is {delta}, but must be positive")
    size = abs(difference)
    return np.where(size < delta, scaled(size * size, 0.5), scaled(sub(size, delta / 2), delta))


def _smooth_l1(difference: Any, beta: float = 1.0) -> Any:
    return div(_huber(difference, beta), beta) if beta else abs(difference)


def _of_logits(x: Any, y: Any, weight: Any = None, pos_weight: Any = None) -> Any:
    if x.shape != y.shape:
        raise ValueError(f"the target has shape {y.shape}, but the logits have {x.shape}")
    surprise = gs.softplus(-x)
    if pos_weight is not None:
        surprise = _times(surprise, add(_times(sub(pos_weight, 1), y), 1))
    each = add(sub(1, y) * x, surprise)
    return converted(each if weight is None else _times(each, weight), x.dtype)


@stands_for(F.kl_div)
def _kl_div(
    input: Any, target: Any, reduction: str = "mean", log_target: bool = False, **options: Any
) -> Any:
    def of_each(x: Any, y: Any) -> Any:
        return np.exp(y) * (y - x) if log_target else _xlogy(y, y) - y * x

    if reduction != "batchmean":
        return _loss(of_each, input, target, reduction, **options)
    return div(_loss(of_each, input, target, "sum", **options), len(input) if input.ndim else 1)


for _original, _of_each in (
    (F.mse_loss, _unweighted(np.square)),
    (F.l1_loss, _unweighted(np.abs)),
    (F.huber_loss, _unweighted(_huber)),
    (F.smooth_l1_loss, _unweighted(_smooth_l1)),
    (F.binary_cross_entropy_with_logits, _of_logits),
):
    stands_for(_original)(partial(_loss, _of_each))
