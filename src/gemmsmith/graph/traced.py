"""The symbolic array that a function is run on, with NumPy's methods and protocols."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from gemmsmith.graph import (
    constants,
    dtypes,
    elementwise,
    indexing,
    tapes,
    tracing,
    ufuncs,
    views,
)
from gemmsmith.graph.elementwise import Term
from gemmsmith.graph.errors import (
    FusionError,
    attribute_refusal,
    case_refusal,
    refusal,
    respell,
    spelled,
)
from gemmsmith.graph.nodes import Node, Shape, constant
from gemmsmith.graph.operations import Operation
from gemmsmith.graph.variables import Variable, unwritable

FUNCTIONS: dict[Any, Callable[..., Any]] = {}
"""What stands in for each NumPy function. The `numpy_` modules fill it."""

_METHODS = {
    name: getattr(np, name)
    for name in (
        *("clip", "copy", "dot", "ravel", "round", "squeeze", "swapaxes"),
        *("all", "any", "argmax", "argmin", "max", "mean", "min", "prod", "std", "sum", "var"),
        *("argsort", "cumprod", "cumsum", "diagonal", "repeat", "take", "trace"),
    )
}


class Traced(Variable, NDArrayOperatorsMixin):
    """Stands in for an array while a function is traced, and records what is done to it."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` sees, so that a function takes the branch that it would really take."""
        kind = self._kind or self._findings.kind
        return self.dtype.type if kind is np.ndarray and self.is_scalar else kind

    @property
    def device(self) -> Any:
        return tracing.device_of(self.node)

    def viewed(self, view: Callable[..., Node], *args: Any, **kwargs: Any) -> Traced:
        return Traced(view(self.node, *args, **kwargs), self._memory)

    def activated(self, operation: Operation, *parameters: Any) -> Traced:
        return Traced(elementwise.activation(operation, self.node, *map(as_term, parameters)))

    @property
    def T(self) -> Traced:
        return self.viewed(views.transpose)

    @property
    def mT(self) -> Traced:
        return self.viewed(views.swapaxes, -1, -2)

    @property
    def real(self) -> Traced:
        return self.viewed(elementwise.real)

    @property
    def imag(self) -> Traced:
        return self.viewed(elementwise.imag)

    def transpose(self, *axes: Any) -> Traced:
        return self.viewed(views.transpose, _spread(axes) if axes else None)

    def reshape(self, *shape: Any, order: str = "C") -> Traced:
        if order != "C":
            way_out = "For Fortran order, write `x.T.reshape(shape[::-1]).T`."
            raise refusal(f".reshape() with order={order!r}", way_out)
        return self.viewed(views.reshape, _spread(shape))

    def flatten(self, order: str = "C") -> Traced:
        if order != "C":
            way_out = "For Fortran order, write `x.T.flatten()`."
            raise refusal(f".flatten() with order={order!r}", way_out)
        return Traced(views.reshape(self.node, -1))

    def astype(self, dtype: Any, *, copy: bool = True) -> Traced:
        wanted = dtypes.supported(dtype, "astype's result")
        if copy or wanted != self.dtype:
            return Traced(elementwise.astype(self.node, wanted))
        if dtypes.is_narrow(wanted):  # it is carried wide, so this still rounds
            return self.viewed(elementwise.astype, wanted)
        return self

    def conj(self) -> Any:
        """Unlike `np.conjugate`, this leaves booleans as they are."""
        return np.conjugate(self) if self.dtype.kind == "c" else self

    conjugate = conj

    def __pow__(self, exponent: Any) -> Any:
        """NumPy's operator takes short cuts, which differ from `np.power` in these two dtypes."""
        if self.dtype == dtypes.BOOL and type(exponent) is int and exponent == 2:
            return np.square(self)
        if self.dtype == dtypes.FLOAT16 and type(exponent) is float and exponent == 0.5:
            return np.sqrt(self)
        return super().__pow__(exponent)

    def __getitem__(self, key: Any) -> Traced:
        return self.read(key)

    def read(self, key: Any, integers_are_arrays: bool = True) -> Traced:
        """Beside an array in a key, NumPy counts an integer as one too, and PyTorch does not.

        An integer gives a view, even if it is traced.
        """
        items = as_key(key)
        part = indexing.selected(self.node, items, integers_are_arrays)
        return Traced(part, self._memory if _gives_a_view(items) else None)

    def write(self, key: Any, value: Any, integers_are_arrays: bool = True) -> None:
        values, how = _stored(value, self.dtype), indexing.assigned
        self.overwrite(indexing.updated(self.node, as_key(key), values, how, integers_are_arrays))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of an array with no axes")
        return self.shape[0]

    def __iter__(self) -> Iterator[Traced]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        return f"<traced {self.dtype} array of shape {self.shape}>"

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return partial(spelled, f".{name}()", _METHODS[name], self)
        if name in ("item", "tolist") and (values := self.known_values()) is not None:
            return getattr(values, name)
        if name == "unpack" and hasattr(self._kind, name):
            return self.copy
        if name.startswith("_") or not any(hasattr(x, name) for x in (np.ndarray, self.__class__)):
            raise AttributeError(f"an array has no attribute {name!r}")
        owner = np.ndarray if hasattr(np.ndarray, name) else self.__class__
        raise attribute_refusal(owner, name)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if any(map(is_composite, inputs)) and "out" not in options:
            return NotImplemented
        try:
            if method != "__call__" or (ufunc, method) in FUNCTIONS:
                return _stand_in((ufunc, method), inputs, options)
            return _call_with_options(ufunc, [as_term(x) for x in inputs], **options)
        except FusionError as error:
            respell(error, ufuncs.name_of(ufunc) + ("" if method == "__call__" else f".{method}"))
            raise

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        try:
            return _stand_in(function, args, kwargs)
        except FusionError as error:
            respell(error, f"{function.__module__.replace('numpy', 'np')}.{function.__name__}")
            raise

    def expect_assignment(self, key: Any, value: Any) -> None:
        """`z[key] += y` updates a view and then assigns it, which brings `z` up to date again."""
        is_next = self._writes_seen + 1 == self._memory.writes
        if is_next and type(value) is Traced and value._memory is self._memory:
            items = as_key(key)
            part = indexing.selected(self._node, items, True) if _gives_a_view(items) else None
            self._writes_seen += part is not None and value._overwritten is part

    def __setitem__(self, key: Any, value: Any) -> None:
        self.expect_assignment(key, value)
        self.write(key, value)


