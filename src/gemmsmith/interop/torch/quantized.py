"""A quantised weight as a frozen parameter, and the operators that read it."""

from __future__ import annotations

import secrets
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

import gemmsmith as gs
from gemmsmith.interop.torch import calls, linear
from gemmsmith.interop.torch.tensors import to_array, to_tensor
from gemmsmith.interop.torch.watched import Watched, written_by

SCHEMES: dict[str, tuple[str, tuple[int | None, int]]] = {
    "int8": ("int8", (None, 1)),
    "int4": ("uint4", (32, 1)),
}

_PACKED: dict[int, gs.Packed] = {}
"""A graph can hold only tensors and numbers, so a tensor with a key stands for each of these."""


def packed_for(key: Tensor) -> gs.Packed:
    """The weight that a key stands for, of shape (inputs, outputs)."""
    if (packed := _PACKED.get(int(key))) is None:
        raise RuntimeError("this graph reads a quantised weight that is not in this process")
    return packed


def _key_for(packed: gs.Packed) -> Tensor:
    number = secrets.randbits(63)  # so that another process's key finds nothing here
    with torch.inference_mode(False):
        key = torch.tensor(number, device="cpu")
    _PACKED[number] = packed
    weakref.finalize(key, _PACKED.pop, number).atexit = False
    return key


def _quantized(values: Tensor, scheme: str, is_transposed: bool) -> gs.Packed:
    format, block = SCHEMES[scheme]
    array = to_array(values.T if is_transposed else values)
    return gs.pack(gs.quantize(array, format, block=block))


@torch.library.custom_op("gemmsmith::dequantized_weight", mutates_args=())
def dequantized_weight(key: Tensor, inputs: int, outputs: int, dtype: torch.dtype) -> Tensor:
    return to_tensor(np.asarray(packed_for(key))).to(dtype).contiguous()  # type: ignore[no-any-return]


@dequantized_weight.register_fake
def _(key: Tensor, inputs: int, outputs: int, dtype: torch.dtype) -> Tensor:
    return key.new_empty(inputs, outputs, dtype=dtype)


@torch.library.custom_op("gemmsmith::quantized_linear", mutates_args=())
def quantized_linear(x: Tensor, key: Tensor, bias: Tensor | None, outputs: int) -> Tensor:
    return calls.call(linear.kernel, (x, packed_for(key), bias), {}, None)  # type: ignore[no-any-return]


@quantized_linear.register_fake
def _(x: Tensor, key: Tensor, bias: Tensor | None, outputs: int) -> Tensor:
    return x.new_empty((*x.shape[:-1], outputs))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, key, _, outputs = inputs
    ctx.sizes = x.shape[-1], outputs
    ctx.save_for_backward(key if x.requires_grad else None)


def _backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (key,), of_x = context.saved_tensors, None
    if key is not None:
        weight = dequantized_weight(key, *context.sizes, gradient.dtype)
        of_x = linear.linear(gradient, weight, None, True)
    of_bias = linear.as_rows(gradient).sum(0) if context.needs_input_grad[2] else None
    return of_x, None, of_bias, None


quantized_linear.register_autograd(_backward, setup_context=_save)


def _refuse() -> NoReturn:
    raise RuntimeError(
        "a quantised weight is frozen and cannot be changed in place; "
        "assign to it, `copy_` to the whole of it, or use load_state_dict"
    )


