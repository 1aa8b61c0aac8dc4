"""Runs a program on real tensors, by way of an ordinary call."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from gemmsmith.api.fused import Fused, named
from gemmsmith.graph import elementwise, tracing
from gemmsmith.graph.nodes import Node, in_order, rewritten, substituted, with_args
from gemmsmith.graph.traced import Traced
from gemmsmith.interop.torch import eager
from gemmsmith.interop.torch.dtypes import torch_dtype
from gemmsmith.interop.torch.recording import text
from gemmsmith.interop.torch.recording.programs import HOST, PACKED, TENSOR, Order, Program
from gemmsmith.interop.torch.tensors import to_array
from gemmsmith.kernel.formats import FORMATS
from gemmsmith.kernel.layout import Layout
from gemmsmith.operands.arguments import Travelling
from gemmsmith.operands.panels import Panels

_repacked: Any = WeakTensorKeyDictionary()
"""For the panels of another kind of machine: their tensor's version, and this machine's."""


def run(written: str, operands: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
    program, fused, strides = _prepared(written, tuple(sizes))
    check_operands(program, operands)
    args = tuple(map(_argument, operands, program.inputs, program.storage))
    with torch.no_grad():
        results = eager.simple_call(fused, args)
        if results is None:  # the operator's own call is past all that watches it
            results = eager.call(fused, eager.Arguments(args, {}, fused=fused), None)
    return list(map(_with_strides, results, strides))


def check_operands(program: Program, operands: Sequence[Tensor]) -> None:
    if len(operands) != len(program.inputs):
        raise ValueError(f"{program.name} takes {len(program.inputs)} tensors, not {len(operands)}")
    for number, (x, wanted, storage) in enumerate(
        zip(operands, program.inputs, program.storage, strict=True), 1
    ):
        if storage in (TENSOR, PACKED, HOST) and (x.shape, x.dtype) != (
            wanted.shape,
            torch_dtype(wanted.dtype),
        ):
            raise ValueError(
                f"{program.name} was recorded for a {wanted.dtype} tensor of shape {wanted.shape} "
                f"as operand {number}, but is given {x.dtype} and {tuple(x.shape)}; "
                "record it again, or export it with dynamic shapes"
            )


def device_of(program: Program, operands: Sequence[Tensor]) -> torch.device:
    """Where the results go. Numbers, `ends` and our own operands may stay on the host."""
    ends = set(in_order(x for x, *_ in program.ends()))
    devices = {
        tensor.device
        for tensor, x, storage in zip(operands, program.inputs, program.storage, strict=True)
        if storage in (TENSOR, PACKED) and not (tensor.is_cpu and (x in ends or not x.ndim))
    }
    if len(devices) > 1:
        names = " and ".join(sorted(map(str, devices)))
        if "meta" in names:
            raise TypeError(f"a meta tensor is supported only among its like, not on {names}")
        raise ValueError(f"the arrays of {program.name} must have one device, not {names}")
    return next(iter(devices), torch.device("cpu"))


@lru_cache(maxsize=1024)
def _prepared(written: str, sizes: tuple[int, ...]) -> tuple[Program, Fused, list[tuple[int, ...]]]:
    program = text.read(written, sizes)
    strides = list(map(_strides, program.results, program.orders))
    return program, named(program.name, partial(_trace, program)), strides


def _trace(program: Program, *args: Any) -> list[Traced]:
    nodes = [(x.array if type(x) is Travelling else x).node for x in args]
    given, ends = dict(zip(program.inputs, nodes, strict=True)), list(program.ends())
    roots = substituted([*(x for x, *_ in ends), *program.results], given, lambda _: False)
    for x, (_, length, may_pad) in zip(roots, ends, strict=False):
        tracing.use_ends(x, None, length, may_pad)
    return list(map(Traced, rewritten(roots[len(ends) :], _within_bounds)))


def _within_bounds(x: Node) -> Node:
    """A scatter trusts its indices, and a damaged program may have lost their check."""
    if x.op != "reduce" or x.detail.kind != "scatter":
        return x
    return with_args(x, [x.args[0], elementwise.clip(x.args[1], 0, x.detail.size - 1)])


def _argument(tensor: Tensor, x: Node, storage: str) -> Any:
    if storage == TENSOR:
        return tensor
    if storage == HOST:
        array = to_array(tensor.cpu())
        return Travelling(array) if array.ndim else array
    if storage == PACKED and tensor.is_cuda:
        return to_array(tensor).packed()
    version = 0 if tensor.is_inference() else tensor._version
    if (known := _repacked.get(tensor)) and known[0] == version:
        return known[1]
    memory = to_array(tensor.cpu())
    if storage == PACKED:  # the program has been moved from a GPU
        panels = Panels(memory)
    else:
        panels = Panels.around(memory, x.shape, x.dtype, FORMATS[storage])
    if panels.memory is not memory:
        _repacked[tensor] = version, panels
    return panels


def _strides(x: Node, order: Order) -> tuple[int, ...]:
    shape = tuple(size or 1 for size in x.shape)
    return Layout.in_order(0, np.dtype(np.uint8), shape, order).strides


def _with_strides(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    """A compiler relies on those that the fake rule gave."""
    if x.stride() == strides:
        return x
    if all(n == 1 or a == b for n, a, b in zip(x.shape, x.stride(), strides, strict=True)):
        return x.as_strided_(x.shape, strides)
    return x.new_empty_strided(x.shape, strides).copy_(x)
