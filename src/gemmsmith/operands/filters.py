"""A convolution's filter, laid out for either order of an image's channels."""

from __future__ import annotations

from typing import Any

from gemmsmith.graph.convolutions import checked_groups
from gemmsmith.graph.traced import Traced
from gemmsmith.operands.arrays import Array, read_only
from gemmsmith.operands.panels import Panels
from gemmsmith.schedule.convolutions import for_channels_last, is_depthwise


class Filter:
    """`values`, in C order, suit channels that come first. `laid_out` suits the others."""

    def __init__(self, w: Array, groups: Any) -> None:
        self.groups = checked_groups(w.shape, groups)
        self.shape, self.dtype = w.shape, w.dtype
        self.values: Array = read_only(w.copy(order="C"))
        self.laid_out: Panels | Array | None = None
        if w.size:
            transposed = for_channels_last(w, self.groups)
            self.laid_out = (
                transposed.copy() if is_depthwise(w.shape, self.groups) else Panels(transposed)
            )

    def unpack(self) -> Array:
        return self.values.copy()

    def __repr__(self) -> str:
        return f"Packed(shape={self.shape}, dtype={self.dtype}, groups={self.groups})"


class TracedFilter(Traced):
    """To anything but `conv`, it is the filter's values."""

    def __init__(self, values: Traced, laid_out: Traced | None, groups: int) -> None:
        super().__init__(values.node, values._memory)
        self.laid_out, self.groups = laid_out, groups