class QuantizedWeight(Tensor):
    """Has a float weight's shape and dtype. Its values are made only for what is not a product."""

    key: Tensor
    scheme: str
    is_transposed: bool  # whether its shape is (outputs, inputs)

    @staticmethod
    def __new__(cls, key: Tensor, scheme: str, is_transposed: bool, shape: Any, dtype: Any) -> Any:
        made: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=key.device)
        made.key, made.scheme, made.is_transposed = key, scheme, is_transposed
        return made

    @classmethod
    def of(cls, values: Tensor, scheme: str, is_transposed: bool) -> Any:
        packed = _quantized(values, scheme, is_transposed)
        return frozen_parameter(packed, scheme, is_transposed, values.dtype)

    def as_dtype(self, dtype: torch.dtype) -> Any:
        return frozen_parameter(packed_for(self.key), self.scheme, self.is_transposed, dtype)

    def for_state_dict(self) -> Any:
        """The values, in a dense tensor. A write to it quantises them anew."""
        values, seen = _values(self), packed_for(self.key)

        @contextmanager
        def writing() -> Iterator[None]:
            nonlocal seen
            if seen is not packed_for(self.key):
                values.copy_(_values(self))
            yield
            self._replace(values)
            seen = packed_for(self.key)

        return Watched(values, writing)

    def _replace(self, source: Any) -> None:
        form = self.scheme, self.is_transposed
        is_alike = isinstance(source, QuantizedWeight) and source.shape == self.shape
        if is_alike and (source.scheme, source.is_transposed) == form:
            packed = packed_for(source.key)
        else:
            values = torch.empty(self.shape, dtype=self.dtype, device="cpu").copy_(source)
            packed = _quantized(values, *form)
        _PACKED[int(self.key)] = packed
        torch.autograd.graph.increment_version(self.key)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Having this also keeps PyTorch's fused transformer layers from reading the values."""
        if function is F.linear and len(args) > 1 and _is_transposed_weight(args[1]):
            return apply(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        aten, kwargs = torch.ops.aten, kwargs or {}
        if operator is aten.detach.default:
            (x,) = args
            with torch.inference_mode(x.is_inference()):
                return cls(x.key, x.scheme, x.is_transposed, x.shape, x.dtype)
        if operator is aten.copy_.default and isinstance(args[0], cls):
            args[0]._replace(args[1])
            return args[0]
        if any(isinstance(x, cls) for x in written_by(operator, args, kwargs)):
            _refuse()
        read = _read_only if operator.is_view else _values
        args, kwargs = tree_map_only(cls, read, (args, kwargs))
        return operator(*args, **kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["key"], (self.scheme, self.is_transposed, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: Any, form: Any, shape: Any, strides: Any) -> Any:
        scheme, is_transposed, dtype = form
        return QuantizedWeight(inner["key"], scheme, is_transposed, shape, dtype)

    def requires_grad_(self, mode: bool = True) -> Tensor:
        """The weight stays frozen when the model around it is thawed."""
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            _refuse()
        if name != "requires_grad":
            super().__setattr__(name, value)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The bytes of its codes and scales."""
        return packed_for(self.key).nbytes  # type: ignore[no-any-return]

    def numpy(self, *, force: bool = False) -> Any:
        return _read_only(self).numpy()

    def tolist(self) -> Any:
        return _values(self).tolist()

    def __dlpack__(self, **options: Any) -> Any:
        return _values(self).__dlpack__(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not isinstance(self, torch.nn.Parameter):
            return _values(self).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]
        return frozen_parameter, (packed_for(self.key), self.scheme, self.is_transposed, self.dtype)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.as_dtype(self.dtype) if isinstance(self, torch.nn.Parameter) else _values(self)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"QuantizedWeight({self.scheme}, shape={tuple(self.shape)}, dtype={self.dtype})"


def frozen_parameter(packed: gs.Packed, scheme: str, is_transposed: bool, dtype: Any) -> Any:
    """A packed, quantised matrix as a layer's weight. Pickles call this to rebuild one."""
    shape = packed.shape[::-1] if is_transposed else packed.shape
    with torch.inference_mode(False):
        weight = QuantizedWeight(_key_for(packed), scheme, is_transposed, shape, dtype)
        return torch.nn.Parameter(weight, requires_grad=False)


frozen_parameter.__module__ = "gemmsmith.torch"


def apply(x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    """A linear layer with this weight."""
    with torch._C.DisableTorchFunctionSubclass():
        (inputs, outputs), dtype = _sizes(weight), weight.dtype
    if linear.is_eager():
        if not linear.fits(x, bias, dtype, inputs, outputs):
            return F.linear(x, _matrix(weight).T, bias)
        if not linear.needs_gradient(x, bias):
            return calls.call(linear.kernel, (x, packed_for(weight.key), bias), {}, None)  # type: ignore[no-any-return]
    elif linear.is_transforming() or not x.is_cpu or x.is_nested or x.layout != torch.strided:
        return F.linear(x, _matrix(weight).T, bias)
    elif torch.is_autocast_enabled("cpu") and torch.float64 not in (x.dtype, dtype):
        x = x.to(torch.get_autocast_dtype("cpu"))
        bias = None if bias is None else bias.to(x.dtype)
    elif x.dtype != dtype:
        return F.linear(x, _matrix(weight).T, bias)
    return quantized_linear(x, weight.key, bias, outputs)  # type: ignore[no-any-return]


def _is_transposed_weight(x: Any) -> bool:
    return isinstance(x, QuantizedWeight) and x.is_transposed


def _sizes(weight: QuantizedWeight) -> tuple[int, int]:
    rows, columns = weight.shape
    return (columns, rows) if weight.is_transposed else (rows, columns)


def _matrix(weight: QuantizedWeight) -> Tensor:
    return dequantized_weight(weight.key, *_sizes(weight), weight.dtype)  # type: ignore[no-any-return]


def _values(weight: QuantizedWeight) -> Tensor:
    matrix = _matrix(weight)
    return matrix.T.contiguous() if weight.is_transposed else matrix


def _read_only(weight: QuantizedWeight) -> Tensor:
    """While a graph is traced, the values are not real tensors, and stay as they are."""
    with torch.inference_mode(weight.is_inference()):  # as a view of it must be
        values = _values(weight)
    return Watched(values, _refuse) if type(values) is Tensor else values
