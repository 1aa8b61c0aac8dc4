"""The operators that read a quantised weight, which a graph names by a key."""

from __future__ import annotations

import secrets
import weakref
from typing import Any

import torch
from torch import Tensor

import gemmsmith as gs
from gemmsmith.interop.torch import calls, linear
from gemmsmith.interop.torch.dtypes import numpy_dtype
from gemmsmith.interop.torch.tensors import to_tensor

_PACKED: dict[int, gs.Packed] = {}
"""A graph can hold only tensors and numbers, so a tensor with a key stands for each of these.

Keys stay on the host, where reading one waits for no GPU.
"""


def packed_for(key: Tensor | int) -> gs.Packed:
    """The weight that a key stands for, of shape (inputs, outputs)."""
    if (packed := _PACKED.get(int(key))) is None:
        raise RuntimeError("this graph reads a quantised weight that is not in this process")
    return packed


def key_for(packed: gs.Packed) -> Tensor:
    number = secrets.randbits(63)  # so that another process's key finds nothing here
    with torch.inference_mode(False):
        key = torch.tensor(number, device="cpu")
    _PACKED[number] = packed
    weakref.finalize(key, _PACKED.pop, number).atexit = False
    return key


def rekey(key: Tensor, packed: gs.Packed) -> None:
    """Have a key stand for another weight. Autograd learns that it has changed."""
    _PACKED[int(key)] = packed
    torch.autograd.graph.increment_version(key)


@torch.library.custom_op("gemmsmith::dequantized_weight", mutates_args=())
def dequantized_weight(
    key: Tensor,
    inputs: int,
    outputs: int,
    dtype: torch.dtype,
    device: torch.device | None = None,
    stack: int | None = None,
) -> Tensor:
    packed = packed_for(key)
    weight = packed.unpack() if packed.device == "cpu" else packed._content
    values = to_tensor(weight.dequantize(numpy_dtype(dtype)))
    return values.to(device or key.device).contiguous()  # type: ignore[no-any-return]


@dequantized_weight.register_fake
def _(
    key: Tensor,
    inputs: int,
    outputs: int,
    dtype: torch.dtype,
    device: torch.device | None = None,
    stack: int | None = None,
) -> Tensor:
    shape = (inputs, outputs) if stack is None else (stack, inputs, outputs)
    return key.new_empty(shape, dtype=dtype, device=device)


@torch.library.custom_op("gemmsmith::quantized_linear", mutates_args=())
def quantized_linear(x: Tensor, key: Tensor, bias: Tensor | None, outputs: int) -> Tensor:
    return calls.call(linear.kernel, (x, packed_for(key), bias), {}, None)  # type: ignore[no-any-return]


@quantized_linear.register_fake
def _(x: Tensor, key: Tensor, bias: Tensor | None, outputs: int) -> Tensor:
    return x.new_empty((*x.shape[:-1], outputs))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, key, _, outputs = inputs
    ctx.sizes = x.shape[-1], outputs
    ctx.save_for_backward(key if x.requires_grad else None)


def _backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (key,), of_x = context.saved_tensors, None
    if key is not None:
        weight = dequantized_weight(key, *context.sizes, gradient.dtype, gradient.device)
        of_x = linear.linear(gradient, weight, None, True)
    of_bias = linear.as_rows(gradient).sum(0) if context.needs_input_grad[2] else None
    return of_x, None, of_bias, None


quantized_linear.register_autograd(_backward, setup_context=_save)
