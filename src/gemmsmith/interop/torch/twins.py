"""A fused function's twin, which takes arrays for tensors and gives the function symbols."""

from __future__ import annotations

from collections import OrderedDict
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from gemmsmith.api.fused import Fused, named
from gemmsmith.graph import purity, trees
from gemmsmith.graph.traced import Traced
from gemmsmith.interop.torch.autocast import modes
from gemmsmith.interop.torch.making import making_symbols
from gemmsmith.interop.torch.symbols import argument, unwrapped


class Conjugated(NamedTuple):
    """A lazily conjugated tensor's memory. The trace conjugates it."""

    stored: Any


@dataclass(frozen=True)
class _Kind:
    """The function never gets this class, so it needs no proof."""

    type: type
    requires_grad: bool


purity.trust(immutable=[_Kind])


class _OfKind(NamedTuple):
    """An argument that a user's function can tell from a plain tensor."""

    array: Any
    kind: _Kind


def marked(array: Any, kind: type, requires_grad: bool) -> Any:
    """`array` stands for an argument of this `kind`, in a call of a user's function."""
    is_array = kind is np.ndarray or issubclass(kind, torch.Tensor)
    return _OfKind(array, _Kind(kind, requires_grad)) if is_array else array


def twin(fused: Fused) -> Fused:
    """The same function for arrays that were tensors. A user's then follows PyTorch's rules."""
    key = "PyTorch", modes()
    found: Fused | None = fused._calls.get(key)
    if found is None:
        found = named(fused._name, partial(_on_symbols, fused))
        found._subject, found._calls, found._dialect = fused._subject, fused._calls, key
        fused._calls.keep(key, found)
    return found


def _on_symbols(fused: Fused, /, *args: Any, **kwargs: Any) -> Any:
    def resolved(value: Any) -> Any:
        if type(value) is _OfKind:
            kind = value.kind
            return argument(unwrapped(resolved(value.array)), kind.type, kind.requires_grad)
        if type(value) is Conjugated:
            return resolved(value.stored.conj())
        if type(value) in (dict, OrderedDict):
            return type(value)({key: resolved(item) for key, item in value.items()})
        if type(value) in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_make")):
            return getattr(value, "_make", type(value))(map(resolved, value))
        return argument(value) if fused._subject is not None and type(value) is Traced else value

    args, kwargs = resolved((args, kwargs))
    with nullcontext() if fused._subject is None else making_symbols():
        return trees.mapped(fused._run(*args, **kwargs), unwrapped)
