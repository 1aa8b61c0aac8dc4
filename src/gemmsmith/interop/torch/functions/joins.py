"""Joining, padding and masking by position."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gemmsmith.graph import joins
from gemmsmith.graph.errors import case_refusal
from gemmsmith.graph.traced import Traced
from gemmsmith.interop.torch.functions.table import stands_for
from gemmsmith.interop.torch.functions.views import axes_of, listed
from gemmsmith.interop.torch.promotion import converted, fitted, promoted


def _of_one_dtype(tensors: Sequence[Any]) -> list[Any]:
    """Unlike in arithmetic, a tensor with no axes counts as much as any other."""
    if all(type(x) is Traced and x.dtype == tensors[0].dtype for x in tensors):
        return list(tensors)
    dtype = promoted(*(x[None] for x in tensors))[0].dtype
    return [converted(x, dtype) for x in tensors]


@stands_for(torch.cat, torch.concat, torch.concatenate)
def cat(tensors: Sequence[Any], dim: int = 0) -> Any:
    """An empty vector joins anything."""
    pieces = _of_one_dtype(tensors)
    if any(x.ndim != 1 for x in pieces):
        pieces = [x for x in pieces if x.shape != (0,)]
    return np.concatenate(
        pieces, operator.index(dim) if any(x.shape != (0,) for x in pieces) else 0
    )


stands_for(torch.stack)(lambda tensors, dim=0: np.stack(_of_one_dtype(tensors), dim))
stands_for(torch.hstack)(lambda tensors: np.hstack(_of_one_dtype(tensors)))
stands_for(torch.vstack, torch.row_stack)(lambda tensors: np.vstack(_of_one_dtype(tensors)))
stands_for(torch.column_stack)(lambda tensors: np.column_stack(_of_one_dtype(tensors)))


@stands_for(F.pad)
def _pad(input: Any, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Any:
    """The widths start at the last axis. A negative one cuts."""
    if mode != "constant":
        raise case_refusal("F.pad", f"with mode={mode!r}", "Use torch.cat.")
    if len(pad) % 2 or len(pad) > 2 * input.ndim:
        raise ValueError(f"shape {input.shape} cannot be padded by {tuple(pad)}")
    widths = [(0, 0)] * (input.ndim - len(pad) // 2) + [*zip(pad[::2], pad[1::2], strict=True)][
        ::-1
    ]
    stops = [size + min(after, 0) for size, (_, after) in zip(input.shape, widths, strict=True)]
    cuts = [slice(max(-before, 0), stop) for (before, _), stop in zip(widths, stops, strict=True)]
    if any(cut.start > cut.stop for cut in cuts):
        raise ValueError(f"shape {input.shape} cannot be cut by {tuple(pad)}")
    return Traced(
        joins.padded(input[tuple(cuts)].node, widths, fitted(value or 0, input.dtype).node)
    )


@stands_for(torch.flip, Tensor.flip)
def _flip(input: Any, *spread: Any, dims: Any = None) -> Any:
    return np.flip(input, axes_of(input, listed(spread, dims))).copy()


@stands_for(torch.roll, Tensor.roll)
def _roll(input: Any, shifts: Any, dims: Any = ()) -> Any:
    amounts, axes = listed([shifts], None), listed([dims], None)
    if len(amounts) != (len(axes) or 1):
        raise ValueError(f"shifts {shifts} do not match dims {dims}")
    return np.roll(input, amounts, axes or None)


@stands_for(torch.tile, Tensor.tile)
def _tile(input: Any, *counts: Any, dims: Any = None) -> Any:
    return np.tile(input, listed(counts, dims))


@stands_for(Tensor.repeat)
def _repeat(input: Any, *counts: Any, repeats: Any = None) -> Any:
    if len(wanted := listed(counts, repeats)) < input.ndim:
        raise ValueError(f"shape {input.shape} needs more counts than {wanted}")
    return np.tile(input, wanted)


def _matrices(x: Any) -> Any:
    if x.ndim < 2:
        raise ValueError(f"a triangle needs two axes or more, not shape {x.shape}")
    return x


stands_for("tril")(lambda input, diagonal=0: np.tril(_matrices(input), diagonal))
stands_for("triu")(lambda input, diagonal=0: np.triu(_matrices(input), diagonal))
stands_for("diag")(lambda input, diagonal=0: np.diag(input, diagonal).copy())
stands_for("diagonal")(
    lambda input, offset=0, dim1=0, dim2=1: np.diagonal(input, offset, dim1, dim2)
)
