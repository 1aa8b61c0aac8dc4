"""Repeats a call on plain tensors with only their addresses.

Making arrays of them takes longer than a language model's smaller layers do.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from gemmsmith.dispatch.cache import CallCache
from gemmsmith.dispatch.calls import Call
from gemmsmith.dispatch.handle import Handle
from gemmsmith.interop.torch.tensors import CPU, maker
from gemmsmith.operands import arguments
from gemmsmith.operands.arrays import is_on_gpu
from gemmsmith.operands.foreign import Foreign
from gemmsmith.operands.packed import Packed
from gemmsmith.operands.quantized import Quantized

_WEIGHTS = (Packed, Quantized)

Key = tuple[Any, Any, Any]
"""A handle's settings, what `describe` says of the arguments, and PyTorch's modes."""


class Shortcut:
    """A call's executable, with PyTorch's memory and current stream on this device."""

    def __init__(self, call: Call, device: torch.device) -> None:
        program = call.program
        assert program.executable is not None
        self.call, self.device, self._ordinal = call, device, device.index
        self._launch, self._buffers = program.executable.launch, program.buffers
        self._makers = [maker(layout, device) for layout in program.layouts]
        self._workspace_bytes = size = program.executable.workspace_bytes
        self._workspace = partial(torch.empty, size, dtype=torch.uint8, device=device)

    def run(self, handle: Handle, inputs: list[Any]) -> Any:
        """`inputs` has the addresses of tensors, and any other arrays as they are."""
        results, addresses = [], []
        for make in self._makers:
            results.append(result := make())
            addresses.append(result.data_ptr())
        workspace: Any = None
        if self._ordinal is None:
            stream = handle._streams.host
            if self._workspace_bytes:
                workspace = np.empty(self._workspace_bytes, np.uint8)
        else:
            stream = torch._C._cuda_getCurrentRawStream(self._ordinal)
            if self._workspace_bytes:
                owner = self._workspace()
                workspace = owner.data_ptr()
        buffers = self._buffers(self.call.among(inputs), addresses)
        handle.last_operation = self._launch(buffers, workspace, stream)
        return self.call.graph.collect(results)


def shortcut_for(call: Call, arrays: list[Any], inputs: list[Any]) -> Shortcut | None:
    """After its first run, for a call whose `arrays` `describe` gave these `inputs` for."""
    program = call.program
    if call.reads_ends or not call.gives_plain_arrays:
        return None
    is_direct = all(
        type(given) is np.ndarray if i in program.plan.by_value else program.memory.holds(array)
        for i, (array, given) in enumerate(zip(arrays, call.among(inputs), strict=True))
    )
    if not (is_direct and program.is_verified and program.backend.takes_addresses):
        return None
    resident = next(filter(is_on_gpu, arrays), None)
    if resident is None:
        return None if program.plan.by_value else Shortcut(call, CPU)
    return Shortcut(call, torch.device("cuda", resident.device.ordinal))


def keep(cache: CallCache, key: Key, shortcut: Shortcut) -> None:
    """One that came from a recording also shows other sizes the way to its family."""
    if (family := shortcut.call.family) is None:
        cache.keep(key, shortcut)
        return
    cache.keep_briefly(key, shortcut)
    outline, numbers = _sizes_in(key)
    if numbers == family.latest:  # so no other argument has numbers of its own
        cache.keep_family(outline, shortcut)


def for_new_sizes(cache: CallCache, key: Key) -> Shortcut | None:
    outline, numbers = _sizes_in(key)
    if (model := cache.families.get(outline)) is None:
        return None
    if (call := model.call.family.replayed(numbers, None)) is None:
        return None
    ours, theirs = ((x.read, x.program.plan.by_value) for x in (call, model.call))
    if ours != theirs or not call.program.is_verified:
        return None
    return cache.keep_briefly(key, Shortcut(call, model.device))  # type: ignore[no-any-return]


def _sizes_in(key: Key) -> tuple[Key, list[int]]:
    """The key without its numbers, and those in the order that a `Family` has them."""
    settings, layouts, modes = key
    rest, integers, sizes, entries = list[Any](), list[int](), list[int](), iter(layouts)
    for entry in entries:
        if type(entry) is torch.Size:
            strides, dtype = next(entries), next(entries)
            sizes += entry
            sizes += map(dtype.itemsize.__mul__, strides)
            rest += len(entry), dtype
        elif type(entry) is tuple and entry[0] is int:
            integers.append(entry[1])
            rest.append(int)
        else:
            rest.append(entry)
    return (settings, tuple(rest), modes), integers + sizes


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
            if is_odd or ((needs := arg.requires_grad) and torch.is_grad_enabled()):
                return None
            try:
                address = arg.data_ptr()
            except RuntimeError:  # a transform has wrapped it
                return None
            if not (address and (arg.is_cuda or arg.is_cpu)):
                return None
            key += kind, needs, arg.shape, arg.stride(), arg.dtype, arg.get_device(), address & 15
            buffers.append(address)
        elif arg is None:
            key.append(None)
        elif kind is float and arg > 0:  # equal ones are then spelt alike
            key.append((kind, arg))
        elif found := (kind in _WEIGHTS and arg._on_gpu) or _describe_other(arg):
            key.append(found[0])
            buffers += found[1]
        else:
            return None
    return tuple(key)


def _describe_other(arg: Any) -> tuple[object, list[Any]] | None:
    """Its key and its buffers. A weight that is packed or on a GPU never moves, and keeps them."""
    arrays: list[Any] = []
    try:
        key = arguments.describe(arg, arrays)
    except (Foreign, arguments.InsideTrace):
        return None
    resident = list(filter(is_on_gpu, arrays))
    if not all(x.is_ready_for_torch for x in resident):  # it may have a stream of its own
        return None
    buffers = [x.address if is_on_gpu(x) else x for x in arrays]
    if not (type(arg) is Packed or (resident and type(arg) is Quantized)):
        return key, buffers
    arg._on_gpu = found = _token(key), buffers
    return found


@lru_cache(maxsize=1024)
def _token(key: object) -> object:
    """Stands for a long key, and is quicker to hash and to compare."""
    return object()
