"""A convolution's filter, laid out for either order of an image's channels."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from gemmsmith.graph.convolutions import checked_groups
from gemmsmith.graph.traced import Traced
from gemmsmith.operands.arrays import Array, read_only
from gemmsmith.operands.panels import Panels
from gemmsmith.schedule.convolutions import for_channels_last, is_depthwise

if TYPE_CHECKING:
    from gemmsmith.operands.gpu.weights import Home


class Filter:
    """`values`, in C order, suit channels that come first. `laid_out` suits the others."""

    def __init__(self, w: Array, groups: Any, home: Home | None = None) -> None:
        self.groups = checked_groups(w.shape, groups)
        self.shape, self.dtype = w.shape, w.dtype
        self.values: Any = home.dense(w) if home else read_only(w.copy(order="C"))
        self.laid_out: Any = None
        if w.size:
            transposed = for_channels_last(w, self.groups)
            if is_depthwise(w.shape, self.groups):
                self.laid_out = home.dense(transposed) if home else transposed.copy()
            else:
                self.laid_out = home.along_k(transposed, True) if home else Panels(transposed)

    def unpack(self) -> Array:
        """On the host."""
        return np.array(self.values)


class TracedFilter(Traced):
    """To anything but `conv`, it is the filter's values."""

    def __init__(self, values: Traced, laid_out: Traced | None, groups: int) -> None:
        super().__init__(values.node, values._memory)
        self.laid_out, self.groups = laid_out, groups
