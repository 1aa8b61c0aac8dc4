"""Speeds up PyTorch's models. Importing this imports PyTorch.

Pickles of optimised models name `Linear`, `Conv1D` and `frozen_parameter` in this module.
"""

from gemmsmith.interop.torch.layers import Linear as Linear
from gemmsmith.interop.torch.modules import conv1d_class as _conv1d_class
from gemmsmith.interop.torch.modules import optimize
from gemmsmith.interop.torch.quantized import frozen_parameter as frozen_parameter
from gemmsmith.interop.torch.recording import library as _library  # noqa: F401  (registers itself)

__all__ = ["optimize"]


def __getattr__(name: str) -> object:
    """`Conv1D` is made at its first use, since that imports transformers."""
    if name != "Conv1D":
        raise AttributeError(f"module 'gemmsmith.torch' has no attribute {name!r}")
    return _conv1d_class()
