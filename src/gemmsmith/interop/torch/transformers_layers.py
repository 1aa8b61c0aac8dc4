"""What `optimize` makes of the layers of transformers, which importing this imports."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from gemmsmith.interop.torch.layers import Product

_Original: Any = import_module("transformers.pytorch_utils").Conv1D


class Conv1D(Product, _Original):  # type: ignore[misc]
    """GPT-2's linear layer, on our kernels."""

    __module__ = "gemmsmith.torch"
    _is_transposed = False

    def __repr__(self) -> str:
        return f"Conv1D(nf={self.nf}, nx={self.nx}, {self._remark()})"
