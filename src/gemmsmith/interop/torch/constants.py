"""Tensors that a traced function makes from numbers alone.

They are symbols too, so that none is stored. Where PyTorch needs their values, it gets them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from gemmsmith.graph.constants import recognised
from gemmsmith.graph.evaluate import evaluate
from gemmsmith.graph.traced import Traced
from gemmsmith.interop.torch.tensors import to_array, to_tensor
from gemmsmith.operands.foreign import map_tree

BY_VALUE = (torch.tensor, torch.as_tensor, torch.scalar_tensor, torch.linspace, torch.logspace)
"""PyTorch makes these itself, and any structure is found from their values."""


def computed(function: Callable[..., Any], args: Any, kwargs: Any, device: Any = "cpu") -> Any:
    """Call PyTorch's own function, with real tensors for traced arrays of known values."""

    def real(x: Any) -> Any:
        return to_tensor(evaluate([x.node], [])[0]).to(device) if type(x) is Traced else x

    with _disable_current_modes(), torch._C.DisableTorchFunction():
        args, kwargs = map_tree((args, kwargs), real)
        return function(*args, **kwargs)


def as_traced(tensor: Tensor) -> Traced:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return Traced(recognised(to_array(tensor)))
