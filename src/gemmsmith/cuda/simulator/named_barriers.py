"""`bar.sync` and `bar.arrive` with a count of threads, at which some of a block's warps meet."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from gemmsmith.cuda.simulator.memory import Array
from gemmsmith.cuda.simulator.ordering import Clock, Ordering, warps_of
from gemmsmith.cuda.simulator.parser import SimulationError, Statement
from gemmsmith.cuda.simulator.registers import Registers
from gemmsmith.cuda.simulator.shared import SharedMemory


@dataclass
class _Meeting:
    counts: list[int] = field(default_factory=list)
    waiting: list[Array] = field(default_factory=list)
    handovers: list[Callable[[], None]] = field(default_factory=list)
    clock: Clock = field(default_factory=Clock)


class NamedBarriers:
    def __init__(self, registers: Registers, shared: SharedMemory, ordering: Ordering) -> None:
        self._registers, self._shared, self._ordering = registers, shared, ordering
        self._meetings: dict[int, _Meeting] = defaultdict(_Meeting)
        self._may_pass: dict[int, bool] = {}  # for each warp that is at a `bar.sync`

    def can_pass(self, statement: Statement) -> Array:
        """For each active thread. A warp arrives when it first asks."""
        self._arrive(statement, waits=True)
        warps = self._registers.active[::32] >> 5
        return np.repeat([self._may_pass[warp] for warp in warps.tolist()], 32)

    def bar(self, statement: Statement) -> None:
        if "arrive" in statement.opcode:
            self._arrive(statement, waits=False)
        else:
            for warp in warps_of(self._registers.active):
                del self._may_pass[warp]

    def _arrive(self, statement: Statement, waits: bool) -> None:
        active = self._registers.active
        if len(active) != 32 * len(warps_of(active)):
            raise SimulationError("only some threads of a warp come to a barrier")
        names, counts = (self._registers.read(x, np.uint32)[::32] for x in statement.operands)
        for threads, name, count in zip(active.reshape(-1, 32), names, counts, strict=True):
            if (warp := int(threads[0]) >> 5) in self._may_pass:
                continue
            meeting = self._meetings[int(name)]
            meeting.counts.append(count)
            if name > 15 or count % 32 or count != meeting.counts[0]:
                raise SimulationError(f"barrier {name} cannot be for {count} threads")
            self._shared.warp_barrier(threads)
            meeting.handovers.append(self._shared.handover(32 * warp))
            meeting.clock |= self._ordering.told_by(threads)
            if waits:
                meeting.waiting.append(threads)
                self._may_pass[warp] = False
            if 32 * len(meeting.counts) == count:
                self._end(self._meetings.pop(int(name)))

    def _end(self, meeting: _Meeting) -> None:
        for handover in meeting.handovers:
            handover()
        for threads in meeting.waiting:
            self._ordering.tell(threads, meeting.clock)
            self._may_pass[int(threads[0]) >> 5] = True
