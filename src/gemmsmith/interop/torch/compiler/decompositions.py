"""Gradients that the back end spells otherwise than Inductor does."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from gemmsmith.interop.torch.compiler.examples import hint

aten = torch.ops.aten
Rules = dict[Any, Callable[..., Any]]

_SPARSE = 4
"""With so many words for each token, the tokens' own sums are small beside the whole table."""


def amended(rules: Rules) -> Rules:
    of_embedding = aten.embedding_dense_backward.default
    return rules | {
        aten.silu_backward.default: _silu_backward,
        of_embedding: partial(_embedding_backward, rules[of_embedding]),
    }


def _silu_backward(gradient: Tensor, x: Tensor) -> Tensor:
    """Some versions of PyTorch write the gate with a division, which stalls a GPU's epilogue."""
    dtype = torch.result_type(gradient, x)
    gradient, x = (each.to(torch.promote_types(dtype, torch.float32)) for each in (gradient, x))
    gate = x.sigmoid()
    return (gradient * (gate + x * gate * (1 - gate))).to(dtype)


def _embedding_backward(
    dense: Callable[..., Tensor],
    gradient: Tensor,
    tokens: Tensor,
    words: int,
    padding: int,
    by_frequency: bool,
) -> Tensor:
    """Each word is summed in the row of any one of its tokens, and a last row stays zero.

    The table is then written once. The `dense` rule clears one in float32 and reads it back.
    """
    count = tokens.numel()
    is_known = not has_free_unbacked_symbols([count, words])
    if not (is_known and 0 < _SPARSE * hint(count) <= hint(words)):
        return dense(gradient, tokens, words, padding, by_frequency)
    if not tokens.ndim:  # as an index, it would be read as a number
        gradient, tokens = gradient[None], tokens[None]
    tokens = tokens.long()
    places = torch.arange(count, device=tokens.device).view(tokens.shape)
    rows = tokens.new_full([words], count).index_put([tokens], places)
    rows = rows.masked_fill(torch.arange(words, device=tokens.device) == padding, count)
    return dense(gradient, rows[tokens], count + 1, count, by_frequency)[rows]
