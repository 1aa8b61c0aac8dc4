"""The symbolic tensor that a function is run on when it is given tensors."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from gemmsmith.graph import purity
from gemmsmith.graph.constants import is_known
from gemmsmith.graph.errors import (
    FusionError,
    attribute_refusal,
    case_refusal,
    refusal,
    respell,
    spelled,
)
from gemmsmith.graph.gradients import detached, sources
from gemmsmith.graph.operations import UFUNCS
from gemmsmith.graph.traced import Traced
from gemmsmith.graph.tracing import is_recording
from gemmsmith.interop.torch import constants, conversions
from gemmsmith.interop.torch.autocast import cast_for
from gemmsmith.interop.torch.dtypes import torch_dtype
from gemmsmith.interop.torch.functions import FUNCTIONS, IN_PLACE, indexing, layers, views
from gemmsmith.interop.torch.functions.compositions import BODIES
from gemmsmith.interop.torch.promotion import applied, converted
from gemmsmith.interop.torch.sizes import size_of
from gemmsmith.interop.torch.stand_ins import computed, described
from gemmsmith.operands.foreign import map_tree
from gemmsmith.operands.packed import Packed

_MAY_DO_NOTHING = {
    *(FUNCTIONS[method] for method in views.CASTS),
    *(views.to, views.contiguous, views.positive, layers.dropout, layers.dropout_if),
}
"""Unless the dtype changes, PyTorch gives the tensor itself, which `no_grad` does not detach."""

STAND_INS: ContextVar[dict[int, Any] | None] = ContextVar("stand-ins", default=None)
"""By a real tensor's `id`, the symbol that the function being traced gets for it."""

_NOWHERE = torch.device("meta")


