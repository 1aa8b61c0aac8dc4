"""Losses over classes. They only reduce the logits, so a kernel need not store them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch.nn._reduction import legacy_get_string

from gemmsmith.graph import dtypes, indexing, logits, reductions, states
from gemmsmith.graph.dtypes import FLOAT64, INT64
from gemmsmith.graph.traced import Traced
from gemmsmith.interop.torch.functions.table import stands_for
from gemmsmith.interop.torch.promotion import converted, floats, result_type


@stands_for(F.cross_entropy)
def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing is {label_smoothing}, but must be from 0 to 1")
    reduction = _reduction(size_average, reduce, reduction)
    axis, weight, shape = _classes("cross_entropy", input, weight)
    z = Traced(logits.as_matrix(input.node, axis))
    peak, total = (Traced(x)[:, 0] for x in states.reduce("logsumexp", z.node, 1))
    wide, classes = peak.astype(dtypes.carried(z.dtype)), z.shape[1]
    excess = np.log(total).astype(wide.dtype) + (wide - wide)  # NaN beside an infinite logit

    def surprise(shares: Any) -> Any:
        """The sum over the classes of these shares of `-log_softmax(z)`."""
        mass = classes if shares is None else shares.sum(-1, FLOAT64)
        terms = z if shares is None else converted(z, wide.dtype) * shares
        summed = Traced(states.reduce("sum", terms.node, 1)[0])[:, 0]
        return (wide.astype(FLOAT64) * mass - summed + excess * mass).astype(wide.dtype)

    if target.shape == input.shape and dtypes.is_float(target.dtype):
        if ignore_index >= 0:
            raise ValueError("ignore_index needs targets that are classes, not probabilities")
        shares = np.moveaxis(target, axis, -1).reshape(z.shape).astype(wide.dtype)
        shares = shares * (1 - label_smoothing) + label_smoothing / classes
        losses = surprise(shares if weight is None else shares * weight)
        return _reduced(losses, np.ones_like(losses), reduction, shape, result_type(input, target))
    picked, counts, is_kept = _picked(z, target, weight, ignore_index, shape)
    losses = counts * (wide - picked + excess)
    if label_smoothing:
        losses = (1 - label_smoothing) * losses + label_smoothing / classes * surprise(weight)
    return _reduced(np.where(is_kept, losses, 0), counts, reduction, shape, input.dtype)


@stands_for(F.nll_loss)
def nll_loss(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
) -> Any:
    reduction = _reduction(size_average, reduce, reduction)
    axis, weight, shape = _classes("nll_loss", input, weight)
    z = np.moveaxis(input, axis, -1).reshape(math.prod(shape), input.shape[axis])
    picked, counts, is_kept = _picked(z, target, weight, ignore_index, shape)
    return _reduced(np.where(is_kept, -counts * picked, 0), counts, reduction, shape, input.dtype)


def _reduction(size_average: Any, reduce: Any, reduction: str) -> str:
    if size_average is not None or reduce is not None:
        return legacy_get_string(size_average, reduce)
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"reduction is {reduction!r}; choose 'none', 'mean' or 'sum'")
    return reduction


def _classes(name: str, x: Any, weight: Any) -> tuple[int, Any, tuple[int, ...]]:
    """Their axis, their weights, and the shape of the targets."""
    axis = min(floats(x, name).ndim, 2) - 1
    if axis < 0 or not x.shape[axis]:
        raise ValueError(f"{name} needs an axis of classes, and shape {x.shape} has none")
    if weight is not None and weight.shape != (x.shape[axis],):
        raise ValueError(f"{x.shape[axis]} classes cannot have weights of shape {weight.shape}")
    weight = None if weight is None else converted(floats(weight, name), dtypes.carried(x.dtype))
    return axis, weight, (*x.shape[:axis], *x.shape[axis + 1 :])


def _picked(z: Any, target: Any, weight: Any, ignored: int, shape: Any) -> tuple[Any, Any, Any]:
    """Each row's score for its class, how much the row counts, and whether it counts at all."""
    if target.dtype not in (INT64, np.uint8):
        raise TypeError(f"classes must be int64 or uint8, not {target.dtype}")
    if target.shape != shape and (shape or target.shape != (1,)):
        raise ValueError(f"the targets must have shape {shape}, not {target.shape}")
    labels, dtype = converted(target, INT64).reshape(math.prod(shape)), dtypes.carried(z.dtype)
    is_kept = labels != ignored
    places: Any = np.where(is_kept, labels, 0)
    picked = Traced(reductions.take_along_axis(z.node, places[:, None].node, 1, wraps=False))
    counts = converted(is_kept, dtype)
    if weight is not None:
        checked = indexing.checked(places.node, z.shape[1], wraps=False)
        counts = np.where(is_kept, Traced(indexing.take(weight.node, checked, 0)), 0)
    return converted(picked[:, 0], dtype), counts, is_kept


def _reduced(losses: Any, counts: Any, reduction: str, shape: Any, dtype: Any) -> Any:
    if reduction == "none":
        return converted(losses.reshape(shape), dtype)
    total = losses.sum(dtype=FLOAT64)
    return converted(total if reduction == "sum" else total / counts.sum(dtype=FLOAT64), dtype)
