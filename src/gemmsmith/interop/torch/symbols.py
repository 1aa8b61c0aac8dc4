"""The symbolic tensor that a function is run on when it is given tensors."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from gemmsmith.api.foreign import map_tree
from gemmsmith.graph.errors import refusal
from gemmsmith.graph.gradients import detached
from gemmsmith.graph.traced import Traced
from gemmsmith.graph.tracing import device_of
from gemmsmith.interop.torch.functions import FUNCTIONS, MAY_DO_NOTHING, NAMES
from gemmsmith.interop.torch.tensors import torch_dtype

_VIEWS = ("t", "transpose", "swapaxes", "squeeze", "unsqueeze")


class Symbol:
    """A traced array with a tensor's methods and promotion. NumPy's functions take it too.

    What is made under `torch.no_grad` is cut off from gradients where it is first used outside.
    """

    _is_traced = True
    device = property(lambda self: torch.device(device_of(self._traced.node)))
    is_cuda = property(lambda self: self.device.type == "cuda")
    is_cpu = property(lambda self: self.device.type == "cpu")

    def __init__(self, traced: Traced) -> None:
        self._traced, self._is_detached = traced, not torch.is_grad_enabled()

    def _as_operand(self) -> Traced:
        is_cut = self._is_detached and torch.is_grad_enabled()
        return self._traced.viewed(detached) if is_cut else self._traced

    _joined = _as_operand  # what the tracer asks of anything that stands for an array

    def detach(self) -> Symbol:
        with torch.no_grad():
            return Symbol(self._traced)

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._traced.shape)

    @property
    def dtype(self) -> torch.dtype:
        return torch_dtype(self._traced.dtype)

    def __getattr__(self, name: str) -> Any:
        if name in FUNCTIONS and name not in ("real", "imag"):
            return partial(_apply, name, self)
        if name.endswith("_") and name[:-1] in FUNCTIONS:
            return partial(_update, name[:-1], self)
        if name in ("T", "mT", "real", "imag", "ndim", "H", "mH", "itemsize"):
            if name.endswith("H"):
                return getattr(self.conj(), name.replace("H", "T"))
            return wrapped(getattr(self._as_operand(), name))
        if name == "astype":
            return partial(_apply, "to", self)
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(f"a tensor has no attribute {name!r}")
        raise refusal(f"the tensor attribute .{name}")

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = NAMES.get(function.__name__, function.__name__)
        if name == "detach":
            return args[0].detach()
        if name.endswith("_") and name[:-1] in FUNCTIONS:
            return _update(name[:-1], *args, **(kwargs or {}))
        if name not in FUNCTIONS:
            raise refusal(f"torch's {function.__name__}")
        options = dict(kwargs or {})
        if options.pop("inplace", False):
            return _update(name, *args, **options)
        return _apply(name, *args, **options)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "__call__" and ufunc.__name__ in FUNCTIONS and not options:
            return _apply(ufunc.__name__, *inputs)
        return wrapped(getattr(ufunc, method)(*unwrapped(inputs), **unwrapped(options)))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return wrapped(function(*unwrapped(args), **unwrapped(kwargs)))

    def __repr__(self) -> str:
        return f"<traced {self.dtype} tensor of shape {self._traced.shape}>"


def wrapped(tree: Any) -> Any:
    return map_tree(tree, lambda x: Symbol(x) if isinstance(x, Traced) else x)


def unwrapped(tree: Any) -> Any:
    return map_tree(tree, lambda x: x._as_operand() if isinstance(x, Symbol) else x)


def _apply(name: str, /, *args: Any, **kwargs: Any) -> Any:
    spelt = {"axis": "dim", "keepdims": "keepdim"}  # PyTorch takes NumPy's spellings too
    options = {spelt.get(key, key): value for key, value in unwrapped(kwargs).items()}
    try:
        result = wrapped(FUNCTIONS[name](*unwrapped(args), **options))
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:
            raise
        reason = str(error).rpartition("() ")[2]
        raise refusal(f"torch's {name} with these arguments ({reason})") from None
    if name in MAY_DO_NOTHING and result.dtype == args[0].dtype:
        result._is_detached &= args[0]._is_detached
    return result


def _update(name: str, symbol: Symbol, /, *args: Any, **kwargs: Any) -> Symbol:
    result = _apply(name, symbol, *args, **kwargs)
    if name in _VIEWS:
        raise refusal(f"the tensor method .{name}_", f"Use .{name}, which gives a view.")
    if result._is_detached != symbol._is_detached:
        raise refusal("an update in place across `no_grad` or `detach`", "Make a new tensor.")
    symbol._traced.overwrite(result._traced.node)
    return symbol


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *args: wrapped(getattr(self._as_operand(), name)(*unwrapped(args)))


def _operator(name: str, how: str) -> Callable[..., Any]:
    def operate(self: Symbol, *other: Any) -> Any:
        operands = (*other, self) if how == "r" else (self, *other)
        return (_update if how == "i" else _apply)(name, *operands)

    return operate


for _name in ("getitem", "setitem", "len", "bool", "float", "int", "index", "array"):
    setattr(Symbol, f"__{_name}__", _forwarded(f"__{_name}__"))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "pos", "invert"):
    setattr(Symbol, f"__{_name}__", _operator(NAMES.get(f"__{_name}__", _name), ""))
for _name in (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and",
    "or",
    "xor",
):
    for _how in ("", "r", "i"):
        setattr(Symbol, f"__{_how}{_name}__", _operator(NAMES.get(f"__{_name}__", _name), _how))
