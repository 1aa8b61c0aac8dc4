"""A two-dimensional convolution and its gradients, as an operation of the profiler."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import gemmsmith as gs
from gemmsmith.cli.alignment import aligned
from gemmsmith.cli.errors import CommandError
from gemmsmith.cli.flags import Flag, counts, one_of
from gemmsmith.cli.operation import Operation, Trial, epsilon
from gemmsmith.graph import dtypes
from gemmsmith.operands.arrays import Array

DTYPES = ("float16", "bfloat16", "float32", "float64", "int8")
DIRECTIONS = ("forward", "grad-input", "grad-weight")


@dataclass(frozen=True)
class Convolution:
    """Square images and filters, padded by half the filter."""

    batch: int
    size: int
    channels: int
    outputs: int
    taps: int
    stride: int
    groups: int
    dtype: str
    layout: str
    direction: str

    def __post_init__(self) -> None:
        if self.channels % self.groups or self.outputs % self.groups:
            raise CommandError(
                f"--groups {self.groups} must divide --channels {self.channels} "
                f"and --outputs {self.outputs}"
            )

    @property
    def peak_bytes(self) -> int:
        return 48 * sum(map(math.prod, self._shapes))

    @property
    def _shapes(self) -> list[tuple[int, ...]]:
        """Of the input, the filter and the output."""
        side = (self.size + self.taps // 2 * 2 - self.taps) // self.stride + 1
        return [
            (self.batch, self.channels, self.size, self.size),
            (self.outputs, self.channels // self.groups, self.taps, self.taps),
            (self.batch, self.outputs, side, side),
        ]

    def prepare(self) -> Trial:
        dtype, (image, filter, output) = dtypes.named(self.dtype), self._shapes
        function: Any
        function, shapes, extra = {
            "forward": (gs.conv, (image, filter), ()),
            "grad-input": (gs.conv_grad_input, (output, filter), (image,)),
            "grad-weight": (gs.conv_grad_weight, (image, output), (filter,)),
        }[self.direction]
        multiply_adds = math.prod(output) * math.prod(filter[1:])
        depth = max(multiply_adds // math.prod(extra[0] if extra else output), 1)
        a, b = self._draw(shapes[0], 1), self._draw(shapes[1], depth**-0.5)
        options = {"stride": self.stride, "padding": self.taps // 2, "groups": self.groups}
        convolve = partial(function, **options)

        def in_numpy(wide: Any) -> Array:
            with gs.Handle(provider="reference"):
                return np.asarray(convolve(*(x.astype(wide, copy=False) for x in (a, b)), *extra))

        wide = dtypes.carried(dtype) if dtypes.is_float(dtype) else dtypes.FLOAT64
        room = epsilon(dtype) + epsilon(wide) * (16 + 4 * depth**0.5) if dtype.kind != "i" else 0
        return Trial(
            ours=partial(convolve, a, b, *extra),
            numpy=partial(in_numpy, wide),
            answer=in_numpy(np.float64),
            tolerance=room,
            flops=2 * multiply_adds,
            dtype=dtype,
            bytes_read=a.nbytes + b.nbytes,
        )

    def _draw(self, shape: tuple[int, ...], scale: float) -> Array:
        rng, axis = np.random.default_rng(shape), -1 if self.layout == "last" else 1
        x = rng.integers(-128, 128, shape) if self.dtype == "int8" else rng.normal(0, scale, shape)
        return np.moveaxis(
            aligned(np.moveaxis(x, 1, axis).astype(dtypes.named(self.dtype))), axis, 1
        )


CONV = Operation(
    "conv",
    [
        Flag("batch", counts, "8", "images"),
        Flag("size", counts, "28", "height and width of an image"),
        Flag("channels", counts, "128", "channels of the input"),
        Flag("outputs", counts, "128", "channels of the output"),
        Flag("taps", counts, "3", "height and width of the filter"),
        Flag("stride", counts, "1", "stride along both axes"),
        Flag("groups", counts, "1", "groups of channels"),
        Flag("dtype", one_of(DTYPES), "float32", ", ".join(DTYPES)),
        Flag("layout", one_of(("last", "first")), "last", "where the channels are: last, first"),
        Flag("direction", one_of(DIRECTIONS), "forward", ", ".join(DIRECTIONS)),
    ],
    Convolution,
)
