"""What runs kernels: a GPU behind its driver, or the simulator."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gemmsmith.cuda.launches import AnyMap, Launch
from gemmsmith.cuda.targets import Target

ALIGNMENT = 256

Bytes = np.ndarray[Any, np.dtype[np.uint8]]

Launcher = Callable[[Sequence[int], int], None]
"""Launches one kernel, given a word for each of its buffers, and a stream."""

Encoder = Callable[[Sequence[int]], bytes]
"""Gives some tensor maps as a kernel reads them from memory, given the addresses of all buffers."""


class Stream(int):
    """The driver's handle. It keeps alive the `owner`, which would destroy the stream."""

    owner: object

    def __new__(cls, handle: int, owner: object) -> Stream:
        stream = super().__new__(cls, handle)
        stream.owner = owner
        return stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, int(self)


class Device(ABC):
    """Work on a stream, given by its handle, is done in order. Only `download` waits for it."""

    name: str
    ordinal: int
    target: Target
    bank_conflicts: int | None = None  # so far; only the simulator can count them

    def __str__(self) -> str:
        return self.name

    @abstractmethod
    def allocate(self, size: int, stream: int) -> int:
        """An address that is a multiple of `ALIGNMENT`."""

    @abstractmethod
    def free(self, address: int, stream: int) -> None: ...

    @abstractmethod
    def upload(self, address: int, data: Bytes, stream: int) -> None:
        """The data may change as soon as this returns, and a CUDA graph keeps a copy of it."""

    @abstractmethod
    def download(self, address: int, size: int, stream: int) -> Bytes: ...

    @abstractmethod
    def copy(self, target: int, source: int, size: int, stream: int) -> None: ...

    @abstractmethod
    def clear(self, address: int, size: int, stream: int) -> None: ...

    @abstractmethod
    def load(self, ptx: str, launch: Launch) -> Launcher | None:
        """None if it cannot schedule such clusters."""

    @abstractmethod
    def encoder(self, maps: Sequence[AnyMap]) -> Encoder: ...

    @abstractmethod
    def follow(self, earlier: int, stream: int) -> None:
        """Have a stream wait for what another has been given so far."""
