"""The symbolic tensor that a function is run on when it is given tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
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
from gemmsmith.graph.traced import Traced, unpassed_array
from gemmsmith.graph.tracing import device_of, device_of_call, is_recording
from gemmsmith.interop.torch import constants
from gemmsmith.interop.torch.autocast import cast_for
from gemmsmith.interop.torch.dtypes import torch_dtype
from gemmsmith.interop.torch.functions import FUNCTIONS, IN_PLACE, indexing, layers, views
from gemmsmith.interop.torch.functions.elementwise import DIVISIONS
from gemmsmith.interop.torch.functions.factories import FACTORIES
from gemmsmith.interop.torch.promotion import applied, converted
from gemmsmith.interop.torch.sizes import size_of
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
_SYMBOLIC = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_TAKE_SIZES = {views.reshape, views.expand, FUNCTIONS[Tensor.new_zeros], FUNCTIONS[Tensor.new_ones]}
_TAKE_SIZES |= {FACTORIES[x] for x in (torch.zeros, torch.ones, torch.eye)}

_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}  # PyTorch takes NumPy's spellings too


class Symbol(Tensor):
    """A traced array with a tensor's methods and promotion. NumPy's functions take it too.

    The base class is only for `isinstance`: there is no memory, and every attribute is replaced.
    What is made under `torch.no_grad` is cut off from gradients where it is first used outside.
    """

    _is_traced = True
    device = property(lambda self: _device_of(self._traced))
    is_cuda = property(lambda self: self.device.type == "cuda")
    is_cpu = property(lambda self: self.device.type == "cpu")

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
        device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        if memory_format not in (None, torch.preserve_format):
            raise refusal(f".to() for a conversion to {memory_format}")
        is_move = device is not None and not _is_same_device(device, torch.device(device_of_call()))
        if is_move and not _is_same_device(device, self.device):
            raise case_refusal(".to()", f"for a move from {self.device} to {device}")
        return _apply(views.to, self, dtype, copy=copy)

    def type_as(self, other: Any) -> Any:
        return spelled(".type_as()", self.to, other.device, other.dtype)

    def type(self, dtype: Any = None, non_blocking: bool = False) -> Any:
        if isinstance(dtype, torch.dtype):
            return self.to(dtype)
        if dtype is None:
            home = "torch" if self.is_cpu else f"torch.{self.device.type}"
            return torch.empty(0, dtype=self.dtype, device="cpu").type().replace("torch", home)
        return spelled(".type()", self.to, *_named_type(dtype))

    def astype(self, *args: Any, **kwargs: Any) -> Any:
        return _apply(Traced.astype, self, *args, **kwargs)

    @property
    def unpack(self) -> Any:
        """Present only on a symbol that stands for a `Packed`."""
        unpack = self._traced.unpack
        return lambda: wrapped(unpack())

    def _attribute(self, name: str) -> Any:
        method = getattr(Tensor, name)
        if method in FUNCTIONS:
            return partial(spelled, f".{name}()", _apply, FUNCTIONS[method], self)
        if method in IN_PLACE:
            return partial(spelled, f".{name}()", _update, IN_PLACE[method], self)
        if name in ("item", "tolist") and is_known(self._traced.node):
            return partial(constants.computed, method, (self._traced,), {})
        if name in ("real", "imag"):
            return _apply(getattr(views, name), self)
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
            respell(error, _described(function))
            raise

    @classmethod
    def __torch_dispatch__(cls, operator: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise refusal(_described(operator))

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        """The values are NumPy's, and the dtypes PyTorch's."""
        if method == "__call__" and ufunc in UFUNCS and not options:
            return _apply(applied, ufunc, *inputs)
        return wrapped(getattr(ufunc, method)(*unwrapped(inputs), **unwrapped(options)))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return wrapped(function(*unwrapped(args), **unwrapped(kwargs)))

    def __getitem__(self, key: Any) -> Any:
        return wrapped(indexing.getitem(self._as_operand(), unwrapped(key)))

    def __setitem__(self, key: Any, value: Any) -> None:
        self._traced.expect_assignment(unwrapped(key), getattr(value, "_traced", value))
        _update(indexing.setitem, self, key, value)

    def __iter__(self) -> Iterator[Any]:
        return map(wrapped, self._as_operand())

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<traced {self.dtype} tensor of shape {self._traced.shape}>"

    __format__ = object.__format__


class Factories(TorchFunctionMode):
    """In this thread, makes symbols of new tensors, such as those of `torch.arange`."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        options = dict(kwargs or {})
        if function in constants.BY_VALUE:
            return _by_value(function, args, options)
        is_sample = str(options.get("device")) == "meta" or (
            function is torch.empty and args == (0,)
        )
        if function not in FACTORIES or is_sample:
            return function(*args, **options)
        return spelled(_described(function), _apply, FACTORIES[function], *args, **options)


@contextmanager
def making_symbols() -> Iterator[None]:
    """No mode sees `torch.from_numpy`, so only its error tells that it was given a symbol."""
    try:
        with Factories():
            yield
    except TypeError as error:
        if str(error) != "expected np.ndarray (got Symbol)":
            raise
        message = "cannot fuse torch.from_numpy of a traced array\nUse torch.as_tensor."
        raise FusionError(message) from error


