"""Repeats a call on plain tensors with only their addresses.

Making arrays of them takes longer than a language model's smaller layers do.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from gemmsmith.api.calls import Call
from gemmsmith.api.handle import Handle
from gemmsmith.api.packed import Packed
from gemmsmith.api.programs import NativeProgram
from gemmsmith.interop.torch.tensors import torch_dtype


class Shortcut(NamedTuple):
    call: Call
    results: list[tuple[Sequence[int], Sequence[int], torch.dtype]]

    @classmethod
    def of(cls, call: Call) -> Shortcut | None:
        program, graph = call.program, call.graph
        is_plain = not (graph.findings.ends or graph.has_quantized or any(graph.is_planar))
        if not (is_plain and isinstance(program, NativeProgram) and program.takes_addresses):
            return None
        results: Any = [
            (x.shape, [step // x.dtype.itemsize for step in x.strides], torch_dtype(x.dtype))
            for x in program.layouts
        ]
        return cls(call, results)

    def run(self, handle: Handle, buffers: list[Any]) -> Any:
        program = self.call.program
        results = [torch.empty_strided(*x[:2], dtype=x[2], device="cpu") for x in self.results]
        program.run(handle, buffers, [result.data_ptr() for result in results])  # type: ignore[misc]
        handle.last_operation = program.plan
        return self.call.graph.collect(results)


def describe(args: Sequence[Any], buffers: list[Any]) -> tuple[Any, ...] | None:
    """A key for these arguments, or None unless all are simple and need no gradient."""
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return None
    key: list[Any] = []
    for arg in args:
        kind = type(arg)
        if kind is torch.Tensor or kind is torch.nn.Parameter:
            is_odd = not arg.is_cpu or arg.layout is not torch.strided or arg.is_nested
            if (
                is_odd
                or arg.is_conj()
                or arg.is_neg()
                or (arg.requires_grad and torch.is_grad_enabled())
            ):
                return None
            key.append((arg.shape, arg.stride(), arg.dtype))
            buffers.append(arg.data_ptr())
            if not buffers[-1]:  # it is empty, or has no memory
                return None
        elif kind is Packed:
            key.append(arg._description[0])
            buffers += arg._description[1]
        elif arg is None:
            key.append(None)
        else:
            return None
    return tuple(key)
