"""Takes over the calls that have tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from gemmsmith.api.fused import Fused
from gemmsmith.backend.plans import Plan
from gemmsmith.graph.traced import unpassed_array
from gemmsmith.interop.torch import eager, parameters
from gemmsmith.interop.torch.eager import Arguments
from gemmsmith.interop.torch.symbols import STAND_INS, unwrapped, with_stand_ins, wrapped
from gemmsmith.interop.torch.tensors import to_tensor
from gemmsmith.interop.torch.twins import twin
from gemmsmith.interop.torch.watchers import Unrecordable, has_values, is_recorded
from gemmsmith.operands.arrays import inner_out_refusal
from gemmsmith.operands.foreign import map_tree


def call(fused: Fused, args: Any, kwargs: Any, out: Any) -> Any:
    if STAND_INS.get():
        args, kwargs = with_stand_ins((args, kwargs))
    if not kwargs and out is None and (results := eager.simple_call(fused, args)) is not None:
        return results
    given = Arguments(args, kwargs, fused=fused, read_all=False)
    if given.is_traced:
        if given.pairs or out is not None:
            raise unpassed_array(given.pairs[0][0].shape) if given.pairs else inner_out_refusal()
        if fused._subject is None:
            return wrapped(fused(*unwrapped(args), **unwrapped(kwargs)))
        return fused._function(*args, **kwargs)
    if given.needs_operator or _needs_operator(out):
        from gemmsmith.interop.torch.recording import capture  # it registers the operator

        if out is None or all(isinstance(x, torch.Tensor) for x in capture.entries(out)):
            return capture.call(fused, args, kwargs, out)
        if is_recorded() or not all(has_values(tensor) for tensor, _ in given.pairs):
            raise Unrecordable("`out` must be a tensor when the call is recorded or transformed")
        given = Arguments(args, kwargs, fused=fused)
    return eager.call(fused, given, out)


def grouped(fused: Fused, lists: Sequence[Sequence[Any]], out: Any) -> list[Any]:
    given = Arguments(*(list(each) for each in lists), fused=fused, read_all=False)
    is_special = given.is_traced or given.needs_operator or _needs_operator(out)
    if is_special or (given.needs_gradient and out is None):
        outs = out or [None] * len(lists[0])
        return [fused(*args, out=own) for *args, own in zip(*lists, outs, strict=True)]
    written = None if out is None else eager.writable(out, given)
    return map_tree(twin(fused)._grouped(given.plain, written), to_tensor)  # type: ignore[no-any-return]


def _needs_operator(out: Any) -> bool:
    return out is not None and Arguments(out, read_all=False).needs_operator


def on_plain(fused: Fused, method: str, args: Any, kwargs: Any) -> Plan:
    given = Arguments(args, kwargs, read_all=False)
    if not all(has_values(tensor) for tensor, _ in given.pairs):
        raise TypeError(f"`{method}` takes tensors with memory of their own")
    plain_args, plain_kwargs = Arguments(args, kwargs, fused=fused).plain
    return getattr(twin(fused), method)(*plain_args, **plain_kwargs)  # type: ignore[no-any-return]


def needs_gradient(tensor: Any) -> bool:
    return bool(tensor.requires_grad) and torch.is_grad_enabled()


as_array, held, standing_in = eager.as_array, parameters.held, parameters.standing_in
span, variants = parameters.span, parameters.variants
