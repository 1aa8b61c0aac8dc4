"""The shape of a symbol. `torch.Size` would fix any of its sizes that may vary."""

from __future__ import annotations

import math
from typing import Any

import torch

from gemmsmith.graph.nodes import Shape
from gemmsmith.graph.tapes import Varying, fixed
from gemmsmith.operands.foreign import map_tree


class _Size(tuple[int, ...]):
    __slots__ = ()
    __class__ = property(lambda self: torch.Size)  # for `isinstance`

    def numel(self) -> int:
        return math.prod(self)

    def __getitem__(self, key: Any) -> Any:
        found = tuple.__getitem__(self, key)
        return size_of(found) if type(key) is slice else found

    def __add__(self, other: Any) -> Any:
        return size_of((*self, *other)) if isinstance(other, tuple) else NotImplemented


def size_of(shape: Shape) -> Any:
    return _Size(shape) if Varying in map(type, shape) else torch.Size(shape)


def _with_fixed_sizes(_: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    args, kwargs = map_tree((args, kwargs or {}), fixed)
    return function(*args, **kwargs)


# PyTorch then lets one through as a number, to the mode that traces `torch.arange` and its like.
Varying.__torch_function__ = classmethod(_with_fixed_sizes)  # type: ignore[attr-defined]
