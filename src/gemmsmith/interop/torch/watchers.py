"""Whether a call must go through PyTorch's dispatcher, and whether it may read any memory."""

from __future__ import annotations

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _has_storage,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)

PLAIN = (Tensor, torch.nn.Parameter)
_RECORDERS = tuple(torch._C._TorchDispatchModeKey.__members__.values())


def is_watched() -> bool:
    """Whether anything sees or transforms PyTorch's operators on this thread."""
    return bool(
        _len_torch_dispatch_stack()
        or _is_tracing()
        or _are_functorch_transforms_active()
        or (_is_torch_function_mode_enabled() and _is_before_dispatch())
    )


def is_recorded() -> bool:
    """Whether they are written down or faked. A value that we read would be frozen, or false."""
    return (
        _is_tracing() or _is_before_dispatch() or any(map(torch._C._get_dispatch_mode, _RECORDERS))
    )


def _is_before_dispatch() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN and _has_storage(tensor) and not tensor.is_meta


def has_values(tensor: Tensor) -> bool:
    """Whether they are in its own memory, and no subclass or transform stands in between."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if is_wrapper or tensor.is_meta or torch._is_functional_tensor(tensor):
        return False
    return tensor.layout is not torch.strided or _has_storage(tensor)


class Unrecordable(NotImplementedError):
    """A call that only eager PyTorch can make. `torch.compile` breaks its graph there."""