def _by_value(function: Any, args: Any, options: dict[str, Any]) -> Any:
    given = with_stand_ins(args[0]) if args else None
    if function is torch.as_tensor and type(given) is Symbol:
        return given.to(options.get("dtype") or next(iter(args[1:]), given.dtype))
    if function is torch.tensor and type(given) is Symbol and not options.get("requires_grad"):
        return given.detach().to(options.get("dtype") or given.dtype, copy=True)
    if isinstance(given, list | tuple) and _symbols_in(given):
        raise refusal(f"{_described(function)} of a list of tensors", "Use torch.stack.")
    has_arrays = any(hasattr(x, "shape") and x.shape for x in tree_leaves((args, options)))
    if has_arrays or options.get("requires_grad") or _symbols_in((args, options)):
        return function(*args, **options)
    args, options = map_tree((args, options | {"device": "cpu"}), fixed)
    return wrapped(constants.as_traced(constants.computed(function, args, options)))


def _symbols_in(tree: Any) -> list[Symbol]:
    return [x for x in tree_leaves(tree) if type(x) is Symbol]


def _eager_device(tree: Any) -> torch.device | None:
    """A function may keep a mask that it made. That serves eager code too, on its device."""
    if is_recording() or not all(is_known(x._traced._node) for x in _symbols_in(tree)):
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


def fixed(value: Any) -> Any:
    """A symbolic number's value, which PyTorch then guards."""
    if type(value) is torch.Size:
        return torch.Size(map(int, value))
    kind = _SYMBOLIC.get(type(value))
    return kind(value) if kind else value


def _described(function: Any) -> str:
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


def _device_of(x: Traced) -> torch.device:
    """What the function makes from numbers is computed where the kernels run."""
    return torch.device(device_of_call() if is_known(x.node) else device_of(x.node))


def _is_same_device(wanted: torch.device, own: torch.device) -> bool:
    return wanted.type == own.type and (own.index is None or wanted.index in (None, own.index))


def _named_type(kind: Any) -> tuple[str, torch.dtype]:
    """The device and dtype of `torch.DoubleTensor` or its like, given as a class or by name."""
    if kind in (Tensor, "torch.Tensor"):
        return "cpu", torch.get_default_dtype()
    known: Any
    for known in torch._tensor_classes:
        if kind in (known, f"{known.__module__}.{known.__name__}") and not known.is_sparse:
            return "cuda" if known.is_cuda else "cpu", known.dtype
    raise TypeError(f"{kind!r} is not a type of dense tensor")


def _call(function: Any, args: Any, options: dict[str, Any]) -> Any:
    if not args and "input" in options:
        args = (options.pop("input"),)
    if function is torch.detach:
        return args[0].detach()
    if function in IN_PLACE:
        return _update(IN_PLACE[function], *args, **options)
    if function not in FUNCTIONS:
        raise refusal(_described(function))
    if options.pop("out", None) is not None:
        raise refusal(f"{_described(function)} with `out=`", "Use its result.")
    how = _update if options.pop("inplace", False) else _apply
    return how(FUNCTIONS[function], *args, **options)


def _apply(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = _compute(function, *cast_for(function, unwrapped((args, kwargs))))
    if function in _MAY_DO_NOTHING and result.dtype == args[0].dtype and not kwargs.get("copy"):
        result._is_detached &= args[0]._is_detached
    return result


def _compute(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if function not in _TAKE_SIZES:
        args, kwargs = map_tree((args, kwargs), fixed)
    options = {_KEYWORDS.get(key, key): value for key, value in kwargs.items()}
    if function in DIVISIONS:
        options["is_checked"] = device_of_call() == "cpu"
    try:
        with torch._C.DisableTorchFunction():  # the tensors that it makes are real
            return wrapped(function(*args, **options))
    except (TypeError, AttributeError) as error:
        real = [x for x in tree_leaves((args, options)) if isinstance(x, Tensor)]
        if real and not isinstance(error, FusionError):  # its dtype was taken for one of NumPy's
            raise unpassed_array(real[0].shape) from None
        if type(error) is not TypeError or (error.__traceback__ and error.__traceback__.tb_next):
            raise
        reason = str(error).rpartition("() ")[2]
        raise case_refusal("a PyTorch function", f"with these arguments ({reason})") from None


def _update(function: Callable[..., Any], symbol: Symbol, /, *args: Any, **kwargs: Any) -> Symbol:
    with torch._C._DisableAutocast():
        result = _apply(function, symbol, *args, **kwargs)
    if result._is_detached != symbol._is_detached:
        way_out = "Make a new tensor, as in `z = z + y`."
        raise case_refusal("an update", "in place across `no_grad` or `detach`", way_out)
    if not torch.can_cast(result.dtype, symbol.dtype):
        raise TypeError(f"cannot store {result.dtype} values in place in a {symbol.dtype} tensor")
    symbol._traced.overwrite(converted(result._traced, symbol._traced.dtype).node)
    return symbol


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *args: wrapped(getattr(self._as_operand(), name)(*unwrapped(args)))


def _operator(method: Any, how: str) -> Callable[..., Any]:
    def operate(self: Symbol, *other: Any) -> Any:
        operands = (*other, self) if how == "r" else (self, *other)
        if how != "i" and (device := _eager_device(operands)):
            return constants.computed(method, unwrapped(operands), {}, device)
        return (_update if how == "i" else _apply)(FUNCTIONS[method], *operands)

    return operate


def _divided_into(self: Symbol, other: Any) -> Any:
    """PyTorch takes the reciprocal, which autocast may widen."""
    divisor = wrapped(cast_for(FUNCTIONS[torch.reciprocal], self._as_operand()))
    return _apply(FUNCTIONS[Tensor.div], other, divisor)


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

purity.trust([*FUNCTIONS, *IN_PLACE, torch.detach, torch.is_tensor, torch.finfo, torch.iinfo])
purity.trust([*FACTORIES, *constants.BY_VALUE])
purity.trust([torch.no_grad, torch.autocast], classes=[Tensor, torch.nn.Parameter])
purity.trust(immutable=[torch.dtype, torch.device, torch.Size])
