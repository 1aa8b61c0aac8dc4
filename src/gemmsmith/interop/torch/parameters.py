"""Makes operands of the parameters and buffers of a module that is fused.

They are passed as further arguments. While the function is traced, this thread sees a symbol in
place of each. The module itself does not change, so other threads may use it meanwhile.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from itertools import chain
from types import MethodWrapperType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gemmsmith.api.fused import Fused, named
from gemmsmith.graph.errors import refusal
from gemmsmith.interop.torch.symbols import STAND_INS, Symbol, with_stand_ins

_READ_VALUES = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__"}
"""These give no tensor, and the real one can answer them, since every call is traced."""


def with_parameters(fused: Fused, args: Any, kwargs: Any) -> tuple[Fused, Any, dict[str, Any]]:
    """The call of a fused module, as one of a function that also takes its tensors."""
    module: Any = fused._subject
    if (wider := fused._calls.get(_traced)) is None:
        wider = named(fused._name, partial(_traced, fused))
        wider._subject = _traced  # so that it counts as a user's function
        fused._calls.keep(_traced, wider)
    own = {id(x): x for x in chain(module.parameters(), module.buffers())}
    return wider, (_Owner(module, [*own]), [*own.values()], args, kwargs), {}


@dataclass(frozen=True, eq=False)
class _Owner:
    """The module, and the `id` of each tensor. A call that is given this is always traced."""

    module: nn.Module
    identities: list[int]


def _traced(fused: Fused, owner: _Owner, symbols: Any, args: Any, kwargs: Any) -> Any:
    inner = owner.module.modules()
    saved = [(table, dict(table)) for x in inner for table in (vars(x), x._buffers, x._parameters)]
    token = STAND_INS.set(dict(zip(owner.identities, symbols, strict=True)))
    try:
        with _Substituting():
            results = with_stand_ins(fused._run(*args, **kwargs))
    finally:
        STAND_INS.reset(token)
        assigned = [name for table, before in saved for name in _restored(table, before)]
    if assigned:
        way_out = "Return the new value, and assign it outside the fused function."
        raise refusal(f"an assignment of a traced tensor to a module's `{assigned[0]}`", way_out)
    return results


def _restored(table: dict[str, Any], before: dict[str, Any]) -> list[str]:
    """Undo each assignment of a symbol, as in `self.mean = self.mean * 0.9`, and name them."""
    names = [name for name, value in table.items() if type(value) is Symbol]
    for name in names:
        if name in before:
            table[name] = before[name]
        else:
            del table[name]
    return names


class _Substituting(TorchFunctionMode):
    """For what a function does to a parameter alone, as in `self.weight.T`."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given, options = with_stand_ins((args, kwargs or {}))
        name = getattr(function, "__name__", "")
        if not args or given[0] is args[0] or not isinstance(args[0], Tensor):
            return function(*given, **options)
        if name in _READ_VALUES:
            return function(*args)
        if isinstance(function, MethodWrapperType) and name == "__get__":
            found = function(*args)
            attribute = function.__self__.__name__  # type: ignore[attr-defined]
            return getattr(given[0], attribute) if torch.is_tensor(found) else found
        if getattr(Tensor, name, None) is function:
            return getattr(given[0], name)(*given[1:], **options)
        return function(*given, **options)
