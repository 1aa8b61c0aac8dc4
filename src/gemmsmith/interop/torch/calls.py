"""Takes over the calls that have tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.fx import Proxy

from gemmsmith.api.fused import Fused, remember
from gemmsmith.dispatch.calls import Call
from gemmsmith.dispatch.handle import Handle, active, current
from gemmsmith.dispatch.plan import Plan
from gemmsmith.graph.errors import refusal
from gemmsmith.graph.traced import Traced, unpassed_array
from gemmsmith.interop.torch import shortcuts
from gemmsmith.interop.torch.autocast import modes
from gemmsmith.interop.torch.autograd import recorded, refuse_tangents
from gemmsmith.interop.torch.recording.programs import Unrecordable
from gemmsmith.interop.torch.symbols import Symbol, unwrapped, wrapped
from gemmsmith.interop.torch.tensors import check_dense, new_tensors, to_array, to_tensor
from gemmsmith.interop.torch.twins import Conjugated, marked, twin
from gemmsmith.interop.torch.watchers import has_values, is_plain, is_recorded, is_watched
from gemmsmith.operands.arrays import read_only
from gemmsmith.operands.foreign import map_tree

OUT_WITH_GRADIENT = "`out=` cannot record a gradient, but a tensor of this call requires one"


class _Arguments:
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
        return array if kind is torch.Tensor else marked(array, kind)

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


def call(fused: Fused, args: Any, kwargs: Any, out: Any, is_operator: bool = False) -> Any:
    """The operator's own call is past all that watches it."""
    handle = active.handle or current()
    buffers: list[Any] = []
    is_simple = not kwargs and out is None and handle._stream is None
    if not is_simple or is_watched() or (layouts := shortcuts.describe(args, buffers)) is None:
        return _call_in_full(fused, args, kwargs, out, is_operator)
    shortcut = fused._shortcuts.get(key := (handle._settings, layouts, modes()))
    if shortcut is not None and shortcut.call.is_fresh(buffers):
        return shortcut.run(handle, buffers)
    plain = _Arguments(*args, fused=fused).plain
    prepared, arrays = twin(fused)._prepare(plain, {}, None, handle._settings)
    results = _run(prepared, handle, arrays)
    if prepared.proof and (shortcut := shortcuts.shortcut_for(prepared, arrays, buffers)):
        remember(fused._shortcuts, key, shortcut)
    return results


def shortcut_of(fused: Fused, args: Any) -> shortcuts.Shortcut | None:
    """The one that a call with these arguments has left."""
    return fused._shortcuts.get((current()._settings, shortcuts.describe(args, []), modes()))


def _call_in_full(fused: Fused, args: Any, kwargs: Any, out: Any, is_operator: bool) -> Any:
    given = _Arguments(args, kwargs, fused=fused, read_all=is_operator)
    if given.is_traced:
        if given.pairs or out is not None:
            raise unpassed_array(given.pairs[0][0].shape) if given.pairs else refusal("`out=`")
        if fused._subject is None:
            return wrapped(fused(*unwrapped(args), **unwrapped(kwargs)))
        return fused._function(*args, **kwargs)
    if given.needs_operator or _needs_operator(out):
        from gemmsmith.interop.torch.recording import capture

        if out is None or all(isinstance(x, torch.Tensor) for x in capture.entries(out)):
            return capture.call(fused, args, kwargs, out)
        if is_recorded() or not all(has_values(tensor) for tensor, _ in given.pairs):
            raise Unrecordable("`out` must be a tensor when the call is recorded or transformed")
        given = _Arguments(args, kwargs, fused=fused)
    handle, (plain_args, plain_kwargs) = current(), given.plain
    if out is not None:
        twin(fused)(*plain_args, out=_writable(out, given), **plain_kwargs)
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


def grouped(fused: Fused, lists: Sequence[Sequence[Any]], out: Any) -> list[Any]:
    given = _Arguments(*(list(each) for each in lists), fused=fused, read_all=False)
    is_special = given.is_traced or given.needs_operator or _needs_operator(out)
    if is_special or (given.needs_gradient and out is None):
        outs = out or [None] * len(lists[0])
        return [fused(*args, out=own) for *args, own in zip(*lists, outs, strict=True)]
    written = None if out is None else _writable(out, given)
    return map_tree(twin(fused)._grouped(given.plain, written), to_tensor)  # type: ignore[no-any-return]


def _needs_operator(out: Any) -> bool:
    return out is not None and _Arguments(out, read_all=False).needs_operator


def on_plain(fused: Fused, method: str, args: Any, kwargs: Any) -> Plan:
    given = _Arguments(args, kwargs, read_all=False)
    if not all(has_values(tensor) for tensor, _ in given.pairs):
        raise TypeError(f"`{method}` takes tensors with memory of their own")
    plain_args, plain_kwargs = _Arguments(args, kwargs, fused=fused).plain
    if method == "tune":
        fused._shortcuts.clear()
        fused._for_tensors.clear()
    return getattr(twin(fused), method)(*plain_args, **plain_kwargs)  # type: ignore[no-any-return]


def as_array(value: Any, what: str) -> Any:
    if type(value) is Symbol or not isinstance(value, torch.Tensor):
        raise TypeError(f"{what} is a {type(value).__name__}, not an array or a tensor")
    if value.requires_grad and torch.is_grad_enabled():
        raise TypeError(f"{what} requires a gradient, which would be lost here; use `.detach()`")
    check_dense(value)
    refuse_tangents([value])
    if not is_recorded() and has_values(value):
        return to_array(value.resolve_conj().resolve_neg())
    is_wrapper = type(value) is not torch.Tensor and not isinstance(value, FakeTensor)
    if is_wrapper and value.is_cpu and not is_watched():  # its own dispatch gives its values
        copy = torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value)
        return read_only(to_array(copy))
    raise Unrecordable(
        f"{what} must have real values, which no fake, meta, recorded or transformed tensor has; "
        "make this operand beforehand, or inside a fused function"
    )


def _writable(out: Any, given: _Arguments) -> Any:
    """`out` as arrays. Autograd learns that its tensors change."""
    written = _Arguments(out)
    if given.needs_gradient or written.needs_gradient:
        raise RuntimeError(OUT_WITH_GRADIENT)

    def mark(tensor: Any) -> None:
        if isinstance(tensor, torch.Tensor) and (tensor.is_conj() or tensor.is_neg()):
            raise ValueError("`out` is a conjugated or negated view, which cannot be written")
        if isinstance(tensor, torch.Tensor):
            torch.autograd.graph.increment_version(tensor)

    map_tree(out, mark)
    return written.plain[0]
