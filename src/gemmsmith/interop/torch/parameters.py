"""Makes operands of the parameters and buffers of the modules that a fused function is given.

They are passed as further arguments. While the function is traced, this thread sees a symbol in
place of each. The modules themselves do not change, so other threads may use them meanwhile.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from types import MethodWrapperType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gemmsmith.api.fused import Fused, named
from gemmsmith.graph.errors import FusionError, refusal
from gemmsmith.interop.torch.symbols import STAND_INS, Symbol, with_stand_ins

Runner = Callable[[Fused, Any, Any], Any]
"""Takes a fused function, its arguments and its keyword arguments."""

_READ_VALUES = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__"}
"""These give no tensor, and the real one can answer them, since every call is traced."""


def modules_of(fused: Fused, args: Any, kwargs: Any) -> list[nn.Module]:
    if (function := fused._subject) is None:
        return []
    given: tuple[Any, ...] = getattr(function, "__self__", function), *args, *kwargs.values()
    return [x for x in given if issubclass(type(x), nn.Module)]


def with_parameters(
    run: Runner, modules: list[nn.Module], fused: Fused, args: Any, kwargs: Any
) -> Any:
    """Most methods read only a module's settings, so none gets its tensors until it needs one."""
    key = "with parameters", *map(type, modules)
    if (wider := fused._calls.get(key)) is None:
        try:
            return run(fused, args, kwargs)
        except FusionError as error:
            if not error._is_unpassed:
                raise
        wider = named(fused._name, partial(_traced, fused))
        wider._subject = fused._subject
        fused._calls.keep(key, wider)
    own = {id(x): x for module in modules for x in chain(module.parameters(), module.buffers())}
    return run(wider, (_Owners(modules, [*own]), [*own.values()], args, kwargs), {})


@dataclass(frozen=True, eq=False)
class _Owners:
    """The modules, and the `id` of each tensor. A call that is given this is always traced."""

    modules: list[nn.Module]
    identities: list[int]


def _traced(fused: Fused, owners: _Owners, symbols: Any, args: Any, kwargs: Any) -> Any:
    inner = (x for module in owners.modules for x in module.modules())
    saved = [(table, dict(table)) for x in inner for table in (vars(x), x._buffers, x._parameters)]
    token = STAND_INS.set(dict(zip(owners.identities, symbols, strict=True)))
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
