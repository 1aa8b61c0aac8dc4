"""Views, copies and shapes."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from torch import Tensor

from gemmsmith.graph import dtypes, elementwise, views
from gemmsmith.graph.errors import refusal
from gemmsmith.interop.torch.functions.table import stands_for
from gemmsmith.interop.torch.promotion import cast


def axis_of(x: Any, dim: int) -> int:
    """PyTorch lets 0 and -1 name the axis of a tensor that has none."""
    return normalize_axis_index(dim, max(x.ndim, 1))


def axes_of(x: Any, dims: Any) -> tuple[int, ...]:
    axes = normalize_axis_tuple(dims, max(x.ndim, 1))
    return axes if x.ndim else ()


def listed(spread: Sequence[Any], named: Any) -> list[int]:
    """Sizes and axes come one by one, as a sequence, or by keyword."""
    given = spread[0] if len(spread) == 1 and isinstance(spread[0], Sequence) else spread
    return [*views.as_shape(tuple(given if named is None else named))]


@stands_for(torch.reshape, Tensor.reshape, Tensor.view)
def reshape(input: Any, *sizes: Any, shape: Any = None, size: Any = None) -> Any:
    if any(isinstance(each, torch.dtype) for each in sizes):
        raise refusal(".view() of a tensor's bits as another dtype")
    return input.reshape(listed(sizes, size if shape is None else shape))


@stands_for(torch.flatten, Tensor.flatten)
def flatten(input: Any, start_dim: int = 0, end_dim: int = -1) -> Any:
    start, stop, shape = axis_of(input, start_dim), axis_of(input, end_dim) + 1, input.shape
    if start >= stop:
        raise ValueError(f"start_dim is {start_dim}, which comes after end_dim, {end_dim}")
    return input.reshape((*shape[:start], math.prod(shape[start:stop]), *shape[stop:]))


@stands_for(torch.squeeze, Tensor.squeeze)
def squeeze(input: Any, *dims: Any, dim: Any = None) -> Any:
    named = [dim] if isinstance(dim, int) else dim
    axes = axes_of(input, listed(dims, named)) if dims or dim is not None else range(input.ndim)
    return input.squeeze(tuple(axis for axis in axes if input.shape[axis] == 1))


@stands_for(torch.unsqueeze, Tensor.unsqueeze)
def unsqueeze(input: Any, dim: int) -> Any:
    return np.expand_dims(input, operator.index(dim))


@stands_for(torch.t, Tensor.t)
def t(input: Any) -> Any:
    if input.ndim > 2:
        raise ValueError(f"t takes at most two axes, not shape {input.shape}")
    return input.T


@stands_for(torch.transpose, Tensor.transpose, torch.swapdims, Tensor.swapdims)
def transpose(input: Any, dim0: int, dim1: int) -> Any:
    axes = axis_of(input, dim0), axis_of(input, dim1)
    return input.swapaxes(*axes) if input.ndim else input[...]


@stands_for(torch.swapaxes, Tensor.swapaxes)
def _swapaxes(input: Any, axis0: int, axis1: int) -> Any:
    return transpose(input, axis0, axis1)


@stands_for(torch.permute, Tensor.permute)
def permute(input: Any, *order: Any, dims: Any = None) -> Any:
    return input.transpose(listed(order, dims))


@stands_for(Tensor.expand, Tensor.broadcast_to, torch.broadcast_to)
def expand(input: Any, *sizes: Any, size: Any = None) -> Any:
    wanted = listed(sizes, size)
    own = (-1,) * (len(wanted) - input.ndim) + input.shape
    shape = [old if new == -1 else new for old, new in zip(own, wanted, strict=False)]
    if len(wanted) < input.ndim or min(shape, default=0) < 0:
        raise ValueError(f"shape {input.shape} cannot be expanded to {wanted}")
    return input.viewed(views.broadcast_to, shape)


@stands_for(torch.chunk, Tensor.chunk)
def chunk(input: Any, chunks: int, dim: int = 0) -> Any:
    if chunks < 1:
        raise ValueError(f"chunks is {chunks}, but must be at least 1")
    axis = normalize_axis_index(dim, input.ndim)
    size = -(-input.shape[axis] // chunks)
    starts = range(0, input.shape[axis], size) if size else [0] * chunks
    return tuple(input.viewed(views.part, axis, slice(start, start + size)) for start in starts)


@stands_for(torch.split, Tensor.split, torch.split_with_sizes, Tensor.split_with_sizes)
def _split(input: Any, split_size: Any, dim: int = 0) -> Any:
    axis = normalize_axis_index(dim, input.ndim)
    length, sizes = input.shape[axis], listed([split_size], None)
    if not isinstance(split_size, Sequence) and split_size > 0:
        sizes = [min(split_size, length - start) for start in range(0, length or 1, split_size)]
    if sum(sizes) != length or min(sizes, default=0) < 0:
        raise ValueError(f"an axis of size {length} cannot be split by {split_size}")
    bounds = pairwise(accumulate(sizes, initial=0))
    return tuple(input.viewed(views.part, axis, slice(*each)) for each in bounds)


@stands_for(torch.unbind, Tensor.unbind)
def _unbind(input: Any, dim: int = 0) -> Any:
    axis = normalize_axis_index(dim, input.ndim)
    return tuple(input.viewed(views.part, axis, i) for i in range(input.shape[axis]))


@stands_for(torch.select, Tensor.select)
def _select(input: Any, dim: int, index: int) -> Any:
    return input.viewed(views.part, normalize_axis_index(dim, input.ndim), operator.index(index))


@stands_for(torch.narrow, Tensor.narrow)
def _narrow(input: Any, dim: int, start: int, length: int) -> Any:
    axis, start = normalize_axis_index(dim, input.ndim), operator.index(start)
    first = start + input.shape[axis] * (start < 0)
    if not 0 <= first <= first + length <= input.shape[axis]:
        raise ValueError(f"axis {dim} of shape {input.shape} has no {length} values from {start}")
    return input.viewed(views.part, axis, slice(first, first + length))


@stands_for(torch.unflatten, Tensor.unflatten)
def _unflatten(input: Any, dim: int, sizes: Any) -> Any:
    axis, sizes = normalize_axis_index(dim, input.ndim), listed([sizes], None)
    if sizes.count(-1) == 1 and (known := -math.prod(sizes)):
        sizes[sizes.index(-1)] = input.shape[axis] // known
    if math.prod(sizes) != input.shape[axis]:
        raise ValueError(f"axis {dim} of shape {input.shape} cannot be unflattened to {sizes}")
    return input.reshape((*input.shape[:axis], *sizes, *input.shape[axis + 1 :]))


@stands_for(torch.movedim, Tensor.movedim, torch.moveaxis, Tensor.moveaxis)
def _movedim(input: Any, source: Any, destination: Any) -> Any:
    return np.moveaxis(input, axes_of(input, source), axes_of(input, destination))


@stands_for(torch.repeat_interleave, Tensor.repeat_interleave)
def _repeat_interleave(
    input: Any, repeats: Any, dim: int | None = None, *, output_size: Any = None
) -> Any:
    result = np.repeat(input, repeats, dim)
    if output_size not in (None, size := result.shape[dim or 0]):
        raise ValueError(f"output_size is {output_size}, but the result's is {size}")
    return result


stands_for(torch.ravel, Tensor.ravel)(lambda input: input.reshape(-1))
stands_for(Tensor.view_as, Tensor.reshape_as)(lambda input, other: input.reshape(other.shape))
stands_for(Tensor.expand_as)(lambda input, other: expand(input, other.shape))


@stands_for("positive")
def positive(input: Any) -> Any:
    if input.dtype == np.bool_:
        raise TypeError("`+` takes no booleans")
    return input


@stands_for("conj")
def conj(input: Any) -> Any:
    """A view, like PyTorch's."""
    if input.dtype.kind != "c":
        return input
    return input.viewed(partial(elementwise.apply, np.conjugate))


