"""What a function writes in its objects' arrays is a result, which is then copied there."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from gemmsmith.dispatch.handle import Handle, current
from gemmsmith.graph.errors import refusal
from gemmsmith.graph.traced import Traced
from gemmsmith.operands.arrays import is_on_gpu
from gemmsmith.operands.foreign import adapter_of


def opened(held: Sequence[Any], traced: Sequence[Any]) -> dict[int, Traced]:
    """Let the function write to plain arrays and tensors. Gives their variables, by position."""
    variables = {}
    for position, (array, stand_in) in enumerate(zip(held, traced, strict=True)):
        is_tensor = adapter_of(array) and not hasattr(type(array), "operand")
        if is_tensor or (type(array) is np.ndarray and array.flags.writeable):
            variables[position] = variable = getattr(stand_in, "_traced", stand_in)
            variable.allow_writes()
    return variables


def check(written: Sequence[int], operands: Sequence[Any]) -> None:
    """The trace took each operand for separate memory, and a backward pass reads them again."""
    if any((adapter := adapter_of(x)) and adapter.needs_gradient(x) for x in operands):
        raise refusal(
            "a write to an object's array in place while gradients are recorded",
            "Call it under torch.no_grad(), or assign a new array to the attribute.",
        )
    spans = list(map(_span, operands))
    for position in written:
        low, high = spans[position]
        if sum(low < stop and start < high for start, stop in spans) > 1:
            raise refusal(
                "a write to an object's array that shares memory with another array of the call",
                "Give it memory of its own.",
            )


def reaching(value: Any, target: Any) -> AbstractContextManager[Any]:
    """Lets a copy go from a GPU to the host, where a call's arrays with no axes may be."""
    handle = current()
    if handle._settings.device is None and _is_on_gpu(value) and not _is_on_gpu(target):
        return Handle(device="cuda", stream=handle._streams.gpu)
    return nullcontext()


def _is_on_gpu(array: Any) -> bool:
    return bool(getattr(array, "is_cuda", False) if adapter_of(array) else is_on_gpu(array))


def _span(operand: Any) -> tuple[int, int]:
    if adapter := adapter_of(operand):
        return adapter.span(operand)
    return byte_bounds(operand) if isinstance(operand, np.ndarray) else (0, 0)
