"""Where an operand's arrays are. A program that has no GPU imports nothing of one through this."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from gemmsmith.graph import tracing
from gemmsmith.graph.traced import Traced

if TYPE_CHECKING:
    from gemmsmith.operands.gpu.weights import Home


def is_resident(array: Any) -> bool:
    """Whether one of an operand's own arrays is on a GPU."""
    return hasattr(type(array), "ready_on")


def device_of(array: Any) -> str:
    if isinstance(array, Traced):
        return tracing.device_of(array.node)
    return str(array.device) if is_resident(array) else "cpu"


def on_host(array: Any) -> Any:
    return np.asarray(array).copy(order="K") if is_resident(array) else array


def shown(array: Any) -> Any:
    """As the user sees it: an array of the library that it came from, in the same memory."""
    return array.library.shown(array) if is_resident(array) else array


def home_named(device: Any) -> Home | None:
    """From a name or a `torch.device`. None is the host."""
    if not isinstance(device, str) and type(device).__module__ != "torch":
        raise TypeError(f"device must be a name such as 'cuda' or a torch.device, not {device!r}")
    if str(device) in ("cpu", "cpu:0"):
        return None
    from gemmsmith.operands.gpu import weights

    return weights.home_named(str(device))


def home_of(arrays: Iterable[Any], what: str) -> Home | None:
    """The one device of all these that are not numbers on the host."""
    placed = [x for x in arrays if is_resident(x) or (type(x) is np.ndarray and x.ndim)]
    if (first := next(filter(is_resident, placed), None)) is None:
        return None
    if len(names := set(map(device_of, placed))) > 1:
        raise ValueError(f"{what} must have one device, not {' and '.join(sorted(names))}")
    from gemmsmith.operands.gpu.weights import Home

    return Home(first.device, first.library)
