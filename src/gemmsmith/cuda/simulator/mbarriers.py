"""mbarriers, and the addresses by which the blocks of a cluster reach each other's memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from gemmsmith.cuda.simulator.memory import Array, check_alignment
from gemmsmith.cuda.simulator.parser import SimulationError, Statement
from gemmsmith.cuda.simulator.registers import Registers
from gemmsmith.cuda.simulator.shared import SharedMemory

_RANK_SHIFT = 24
"""Above an address's offset stands one more than its block's rank, or 0 for the block's own."""


@dataclass
class Mbarrier:
    """`expected` is the bytes that its phase waits for, and `flights` what is on its way."""

    count: int
    pending: int
    phase: int = 0
    expected: int = 0
    flights: list[tuple[Array, Array]] = field(default_factory=list)
    handovers: list[Callable[[], None]] = field(default_factory=list)

    def arrive(self, nbytes: int = 0) -> None:
        if not self.pending:
            raise SimulationError(
                "a thread arrives at an mbarrier whose phase still awaits its bytes"
            )
        self.pending, self.expected = self.pending - 1, self.expected + nbytes
        if not (self.pending or self.expected or self.flights):
            self._next_phase()

    def has_passed(self, parity: int, shared: SharedMemory) -> bool:
        """Copies land only now, when a thread cannot go on without them."""
        on_the_way = sum(places.size for places, _ in self.flights)
        if self.phase & 1 == parity and not self.pending and on_the_way >= self.expected:
            if on_the_way > self.expected:
                raise SimulationError(
                    f"an mbarrier expects {self.expected} bytes, not {on_the_way}"
                )
            for flight in self.flights:
                shared.land(*flight)
            self._next_phase()
        return self.phase & 1 != parity

    def _next_phase(self) -> None:
        while self.handovers:
            self.handovers.pop()()
        self.phase, self.pending, self.expected, self.flights = self.phase + 1, self.count, 0, []


class Mbarriers:
    """One block's mbarriers. `cluster` has each block's. Public methods are instructions."""

    def __init__(
        self, registers: Registers, shared: SharedMemory, cluster: Sequence[Mbarriers]
    ) -> None:
        self._registers, self.shared, self.cluster = registers, shared, cluster
        self._barriers: dict[int, Mbarrier] = {}
        self.has_ended = False

    def at(self, address: int) -> Mbarrier:
        if self.has_ended:
            raise SimulationError("an mbarrier is used in a block that has ended")
        if address not in self._barriers:
            raise SimulationError(f"no mbarrier has been initialised at {address}")
        return self._barriers[address]

    def owner(self, address: int) -> tuple[Mbarriers, int]:
        """The block that an address is in, and its offset there."""
        rank, offset = divmod(address, 1 << _RANK_SHIFT)
        return (self.cluster[rank - 1] if rank else self), offset

    def send(self, places: Array, values: Array, barrier: int, thread: int | None) -> None:
        """Bytes for this block, which count at one of its barriers."""
        self.shared.expect(places, thread)
        self.at(barrier).flights.append((places, values))

    def can_pass(self, statement: Statement) -> Array:
        """For each active thread, whether its `try_wait` would succeed."""
        _, place, parity = statement.operands
        keys = self._registers.address(place, is_short=True) * 2 + self._registers.read(
            parity, np.uint32
        )
        passed = [
            key
            for key in np.unique(keys).tolist()
            if self.at(key >> 1).has_passed(key & 1, self.shared)
        ]
        return np.isin(keys, passed)

    def mbarrier(self, statement: Statement) -> None:
        registers, kind = self._registers, statement.opcode[1]
        if kind == "try_wait":  # a thread runs it only once it can pass
            registers.write(statement.operands[0], np.ones(len(registers.active), np.bool_))
        elif kind == "init":
            place, count = statement.operands
            check_alignment(addresses := registers.address(place, is_short=True), 8)
            for address, arrivals in zip(addresses, registers.read(count, np.uint32), strict=True):
                self._barriers[int(address)] = Mbarrier(int(arrivals), int(arrivals))
        elif kind == "arrive":
            _, place, *nbytes = statement.operands
            amounts = registers.read(nbytes[0] if nbytes else "0", np.uint32).tolist()
            places, threads = registers.address(place, True).tolist(), registers.active.tolist()
            for thread, address, amount in zip(threads, places, amounts, strict=True):
                block, offset = self.owner(address)
                if block is self and not nbytes:
                    self.at(offset).handovers.append(self.shared.handover(thread))
                block.at(offset).arrive(amount)
        else:
            raise SimulationError(f"the simulator does not know `{statement.text}`")

    def mapa(self, statement: Statement) -> None:
        result, *operands = statement.operands
        address, rank = (self._registers.read(x, np.uint32) for x in operands)
        if rank.max() >= len(self.cluster):
            raise SimulationError(f"a cluster of {len(self.cluster)} has no block {rank.max()}")
        self._registers.write(result, address % (1 << _RANK_SHIFT) | (rank + 1) << _RANK_SHIFT)

    def st(self, statement: Statement) -> None:
        """Only `st.async`."""
        (place, sources, barrier), registers = statement.operands, self._registers
        rows = registers.rows(sources, statement.opcode[-1])
        check_alignment(addresses := registers.address(place, is_short=True), rows.shape[1])
        barriers = registers.address(barrier, is_short=True).tolist()
        for address, row, counted_at in zip(addresses.tolist(), rows, barriers, strict=True):
            (block, offset), (barriers_block, counter) = self.owner(address), self.owner(counted_at)
            if barriers_block is not block:
                raise SimulationError("an asynchronous store counts at another block's mbarrier")
            block.send(offset + np.arange(row.size), row, counter, None)
