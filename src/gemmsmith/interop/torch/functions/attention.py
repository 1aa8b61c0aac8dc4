"""Scaled dot-product attention, written out. The scheduler finds the chain in it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch.nn.functional as F

import gemmsmith as gs
from gemmsmith.graph import coordinates, dtypes
from gemmsmith.graph.elementwise import broadcast
from gemmsmith.graph.errors import case_refusal
from gemmsmith.graph.softmaxes import Softmax
from gemmsmith.graph.traced import Traced
from gemmsmith.interop.torch.functions.layers import softmax
from gemmsmith.interop.torch.functions.table import stands_for
from gemmsmith.interop.torch.promotion import converted, floats

_NAME = "scaled_dot_product_attention"


@stands_for(F.scaled_dot_product_attention)
def attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Any:
    """A query that may see no key gives zeros."""
    _check(query, key, value, attn_mask, dropout_p)
    if scale is None:
        scale = 1 / math.sqrt(max(query.shape[-1], 1))
    if not enable_gqa:
        return _attend(query, key, value, attn_mask, is_causal, scale)
    if min(query.ndim, key.ndim, value.ndim) < 3:
        raise ValueError(f"with enable_gqa, {_NAME} needs an axis of heads, third from the last")
    heads, own = query.shape[-3], [x.shape[-3] for x in (key, value)]
    if not all(own) or any(heads % count for count in own):
        raise ValueError(
            f"{own[0]} heads of keys and {own[1]} of values must divide the {heads} of queries"
        )
    if attn_mask is not None and attn_mask.shape[-3:-2] not in ((), (1,), (heads,)):
        raise ValueError(f"a mask of shape {attn_mask.shape} does not suit {heads} heads")
    groups = math.lcm(*map(int, own)) if own[0] != own[1] else own[0]
    query, key, value, mask = (in_groups(x, groups) for x in (query, key, value, attn_mask))
    result = _attend(query, key, value, mask, is_causal, scale)
    return result.reshape(*result.shape[:-4], heads, *result.shape[-2:])


def _check(query: Any, key: Any, value: Any, mask: Any, dropout_p: float) -> None:
    if dropout_p:
        way_out = "Pass `dropout_p=0`, or write the attention out with a mask that is an argument."
        raise case_refusal(f"F.{_NAME}", "with dropout", way_out)
    if not floats(query, _NAME).dtype == key.dtype == value.dtype:
        raise TypeError(
            f"{_NAME} takes one dtype, not {query.dtype}, {key.dtype} and {value.dtype}"
        )
    if mask is not None and mask.dtype not in (dtypes.BOOL, dtypes.FLOAT32, query.dtype):
        raise TypeError(f"the mask must be bool, float32 or {query.dtype}, not {mask.dtype}")
    shapes = query.shape, key.shape, value.shape
    if (
        min(map(len, shapes)) < 2
        or shapes[0][-1] != shapes[1][-1]
        or shapes[1][-2] != shapes[2][-2]
    ):
        raise ValueError(
            f"{_NAME} takes shapes (..., L, E), (..., S, E), (..., S, V), not {shapes}"
        )


def in_groups(x: Any, groups: int) -> Any:
    """With two axes for the heads. Keys and values have one head to a group, which it shares."""
    if x is None or x.ndim < 3:
        return x
    *batch, heads, rows, columns = x.shape
    if heads != 1 and heads < groups:
        x = np.broadcast_to(x[..., None, :, :], (*batch, heads, groups // heads, rows, columns))
        heads = groups
    return x.reshape(*batch, *((1, 1) if heads == 1 else (groups, heads // groups)), rows, columns)


def _attend(query: Any, key: Any, value: Any, mask: Any, is_causal: bool, scale: Any) -> Any:
    dtype = query.dtype
    scores = gs.matmul(query, key.mT) * converted(scale, dtype)
    nothing, zero = (converted(x, dtype) for x in (-math.inf, 0))
    if mask is not None:
        if broadcast(scores.shape, mask.shape) != scores.shape:
            raise ValueError(f"a mask of shape {mask.shape} does not suit scores of {scores.shape}")
        is_bias = mask.dtype != dtypes.BOOL
        scores = scores + converted(mask, dtype) if is_bias else np.where(mask, scores, nothing)
    if is_causal:
        is_seen = coordinates.band(scores.shape[-2], scores.shape[-1], None, 0)
        scores = np.where(Traced(is_seen), scores, nothing)
    result = gs.matmul(softmax(scores, -1), value)
    if mask is None or not scores.size:
        return result
    _, factor = Softmax(scores.node, scores.ndim - 1).statistics()
    return np.where(Traced(factor) == 0, zero, result)
