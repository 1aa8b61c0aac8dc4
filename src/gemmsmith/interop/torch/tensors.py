"""Tensors as NumPy arrays and back, with no copy."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from gemmsmith.dispatch.handle import Handle
from gemmsmith.dispatch.programs import Program
from gemmsmith.graph import dtypes
from gemmsmith.interop.torch.dtypes import numpy_dtype, torch_dtype
from gemmsmith.kernel.layout import Layout
from gemmsmith.operands.memory import HOST

CPU = torch.device("cpu")
_BY_THEIR_BITS = (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)
"""NumPy has these only from ml_dtypes, which PyTorch does not know."""


def check_dense(tensor: torch.Tensor) -> None:
    is_near = tensor.is_cpu or tensor.is_cuda or tensor.is_meta
    if tensor.layout != torch.strided or tensor.is_nested or not is_near:
        raise TypeError(f"only dense tensors are supported, not {tensor.layout} on {tensor.device}")


class _Memory(ctypes.Array[ctypes.c_char]):
    """Shows NumPy the memory from some address on, and keeps its `owner` alive."""

    _type_, _length_ = ctypes.c_char, 2**60
    owner: Any

    def pin(self) -> None:
        """PyTorch never again resizes a storage that has given NumPy an array."""
        if isinstance(self.owner, torch.UntypedStorage):
            torch.empty(0, dtype=torch.uint8, device=CPU).set_(self.owner).numpy()


def _array_at(address: int, owner: Any, shape: Any, strides: Any, dtype: dtypes.DType) -> Any:
    memory: Any = _Memory.from_address(address)
    memory.owner = owner
    return np.ndarray(shape, dtype, memory, 0, strides)


def to_array(tensor: torch.Tensor) -> Any:
    """It must not be lazily conjugated or negated. The array is void once the tensor is resized."""
    check_dense(tensor)
    if tensor.is_cuda:
        from gemmsmith.interop.torch.gpu import TORCH

        return TORCH.borrowed(tensor)
    dtype, storage = numpy_dtype(tensor.dtype), tensor.untyped_storage()
    if not storage.data_ptr():
        if not tensor.numel() or tensor._is_zerotensor():
            return np.zeros(tensor.shape, dtype)
        raise TypeError(f"a {type(tensor).__name__} on {tensor.device} has no memory to read")
    strides = [step * dtype.itemsize for step in tensor.stride()]
    return _array_at(tensor.data_ptr() or storage.data_ptr(), storage, tensor.shape, strides, dtype)


def to_tensor(value: Any) -> Any:
    """What is not NumPy's, such as a `Quantized` or a result on a GPU, stays as it is."""
    if not isinstance(value, np.ndarray | np.generic):
        return value
    array = np.asarray(value)
    if not array.flags.writeable:  # PyTorch has no such tensors, and would warn
        array = _array_at(array.ctypes.data, array, array.shape, array.strides, array.dtype)
    if (dtype := torch_dtype(array.dtype)) in _BY_THEIR_BITS:
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
    return torch.from_numpy(array)


@lru_cache(maxsize=1024)
def maker(layout: Layout, device: torch.device) -> Callable[[], torch.Tensor]:
    """What allocates a tensor with this layout."""
    dtype, steps = layout.dtype, tuple(step // layout.dtype.itemsize for step in layout.strides)
    return partial(
        torch.empty_strided, layout.shape, steps, dtype=torch_dtype(dtype), device=device
    )


def new_tensors(program: Program, handle: Handle, arrays: list[Any]) -> list[Any]:
    """Run a program. Its results are in PyTorch's own memory, since NumPy's cannot be resized."""
    if program.memory.is_resident:
        return program.memory.results(program.run(handle, arrays))
    results = [maker(layout, CPU)() for layout in program.layouts]
    is_direct = program.memory is HOST and program.backend.takes_addresses
    program.run(handle, arrays, [x.data_ptr() if is_direct else to_array(x) for x in results])
    return results
