"""Speeds up PyTorch's models. Importing this imports PyTorch."""

from gemmsmith.interop.torch.modules import optimize
from gemmsmith.interop.torch.recording import library as _library  # noqa: F401  (registers itself)

__all__ = ["optimize"]
