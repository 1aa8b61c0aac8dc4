"""A linear layer's product on our kernels, from the weight's own memory.

PyTorch has writes that leave no mark, such as those through `.data`, so a packed copy could go
stale. Reading the weight in place costs about the same.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad

import gemmsmith as gs
from gemmsmith.api.fused import named
from gemmsmith.dispatch.handle import active, current
from gemmsmith.interop.torch import calls, eager

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
PLAIN = (Tensor, torch.nn.Parameter)


def trace_linear(x: Any, weight: Any, bias: Any) -> Any:
    """`weight` is (inputs, outputs)."""
    y = x @ weight
    return y if bias is None else y + bias


def _trace_tf32(x: Any, weight: Any, bias: Any) -> Any:
    y = gs.matmul(x, weight, algorithm="tf32")
    return y if bias is None else y + bias


kernel = named("linear", trace_linear)
_tf32_kernel = named("linear", _trace_tf32)
_transposed_kernel = named("linear", lambda x, weight, bias: trace_linear(x, weight.T, bias))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool) -> Tensor:
    """`x @ weight + bias`, or with `weight.T`. What the kernels cannot take goes to `F.linear`."""
    if not is_eager() or type(x) not in PLAIN or x.is_nested:
        return _in_pytorch(x, weight, bias, is_transposed)
    if (result := _repeated(x, weight, bias, is_transposed)) is not None:
        return result
    if not (is_dense(weight) and weight.ndim == 2 and weight.dtype in FLOATS):
        return _in_pytorch(x, weight, bias, is_transposed)
    shape = weight.shape
    sizes = shape[is_transposed], shape[not is_transposed]
    if not fits(x, bias, weight.dtype, weight.device, *sizes):
        return _in_pytorch(x, weight, bias, is_transposed)
    is_training = weight.requires_grad and torch.is_grad_enabled()
    if is_training and x.ndim > 2:
        x = x.contiguous()  # PyTorch saves such a copy too, so the original may be written later
    if is_training or needs_gradient(x, bias):
        return _Linear.apply(x, weight, bias, is_transposed)  # type: ignore[no-any-return, no-untyped-call]
    return _run(x, weight, bias, is_transposed)


def is_eager() -> bool:
    """Whether nothing records PyTorch's operations or changes what they mean."""
    return not (
        torch.compiler.is_compiling()
        or is_transforming()
        or torch._C._is_tracing()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_any_autocast_enabled()
    )


def is_transforming() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_dense(x: Tensor) -> bool:
    """Whether it is an ordinary tensor on the CPU or a GPU, with memory of its own."""
    is_near = type(x) in PLAIN and (x.is_cpu or x.is_cuda)
    return is_near and torch._C._has_storage(x) and not x.is_nested


def matches(x: Tensor, dtype: torch.dtype, device: torch.device) -> bool:
    return is_dense(x) and x.dtype is dtype and x.device == device


def fits(
    x: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    device: torch.device,
    inputs: int,
    outputs: int,
) -> bool:
    if not (matches(x, dtype, device) and x.ndim and x.shape[-1] == inputs):
        return False
    return bias is None or (matches(bias, dtype, device) and bias.shape == (outputs,))


def allows_tf32(x: Tensor, settings: Any) -> bool:
    """By PyTorch's settings for products or for convolutions."""
    if not (x.is_cuda and x.dtype is torch.float32):
        return False
    if hasattr(torch.backends, "fp32_precision"):
        return bool(getattr(settings, "conv", settings).fp32_precision == "tf32")
    return bool(settings.allow_tf32)


def needs_gradient(x: Tensor, bias: Tensor | None) -> bool:
    return torch.is_grad_enabled() and (
        x.requires_grad or (bias is not None and bias.requires_grad)
    )


def as_rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _in_pytorch(x: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool) -> Tensor:
    return F.linear(x, weight if is_transposed else weight.T, bias)


def _run(x: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool) -> Tensor:
    if allows_tf32(x, torch.backends.cuda.matmul):
        return _tf32_kernel(x, weight.T if is_transposed else weight, bias)  # type: ignore[no-any-return]
    chosen = _transposed_kernel if is_transposed else kernel
    result: Tensor = calls.call(chosen, (x, weight, bias), {}, None)
    # A GPU's kernel also depends on the addresses' alignment, which the guards do not see.
    if x.is_cpu and (shortcut := eager.shortcut_of(chosen, (x, weight, bias))):
        tensors = (x, weight) if bias is None else (x, weight, bias)
        guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        kernel._calls.keep(_key(x, weight, bias, is_transposed), (guards.check, shortcut))
    return result


def _key(x: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool) -> object:
    settings = (active.handle or current())._settings
    return x.shape, weight.shape, bias is None, is_transposed, torch.is_grad_enabled(), settings


def _repeated(x: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool) -> Tensor | None:
    """The result, if `_run` has had such tensors. Python's checks would outlast a small product."""
    if (known := kernel._calls.get(_key(x, weight, bias, is_transposed))) is None:
        return None
    (check, shortcut), tensors = known, (x, weight) if bias is None else (x, weight, bias)
    if check(*tensors) and all(addresses := list(map(Tensor.data_ptr, tensors))):
        return shortcut.run(active.handle, addresses)  # type: ignore[no-any-return]
    return None


class _Linear(torch.autograd.Function):
    """It saves only what PyTorch's own would, so the same writes are allowed after it."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Any, is_transposed: bool) -> Tensor:
        of_x, of_weight, *_ = context.needs_input_grad
        context.save_for_backward(x if of_weight else None, weight if of_x else None)
        context.is_transposed = is_transposed
        return _run(x, weight, bias, is_transposed)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), rows = context.saved_tensors, as_rows(gradient)
        of_x = of_weight = None
        if weight is not None:
            of_x = linear(gradient, weight, None, not context.is_transposed)
        if x is not None:
            left, right = (rows, as_rows(x)) if context.is_transposed else (as_rows(x), rows)
            of_weight = linear(left.T, right, None, False)
        return of_x, of_weight, rows.sum(0) if context.needs_input_grad[2] else None, None
