"""Takes over the calls that have tensors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from gemmsmith.api.foreign import map_tree
from gemmsmith.api.fused import Fused, named, remember
from gemmsmith.api.handle import active, current
from gemmsmith.api.plan import Plan
from gemmsmith.graph.errors import refusal
from gemmsmith.graph.traced import Traced, unpassed_array
from gemmsmith.interop.torch import shortcuts
from gemmsmith.interop.torch.autocast import modes
from gemmsmith.interop.torch.autograd import recorded
from gemmsmith.interop.torch.symbols import Symbol, argument, unwrapped, wrapped
from gemmsmith.interop.torch.tensors import to_array, to_tensor


class _Conjugated(NamedTuple):
    """A lazily conjugated tensor's memory. The trace conjugates it."""

    stored: Any


class _OfKind(NamedTuple):
    """An argument that a user's function can tell from a plain tensor."""

    array: Any
    kind: type


class _Arguments:
    """A call's arguments with arrays for tensors. `pairs` has each tensor with its array."""

    def __init__(self, *given: Any, fused: Fused | None = None) -> None:
        self.pairs: list[tuple[torch.Tensor, Any]] = []
        self.is_traced = False
        is_users = fused is not None and fused._subject is not None
        self.plain = map_tree(given, self._marked if is_users else self._converted)

    def _marked(self, value: Any) -> Any:
        array, kind = self._converted(value), type(value)
        return _OfKind(array, kind) if kind is torch.nn.Parameter or kind is np.ndarray else array

    def _converted(self, value: Any) -> Any:
        self.is_traced |= (is_traced := type(value) in (Symbol, Traced))
        if is_traced or not isinstance(value, torch.Tensor):
            return value
        if value.is_conj():
            return _Conjugated(self._converted(value.conj()))
        tensor = value.resolve_neg()
        self.pairs.append((tensor, to_array(tensor)))
        return self.pairs[-1][1]

    @property
    def needs_gradient(self) -> bool:
        if any(_has_tangent(tensor) for tensor, _ in self.pairs):
            raise NotImplementedError("gemmsmith has no forward-mode gradients")
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor, _ in self.pairs)


def _has_tangent(tensor: torch.Tensor) -> bool:
    return torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


def call(fused: Fused, args: Any, kwargs: Any, out: Any) -> Any:
    handle = active.handle or current()
    buffers: list[Any] = []
    is_plain = not kwargs and out is None and handle._stream is None
    if not is_plain or (layouts := shortcuts.describe(args, buffers)) is None:
        return _call_in_full(fused, args, kwargs, out)
    shortcut = fused._shortcuts.get(key := (handle._settings, layouts, modes()))
    if shortcut is not None and shortcut.call.is_fresh(buffers):
        return shortcut.run(handle, buffers)
    plain = _Arguments(*args, fused=fused).plain
    prepared, arrays = _twin(fused)._prepare(plain, {}, None, handle._settings)
    results = map_tree(prepared.run(handle, arrays), to_tensor)
    if prepared.proof and (shortcut := shortcuts.shortcut_for(prepared, arrays, buffers)):
        remember(fused._shortcuts, key, shortcut)
    return results


def _call_in_full(fused: Fused, args: Any, kwargs: Any, out: Any) -> Any:
    given = _Arguments(args, kwargs, fused=fused)
    if given.is_traced:
        if given.pairs or out is not None:
            raise unpassed_array(given.pairs[0][0].shape) if given.pairs else refusal("`out=`")
        if fused._subject is None:
            return wrapped(fused(*unwrapped(args), **unwrapped(kwargs)))
        return fused._function(*args, **kwargs)
    twin, (plain_args, plain_kwargs) = _twin(fused), given.plain
    if out is not None:
        twin(*plain_args, out=_writable(out, given), **plain_kwargs)
        return out
    if not given.needs_gradient:
        return map_tree(twin(*plain_args, **plain_kwargs), to_tensor)

    prepared, arrays = twin._prepare(plain_args, plain_kwargs, None, current()._settings)
    tensors = {id(array): tensor for tensor, array in given.pairs}
    return recorded(prepared, arrays, [tensors.get(id(array), array) for array in arrays])


def grouped(fused: Fused, lists: Sequence[Sequence[Any]], out: Any) -> list[Any]:
    given = _Arguments(*(list(each) for each in lists), fused=fused)
    if given.is_traced or (given.needs_gradient and out is None):
        return [fused(*args) for args in zip(*lists, strict=True)]
    written = None if out is None else _writable(out, given)
    return map_tree(_twin(fused)._grouped(given.plain, written), to_tensor)  # type: ignore[no-any-return]


def on_plain(fused: Fused, method: str, args: Any, kwargs: Any) -> Plan:
    plain_args, plain_kwargs = _Arguments(args, kwargs, fused=fused).plain
    if method == "tune":
        fused._shortcuts.clear()
        fused._for_tensors.clear()
    return getattr(_twin(fused), method)(*plain_args, **plain_kwargs)  # type: ignore[no-any-return]


def as_array(value: Any, what: str) -> Any:
    if type(value) is Symbol or not isinstance(value, torch.Tensor):
        raise TypeError(f"{what} is a {type(value).__name__}, not an array or a tensor")
    if value.requires_grad and torch.is_grad_enabled():
        raise TypeError(f"{what} requires a gradient, which would be lost here; use `.detach()`")
    return to_array(value.resolve_conj().resolve_neg())


def _writable(out: Any, given: _Arguments) -> Any:
    """`out` as arrays. Autograd learns that its tensors change."""
    written = _Arguments(out)
    if given.needs_gradient or written.needs_gradient:
        raise RuntimeError(
            "`out=` cannot record a gradient, but a tensor of this call requires one"
        )

    def mark(tensor: Any) -> None:
        if isinstance(tensor, torch.Tensor) and (tensor.is_conj() or tensor.is_neg()):
            raise ValueError("`out` is a conjugated or negated view, which cannot be written")
        if isinstance(tensor, torch.Tensor):
            torch.autograd.graph.increment_version(tensor)

    map_tree(out, mark)
    return written.plain[0]


def _twin(fused: Fused) -> Fused:
    """The same function for arrays that were tensors. A user's then follows PyTorch's rules."""
    if (twin := fused._for_tensors.get(key := modes())) is None:
        twin = fused._for_tensors[key] = named(fused._name, partial(_on_symbols, fused))
        twin._subject = fused._subject
    return twin


def _on_symbols(fused: Fused, /, *args: Any, **kwargs: Any) -> Any:
    def resolved(value: Any) -> Any:
        if type(value) is _OfKind:
            return argument(unwrapped(resolved(value.array)), value.kind)
        if type(value) is _Conjugated:
            return resolved(value.stored.conj())
        if type(value) is dict:
            return {key: resolved(item) for key, item in value.items()}
        if type(value) in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_make")):
            return getattr(value, "_make", type(value))(map(resolved, value))
        return argument(value) if fused._subject is not None and type(value) is Traced else value

    args, kwargs = resolved((args, kwargs))
    return unwrapped(fused._run(*args, **kwargs))
