"""How `optimize` chooses a weight's codes, and which weights need more than four bits.

It has no calibration data, so all that it goes by is the weights.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
from torch import Tensor

import gemmsmith as gs
from gemmsmith.api.fused import named
from gemmsmith.dispatch.handle import current
from gemmsmith.graph import dtypes
from gemmsmith.interop.torch.tensors import to_array
from gemmsmith.operands.arrays import Array
from gemmsmith.operands.checkpoints.weights import Weight

SCHEMES = "int8", "int4"

_GROUP = 32
"""It divides nearly every width. 64 would lose a third more, to save 8% of the bytes."""

_TRIALS = np.array(
    [*((1 + x / 80, 0.55) for x in (0, -1, 1, -2, 2, -3, 3, -4, 4, -5, 5, -6)), (15 / 14, 0.1)],
    np.float32,
)
"""Each step to try and the most error that it may leave, relative to the step that spans a group.

Clipping further lessens the squared error, but harms a model. The last is for values that were
quantised before, as in a `state_dict`: it finds again a grid of which they leave one end unused.
"""

_AT_ONCE = 4096
"""So many groups stay in L2 while each step is tried."""

_WIDE_SHARE = 1 / 6


def quantized(matrix: Tensor, scheme: str) -> gs.Quantized:
    """A matrix of shape (inputs, outputs), or a stack of them, on the host."""
    is_elsewhere = current()._settings.device not in (None, "cpu")
    with gs.Handle(device="cpu") if is_elsewhere else nullcontext():
        if scheme == "int8" or not matrix.numel():
            return gs.quantize(to_array(matrix), "int8", block=(None, 1))
        return gs.Quantized._of(*_searched(to_array(matrix).mT).mT.stored())


def most_sensitive(sizes: Sequence[int]) -> list[bool]:
    """Which of a model's weights should have 8 bits, from their sizes in its order.

    Each layer's error counts about equally, so a small one repays its extra bits best. In the first
    and the last twentieth of the layers, it counts several times more.
    """
    margin = len(sizes) // 20

    def cost(position: int) -> int:
        return sizes[position] * (4 if margin <= position < len(sizes) - margin else 1)

    room, chosen = _WIDE_SHARE * sum(sizes), [False] * len(sizes)
    for position in sorted(range(len(sizes)), key=cost):
        if sizes[position] <= room:
            room, chosen[position] = room - sizes[position], True
    return chosen


def _searched(rows: Array) -> Weight:
    """In groups along the last axis, each with the grid that loses least."""
    *outer, length = rows.shape
    spare = -length % _GROUP
    padded = np.pad(rows, [*[(0, 0)] * len(outer), (0, spare)]) if spare else rows
    groups = padded.reshape(-1, _GROUP)
    codes, zeros = np.empty(groups.shape, np.uint8), np.empty(len(groups), np.uint8)
    scales = np.empty(len(groups), dtypes.named("bfloat16"))
    for start in range(0, len(groups), _AT_ONCE):
        part = slice(start, start + _AT_ONCE)
        values = _side_by_side(groups[part])
        scale, zero = _best_grid(values, _TRIALS[:, :1], _TRIALS[:, 1:])
        scales[part], zeros[part] = scale, zero
        _nearest(values, scale, zero, out=codes[part].T)
    codes = codes.reshape(padded.shape)[..., :length]
    return Weight(
        "uint4", (1, _GROUP), codes, scales.reshape(*outer, -1), zeros.reshape(*outer, -1)
    )


def _side_by_side(groups: Array) -> Array:
    """A column for each group, so that vectors run across groups."""
    return np.ascontiguousarray(groups.T, np.float32)


def _trace_best_grid(values: Any, stretches: Any, most_errors: Any) -> tuple[Any, Any]:
    """A scale and a zero point. Large values weigh more, since they meet large activations."""
    low, high = np.minimum(values.min(0), 0), np.maximum(values.max(0), 0)
    step = high / 15 - low / 15
    step = np.where(step == 0, 1, step)
    x = values / step
    zeros = np.clip(np.rint(7.5 - (low / step + high / step) / 2 / stretches), 0, 15)
    stretch, zero = stretches[:, None], zeros[:, None]
    errors = abs(np.clip(np.rint(x * (1 / stretch)), -zero, 15 - zero) * stretch - x)
    losses = (errors * errors * (x * x + (x * x).mean(0))).sum(1)
    best = np.where(errors.max(1) <= most_errors, losses, np.inf).argmin(0, keepdims=True)
    scale, zero = (np.take_along_axis(each, best, 0)[0] for each in (stretches * step, zeros))
    is_finite = np.isfinite(step)
    scale, zero = np.where(is_finite, scale, np.nan), np.where(is_finite, zero, 0)
    return scale.astype("bfloat16"), zero.astype(np.uint8)


def _trace_nearest(values: Any, scale: Any, zero: Any) -> Any:
    steps = np.where(scale > 0, values / scale.astype(np.float32), 0)
    return np.clip(np.rint(steps) + zero, 0, 15).astype(np.uint8)


_best_grid = named("quantize", _trace_best_grid)
_nearest = named("quantize", _trace_nearest)
