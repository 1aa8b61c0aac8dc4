"""Where a traced tensor is, and what its `.to` and `.type` ask for."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gemmsmith.graph import tracing
from gemmsmith.graph.constants import is_known
from gemmsmith.graph.errors import case_refusal, refusal
from gemmsmith.graph.traced import Traced


def wanted(own: torch.device, /, *args: Any, **kwargs: Any) -> tuple[torch.dtype | None, bool]:
    """The dtype that `.to` asks for, and whether it moves the tensor to where the kernels run."""
    device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    if memory_format not in (None, torch.preserve_format):
        raise refusal(f".to() for a conversion to {memory_format}")
    homes = own, torch.device(tracing.device_of_call())
    if device is not None and not any(_is_same_device(device, home) for home in homes):
        raise case_refusal(".to()", f"for a move from {own} to {device}")
    return dtype, device is not None and not _is_same_device(device, own)


def type_name(device: torch.device, dtype: torch.dtype) -> str:
    home = "torch" if device.type == "cpu" else f"torch.{device.type}"
    return torch.empty(0, dtype=dtype, device="cpu").type().replace("torch", home)


def device_of(x: Traced) -> torch.device:
    """What the function makes from numbers is computed where the kernels run."""
    return torch.device(tracing.device_of_call() if is_known(x.node) else tracing.device_of(x.node))


def _is_same_device(wanted: torch.device, own: torch.device) -> bool:
    return wanted.type == own.type and (own.index is None or wanted.index in (None, own.index))


def named_type(kind: Any) -> tuple[str, torch.dtype]:
    """The device and dtype of `torch.DoubleTensor` or its like, given as a class or by name."""
    if kind in (Tensor, "torch.Tensor"):
        return "cpu", torch.get_default_dtype()
    known: Any
    for known in torch._tensor_classes:
        if kind in (known, f"{known.__module__}.{known.__name__}") and not known.is_sparse:
            return "cuda" if known.is_cuda else "cpu", known.dtype
    raise TypeError(f"{kind!r} is not a type of dense tensor")
