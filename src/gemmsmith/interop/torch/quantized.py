"""A quantised weight as a frozen parameter."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

import gemmsmith as gs
from gemmsmith.interop.torch import calls, linear, quantizing
from gemmsmith.interop.torch.keyed import dequantized_weight, key_for, quantized_linear, rekey
from gemmsmith.interop.torch.keyed import packed_for as packed_for
from gemmsmith.interop.torch.tensors import to_array
from gemmsmith.interop.torch.watched import Watched, written_by
from gemmsmith.operands.devices import home_named


def _refuse() -> NoReturn:
    raise RuntimeError(
        "a quantised weight is frozen and cannot be changed in place; "
        "assign to it, `copy_` to the whole of it, or use load_state_dict"
    )


class QuantizedWeight(Tensor):
    """Has a float weight's shape and dtype. Its values are made only for what is not a product."""

    key: Tensor
    scheme: str  # one of `optimize`'s, or a checkpoint's method and format
    is_transposed: bool  # whether its last two axes are (outputs, inputs)
    order: Tensor | None  # under act-order, the input that each row of `operand` multiplies

    @staticmethod
    def __new__(cls, key: Tensor, order: Tensor | None, form: Any, shape: Any) -> Any:
        scheme, is_transposed, dtype, device = form
        made: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        made.key, made.order, made.scheme, made.is_transposed = key, order, scheme, is_transposed
        return made

    @classmethod
    def of(cls, values: Tensor, scheme: str, is_transposed: bool) -> Any:
        """On their device. The codes are chosen on the host, so they are the same anywhere."""
        matrix = (values.mT if is_transposed else values).cpu()
        packed = packed_on(values.device, quantizing.quantized(matrix, scheme))
        return frozen_parameter(packed, scheme, is_transposed, values.dtype)

    @property
    def operand(self) -> gs.Packed:
        """With inputs before outputs."""
        return packed_for(self._number)

    @cached_property
    def _number(self) -> int:
        return int(self.key)

    @property
    def _form(self) -> tuple[str, bool, torch.dtype, torch.device]:
        return self.scheme, self.is_transposed, self.dtype, self.device

    def like(self, tensor: Tensor) -> Any:
        """The same codes, with this tensor's dtype and device."""
        form = self.scheme, self.is_transposed, tensor.dtype
        return frozen_parameter(self.operand, *form, self.order, tensor)

    def holding(self, values: Tensor) -> Any:
        """Other values, quantised as these were. Its own values keep their codes."""
        is_alike = values.shape == self.shape
        if is_alike and torch.equal(values, _values(self).to(values)):
            return self.like(values)
        if self.scheme in quantizing.SCHEMES:
            return self.of(values, self.scheme, self.is_transposed)
        matrix, old = (values.mT if self.is_transposed else values).cpu(), self.operand._content
        order = self.order if is_alike else None
        matrix = matrix if order is None else matrix[order.cpu()]
        packed = packed_on(
            values.device, gs.quantize(to_array(matrix), old.format, block=old.block)
        )
        form = self.scheme, self.is_transposed, values.dtype
        return frozen_parameter(packed, *form, order, values)

    def for_state_dict(self) -> Any:
        """The values, in a dense tensor. A write to it quantises them anew."""
        values, seen = _values(self), self.operand

        @contextmanager
        def writing() -> Iterator[None]:
            nonlocal seen
            if seen is not self.operand:
                values.copy_(_values(self))
            yield
            self._replace(values)
            seen = self.operand

        return Watched(values, writing)

    def _replace(self, source: Any) -> None:
        is_alike = isinstance(source, QuantizedWeight) and source.shape == self.shape
        if not (is_alike and source._form == self._form and source.order is self.order):
            values = torch.empty(self.shape, dtype=self.dtype, device=self.device).copy_(source)
            source = self.holding(values)
        rekey(self.key, source.operand)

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
                return cls(x.key, x.order, x._form, x.shape)
        if operator is aten.copy_.default and isinstance(args[0], cls):
            args[0]._replace(args[1])
            return args[0]
        if any(isinstance(x, cls) for x in written_by(operator, args, kwargs)):
            _refuse()
        read = _read_only if operator.is_view else _values
        args, kwargs = tree_map_only(cls, read, (args, kwargs))
        return operator(*args, **kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["key"] if self.order is None else ["key", "order"], self._form

    @staticmethod
    def __tensor_unflatten__(inner: Any, form: Any, shape: Any, strides: Any) -> Any:
        return QuantizedWeight(inner["key"], inner.get("order"), form, shape)

    def requires_grad_(self, mode: bool = True) -> Tensor:
        """The weight stays frozen when the model around it is thawed."""
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            self._convert(value)
        elif name != "requires_grad":
            super().__setattr__(name, value)

    def _convert(self, values: Tensor) -> None:
        """`weight.data = weight.data.to(dtype)`, as PEFT prepares a model. It keeps the codes."""
        is_alike = (values.shape, values.device) == (self.shape, self.device)
        is_cast = is_alike and values.dtype in linear.FLOATS and values.dtype != self.dtype
        if not (is_cast and torch.equal(values, _values(self).to(values))):
            _refuse()
        super().__setattr__("data", self.like(values))

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The bytes of its codes and scales."""
        return self.operand.nbytes  # type: ignore[no-any-return]

    def numpy(self, *, force: bool = False) -> Any:
        return _read_only(self).numpy(force=force)

    def tolist(self) -> Any:
        return _values(self).tolist()

    def __dlpack__(self, **options: Any) -> Any:
        return _values(self).__dlpack__(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not isinstance(self, torch.nn.Parameter):
            return _values(self).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]
        beside = torch.empty(0, device=self.device)  # which `map_location` moves
        form = self.scheme, self.is_transposed, self.dtype
        return frozen_parameter, (self.operand, *form, self.order, beside)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.like(self) if isinstance(self, torch.nn.Parameter) else _values(self)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"QuantizedWeight({self.scheme}, shape={tuple(self.shape)}, dtype={self.dtype})"


def frozen_parameter(
    packed: gs.Packed,
    scheme: str,
    is_transposed: bool,
    dtype: Any,
    order: Tensor | None = None,
    beside: Tensor | None = None,
) -> Any:
    """A packed, quantised matrix or stack as a layer's weight, on the device of `beside`, if given.

    Pickles call this to rebuild one.
    """
    device = torch.device(packed.device) if beside is None else beside.device
    packed = packed if packed.device == str(device) else packed.to(device)
    *stack, inputs, outputs = packed.shape
    shape = (*stack, outputs, inputs) if is_transposed else packed.shape
    with torch.inference_mode(False):
        order = None if order is None else order.to(device)
        form = scheme, is_transposed, dtype, device
        weight = QuantizedWeight(key_for(packed), order, form, shape)
        return torch.nn.Parameter(weight, requires_grad=False)


frozen_parameter.__module__ = "gemmsmith.torch"


def packed_on(device: Any, weight: gs.Quantized) -> gs.Packed:
    """`pack(weight).to(device)`, without the host's panels on the way to a GPU."""
    home = home_named(device)
    return gs.Packed._of(weight._laid_out(home, is_packed=True)) if home else gs.pack(weight)


def apply(x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    """A linear layer with this weight."""
    with torch._C.DisableTorchFunctionSubclass():
        (inputs, outputs), dtype, device = _sizes(weight), weight.dtype, weight.device
    if is_eager := linear.is_eager():
        if not linear.fits(x, bias, dtype, device, inputs, outputs):
            return F.linear(x, _matrix(weight).T, bias)
    elif linear.is_transforming() or x.device != device or x.is_nested or x.layout != torch.strided:
        return F.linear(x, _matrix(weight).T, bias)
    elif torch.is_autocast_enabled(device.type) and torch.float64 not in (x.dtype, dtype):
        x = x.to(torch.get_autocast_dtype(device.type))
        bias = None if bias is None else bias.to(x.dtype)
    elif x.dtype != dtype:
        return F.linear(x, _matrix(weight).T, bias)
    if weight.order is not None and x.shape[-1] == inputs:
        x = x.index_select(-1, weight.order)
    if is_eager and not linear.needs_gradient(x, bias):
        return calls.call(linear.kernel, (x, weight.operand, bias), {}, None)  # type: ignore[no-any-return]
    return quantized_linear(x, weight.key, bias, outputs)  # type: ignore[no-any-return]


def _is_transposed_weight(x: Any) -> bool:
    return isinstance(x, QuantizedWeight) and x.is_transposed and x.ndim == 2


def _sizes(weight: QuantizedWeight) -> tuple[int, int]:
    rows, columns = weight.shape[-2:]
    return (columns, rows) if weight.is_transposed else (rows, columns)


def _matrix(weight: QuantizedWeight) -> Tensor:
    stack = weight.shape[0] if weight.ndim == 3 else None
    rows: Tensor = dequantized_weight(
        weight.key, *_sizes(weight), weight.dtype, weight.device, stack
    )
    return rows if weight.order is None else rows.index_select(0, weight.order.argsort())


def _values(weight: QuantizedWeight) -> Tensor:
    matrix = _matrix(weight)
    return matrix.mT.contiguous() if weight.is_transposed else matrix


def _read_only(weight: QuantizedWeight) -> Tensor:
    """While a graph is traced, the values are not real tensors, and stay as they are."""
    with torch.inference_mode(weight.is_inference()):  # as a view of it must be
        values = _values(weight)
    return Watched(values, _refuse) if type(values) is Tensor else values
