"""What runs kernels: a GPU behind its driver, or the simulator."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from gemmsmith.cuda.targets import Target

Bytes = np.ndarray[Any, np.dtype[np.uint8]]


class Device(ABC):
    """Work on a stream, given by its handle, is done in order. Only `download` waits for it."""

    name: str
    ordinal: int
    target: Target

    @abstractmethod
    def allocate(self, size: int, stream: int) -> int:
        """An address that is a multiple of 256."""

    @abstractmethod
    def free(self, address: int, stream: int) -> None: ...

    @abstractmethod
    def upload(self, address: int, data: Bytes, stream: int) -> None: ...

    @abstractmethod
    def download(self, address: int, size: int, stream: int) -> Bytes: ...

    @abstractmethod
    def copy(self, target: int, source: int, size: int, stream: int) -> None: ...

    @abstractmethod
    def launch(
        self, ptx: str, blocks: int, threads: int, words: Sequence[int], stream: int
    ) -> None: ...

    @abstractmethod
    def follow(self, earlier: int, stream: int) -> None:
        """Have a stream wait for what another has been given so far."""
