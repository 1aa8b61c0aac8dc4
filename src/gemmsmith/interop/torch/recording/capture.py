"""Makes a call through the operator, having traced it on the outlines of its tensors."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import _disable_current_modes

from gemmsmith.api.fused import Fused
from gemmsmith.dispatch.outputs import Outputs, collected, one_result_for_each_array
from gemmsmith.graph.nodes import in_order, is_symbolic
from gemmsmith.graph.trace import Graph, without_unused
from gemmsmith.interop.torch import eager, twins
from gemmsmith.interop.torch.dtypes import numpy_dtype
from gemmsmith.interop.torch.parameters import REPLACED
from gemmsmith.interop.torch.recording import library, text
from gemmsmith.interop.torch.recording.programs import (
    HOST,
    PACKED,
    TENSOR,
    Order,
    Outline,
    Program,
    hint,
    order_of,
)
from gemmsmith.interop.torch.stand_ins import fixed
from gemmsmith.interop.torch.tensors import check_dense, to_array, to_tensor
from gemmsmith.interop.torch.watchers import Unrecordable, has_values
from gemmsmith.kernel.layout import Layout
from gemmsmith.operands import arguments
from gemmsmith.operands.devices import is_resident, on_host, shown
from gemmsmith.operands.foreign import map_tree
from gemmsmith.operands.panels import Panels
from gemmsmith.schedule.orders import new_results


class Known(NamedTuple):
    """What Dynamo knows of a call, by `id`: the tensors for its arrays, and its parameters.

    The tensors that its objects hold are `replaced`. The call adds the `graphs` that it traces.
    """

    tensors: dict[int, Tensor]
    parameters: set[int]
    replaced: dict[int, Tensor]
    graphs: list[Graph]


_known: ContextVar[Known] = ContextVar("known")
_constants: WeakValueDictionary[object, Tensor] = WeakValueDictionary()


@contextmanager
def knowing(known: Known) -> Iterator[None]:
    token, other = _known.set(known), REPLACED.set(known.replaced)
    try:
        yield
    finally:
        _known.reset(token)
        REPLACED.reset(other)


def call(fused: Fused, args: Any, kwargs: Any, out: Any) -> Any:
    given = _Arguments(fused, (args, kwargs))
    try:
        graph = given.trace()
    except Exception:
        if not given.is_symbolic:
            raise
        given = _Arguments(fused, (args, kwargs), is_fixed=True)  # it may want real integers
        graph = given.trace()
    written = [] if out is None else _written(out, given)
    outlines: list[Any] = list(map(_outline, written))
    outs = Outputs(outlines, (False,) * len(written)) if written else None
    graph = one_result_for_each_array(graph, outs)
    plain = tuple(tuple(range(x.ndim)) for x in graph.results)
    program = Program(fused._name, graph.inputs, tuple(given.storage), graph.results, plain)
    if any(x.op == "conv" for x in in_order(graph.results)):
        program = replace(program, orders=_orders(program, graph, given.arrays))
    if "torch.distributed.tensor" in sys.modules:
        importlib.import_module("gemmsmith.interop.torch.recording.distributed")  # its rule
    results = library.dispatch(program, given.tensors())
    if written:
        for tensor, result in zip(written, results, strict=True):
            tensor.copy_(result)
        return out
    if graph.has_quantized or any(graph.is_planar):
        return collected(
            graph, [eager.as_array(x, "a Quantized or Planar result") for x in results]
        )
    return graph.collect(results)


class _Arguments:
    """`arrays` has an outline for each tensor, and any other arrays as they are."""

    def __init__(self, fused: Fused, given: Any, *, is_fixed: bool = False) -> None:
        self._fused, self._is_fixed = fused, is_fixed
        self._known = _known.get(Known({}, set(), {}, []))
        self.arrays: list[Any] = []
        self.given_tensors: dict[int, Tensor] = {}
        self._passed = sys.maxsize  # how many arrays come before those of any objects
        self._plain = map_tree(given, self._converted)

    def _converted(self, value: Any) -> Any:
        if isinstance(value, arguments.Described):
            self._passed = len(self.arrays)
        if isinstance(value, Tensor) and value.is_conj():
            # The program conjugates, which saves a copy. The gradient that reaches the caller's
            # `conj` is then a lazy conjugate too, so they cancel: `vmap` cannot take one's `imag`.
            return twins.Conjugated(self._converted(value.conj()))
        needs = isinstance(value, Tensor) and value.requires_grad
        if isinstance(value, Tensor):
            self.given_tensors[len(self.arrays)] = value
            kind, value = self._kind(value), _outline(value, self._is_fixed)
            self.arrays.append(value)
        else:
            kind, value = type(value), fixed(value)
            arguments.describe(value, self.arrays)
        return value if self._fused._subject is None else twins.marked(value, kind, needs)

    def _kind(self, tensor: Tensor) -> type:
        if type(tensor) not in (Tensor, FakeTensor, FunctionalTensor):
            return type(tensor)
        is_parameter = (
            isinstance(tensor, torch.nn.Parameter) or id(tensor) in self._known.parameters
        )
        return torch.nn.Parameter if is_parameter else Tensor

    @property
    def is_symbolic(self) -> bool:
        return any(is_symbolic(size) for x in self.arrays for size in x.shape)

    @property
    def storage(self) -> Iterator[str]:
        for x in self.arrays:
            if is_resident(x):
                yield PACKED if x.is_packed else TENSOR
            else:
                yield TENSOR if type(x) is Outline else x.format.name if type(x) is Panels else HOST

    def trace(self) -> Graph:
        """It also drops the arrays that objects hold, but that the function does not use."""
        graph = twins.twin(self._fused)._trace(self._plain, self.arrays)
        self._known.graphs.append(graph)
        graph, kept = without_unused(graph, self._passed)
        if kept is not None:
            tensors = self.given_tensors
            self.given_tensors = {i: tensors[at] for i, at in enumerate(kept) if at in tensors}
            self.arrays = [self.arrays[at] for at in kept]
        return graph

    def tensors(self) -> list[Tensor]:
        own = {i: x.resolve_conj().resolve_neg() for i, x in self.given_tensors.items()}
        return [own[i] if i in own else self._lifted(x) for i, x in enumerate(self.arrays)]

    def _lifted(self, array: Any) -> Tensor:
        if (known := self._known.tensors.get(id(array))) is not None:
            return known
        tensor, faker = constant_tensor(array), detect_fake_mode(list(self.given_tensors.values()))
        if faker is None or faker.allow_non_fake_inputs:
            return tensor
        with faker:
            return torch.ops.aten.lift_fresh.default(tensor)  # type: ignore[no-any-return]


def constant_tensor(array: Any) -> Tensor:
    """It shares the array's memory if it can, and is the same tensor each time."""
    with _disable_current_modes(), _untraced(), torch.inference_mode(False):
        with torch._C._DisableFuncTorch():
            tensor = _of_resident(array) if is_resident(array) else _of_host_array(array)
            key = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
            return _constants.setdefault(key, tensor)


