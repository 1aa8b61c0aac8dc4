"""Makes operands of the tensors that a call's objects hold, such as a module's parameters.

While the function is traced, this thread sees a symbol in place of each. The objects themselves do
not change, so other threads may use them meanwhile.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import MethodWrapperType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gemmsmith.api.products import matmul
from gemmsmith.graph import holders, purity, tracing, trees
from gemmsmith.graph.errors import refusal
from gemmsmith.graph.traced import Traced
from gemmsmith.interop.torch.dtypes import numpy_dtype
from gemmsmith.interop.torch.symbols import STAND_INS, Symbol, unwrapped, with_stand_ins, wrapped
from gemmsmith.interop.torch.watchers import PLAIN, has_values
from gemmsmith.operands.foreign import map_tree

_READ_VALUES = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__"}
"""These give no tensor, so the real one answers them, and the next call is traced again."""

_TRANSPOSE = vars(torch._C.TensorBase)["T"].__get__
_DESCRIBED = {"shape", "dtype", "ndim", "device", "is_cuda", "is_cpu", "itemsize", "requires_grad"}

_EXPERTS = "_experts_implementation_internal"

REPLACED: ContextVar[dict[int, Tensor] | None] = ContextVar("replaced", default=None)
"""By a held tensor's `id`, the one that stands for it in the graph that is being compiled."""


def held(tensor: Any) -> tuple[Any, dict[str, Any]] | None:
    """A quantised weight is known by having an `operand`, of shape (inputs, outputs)."""
    if (symbols := STAND_INS.get()) and id(tensor) in symbols:
        return symbols[id(tensor)], {}
    kind = type(tensor)
    if kind not in PLAIN and hasattr(kind, "operand"):
        return tensor.operand, {x: getattr(tensor, x) for x in ("dtype", "is_transposed", "order")}
    if not issubclass(kind, Tensor) or tensor.layout is not torch.strided or tensor.is_nested:
        return None
    try:
        numpy_dtype(tensor.dtype)
    except TypeError:
        return None
    if attributes := vars(tensor) if kind in PLAIN or has_values(tensor) else {}:
        attributes = {x: value for x, value in attributes.items() if not x.startswith("_dynamo")}
    replaced = REPLACED.get()
    return replaced.get(id(tensor), tensor) if replaced else tensor, attributes


def span(tensor: Tensor) -> tuple[int, int]:
    if not (has_values(tensor) and tensor.numel()):
        return 0, 0
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def variants(objects: Sequence[Any]) -> list[tuple[Any, Any]]:
    """The "eager" experts of transformers loop over values. Its "grouped_mm" means the same."""
    layers = (x for x in objects if isinstance(x, torch.nn.Module) and hasattr(x, "_apply_gate"))
    configs = {id(x.config): x.config for x in layers if hasattr(x, "config")}
    pairs = []
    for config in configs.values():
        if vars(config).get(_EXPERTS, "") in (None, "eager"):
            vars(variant := holders.blank(type(config))).update(vars(config))
            vars(variant)[_EXPERTS] = "grouped_mm"
            pairs.append((config, variant))
    return pairs


class _Weight(NamedTuple):
    """A quantised weight or its transpose, and the traced operand that has its codes."""

    tensor: Any
    is_transposed: bool
    operand: Any
    order: Tensor | None

    def dequantised(self) -> Any:
        values = unwrapped(self.operand)
        values = values if type(values) is Traced else values.dequantize()
        dtype = numpy_dtype(self.tensor.dtype)
        return Symbol((values.mT if self.is_transposed else values).astype(dtype))

    def linear(self, x: Any, bias: Any = None) -> Any:
        """As a quantised layer computes it: from the codes, in the input's dtype or autocast's."""
        if torch.is_autocast_enabled(x.device.type) and x.dtype is not torch.float64:
            x = x.to(torch.get_autocast_dtype(x.device.type))
        if self.order is not None:
            x = x.index_select(-1, with_stand_ins(self.order))
        y = wrapped(matmul(*unwrapped((x, self.operand))))
        return y if bias is None else y + bias.to(y.dtype)


@contextmanager
def standing_in(pairs: list[tuple[Any, Any]]) -> Iterator[Callable[[Any], Any]]:
    coded = [(x, new) for x, new in pairs if hasattr(type(x), "operand")]
    weights = {id(x): _Weight(x, x.is_transposed, new, x.order) for x, new in coded}
    symbols = {id(x): new for x, new in pairs if id(x) not in weights}
    symbols |= {at: x.dequantised() for at, x in weights.items() if x.order is None}
    mode, token = _Substituting(weights), STAND_INS.set({**(STAND_INS.get() or {}), **symbols})
    try:
        with mode:
            yield lambda result: trees.mapped(result, lambda x: symbols.get(id(x), x))
    except TypeError as error:
        if mode.error and str(error).startswith("unsupported operand"):
            raise mode.error from None
        raise
    finally:
        STAND_INS.reset(token)


class _Substituting(TorchFunctionMode):
    """For what a function does to a parameter alone, as in `self.weight.T`."""

    def __init__(self, weights: dict[int, _Weight]) -> None:
        super().__init__()
        self._weights = weights
        self.error: TypeError | None = None  # PyTorch's operators turn it into `NotImplemented`

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        try:
            return self._call(function, args, kwargs or {})
        except TypeError as error:
            self.error = error
            raise

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        given, options = with_stand_ins((args, kwargs))
        name = getattr(function, "__name__", "")
        map_tree(args, _notice_bounds)
        at = int(function is F.linear)
        weight = self._weights.get(id(args[at])) if len(args) > at else None
        if weight and function is F.linear and weight.is_transposed:
            return weight.linear(given[0], *given[2:], **options)
        if weight and function == _TRANSPOSE and weight.order is None:
            flipped = weight._replace(tensor=given[0].T, is_transposed=not weight.is_transposed)
            return self._weights.setdefault(id(flipped.tensor), flipped).tensor
        if not args or given[0] is args[0] or not isinstance(args[0], Tensor):
            return function(*given, **options)
        if name in _READ_VALUES:
            _notice_read(args[0])
            return function(*args)
        if isinstance(function, MethodWrapperType) and name == "__get__":
            attribute = function.__self__.__name__  # type: ignore[attr-defined]
            if attribute in _DESCRIBED or torch.is_tensor(found := function(*args)):
                return getattr(given[0], attribute)
            tracing.never_repeat()
            return found
        if getattr(Tensor, name, None) is function:
            return getattr(given[0], name)(*given[1:], **options)
        return function(*given, **options)


def _notice_bounds(value: Any) -> None:
    """A slice reads the values of its bounds, and no mode sees that while this one is at work."""
    for bound in (value.start, value.stop, value.step) if type(value) is slice else ():
        if torch.is_tensor(bound):
            _notice_read(bound)


def _notice_read(tensor: Tensor) -> None:
    tracing.never_repeat()
    if (symbol := with_stand_ins(tensor)) is not tensor and symbol._traced.is_written:
        raise refusal(
            "a conversion to a Python number of a tensor that the function has written to",
            "Read it before the write, or keep it as a tensor.",
        )


purity.trust([torch.promote_types, torch.result_type, torch.cuda.get_device_capability])
purity.PROBES += [torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.get_default_dtype]
purity.PROBES += [torch._C._get_tracing_state, torch._C._is_tracing]
