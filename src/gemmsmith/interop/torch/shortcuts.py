"""Repeats a call on plain tensors with only their addresses.

Making arrays of them takes longer than a language model's smaller layers do.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.autograd import forward_ad

from gemmsmith.dispatch.calls import Call
from gemmsmith.dispatch.handle import Handle
from gemmsmith.dispatch.programs import NativeProgram
from gemmsmith.interop.torch.tensors import CPU, maker
from gemmsmith.kernel.layout import Layout
from gemmsmith.operands import arguments
from gemmsmith.operands.arrays import is_on_gpu
from gemmsmith.operands.foreign import Foreign

if TYPE_CHECKING:
    from gemmsmith.dispatch.device_programs import DeviceProgram


class Shortcut:
    """Its buffers are the addresses of tensors, and any other arrays as they are."""

    def __init__(self, call: Call, layouts: Sequence[Layout], device: torch.device) -> None:
        self.call = call
        self._makers = [maker(layout, device) for layout in layouts]

    def run(self, handle: Handle, buffers: list[Any]) -> Any:
        program, results = self.call.program, [make() for make in self._makers]
        program.run(handle, buffers, [result.data_ptr() for result in results])  # type: ignore[misc]
        handle.last_operation = program.plan
        return self.call.graph.collect(results)


class _OnGpu(Shortcut):
    def __init__(self, call: Call, program: DeviceProgram, arrays: list[Any]) -> None:
        self._ordinal, self._by_value = program.device.ordinal, program.by_value
        super().__init__(call, program.layouts, device := torch.device("cuda", self._ordinal))
        self._plan = program.plan_for(arrays)
        executable = program.executable(self._plan)
        self._launch, size = executable.launch, executable.workspace_bytes
        self._workspace = size and partial(torch.empty, size, dtype=torch.uint8, device=device)

    def run(self, handle: Handle, buffers: list[Any]) -> Any:
        for position in self._by_value:
            buffers[position] = int.from_bytes(buffers[position].tobytes(), "little")
        results = []
        for make in self._makers:
            results.append(result := make())
            buffers.append(result.data_ptr())
        stream = torch._C._cuda_getCurrentRawStream(self._ordinal)
        if self._workspace:
            workspace = self._workspace()
            self._launch(buffers, workspace.data_ptr(), stream)
        else:
            self._launch(buffers, 0, stream)
        handle.last_operation = self._plan
        return self.call.graph.collect(results)


def shortcut_for(call: Call, arrays: list[Any], buffers: list[Any]) -> Shortcut | None:
    """After its first run, for a call whose `arrays` `describe` gave these `buffers` for."""
    program, graph = call.program, call.graph
    if graph.findings.ends.keys() - graph.findings.unread or not call.gives_plain_arrays:
        return None
    if isinstance(program, NativeProgram):
        return Shortcut(call, program.layouts, CPU) if program.takes_addresses else None
    by_value = getattr(program, "by_value", None)
    is_direct = by_value is not None and all(
        type(buffer) is np.ndarray if position in by_value else is_on_gpu(array)
        for position, (array, buffer) in enumerate(zip(arrays, buffers, strict=True))
    )
    has_tensor = any(map(is_on_gpu, arrays))
    return _OnGpu(call, program, arrays) if is_direct and has_tensor else None  # type: ignore[arg-type]


def describe(args: Sequence[Any], buffers: list[Any]) -> tuple[Any, ...] | None:
    """A key for these arguments, or None unless all are simple and need no gradient."""
    if forward_ad._current_level >= 0:
        return None
    key: list[Any] = []
    for arg in args:
        kind = type(arg)
        if kind is torch.Tensor or kind is torch.nn.Parameter:
            is_odd = (
                arg.layout is not torch.strided or arg.is_nested or arg.is_conj() or arg.is_neg()
            )
            if is_odd or (arg.requires_grad and torch.is_grad_enabled()):
                return None
            try:
                address = arg.data_ptr()
            except RuntimeError:  # a transform has wrapped it
                return None
            if not (address and (arg.is_cuda or arg.is_cpu)):
                return None
            key.append((kind, arg.shape, arg.stride(), arg.dtype, arg.get_device(), address & 15))
            buffers.append(address)
        elif arg is None:
            key.append(None)
        else:
            others: list[Any] = []
            try:
                key.append(arguments.describe(arg, others))
            except (Foreign, arguments.InsideTrace):
                return None
            if any(map(is_on_gpu, others)):  # another library's, which may have a stream of its own
                return None
            buffers += others
    return tuple(key)
