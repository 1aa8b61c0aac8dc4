"""Norms of vectors, and distances between them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from gemmsmith.graph.errors import AFTERWARDS, case_refusal
from gemmsmith.interop.torch.functions.table import stands_for
from gemmsmith.interop.torch.functions.views import axes_of
from gemmsmith.interop.torch.promotion import applied, cast, converted, floats, promoted


def norm_of(x: Any, p: float, axes: tuple[int, ...] | None, keepdim: bool = False) -> Any:
    """A zero vector has a gradient of zero, as in PyTorch."""
    magnitudes = np.abs(x)
    if abs(p) == math.inf and x.size:
        return (np.max if p > 0 else np.min)(magnitudes, axes, keepdims=keepdim)
    if p in (0, 1, math.inf):
        terms = np.where(magnitudes == 0, magnitudes * 0, 1) if p == 0 else magnitudes
        return converted(terms, magnitudes.dtype).sum(axes, keepdims=keepdim)
    if p < 1:
        raise case_refusal("a norm", "with `p` below 1", "Write it out with `abs`, `**` and `sum`.")
    total = (magnitudes**p).sum(axes, keepdims=keepdim)
    zero, one = (converted(number, total.dtype) for number in (0, 1))
    return np.where(total == 0, zero, np.where(total == 0, one, total) ** (1 / p))


@stands_for(torch.linalg.vector_norm)
def _vector_norm(
    x: Any, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    is_whole = dim is None or (isinstance(dim, list | tuple) and not dim)
    return norm_of(
        floats(cast(x, dtype), "norm"), ord, None if is_whole else axes_of(x, dim), keepdim
    )


@stands_for("norm")
def _norm(
    input: Any, p: Any = "fro", dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    if p == "nuc":
        raise case_refusal("a norm", "of matrices", AFTERWARDS)
    return _vector_norm(input, 2 if p in ("fro", None) else p, dim, keepdim, dtype=dtype)


@stands_for(torch.linalg.norm)
def _linalg_norm(
    A: Any, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    axes = A.ndim if dim is None else np.size(dim)
    if axes not in ((2,) if ord == "fro" else (1, 2)) and (dim, ord) != (None, None):
        raise ValueError(f"a norm of order {ord} cannot take {axes} axes of shape {A.shape}")
    if axes == 2 and ord not in (None, "fro"):
        raise case_refusal("a norm", "of matrices", "Write it out with `abs`, `sum` and `amax`.")
    return _norm(A, ord, dim, keepdim, dtype)


@stands_for(torch.cdist)
def cdist(x1: Any, x2: Any, p: float = 2.0, compute_mode: str = "") -> Any:
    """Differences are always taken, whatever `compute_mode` says."""
    if min(x1.ndim, x2.ndim) < 2 or x1.shape[-1] != x2.shape[-1] or p < 0:
        raise ValueError(f"shapes {x1.shape} and {x2.shape} have no distances of order {p}")
    x, y = promoted(floats(x1, "cdist"), floats(x2, "cdist"))
    return norm_of(x[..., None, :] - y[..., None, :, :], p, (-1,))


@stands_for(F.pairwise_distance)
def _pairwise_distance(
    x1: Any, x2: Any, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Any:
    return _vector_norm(applied(np.add, applied(np.subtract, x1, x2), eps), p, -1, keepdim)


def _unit(x: Any, p: float, dim: Any, eps: float) -> Any:
    norm = norm_of(floats(x, "normalize"), p, axes_of(x, dim), keepdim=True)
    return converted(applied(np.divide, x, applied(np.maximum, norm, eps)), x.dtype)


stands_for(F.normalize)(lambda input, p=2.0, dim=1, eps=1e-12: _unit(input, p, dim, eps))


@stands_for(F.cosine_similarity)
def _cosine_similarity(x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> Any:
    x, y = promoted(x1, x2)
    shape = np.broadcast_shapes(x.shape, y.shape)
    x, y = (_unit(np.broadcast_to(each, shape), 2, dim, eps) for each in (x, y))
    return (x * y).sum(axes_of(x, dim))