def _of_resident(array: Any) -> Tensor:
    """Only the parts of our own operands can be recorded."""
    if not array.role or min(array.strides, default=0) < 0:
        raise Unrecordable("another library's GPU array cannot be recorded; pass a tensor")
    if isinstance(array.owner, Tensor):
        return shown(array)  # type: ignore[no-any-return]
    if str(array.device) != "cuda-sim":
        return torch.from_dlpack(replace(array, is_writable=True))  # type: ignore[attr-defined]
    if array.is_writable:
        raise Unrecordable("an array on the simulator cannot be recorded unless `to` laid it out")
    return to_tensor(on_host(array))  # type: ignore[no-any-return]


def _of_host_array(array: Any) -> Tensor:
    values = array.memory if type(array) is Panels else array
    if any(step < 0 or step % values.itemsize for step in values.strides):
        values = values.copy()
    return to_tensor(values)  # type: ignore[no-any-return]


@contextmanager
def _untraced() -> Iterator[None]:
    """Under `jit.trace`, even sizes are tensors."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def _outline(tensor: Tensor, is_fixed: bool = False) -> Outline:
    check_dense(tensor)
    with _untraced():
        shape, strides = tuple(tensor.shape), tensor.stride()
    dtype = numpy_dtype(tensor.dtype)
    shape = tuple(map(int, shape)) if is_fixed else shape
    values = partial(_values, tensor) if has_values(tensor) else None
    return Outline(shape, dtype, tensor.device, tuple(x * dtype.itemsize for x in strides), values)


def _values(ends: Tensor) -> Any:
    """The operator checks that later values give the same shapes."""
    with _disable_current_modes(), _untraced(), torch._C._DisableFuncTorch():
        return to_array(ends.cpu())


def entries(out: Any) -> list[Any]:
    return list(out) if isinstance(out, tuple) and out else [out]


def _written(out: Any, given: _Arguments) -> list[Tensor]:
    written = entries(out)
    tensors = (*written, *given.given_tensors.values())
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        raise RuntimeError(eager.OUT_WITH_GRADIENT)
    return written


def _orders(program: Program, graph: Graph, arrays: list[Any]) -> tuple[Order, ...]:
    """Those of an eager call's results, at the present sizes."""
    written, sizes = text.write(program)
    example = text.read(written, [hint(size) for size in sizes])
    layouts = [
        Layout.contiguous(i, x.dtype, x.shape)
        if type(array) is Panels
        else Layout(i, x.dtype, x.shape, tuple(map(hint, array.strides)))
        for i, (x, array) in enumerate(zip(example.inputs, arrays, strict=True))
    ]
    found = new_results(replace(graph, inputs=example.inputs, results=example.results), layouts)
    return tuple(order_of(x.shape, x.strides) for x in found)
