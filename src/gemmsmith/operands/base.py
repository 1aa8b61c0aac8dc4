"""What `Packed`, `Quantized` and `Planar` share: they pass for the arrays that they stand for."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from gemmsmith.graph.nodes import Shape
from gemmsmith.operands.arrays import Array, read_only

OPERATIONS: dict[str, Callable[..., Any]] = {}
"""Those that operands' methods call, such as `matmul`. `api` defines them and adds them."""


class Operand(NDArrayOperatorsMixin):
    _CALLED: ClassVar[str]
    _on_gpu: tuple[object, list[Any]] | None = None  # its key and buffers in a shortcut

    @property
    def shape(self) -> Shape:
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def _plain(self) -> Any:
        """The values that this stands for, in a new array on the host."""
        raise NotImplementedError

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        """An array's other attributes. They see a read-only copy, so that no write is lost."""
        if name.startswith("_") or not self._has(name):
            raise AttributeError(f"{self._CALLED} has no attribute {name!r}")
        return getattr(read_only(self._plain()), name)

    def _has(self, name: str) -> bool:
        return hasattr(np.ndarray, name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError(f"{self._CALLED} cannot be read as a plain array without a copy")
        return np.asarray(self._plain(), dtype)