def _in_place(name: str) -> Callable[[Traced, Any], Any]:
    """A NumPy result with no axes is a scalar, for which `s += y` means `s = s + y`."""
    method = getattr(NDArrayOperatorsMixin, name)

    def update(self: Traced, other: Any) -> Any:
        return NotImplemented if self.is_scalar else method(self, other)

    return update


for _name in vars(NDArrayOperatorsMixin):
    if _name.startswith("__i") and _name != "__invert__":
        setattr(Traced, _name, _in_place(_name))


def is_composite(x: Any) -> bool:
    """Whether this is a `Planar` or a `Quantized`: arrays that can be joined into one."""
    return hasattr(type(x), "_joined")


def as_term(x: Any) -> Term:
    if isinstance(x, Traced):
        return x.node
    if isinstance(x, Node) or type(x) in (int, float, complex, tapes.Varying):
        return x  # type: ignore[no-any-return]
    if is_composite(x):
        return as_term(x._joined())
    is_number = isinstance(x, int | float | complex | np.generic)
    if is_number or isinstance(x, list | tuple) or (type(x) is np.ndarray and not x.ndim):
        value = np.asarray(x)
        return constant(value, dtypes.supported(value.dtype, f"the constant {x!r:.40}"))
    if type(x) is np.ndarray:
        tracing.claims().read(x, unpassed_array(x.shape))
        return constants.recognised(x)
    if hasattr(x, "shape"):
        raise unpassed_array(x.shape)
    raise TypeError(f"cannot compute with an array and a {type(x).__name__}")


def unpassed_array(shape: Shape) -> FusionError:
    return refusal(
        f"an array of shape {tuple(shape)} that was not passed as an argument",
        "Pass it to the fused function, so that a change to it cannot go unseen.",
    )


def as_node(x: Any) -> Node:
    return ufuncs.node_for(as_term(x))


def as_key(key: Any) -> tuple[Any, ...]:
    """With a node for each array or list."""

    def item(x: Any) -> Any:
        if isinstance(x, list | tuple | range):
            x = list(x) if len(x) else np.zeros(0, int)
        is_array = type(x) in (Traced, list) or getattr(x, "shape", None)
        return as_node(x) if is_array else x

    return tuple(map(item, key if isinstance(key, tuple) else (key,)))


def _gives_a_view(items: tuple[Any, ...]) -> bool:
    return not any(type(item) is Node and item.ndim for item in items)


def _stored(value: Any, dtype: dtypes.DType) -> Node:
    """As an assignment converts it."""
    term = as_term(value)
    if isinstance(term, Node) and term.dtype == dtype:
        return term
    return elementwise.astype(term if isinstance(term, Node) else constant(term, dtype), dtype)


def _spread(args: tuple[Any, ...]) -> Any:
    """NumPy's methods take sizes and axes either as one tuple or one by one."""
    return args[0] if len(args) == 1 else args


def _call_with_options(ufunc: Any, terms: list[Term], out: Any = (None,), **options: Any) -> Traced:
    result = ufuncs.call(ufunc, terms, **options)
    return Traced(result) if out[0] is None else overwrite(out[0], result)


def _stand_in(key: Any, args: Any, kwargs: Any) -> Any:
    if key not in FUNCTIONS:
        raise case_refusal("a NumPy function", "")
    try:
        return FUNCTIONS[key](*args, **kwargs)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:
            raise
        # The call itself failed: NumPy's function has options that ours lacks.
        reason = str(error).rpartition("() ")[2]
        raise case_refusal("a NumPy function", f"with these arguments ({reason})") from None


def overwrite(out: Any, result: Node) -> Traced:
    """What `z += y` and a ufunc's `out=` do."""
    if type(out) is np.ndarray and out.ndim and out.flags.writeable:
        array, out = out, Traced(constant(0, dtypes.supported(out.dtype, "the array written")))
        out._node = views.broadcast_to(out.node, array.shape)
        way_out = "Make it with `like=`, as in `np.zeros(shape, like=x)`, or with np.zeros_like."
        case = "writing into an array that is also kept elsewhere"
        tracing.claims().replace(array, out, case_refusal("an update", case, way_out))
    if not isinstance(out, Traced):
        raise unwritable()
    out.overwrite(result)
    return out
