"""Calls what stands in for one of PyTorch's functions, and words its errors as users know it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from gemmsmith.graph.errors import FusionError, case_refusal
from gemmsmith.graph.traced import unpassed_array
from gemmsmith.graph.tracing import device_of_call
from gemmsmith.interop.torch.functions import FUNCTIONS, views
from gemmsmith.interop.torch.functions.elementwise import DIVISIONS
from gemmsmith.interop.torch.functions.factories import FACTORIES
from gemmsmith.operands.foreign import map_tree

_SYMBOLIC = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_TAKE_SIZES = {views.reshape, views.expand, FUNCTIONS[Tensor.new_zeros], FUNCTIONS[Tensor.new_ones]}
_TAKE_SIZES |= {FACTORIES[x] for x in (torch.zeros, torch.ones, torch.eye)}

_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}  # PyTorch takes NumPy's spellings too


def computed(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Its arguments and its results are traced arrays, not symbols."""
    if function not in _TAKE_SIZES:
        args, kwargs = map_tree((args, kwargs), fixed)
    options = {_KEYWORDS.get(key, key): value for key, value in kwargs.items()}
    if function in DIVISIONS:
        options["is_checked"] = device_of_call() == "cpu"
    try:
        with torch._C.DisableTorchFunction():  # the tensors that it makes are real
            return function(*args, **options)
    except (TypeError, AttributeError) as error:
        real = [x for x in tree_leaves((args, options)) if isinstance(x, Tensor)]
        if real and not isinstance(error, FusionError):  # its dtype was taken for one of NumPy's
            raise unpassed_array(real[0].shape) from None
        if type(error) is not TypeError or (error.__traceback__ and error.__traceback__.tb_next):
            raise
        reason = str(error).rpartition("() ")[2]
        raise case_refusal("a PyTorch function", f"with these arguments ({reason})") from None


def fixed(value: Any) -> Any:
    """A symbolic number's value, which PyTorch then guards."""
    if type(value) is torch.Size:
        return torch.Size(map(int, value))
    kind = _SYMBOLIC.get(type(value))
    return kind(value) if kind else value


def described(function: Any) -> str:
    """As users write it. Another library's function has its full name, to tell it from torch's."""
    if isinstance(function, torch._ops.OpOverloadPacket | torch._ops.OpOverload):
        return f"the operator {function}"
    home = getattr(function, "__module__", None) or "torch"
    name = torch.overrides.resolve_name(function) or f"{home}.{function.__name__}"
    if name.startswith("torch.Tensor."):
        return f".{function.__name__}()"
    own = function.__name__  # `name` may be an alias, as `spmm` is of `mm`
    if name.startswith("torch.") and vars(torch).get(own) is function:
        return f"torch.{own}"
    return name.replace("torch.nn.functional.", "F.")
