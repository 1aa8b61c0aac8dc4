"""Where a call's buffers live. The executor asks this for its stream, results and workspace."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.kernel.layout import Layout


class Streams(NamedTuple):
    """A handle's: its scratch memory on the host, and the GPU stream that it names, if any."""

    host: Any
    gpu: int | None


class Memory:
    """The host's, in which NumPy's arrays are used where they are. A GPU's overrides this."""

    is_resident = False
    """Whether new results stay on a GPU."""

    def holds(self, array: Any) -> bool:
        """Whether kernels reach the array without a copy."""
        return True

    def layout(self, buffer: int, array: Any) -> Layout:
        """As kernels will find the array."""
        return Layout(buffer, array.dtype, array.shape, array.strides)

    def remainder(self, array: Any) -> int:
        """How far past a multiple of 16 kernels will find it, if plans may depend on that."""
        return 0

    def result_layout(self, preferred: Layout) -> Layout:
        return preferred

    def stream(self, streams: Streams) -> Any:
        return streams.host

    def new(self, layouts: Sequence[Layout], stream: Any) -> list[Any]:
        return [np.ndarray(x.shape, x.dtype, None, 0, x.strides) for x in layouts]

    def bind(
        self, arrays: list[Any], written: Sequence[int], workspace_bytes: int, stream: Any
    ) -> tuple[Sequence[Any], Any, Any]:
        """A launch's buffers and its workspace, and what `release` must be given afterwards."""
        return arrays, np.empty(workspace_bytes, np.uint8) if workspace_bytes else None, None

    def release(self, held: Any) -> None:
        """Finish with the copies that `bind` made, once the kernels are launched."""

    def results(self, arrays: list[Any]) -> list[Any]:
        """What the caller gets for the arrays that `new` made."""
        return arrays


HOST = Memory()
