"""Runs a call on the memory of real tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.fx import Proxy

from gemmsmith.api.fused import Fused
from gemmsmith.dispatch.calls import Call
from gemmsmith.dispatch.handle import Handle, active, current
from gemmsmith.graph.traced import Traced
from gemmsmith.interop.torch import shortcuts
from gemmsmith.interop.torch.autocast import modes
from gemmsmith.interop.torch.autograd import recorded, refuse_tangents
from gemmsmith.interop.torch.symbols import Symbol
from gemmsmith.interop.torch.tensors import check_dense, new_tensors, to_array, to_tensor
from gemmsmith.interop.torch.twins import Conjugated, marked, twin
from gemmsmith.interop.torch.watchers import (
    Unrecordable,
    has_values,
    is_plain,
    is_recorded,
    is_watched,
)
from gemmsmith.operands.arrays import read_only
from gemmsmith.operands.foreign import map_tree

OUT_WITH_GRADIENT = "`out=` cannot record a gradient, but a tensor of this call requires one"


class Arguments:
    """A call's arguments with arrays for tensors. `pairs` has each tensor with its array.

    Unless told to `read_all`, it stops reading tensors once it finds that it `needs_operator`.
    """

    def __init__(self, *given: Any, fused: Fused | None = None, read_all: bool = True) -> None:
        self.pairs: list[tuple[torch.Tensor, Any]] = []
        self.is_traced, self._read_all = False, read_all
        self.needs_operator = not read_all and is_watched()
        is_users = fused is not None and fused._subject is not None
        self.plain = map_tree(given, self._marked if is_users else self._converted)

    def _marked(self, value: Any) -> Any:
        array, kind = self._converted(value), type(value)
        needs = issubclass(kind, torch.Tensor) and kind is not Symbol and value.requires_grad
        return array if kind is torch.Tensor and not needs else marked(array, kind, needs)

    def _converted(self, value: Any) -> Any:
        kind = type(value)
        if kind is Symbol or kind is Traced:
            self.is_traced = True
            return value
        if kind is Proxy:
            raise TypeError("`symbolic_trace` gives no shapes; use `make_fx` or `torch.export`")
        if not issubclass(kind, torch.Tensor):
            return value
        if self.needs_operator or not (self._read_all or is_plain(value)):
            self.needs_operator = True
            self.pairs.append((value, None))
            return value
        if value.is_conj():
            return Conjugated(self._converted(value.conj()))
        tensor = value.resolve_neg() if value.is_neg() else value
        self.pairs.append((tensor, array := to_array(tensor)))
        return array

    @property
    def needs_gradient(self) -> bool:
        tensors = [tensor for tensor, _ in self.pairs]
        refuse_tangents(tensors)
        return torch.is_grad_enabled() and torch._C._any_requires_grad(tensors)


def simple_call(fused: Fused, args: Any) -> Any:
    """The results, by way of a shortcut. None unless the tensors are plain and unwatched."""
    handle = active.handle or current()
    inputs: list[Any] = []
    if handle._streams.gpu is not None or is_watched():
        return None
    if (layouts := shortcuts.describe(args, inputs)) is None:
        return None
    shortcut = fused._calls.get(key := (handle._settings, layouts, modes()))
    if shortcut is not None and shortcut.call.is_fresh(inputs):
        return shortcut.run(handle, inputs)
    if fused._calls.families and (shortcut := shortcuts.for_new_sizes(fused._calls, key)):
        return shortcut.run(handle, inputs)
    plain = Arguments(*args, fused=fused).plain
    prepared, arrays = twin(fused)._prepare(plain, {}, None, handle._settings)
    results = _run(prepared, handle, arrays)
    if prepared.proof and (shortcut := shortcuts.shortcut_for(prepared, arrays, inputs)):
        shortcuts.keep(fused._calls, key, shortcut)
    return results


def shortcut_of(fused: Fused, args: Any) -> shortcuts.Shortcut | None:
    """The one that a call with these arguments has left."""
    return fused._calls.get((current()._settings, shortcuts.describe(args, []), modes()))


def call(fused: Fused, given: Arguments, out: Any) -> Any:
    """`given` holds the arguments, and then the keyword arguments."""
    handle, (plain_args, plain_kwargs) = current(), given.plain
    if out is not None:
        twin(fused)(*plain_args, out=writable(out, given), **plain_kwargs)
        return out
    needs_gradient = given.needs_gradient
    prepared, arrays = twin(fused)._prepare(plain_args, plain_kwargs, None, handle._settings)
    if not needs_gradient:
        return _run(prepared, handle, arrays)
    tensors = {id(array): tensor for tensor, array in given.pairs}
    return recorded(prepared, arrays, [tensors.get(id(array), array) for array in arrays])


def _run(prepared: Call, handle: Handle, arrays: list[Any]) -> Any:
    if prepared.gives_plain_arrays:
        return prepared.graph.collect(new_tensors(prepared.program, handle, arrays))
    return map_tree(prepared.run(handle, arrays), to_tensor)


def as_array(value: Any, what: str) -> Any:
    if type(value) is Symbol or not isinstance(value, torch.Tensor):
        raise TypeError(f"{what} is a {type(value).__name__}, not an array or a tensor")
    if value.requires_grad and torch.is_grad_enabled():
        raise TypeError(f"{what} requires a gradient, which would be lost here; use `.detach()`")
    check_dense(value)
    refuse_tangents([value])
    if not is_recorded() and has_values(value):
        plain = value.resolve_conj().resolve_neg()
        return to_array(plain.detach() if plain.is_cuda else plain)  # `.data` may be assigned to
    is_wrapper = type(value) is not torch.Tensor and not isinstance(value, FakeTensor)
    if is_wrapper and value.is_cpu and not is_watched():  # its own dispatch gives its values
        copy = torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value)
        return read_only(to_array(copy))
    raise Unrecordable(
        f"{what} must have real values, which no fake, meta, recorded or transformed tensor has; "
        "make this operand beforehand, or inside a fused function"
    )


def writable(out: Any, given: Arguments) -> Any:
    """`out` as arrays. Autograd learns that its tensors change."""
    written = Arguments(out)
    if given.needs_gradient or written.needs_gradient:
        raise RuntimeError(OUT_WITH_GRADIENT)

    def mark(tensor: Any) -> None:
        if isinstance(tensor, torch.Tensor) and (tensor.is_conj() or tensor.is_neg()):
            raise ValueError("`out` is a conjugated or negated view, which cannot be written")
        if isinstance(tensor, torch.Tensor):
            torch.autograd.graph.increment_version(tensor)

    map_tree(out, mark)
    return written.plain[0]
