"""What `torch.autocast` does to the operands of the functions that can be traced."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from gemmsmith.graph import dtypes
from gemmsmith.graph.nodes import in_order
from gemmsmith.graph.traced import Traced
from gemmsmith.graph.tracing import device_of_call
from gemmsmith.interop.torch.dtypes import numpy_dtype
from gemmsmith.interop.torch.functions import FUNCTIONS
from gemmsmith.operands.foreign import map_tree

Function = Callable[..., Any]


def _of(names: str, *others: Any) -> set[Function]:
    return {FUNCTIONS[x] for x in (*(getattr(torch, name) for name in names.split()), *others)}


_PRODUCTS = _of("matmul mm bmm addmm baddbmm einsum conv1d conv2d conv3d prelu", F.linear)
_PRODUCTS |= _of("addbmm matrix_power", F.scaled_dot_product_attention, torch.linalg.multi_dot)
_PRODUCTS |= _of("", torch.linalg.vecdot)
_NARROWED = {"cpu": _PRODUCTS | _of("tensordot inner"), "cuda": _PRODUCTS | _of("mv addmv addr")}
_MAY_MULTIPLY = _of("einsum tensordot inner")
_WIDENS_RMS_NORM = torch._C._dispatch_has_kernel_for_dispatch_key("aten::rms_norm", "AutocastCUDA")
_LOSSES: list[Any] = [F.binary_cross_entropy_with_logits, F.cross_entropy, F.nll_loss]
_LOSSES += [F.huber_loss, F.kl_div, F.l1_loss, F.mse_loss, F.smooth_l1_loss]
_WIDENED = {
    "cpu": _of("cdist polar prod trace view_as_complex", *_LOSSES),
    "cuda": _of(
        "acos asin cosh exp expm1 log log10 log1p log2 pow reciprocal rsqrt sinh square tan "
        "cumprod cumsum layer_norm log_softmax logsumexp prod softmax sum "
        "cdist cosine_similarity group_norm norm",
        *(*_LOSSES, torch.linalg.norm, torch.linalg.vector_norm, F.pairwise_distance),
        *(F.softplus, F.normalize, *[F.rms_norm] * _WIDENS_RMS_NORM),
    ),
}


def modes() -> tuple[Any, ...]:
    """PyTorch's state that changes what a traced function means."""
    casts = torch._C._is_any_autocast_enabled() and (_narrow("cpu"), _narrow("cuda"))
    return torch.get_default_dtype(), torch.is_grad_enabled(), casts


def _narrow(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def _calls_a_product(function: Function, args: Any, kwargs: Any) -> bool:
    """On a CPU, some functions are narrowed only by the `mm` or `bmm` that they may call."""
    if function is FUNCTIONS[torch.einsum]:
        given = [x.node for x in tree_leaves(args) if type(x) is Traced]
        made = in_order([function(*args).node], stop=given.__contains__)
        return any(x.op == "matmul" and x not in given for x in made)
    if function is FUNCTIONS[torch.inner] and not all(x.ndim for x in (*args, *kwargs.values())):
        return False
    return bool(function(*args, **kwargs).size != 1)


def cast_for(function: Function, operands: Any) -> Any:
    """The `operands`, as autocast would hand them to the `function`. It leaves float64 alone."""
    if not torch._C._is_any_autocast_enabled():
        return operands
    device = device_of_call().partition(":")[0]
    if not (narrow := _narrow(device)) or function not in _NARROWED[device] | _WIDENED[device]:
        return operands
    if device == "cpu" and function in _MAY_MULTIPLY and not _calls_a_product(function, *operands):
        return operands
    if function is FUNCTIONS[torch.matrix_power] and tree_leaves(operands)[-1] in (0, 1):
        return operands
    dtype = numpy_dtype(narrow) if function in _NARROWED[device] else dtypes.FLOAT32

    def cast(x: Any) -> Any:
        is_float = type(x) is Traced and dtypes.is_float(x.dtype) and x.dtype.itemsize <= 4
        return x.astype(dtype) if is_float and x.dtype != dtype else x

    return map_tree(operands, cast)
