"""PyTorch's own function objects, each with what stands in for it. A namesake is not among them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

FUNCTIONS: dict[Any, Callable[..., Any]] = {}
IN_PLACE: dict[Any, Callable[..., Any]] = {}
"""For `add_` and its like, what computes the new value."""


def stands_for(*originals: Any) -> Callable[[Function], Function]:
    """A string means `torch`'s function and the tensor's method of that name, also in place."""

    def register(function: Function) -> Function:
        for original in originals:
            if not isinstance(original, str):
                FUNCTIONS[original] = function
                continue
            if not (found := _spellings(original)):
                raise AttributeError(f"PyTorch has no {original}")
            FUNCTIONS.update(dict.fromkeys(found, function))
            IN_PLACE.update(dict.fromkeys(_spellings(f"{original}_"), function))
        return function

    return register


def _spellings(name: str) -> list[Any]:
    found = (getattr(home, name, None) for home in (torch, torch.Tensor))
    return [each for each in found if callable(each)]
