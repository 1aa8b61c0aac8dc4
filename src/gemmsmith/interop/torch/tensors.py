"""Tensors as NumPy arrays and back, with no copy."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
import torch
from torch._C import _functorch

from gemmsmith.graph import dtypes

_BY_THEIR_BITS = {
    torch.bfloat16: torch.int16,
    torch.float8_e4m3fn: torch.int8,
    torch.float8_e5m2: torch.int8,
}
"""NumPy has these only from ml_dtypes, which PyTorch does not know."""


@cache
def torch_dtype(dtype: dtypes.DType) -> torch.dtype:
    return getattr(torch, dtype.name)  # type: ignore[no-any-return]


@cache
def numpy_dtype(dtype: torch.dtype) -> dtypes.DType:
    try:
        return dtypes.supported(dtype, "a tensor")
    except TypeError:
        raise TypeError(f"a tensor has dtype {dtype}, which is not supported") from None


def is_transformed(value: Any) -> bool:
    """Whether it is one of `vmap`'s or `grad`'s tensors, which have no memory of their own."""
    return isinstance(value, torch.Tensor) and _functorch.is_functorch_wrapped_tensor(value)


def to_array(tensor: torch.Tensor) -> Any:
    """It must not be lazily conjugated or negated."""
    if tensor.layout != torch.strided or tensor.is_nested or not (tensor.is_cpu or tensor.is_cuda):
        raise TypeError(f"only dense tensors are supported, not {tensor.layout} on {tensor.device}")
    if is_transformed(tensor):
        raise TypeError("gemmsmith does not run under torch.func; use a batch or torch.autograd")
    if tensor.is_cuda:
        from gemmsmith.interop.torch.gpu import TORCH

        return TORCH.borrowed(tensor)
    dtype, tensor = numpy_dtype(tensor.dtype), tensor.detach()
    if bits := _BY_THEIR_BITS.get(tensor.dtype):
        return tensor.view(bits).numpy().view(dtype)
    return tensor.numpy()


def to_tensor(value: Any) -> Any:
    """What is not NumPy's, such as a `Quantized` or a result on a GPU, stays as it is."""
    if not isinstance(value, np.ndarray | np.generic):
        return value
    array = np.asarray(value)
    if (dtype := torch_dtype(array.dtype)) in _BY_THEIR_BITS:
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
    return torch.from_numpy(array)
