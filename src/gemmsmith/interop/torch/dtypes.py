"""PyTorch's dtypes as NumPy's, and back."""

from __future__ import annotations

from functools import cache

import torch

from gemmsmith.graph import dtypes


@cache
def torch_dtype(dtype: dtypes.DType) -> torch.dtype:
    return getattr(torch, dtype.name)  # type: ignore[no-any-return]


@cache
def numpy_dtype(dtype: torch.dtype) -> dtypes.DType:
    try:
        return dtypes.supported(dtype, "a tensor")
    except TypeError:
        raise TypeError(f"a tensor has dtype {dtype}, which is not supported") from None
