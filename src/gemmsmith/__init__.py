"""Write a matrix product and the work around it as NumPy; run it as one fast kernel."""

from gemmsmith.api.activations import (
    erf,
    gelu,
    hardswish,
    leaky_relu,
    relu,
    sigmoid,
    silu,
    softplus,
)
from gemmsmith.api.fused import Fused, fuse
from gemmsmith.api.handle import Handle
from gemmsmith.api.packed import Packed, pack
from gemmsmith.api.plan import Plan
from gemmsmith.api.products import gemm, matmul
from gemmsmith.api.reductions import logsumexp, topk
from gemmsmith.graph.errors import FusionError, WorkspaceError

__all__ = [
    "Fused",
    "FusionError",
    "Handle",
    "Packed",
    "Plan",
    "WorkspaceError",
    "erf",
    "fuse",
    "gelu",
    "gemm",
    "hardswish",
    "leaky_relu",
    "logsumexp",
    "matmul",
    "pack",
    "relu",
    "sigmoid",
    "silu",
    "softplus",
    "topk",
]
