"""Dask arrays whose chunks are what a task expects."""

from __future__ import annotations

import operator
from itertools import accumulate, pairwise
from typing import Any

import dask.array as da
import numpy as np
from dask.layers import ArrayChunkShapeDep

from gemmsmith.graph.dtypes import DType
from gemmsmith.graph.nodes import Shape
from gemmsmith.operands.arrays import Array, as_array

_CHUNK = "a Dask array's chunk"


def as_dask(array: Any) -> Any:
    """An argument or a constant, without empty chunks, which have no maximum."""
    if not isinstance(array, da.Array):
        return da.from_array(np.asarray(array), chunks=-1)  # type: ignore[no-untyped-call]
    array = _checked(array)
    if any(0 in sizes for sizes in array.chunks) and array.size:
        return array.rechunk(tuple(tuple(filter(None, sizes)) for sizes in array.chunks))
    return array


def _checked(array: Any) -> Any:
    """Dask takes a user's word for the kind, dtype and shape of the chunks. A kernel must not."""
    as_array(array._meta, _CHUNK)  # what is known already need not wait for `compute`
    axes, dtype = tuple(range(array.ndim)), array.dtype.newbyteorder("=")
    return da.blockwise(  # type: ignore[no-untyped-call]
        _as_declared,
        axes,
        *(array, axes, ArrayChunkShapeDep(array.chunks), axes, dtype, None),
        align_arrays=False,
        meta=np.empty((0,) * array.ndim, dtype),
        token="gemmsmith-check",
    )


def _as_declared(chunk: Any, shape: Shape, dtype: DType) -> Array:
    array = as_array(chunk, _CHUNK)
    if array.shape != shape:
        raise ValueError(f"{_CHUNK} has shape {array.shape}, but the array declares {shape}")
    if not np.can_cast(array.dtype, dtype):
        raise TypeError(
            f"{_CHUNK} has dtype {array.dtype}, but the array declares {dtype}, which cannot "
            "hold it; declare the chunks' own dtype, or convert them"
        )
    return array.astype(dtype, copy=False)


def reshaped(array: Any, shape: Shape) -> Any:
    """Dask can merge axes or split them, but not both at once, as from (4, 6) to (6, 4)."""
    if not array.size:
        return as_dask(np.empty(shape, array.dtype))
    before, after = ({1, *accumulate(sizes, operator.mul)} for sizes in (array.shape, shape))
    merged = tuple(outer // inner for inner, outer in pairwise(sorted(before & after)))
    return array.reshape(merged).reshape(shape)
