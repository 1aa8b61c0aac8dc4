"""Runs blocks that talk through relaxed accesses to global memory, in a hostile order.

A few are resident, as if another kernel held the other SMs. They start in any order, and take
turns at random at each atomic or relaxed access. A relaxed write arrives at any later time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gemmsmith.cuda.simulator.blocks import Block
from gemmsmith.cuda.simulator.memory import GlobalMemory
from gemmsmith.cuda.simulator.parser import SimulationError


class Interleaving(NamedTuple):
    resident: int = 4
    seed: int = 0

    def run(self, start: Callable[[int], Block], count: int, memory: GlobalMemory) -> int:
        """Gives the count of bank conflicts."""
        random = np.random.default_rng(self.seed)
        waiting, conflicts = random.permutation(count).tolist(), 0
        running: list[Block] = []
        stalled: set[Block] = set()
        while waiting or running or memory.posted:
            while waiting and len(running) < self.resident:
                running.append(start(waiting.pop()))
            ready = [block for block in running if block not in stalled]
            if not ready and not memory.posted:
                raise SimulationError(
                    f"deadlock: every resident block waits, one at {running[0].waiting_at()}"
                )
            if (choice := random.integers(len(ready) + bool(memory.posted))) == len(ready):
                memory.deliver(int(random.integers(len(memory.posted))))
                stalled.clear()
                continue
            block = ready[choice]
            with np.errstate(all="ignore"):
                has_moved = block.run()
            if block.barriers.has_ended:
                running.remove(block)
                conflicts += block.shared.bank_conflicts
            elif block.is_spinning or not has_moved:
                stalled.add(block)
        return conflicts