class Symbol(Tensor):
    """A traced array with a tensor's methods and promotion. NumPy's functions take it too.

    The base class is only for `isinstance`: there is no memory, and every attribute is replaced.
    What is made under `torch.no_grad` is cut off from gradients where it is first used outside.
    """

    _is_traced = True
    device = property(lambda self: conversions.device_of(self._traced))
    is_cuda = property(lambda self: self.device.type == "cuda")
    is_cpu = property(lambda self: self.device.type == "cpu")

    layout = torch.strided
    is_nested = is_sparse = is_quantized = is_mkldnn = is_meta = is_mps = is_xpu = False

    __class__ = property(lambda self: self._kind)  # for `isinstance`
    _kind: Any = Tensor
    _is_learnt = False  # it is an argument that requires a gradient

    @staticmethod
    def __new__(cls, traced: Traced) -> Any:
        return Tensor._make_wrapper_subclass(cls, (0, 0), device=_NOWHERE)

    def __init__(self, traced: Traced) -> None:
        self._traced, self._is_detached = traced, not torch.is_grad_enabled()

    def _as_operand(self) -> Traced:
        is_cut = self._is_detached and torch.is_grad_enabled()
        return self._traced.viewed(detached) if is_cut else self._traced

    _joined = _as_operand  # what the tracer asks of anything that stands for an array

    @property
    def requires_grad(self) -> bool:  # type: ignore[override]
        if self._is_learnt or self._is_detached:
            return self._is_learnt
        return not self._traced._findings.learnt.isdisjoint(*sources((self._traced.node,)))

    def detach(self) -> Symbol:
        with torch.no_grad():
            return Symbol(self._traced)

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return size_of(self._traced.shape)  # type: ignore[no-any-return]

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return torch_dtype(self._traced.dtype)

    def to(self, *args: Any, copy: bool = False, **kwargs: Any) -> Any:
        if args and isinstance(args[0], Symbol):
            args = args[0].device, args[0].dtype, *args[1:]
        if len(args) > 2 and type(args[-2]) is type(args[-1]) is bool:
            args, copy = args[:-1], args[-1]
        dtype, is_move = conversions.wanted(self.device, *args, **kwargs)
        return apply(views.to, self, dtype, copy=copy or is_move)

    def type_as(self, other: Any) -> Any:
        return spelled(".type_as()", self.to, other.device, other.dtype)

    def type(self, dtype: Any = None, non_blocking: bool = False) -> Any:
        if isinstance(dtype, torch.dtype):
            return self.to(dtype)
        if dtype is None:
            return conversions.type_name(self.device, self.dtype)
        return spelled(".type()", self.to, *conversions.named_type(dtype))

    def astype(self, *args: Any, **kwargs: Any) -> Any:
        return apply(Traced.astype, self, *args, **kwargs)

    @property
    def unpack(self) -> Any:
        """Present only on a symbol that stands for a `Packed`."""
        unpack = self._traced.unpack
        return lambda: wrapped(unpack())

    def _attribute(self, name: str) -> Any:
        method = getattr(Tensor, name)
        if method in FUNCTIONS:
            return partial(spelled, f".{name}()", apply, FUNCTIONS[method], self)
        if method in IN_PLACE:
            return partial(spelled, f".{name}()", _update, IN_PLACE[method], self)
        if name in ("item", "tolist") and is_known(self._traced.node):
            return partial(constants.computed, method, (self._traced,), {})
        if name in ("real", "imag"):
            return apply(getattr(views, name), self)
        if name in ("T", "mT", "ndim", "H", "mH", "itemsize"):
            if name.endswith("H"):
                return getattr(self.conj(), name.replace("H", "T"))
            return wrapped(getattr(self._as_operand(), name))
        raise attribute_refusal(Tensor, name)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if device := _eager_device((args, kwargs)):
            return constants.computed(function, unwrapped(args), unwrapped(kwargs or {}), device)
        try:
            return _call(function, args, dict(kwargs or {}))
        except FusionError as error:
            respell(error, described(function))
            raise

    @classmethod
    def __torch_dispatch__(cls, function: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise refusal(described(function))

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        """The values are NumPy's, and the dtypes PyTorch's."""
        if method == "__call__" and ufunc in UFUNCS and not options:
            return apply(applied, ufunc, *inputs)
        return wrapped(getattr(ufunc, method)(*unwrapped(inputs), **unwrapped(options)))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return wrapped(function(*unwrapped(args), **unwrapped(kwargs)))

    def __getitem__(self, key: Any) -> Any:
        return wrapped(indexing.getitem(self._as_operand(), unwrapped(key)))

    def __setitem__(self, key: Any, value: Any) -> None:
        key = map_tree(key, _with_numbers)
        self._traced.expect_assignment(unwrapped(key), getattr(value, "_traced", value))
        _update(indexing.setitem, self, key, value)

    def __iter__(self) -> Iterator[Any]:
        return map(wrapped, self._as_operand())

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<traced {self.dtype} tensor of shape {self._traced.shape}>"

    __format__ = object.__format__


def _with_numbers(item: Any) -> Any:
    """Real tensors that bound a slice are read now, while a mode can still see that."""
    if type(item) is not slice:
        return item
    bounds = item.start, item.stop, item.step
    return slice(*(operator.index(x) if torch.is_tensor(x) else x for x in bounds))


def symbols_in(tree: Any) -> list[Symbol]:
    return [x for x in tree_leaves(tree) if type(x) is Symbol]


def _eager_device(tree: Any) -> torch.device | None:
    """A function may keep a mask that it made. That serves eager code too, on its device."""
    if is_recording() or not all(is_known(x._traced._node) for x in symbols_in(tree)):
        return None
    real = (x for x in tree_leaves(tree) if isinstance(x, Tensor) and type(x) is not Symbol)
    return max((x.device for x in real), key=str, default=torch.device("cpu"))


def argument(traced: Traced, kind: type | None = None, requires_grad: bool = False) -> Symbol:
    """A symbol that `isinstance` takes for a `kind` of tensor, or for a `Packed` if it is one."""
    made = Symbol(traced)
    made._kind = kind or (Packed if traced._kind is Packed else Tensor)
    if requires_grad:
        made._is_learnt = True
        traced._findings.learnt.update(*sources((traced.node,)))
    return made


def wrapped(tree: Any) -> Any:
    return map_tree(tree, lambda x: Symbol(x) if isinstance(x, Traced) else x)


def unwrapped(tree: Any) -> Any:
    return map_tree(with_stand_ins(tree), lambda x: x._as_operand() if isinstance(x, Symbol) else x)


def with_stand_ins(tree: Any) -> Any:
    symbols = STAND_INS.get()
    return map_tree(tree, lambda x: symbols.get(id(x), x)) if symbols else tree


def _call(function: Any, args: Any, options: dict[str, Any]) -> Any:
    if not args and "input" in options:
        args = (options.pop("input"),)
    if function is torch.detach:
        return args[0].detach()
    if function in BODIES:
        return BODIES[function](*args, **options)
    if function in IN_PLACE:
        return _update(IN_PLACE[function], *args, **options)
    if function not in FUNCTIONS:
        raise refusal(described(function))
    if options.pop("out", None) is not None:
        raise refusal(f"{described(function)} with `out=`", "Use its result.")
    how = _update if options.pop("inplace", False) else apply
    return how(FUNCTIONS[function], *args, **options)


def apply(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = wrapped(computed(function, *cast_for(function, unwrapped((args, kwargs)))))
    if function in _MAY_DO_NOTHING and result.dtype == args[0].dtype and not kwargs.get("copy"):
        result._is_detached &= args[0]._is_detached
    return result


def _update(function: Callable[..., Any], symbol: Symbol, /, *args: Any, **kwargs: Any) -> Symbol:
    with torch._C._DisableAutocast():
        result = apply(function, symbol, *args, **kwargs)
    if result._is_detached != symbol._is_detached:
        way_out = "Make a new tensor, as in `z = z + y`."
        raise case_refusal("an update", "in place across `no_grad` or `detach`", way_out)
    if not torch.can_cast(result.dtype, symbol.dtype):
        raise TypeError(f"cannot store {result.dtype} values in place in a {symbol.dtype} tensor")
    symbol._traced.overwrite(converted(result._traced, symbol._traced.dtype).node)
    return symbol


def _forwarded(name: str) -> Callable[..., Any]:
    def method(self: Symbol, *args: Any, **kwargs: Any) -> Any:
        return wrapped(getattr(self._as_operand(), name)(*unwrapped(args), **kwargs))

    return method


def _operator(method: Any, how: str) -> Callable[..., Any]:
    def operate(self: Symbol, *other: Any) -> Any:
        operands = (*other, self) if how == "r" else (self, *other)
        if how != "i" and (device := _eager_device(operands)):
            return constants.computed(method, unwrapped(operands), {}, device)
        return (_update if how == "i" else apply)(FUNCTIONS[method], *operands)

    return operate


def _divided_into(self: Symbol, other: Any) -> Any:
    """PyTorch takes the reciprocal, which autocast may widen."""
    divisor = wrapped(cast_for(FUNCTIONS[torch.reciprocal], self._as_operand()))
    return apply(FUNCTIONS[Tensor.div], other, divisor)


for _name in dir(Tensor):
    if not _name.startswith("_") and _name not in vars(Symbol):
        setattr(Symbol, _name, property(partial(Symbol._attribute, name=_name)))
for _name in ("len", "bool", "float", "int", "index", "array"):
    setattr(Symbol, f"__{_name}__", _forwarded(f"__{_name}__"))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs"):
    setattr(Symbol, f"__{_name}__", _operator(getattr(Tensor, _name), ""))
for _name, _method, _hows in (
    ("pos", Tensor.positive, ""),
    ("invert", Tensor.bitwise_not, ""),
    ("matmul", Tensor.matmul, "r"),  # `x @= w` makes a new tensor
    ("add", Tensor.add, "ri"),
    ("sub", Tensor.sub, "ri"),
    ("mul", Tensor.mul, "ri"),
    ("truediv", Tensor.div, "i"),
    ("floordiv", Tensor.floor_divide, "ri"),
    ("mod", Tensor.remainder, "ri"),
    ("pow", Tensor.pow, "ri"),
    ("and", Tensor.bitwise_and, "ri"),
    ("or", Tensor.bitwise_or, "ri"),
    ("xor", Tensor.bitwise_xor, "ri"),
    ("lshift", Tensor.bitwise_left_shift, "ri"),
    ("rshift", Tensor.bitwise_right_shift, "ri"),
):
    for _how in ("", *_hows):
        setattr(Symbol, f"__{_how}{_name}__", _operator(_method, _how))
Symbol.__rtruediv__ = _divided_into  # type: ignore[assignment]

purity.trust(
    [*FUNCTIONS, *IN_PLACE, *BODIES, torch.detach, torch.is_tensor, torch.finfo, torch.iinfo]
)
purity.trust([torch.no_grad, torch.autocast], classes=[Tensor, torch.nn.Parameter])
purity.trust(immutable=[torch.dtype, torch.device, torch.Size])
