"""Runs PTX on NumPy arrays, with a block's threads in lock step, and reports their faults."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import lru_cache

from gemmsmith.cuda.devices import Bytes, Device
from gemmsmith.cuda.simulator.blocks import Block, Program
from gemmsmith.cuda.simulator.memory import GlobalMemory
from gemmsmith.cuda.simulator.parser import parse
from gemmsmith.cuda.targets import Target


class Simulator(Device):
    """Everything is done at once, so streams mean nothing to it."""

    def __init__(self, target: Target) -> None:
        self.name, self.ordinal, self.target = "cuda-sim", 0, target
        self.memory = GlobalMemory()
        self.bank_conflicts = 0
        self._lock = threading.RLock()

    def allocate(self, size: int, stream: int) -> int:
        with self._lock:
            return self.memory.allocate(size)

    def free(self, address: int, stream: int) -> None:
        with self._lock:
            self.memory.free(address)

    def upload(self, address: int, data: Bytes, stream: int) -> None:
        with self._lock:
            self.memory.span(address, data.size)[:] = data

    def download(self, address: int, size: int, stream: int) -> Bytes:
        with self._lock:
            return self.memory.span(address, size).copy()

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        self.upload(target, self.download(source, size, stream), stream)

    def launch(
        self, ptx: str, blocks: int, threads: int, words: Sequence[int], stream: int
    ) -> None:
        """Blocks run last first, since a GPU promises no order."""
        program = _prepared(ptx)
        with self._lock:
            for number in reversed(range(blocks)):
                block = Block(program, self.memory, words, number, threads)
                block.run()
                self.bank_conflicts += block.shared.bank_conflicts

    def follow(self, earlier: int, stream: int) -> None:
        return


@lru_cache(maxsize=64)
def _prepared(ptx: str) -> Program:
    return Program(parse(ptx))
