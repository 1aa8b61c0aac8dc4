"""What stands in for each of PyTorch's functions. The keys are objects, since names can clash."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any, TypeVar

import torch
import torch.nn.functional as F

Function = TypeVar("Function", bound=Callable[..., Any])

FUNCTIONS: dict[Any, Callable[..., Any]] = {}
IN_PLACE: dict[Any, Callable[..., Any]] = {}
"""For `add_` and its like, what computes the new value."""

ATEN: dict[Any, Callable[..., Any]] = {}
"""The element-wise operators that the `torch.compile` back end fuses."""

_NAMESPACES = {
    "": (torch, torch.Tensor),
    "Tensor": (torch.Tensor,),
    "F": (F,),
    "special": (torch.special,),
}


def stands_for(*originals: Any) -> Callable[[Function], Function]:
    """Each original is a function, or a spelling as `Operation.torch` describes them."""

    def register(function: Function) -> Function:
        for original in originals:
            if not isinstance(original, str):
                FUNCTIONS[original] = function
            elif original.startswith("aten."):
                ATEN[attrgetter(original)(torch.ops)] = function
            elif found := _resolved(original):
                FUNCTIONS.update(dict.fromkeys(found, function))
                IN_PLACE.update(dict.fromkeys(_resolved(f"{original}_"), function))
            else:
                raise AttributeError(f"PyTorch has no {original}")
        return function

    return register


def _resolved(spelling: str) -> list[Any]:
    namespace, _, name = spelling.rpartition(".")
    found = (getattr(home, name, None) for home in _NAMESPACES[namespace])
    return [each for each in found if callable(each)]
