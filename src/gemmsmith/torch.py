"""Speeds up PyTorch's models. Importing this imports PyTorch."""

from gemmsmith.interop.torch.modules import optimize

__all__ = ["optimize"]
