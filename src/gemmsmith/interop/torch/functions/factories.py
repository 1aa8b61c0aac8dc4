"""New tensors. Whatever device they ask for, they are computed where the kernels run."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gemmsmith.graph import coordinates, dtypes, views
from gemmsmith.graph.errors import case_refusal
from gemmsmith.graph.gradients import detached
from gemmsmith.graph.traced import Traced, as_node
from gemmsmith.interop.torch.functions.table import IN_PLACE, stands_for
from gemmsmith.interop.torch.functions.views import listed
from gemmsmith.interop.torch.promotion import cast, fitted, is_number, result_type

FACTORIES: dict[Any, Callable[..., Any]] = {}
"""Those that take no tensor, so that only a mode sees them."""


def _dtype(default: Any, dtype: Any = None, **options: Any) -> dtypes.DType:
    """From the keywords that all of them take."""
    usual = {"layout": torch.strided, "memory_format": torch.preserve_format}
    for name, value in options.items():
        if name not in ("device", "pin_memory") and value not in (None, False, usual.get(name)):
            raise case_refusal("a new tensor", f"with '{name}'", "Pass it as an argument.")
    return dtypes.supported(dtype or default, "`dtype`")


def _filled(sizes: Any, value: Any, dtype: dtypes.DType) -> Any:
    if min(shape := views.as_shape(sizes), default=0) < 0:
        raise ValueError(f"shape {shape} has a negative size")
    fill = fitted(value, dtype)
    return np.broadcast_to(fill.astype(dtype) if dtypes.is_narrow(dtype) else fill, shape).copy()


def _uniform(value: int, *sizes: Any, size: Any = None, **options: Any) -> Any:
    return _filled(listed(sizes, size), value, _dtype(torch.get_default_dtype(), **options))


def _full(size: Any, fill_value: Any, **options: Any) -> Any:
    return _filled(size, fill_value, _dtype(result_type(fill_value), **options))


def _arange(*bounds: Any, start: Any = 0, end: Any = None, step: Any = 1, **options: Any) -> Any:
    given = (start, *bounds) if len(bounds) == 1 and end is None else bounds
    numbers = [*given, *(start, end, step)[len(given) :]]
    if any(isinstance(x, Traced) for x in numbers):
        way_out = "Add the tensor to a range whose length is a Python number."
        raise case_refusal("torch.arange", "with a tensor for a bound", way_out)
    start, end, step = (x.item() if isinstance(x, np.generic) else x for x in numbers)
    is_whole = not any(isinstance(x, float) for x in (start, end, step))
    dtype = _dtype(torch.int64 if is_whole else torch.get_default_dtype(), **options)
    if (end - start) * step < 0 or dtype == dtypes.BOOL or not (is_whole or dtypes.rank(dtype)):
        raise ValueError(f"cannot count from {start} to {end} in steps of {step}, as {dtype}")
    return Traced(coordinates.arange(start, end, step, dtype))


def _eye(n: int, m: int | None = None, **options: Any) -> Any:
    return Traced(coordinates.banded(_uniform(1, n, n if m is None else m, **options).node, 0, 0))


FACTORIES[torch.arange], FACTORIES[torch.eye], FACTORIES[torch.full] = _arange, _eye, _full
FACTORIES[torch.zeros] = FACTORIES[torch.empty] = partial(_uniform, 0)
FACTORIES[torch.ones] = partial(_uniform, 1)


@stands_for(torch.full_like)
def _full_like(input: Any, fill_value: Any, **options: Any) -> Any:
    return _filled(input.shape, fill_value, _dtype(input.dtype, **options))


@stands_for(Tensor.new_full)
def _new_full(input: Any, size: Any, fill_value: Any, **options: Any) -> Any:
    return _filled(size, fill_value, _dtype(input.dtype, **options))


def _new(value: int, input: Any, *sizes: Any, size: Any = None, **options: Any) -> Any:
    return _new_full(input, listed(sizes, size), value, **options)


stands_for(torch.zeros_like, torch.empty_like)(partial(_full_like, fill_value=0))
stands_for(torch.ones_like)(partial(_full_like, fill_value=1))
stands_for(Tensor.new_zeros, Tensor.new_empty)(partial(_new, 0))
stands_for(Tensor.new_ones)(partial(_new, 1))


@stands_for(Tensor.new_tensor)
def _new_tensor(input: Any, data: Any, **options: Any) -> Any:
    dtype = _dtype(input.dtype, **options)
    if isinstance(data, Traced):
        return data.viewed(detached).astype(dtype)
    return Traced(as_node(data)).astype(dtype)


@stands_for("fill")
def _fill(input: Any, value: Any) -> Any:
    if not is_number(value) and value.ndim:
        raise ValueError(f"the value must have no axes, but has shape {value.shape}")
    return np.where(False, input, _full_like(input, value))  # which keeps a gradient of zero


def _copy(input: Any, src: Any, non_blocking: bool = False) -> Any:
    return np.where(False, input, np.broadcast_to(cast(src, input.dtype), input.shape))


IN_PLACE[Tensor.copy_] = _copy
IN_PLACE[Tensor.zero_] = IN_PLACE[torch.zero_] = partial(_fill, value=0)
