"""Small matrices, differences, grids and pairs of statistics, from NumPy's forms of them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gemmsmith.graph import coordinates, joins, views
from gemmsmith.graph.dtypes import INT64
from gemmsmith.graph.nodes import constant
from gemmsmith.graph.traced import Traced
from gemmsmith.interop.torch.functions import reductions
from gemmsmith.interop.torch.functions.elementwise import sub
from gemmsmith.interop.torch.functions.joins import cat
from gemmsmith.interop.torch.functions.products import dot
from gemmsmith.interop.torch.functions.table import FUNCTIONS, stands_for
from gemmsmith.interop.torch.functions.views import conj
from gemmsmith.interop.torch.promotion import converted, promoted


class _Range(NamedTuple):
    min: Any
    max: Any


@stands_for("kron")
def _kron(input: Any, other: Any) -> Any:
    return np.kron(*promoted(input, other))


@stands_for("trace")
def _trace(input: Any) -> Any:
    if input.ndim != 2:
        raise ValueError(f"trace takes a matrix, not shape {input.shape}")
    return FUNCTIONS[torch.sum](np.diagonal(input))


@stands_for("matrix_power", torch.linalg.matrix_power)
def _matrix_power(input: Any, n: int) -> Any:
    return converted(np.linalg.matrix_power(input, n), input.dtype)


@stands_for("diag_embed")
def _diag_embed(input: Any, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Any:
    widths = [*[(0, 0)] * (input.ndim - 1), (max(offset, 0), max(-offset, 0))]
    line = joins.padded(input.node, widths, constant(0, input.dtype))
    rows = views.broadcast_to(views.expand_dims(line, -2), (*line.shape, line.shape[-1]))
    return Traced(views.moveaxis(coordinates.banded(rows, offset, offset), (-2, -1), (dim1, dim2)))


@stands_for(torch.block_diag)
def _block_diag(*tensors: Any) -> Any:
    blocks = [np.atleast_2d(x) for x in tensors]
    if any(x.ndim > 2 for x in blocks):
        raise ValueError(f"blocks have at most two axes, not shapes {[x.shape for x in tensors]}")
    *starts, width = accumulate((x.shape[1] for x in blocks), initial=0)
    pairs = zip(blocks, starts, strict=True)
    return cat([np.pad(x, [(0, 0), (at, width - at - x.shape[1])]) for x, at in pairs])


@stands_for("diff")
def _diff(input: Any, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Any:
    pieces = [x for x in (prepend, input, append) if x is not None]
    return np.diff(cat(pieces, dim) if n and len(pieces) > 1 else input, n, dim).copy()


@stands_for(torch.tensor_split, Tensor.tensor_split)
def _tensor_split(input: Any, indices_or_sections: Any, dim: int = 0) -> Any:
    cuts = indices_or_sections
    if isinstance(cuts, Traced):
        cuts = list(map(int, cuts)) if cuts.ndim else int(cuts)
    return tuple(np.array_split(input, cuts, dim))


@stands_for(torch.meshgrid, torch._VF.meshgrid)  # type: ignore[attr-defined]
def _meshgrid(*tensors: Any, indexing: str | None = None) -> Any:
    lines = tensors[0] if isinstance(tensors[0], Sequence) else tensors
    if any(x.ndim > 1 or x.dtype != lines[0].dtype for x in lines):
        raise ValueError("meshgrid takes vectors of one dtype")
    grids = np.meshgrid(*lines, indexing=indexing or "ij")  # type: ignore[call-overload]
    return tuple(x.viewed(lambda _, y=y: y.node) for x, y in zip(lines, grids, strict=True))


def _with_mean(spread: Any, input: Any, dim: Any = None, *args: Any, **options: Any) -> Any:
    keepdim = options.get("keepdim", len(args) > 1 and args[1])
    mean = reductions.mean(input, None if isinstance(dim, bool) else dim, keepdim)
    return spread(input, dim, *args, **options), mean


@stands_for("aminmax")
def _aminmax(input: Any, *, dim: Any = None, keepdim: bool = False) -> Any:
    return _Range(*(FUNCTIONS[x](input, dim, keepdim) for x in (torch.amin, torch.amax)))


@stands_for("count_nonzero")
def _count_nonzero(input: Any, dim: Any = None) -> Any:
    return FUNCTIONS[torch.sum](converted(input != 0, INT64), dim)


stands_for(torch.var_mean)(partial(_with_mean, FUNCTIONS[torch.var]))
stands_for(torch.std_mean)(partial(_with_mean, FUNCTIONS[torch.std]))
stands_for(torch.broadcast_tensors)(lambda *tensors: np.broadcast_arrays(*tensors))
stands_for(torch.rsub)(lambda input, other, alpha=1: sub(other, input, alpha=alpha))
stands_for("vdot")(lambda input, other: dot(conj(input), other))
stands_for("take")(lambda input, index: np.take(input, index))
