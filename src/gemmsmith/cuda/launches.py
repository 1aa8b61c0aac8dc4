"""What a device is told in order to launch a kernel, apart from the addresses of its buffers."""

from __future__ import annotations

from typing import NamedTuple

SHARED_BYTES = 227 * 1024
"""The most that one block of sm_90 can have."""


class TensorMap(NamedTuple):
    """How TMA sees an array: planes of lines, each of which is contiguous.

    `shape` and `box` list the values along a line, the lines, and then the planes. `strides` has
    the bytes between lines, and between planes. In shared memory, a box's lines are swizzled.
    If it `rounds`, they are float32, and become TF32 on their way.
    """

    buffer: int
    offset: int
    shape: tuple[int, int, int]
    strides: tuple[int, int]
    box: tuple[int, int]
    itemsize: int = 2
    rounds: bool = False

    @property
    def promotion(self) -> int:
        """How many bytes L2 is to fetch at a time. More than the boxes use would be wasted."""
        return (
            256
            if (self.box[0] * self.itemsize == 128 or self.itemsize == 1)
            and self.strides[0] % 256 == 0
            else 128
        )

    @property
    def nbytes(self) -> int:
        """From its first value to its last."""
        length, lines, planes = self.shape
        reach = (lines - 1) * self.strides[0] + (planes - 1) * self.strides[1]
        return self.itemsize * length + reach


class Im2colMap(NamedTuple):
    """How TMA sees channels-last images, with their axes from the innermost out.

    `box` has the channels and the pixels of one load. Along each spatial axis, the first tap starts
    `lower` from the first element, moves by `steps`, and ends `upper` from the last.
    """

    buffer: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, int]
    lower: tuple[int, ...]
    upper: tuple[int, ...]
    steps: tuple[int, ...]
    itemsize: int

    @property
    def nbytes(self) -> int:
        reaches = (
            (size - 1) * step for size, step in zip(self.shape[1:], self.strides, strict=True)
        )
        return self.itemsize * self.shape[0] + sum(reaches)


AnyMap = TensorMap | Im2colMap


class Launch(NamedTuple):
    """A kernel's parameters are its `maps`, then a word for each buffer, and then `numbers`.

    The device starts clusters of the `preferred_cluster_size` where it has room, if one is given.
    """

    blocks: int
    threads: int
    shared_bytes: int = 0
    cluster_size: int = 1
    maps: tuple[AnyMap, ...] = ()
    buffers: int = 0
    numbers: tuple[int, ...] = ()
    preferred_cluster_size: int = 0
