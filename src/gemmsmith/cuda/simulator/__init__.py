"""Runs PTX on NumPy arrays, with a block's threads in lock step, and reports their faults."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import cycle

import numpy as np

from gemmsmith.cuda.launches import SHARED_BYTES, AnyMap, Im2colMap, Launch
from gemmsmith.cuda.runtime.devices import Bytes, Device, Encoder, Launcher
from gemmsmith.cuda.simulator import im2col, tma
from gemmsmith.cuda.simulator.blocks import Block, Cluster, Program
from gemmsmith.cuda.simulator.interleaving import Interleaving
from gemmsmith.cuda.simulator.memory import GlobalMemory
from gemmsmith.cuda.simulator.parser import SimulationError, parse
from gemmsmith.cuda.targets import TARGETS, Target


class Simulator(Device):
    """A device that does everything at once, so it ignores streams.

    `grants_preferred` tells, in turn and over again, whether the blocks of a preferred cluster get
    to be one, or fall back to smaller ones.
    """

    def __init__(self, target: Target) -> None:
        self.name, self.ordinal, self.target = "cuda-sim", 0, target
        self.memory = GlobalMemory()
        self.bank_conflicts: int = 0
        self.interleaving = Interleaving()
        self.grants_preferred: Sequence[bool] = (True, False)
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

    def clear(self, address: int, size: int, stream: int) -> None:
        self.upload(address, np.zeros(size, np.uint8), stream)

    def follow(self, earlier: int, stream: int) -> None:
        return

    def encoder(self, maps: Sequence[AnyMap]) -> Encoder:
        return lambda addresses: b"".join(_encoded(x, addresses[x.buffer] + x.offset) for x in maps)

    def load(self, ptx: str, launch: Launch) -> Launcher | None:
        def launcher(addresses: Sequence[int], stream: int) -> None:
            maps = (_encoded(x, addresses[x.buffer] + x.offset) for x in launch.maps)
            self.run(ptx, launch, [*maps, *addresses, *launch.numbers])

        has_room = launch.cluster_size == 1 or self.target.room_for(launch.cluster_size)
        return launcher if has_room and launch.shared_bytes <= SHARED_BYTES else None

    def run(self, ptx: str, launch: Launch, parameters: Sequence[int | bytes]) -> None:
        """Clusters run one at a time, and last first, since a GPU promises no order.

        Blocks that wait for one another run interleaved instead.
        """
        program = _prepared(ptx)
        with self._lock:
            words = [x if isinstance(x, int) else self._record(x) for x in parameters]

            def block(number: int) -> Block:
                return Cluster(program, self.memory, words, launch, number, 1).blocks[0]

            try:
                if program.is_interleaved:
                    self.bank_conflicts += self.interleaving.run(block, launch.blocks, self.memory)
                    return
                for place in reversed(self._clusters(launch)):
                    self.bank_conflicts += Cluster(
                        program, self.memory, words, launch, *place
                    ).run()
            finally:
                self.memory.posted.clear()
                for word, given in zip(words, parameters, strict=True):
                    if isinstance(given, bytes):
                        self.memory.free(word)

    def _clusters(self, launch: Launch) -> list[tuple[int, int]]:
        """The first block of each, and its size."""
        fallback = launch.cluster_size
        preferred = launch.preferred_cluster_size or fallback
        if preferred % fallback or launch.blocks % preferred:
            raise SimulationError(
                f"{launch.blocks} blocks cannot make clusters of {preferred}, or else of {fallback}"
            )
        starts = zip(range(0, launch.blocks, preferred), cycle(self.grants_preferred))
        return [
            (first, size)
            for start, is_granted in starts
            for size in [preferred if is_granted else fallback]
            for first in range(start, start + preferred, size)
        ]

    def _record(self, data: bytes) -> int:
        address = self.memory.allocate(len(data))
        self.upload(address, np.frombuffer(data, np.uint8), 0)
        return address


@cache
def shared_simulator() -> Simulator:
    """The device "cuda-sim"."""
    return Simulator(TARGETS["sm_90"])


def _encoded(map: AnyMap, address: int) -> bytes:
    if isinstance(map, Im2colMap):
        return im2col.encoded(address, *map[2:])
    return tma.encoded(address, *map[2:])


@lru_cache(maxsize=64)
def _prepared(ptx: str) -> Program:
    return Program(parse(ptx))
