"""Takes over the calls that have tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from gemmsmith.api.arrays import read_only
from gemmsmith.api.calls import Call
from gemmsmith.api.foreign import map_tree
from gemmsmith.api.fused import Fused, remember
from gemmsmith.api.handle import Handle, active, current
from gemmsmith.api.plan import Plan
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

OUT_WITH_GRADIENT = "`out=` cannot record a gradient, but a tensor of this call requires one"


class _Arguments:
    """A call's arguments with arrays for tensors. `pairs` has each tensor with its array."""

    def __init__(self, *given: Any, fused: Fused | None = None) -> None:
        self.pairs: list[tuple[torch.Tensor, Any]] = []
        self.plain = map_tree(given, lambda x: marked(fused, self._converted(x), type(x)))

    def _converted(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if value.is_conj():
            return Conjugated(self._converted(value.conj()))
        tensor = value.resolve_neg()
        self.pairs.append((tensor, to_array(tensor)))
        return self.pairs[-1][1]

    @property
    def needs_gradient(self) -> bool:
        refuse_tangents(tensor for tensor, _ in self.pairs)
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor, _ in self.pairs)


class _Survey:
    """The tensors among some arguments, and whether any is traced instead."""

    def __init__(self, *given: Any) -> None:
        self.tensors: list[torch.Tensor] = []
        self.is_traced = False
        map_tree(given, self._add)

    def _add(self, value: Any) -> None:
        if type(value) in (Symbol, Traced):
            self.is_traced = True
        elif isinstance(value, torch.Tensor):
            self.tensors.append(value)
        elif isinstance(value, torch.fx.Proxy):
            raise TypeError("`symbolic_trace` gives no shapes; use `make_fx` or `torch.export`")

    @property
    def needs_operator(self) -> bool:
        return is_watched() or not all(map(is_plain, self.tensors))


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


def _call_in_full(fused: Fused, args: Any, kwargs: Any, out: Any, is_operator: bool) -> Any:
    found = _Survey(args, kwargs, out)
    if found.is_traced:
        if found.tensors or out is not None:
            raise unpassed_array(found.tensors[0].shape) if out is None else refusal("`out=`")
        if fused._subject is None:
            return wrapped(fused(*unwrapped(args), **unwrapped(kwargs)))
        return fused._function(*args, **kwargs)
    if found.needs_operator and not is_operator:
        from gemmsmith.interop.torch.recording import capture

        return capture.call(fused, args, kwargs, out)
    given, handle = _Arguments(args, kwargs, fused=fused), current()
    plain_args, plain_kwargs = given.plain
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
    lists = [list(each) for each in lists]
    found = _Survey(lists, out)
    if not (found.is_traced or found.needs_operator):
        given = _Arguments(*lists, fused=fused)
        if out is not None or not given.needs_gradient:
            written = None if out is None else _writable(out, given)
            return map_tree(twin(fused)._grouped(given.plain, written), to_tensor)  # type: ignore[no-any-return]
    outs = out or [None] * len(lists[0])
    return [fused(*args, out=own) for *args, own in zip(*lists, outs, strict=True)]


def on_plain(fused: Fused, method: str, args: Any, kwargs: Any) -> Plan:
    if not all(map(has_values, _Survey(args, kwargs).tensors)):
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
    if not is_recorded():
        if has_values(value):
            return to_array(value.resolve_conj().resolve_neg())
        if value.is_cpu and not isinstance(value, torch._subclasses.FakeTensor):
            copy = torch.empty(value.shape, dtype=value.dtype, device="cpu")
            if type(value) is not torch.Tensor and has_values(copy):  # by its own dispatch
                return read_only(to_array(copy.copy_(value)))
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
