"""Write a matrix product and the work around it as NumPy; run it as one fast kernel."""

from gemmsmith.api import activations as _activations
from gemmsmith.api.activations import *  # noqa: F403
from gemmsmith.api.convolutions import conv, conv_grad_input, conv_grad_weight
from gemmsmith.api.fused import Fused, fuse
from gemmsmith.api.grouped import grouped_matmul, per_group
from gemmsmith.api.products import gemm, matmul
from gemmsmith.api.quantizing import quantize
from gemmsmith.api.reductions import logsumexp, topk
from gemmsmith.api.scans import (
    cummax,
    cummin,
    cumprod,
    cumsum,
    linear_scan,
    logcumsumexp,
    segment_sum,
)
from gemmsmith.backend.plans import Plan
from gemmsmith.dispatch import thread_limits as _thread_limits  # noqa: F401  (registers itself)
from gemmsmith.dispatch.handle import Handle
from gemmsmith.graph.errors import FusionError, WorkspaceError
from gemmsmith.operands.packed import Packed, pack, pack_filter
from gemmsmith.operands.planar import Planar
from gemmsmith.operands.quantized import Quantized

__all__ = [
    "Fused",
    "FusionError",
    "Handle",
    "Packed",
    "Plan",
    "Planar",
    "Quantized",
    "WorkspaceError",
    "conv",
    "conv_grad_input",
    "conv_grad_weight",
    "cummax",
    "cummin",
    "cumprod",
    "cumsum",
    "fuse",
    "gemm",
    "grouped_matmul",
    "linear_scan",
    "logcumsumexp",
    "logsumexp",
    "matmul",
    "pack",
    "pack_filter",
    "per_group",
    "quantize",
    "segment_sum",
    "topk",
]
__all__ += _activations.__all__


def __getattr__(name: str) -> object:
    """`gemmsmith.torch` is imported at its first use, since that imports PyTorch."""
    if name != "torch":
        raise AttributeError(f"module 'gemmsmith' has no attribute {name!r}")
    from importlib import import_module

    return import_module("gemmsmith.torch")