@stands_for("adjoint")
def _adjoint(input: Any) -> Any:
    return conj(input).mT if input.ndim else conj(input)


@stands_for(torch.real)
def real(input: Any) -> Any:
    return input.real


@stands_for(torch.imag)
def imag(input: Any) -> Any:
    if input.dtype.kind != "c":
        raise TypeError(f"a tensor of {input.dtype} has no imaginary part")
    return input.imag


@stands_for("clone")
def clone(input: Any) -> Any:
    return input.copy()


@stands_for(Tensor.contiguous)
def contiguous(input: Any) -> Any:
    """PyTorch may return the tensor itself, so this counts as a view."""
    return input[...]


def to(input: Any, dtype: Any, copy: bool = False) -> Any:
    result = cast(input, dtype)
    return result.copy() if copy else result


CASTS = {
    Tensor.float: torch.float32,
    Tensor.double: torch.float64,
    Tensor.half: torch.float16,
    Tensor.bfloat16: torch.bfloat16,
    Tensor.long: torch.int64,
    Tensor.int: torch.int32,
    Tensor.short: torch.int16,
    Tensor.char: torch.int8,
    Tensor.byte: torch.uint8,
    Tensor.bool: torch.bool,
}
for _method, _dtype in CASTS.items():
    stands_for(_method)(partial(lambda dtype, input: cast(input, dtype), _dtype))


@stands_for(Tensor.size)
def _size(input: Any, dim: int | None = None) -> Any:
    return torch.Size(input.shape) if dim is None else input.shape[dim]


stands_for(Tensor.dim, Tensor.ndimension)(lambda input: input.ndim)
stands_for("numel", Tensor.nelement)(lambda input: input.size)
stands_for(Tensor.element_size)(lambda input: input.itemsize)
stands_for("is_floating_point")(lambda input: dtypes.is_float(input.dtype))
stands_for("is_complex")(lambda input: input.dtype.kind == "c")
