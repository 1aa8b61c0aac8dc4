"""mbarriers, and the addresses by which the blocks of a cluster reach each other's memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from gemmsmith.cuda.simulator.memory import Array, check_alignment
from gemmsmith.cuda.simulator.ordering import Clock, Ordering
from gemmsmith.cuda.simulator.parser import SimulationError, Statement, unknown
from gemmsmith.cuda.simulator.registers import RANK_SHIFT, Registers
from gemmsmith.cuda.simulator.shared import SharedMemory


@dataclass
class Mbarrier:
    """`expected` is the bytes that its phase waits for, and `flights` what is on its way.

    `told` is what all its arrivals knew, and `clock` what those of its past phases did.
    """

    count: int
    pending: int
    phase: int = 0
    expected: int = 0
    flights: list[tuple[SharedMemory, Array, Array]] = field(default_factory=list)
    handovers: list[Callable[[], None]] = field(default_factory=list)
    told: Clock = field(default_factory=Clock)
    clock: Clock = field(default_factory=Clock)

    def arrive(self, clock: Clock, nbytes: int = 0, count: int = 1) -> None:
        if not self.pending:
            raise SimulationError(
                "a thread arrives at an mbarrier whose phase still awaits its bytes"
            )
        if not 0 < count <= self.pending:
            raise SimulationError(f"{count} arrivals come to a phase that awaits {self.pending}")
        self.pending, self.expected = self.pending - count, self.expected + nbytes
        self.told |= clock
        if not (self.pending or self.expected or self.flights):
            self._next_phase()

    def has_passed(self, parity: int) -> bool:
        """Copies land only now, when a thread cannot go on without them."""
        on_the_way = sum(places.size for _, places, _ in self.flights)
        if self.phase & 1 == parity and not self.pending and on_the_way >= self.expected:
            if on_the_way > self.expected:
                raise SimulationError(
                    f"an mbarrier expects {self.expected} bytes, not {on_the_way}"
                )
            for shared, places, values in self.flights:
                shared.land(places, values)
            self._next_phase()
        return self.phase & 1 != parity

    def _next_phase(self) -> None:
        while self.handovers:
            self.handovers.pop()()
        self.clock |= self.told
        self.phase, self.pending, self.expected, self.flights = self.phase + 1, self.count, 0, []


class Mbarriers:
    """One block's mbarriers. Methods that take a statement are instructions.

    `cluster` has each block's. So many blocks as `group_size` share their tensor cores.
    """

    def __init__(
        self,
        registers: Registers,
        shared: SharedMemory,
        cluster: Sequence[Mbarriers],
        group_size: int,
    ) -> None:
        self._registers, self.shared, self.cluster = registers, shared, cluster
        self.rank, self._group_size = len(cluster), group_size
        self.ordering = Ordering(len(registers.threads))
        self._barriers: dict[int, Mbarrier] = {}
        self.has_ended = False

    @property
    def group(self) -> Sequence[Mbarriers]:
        """This block, or its pair."""
        first = self.rank - self.rank % self._group_size
        return self.cluster[first : first + self._group_size]

    def end(self) -> None:
        for barrier in self._barriers.values():
            if any(x.kind == "product" and x.ended < count for x, count in barrier.told.items()):
                raise SimulationError("a block ends while a commit may be on its way to it")
        self.has_ended = True

    def at(self, address: int) -> Mbarrier:
        if self.has_ended:
            raise SimulationError("an mbarrier is used in a block that has ended")
        if address not in self._barriers:
            raise SimulationError(f"no mbarrier has been initialised at {address}")
        return self._barriers[address]

    def owner(self, address: int) -> tuple[Mbarriers, int]:
        """The block that an address is in, and its offset there."""
        difference, offset = divmod(address, 1 << RANK_SHIFT)
        return self._block(self.rank ^ difference), offset

    def chosen(self, mask: int) -> list[Mbarriers]:
        """The blocks that a multicast goes to."""
        if not mask or mask >> len(self.cluster):
            raise SimulationError(f"a multicast's mask is {mask:#b}")
        return [block for block in self.cluster if mask >> block.rank & 1]

    def send(self, places: Array, values: Array, barrier: Mbarrier, thread: int | None) -> None:
        """Bytes for this block, which count at a barrier."""
        if self.has_ended:
            raise SimulationError("a copy goes to a block that has ended")
        self.shared.expect(places, thread)
        barrier.flights.append((self.shared, places, values))

    def can_pass(self, statement: Statement) -> Array:
        """For each active thread, whether its `try_wait` would succeed."""
        (_, place, parity, *_), registers = statement.operands, self._registers
        keys = registers.address(place, is_short=True) * 2 + (registers.read(parity, np.uint32) & 1)
        passes = np.zeros(len(keys), np.bool_)
        for key in set(keys.tolist()):
            if (barrier := self.at(key >> 1)).has_passed(key & 1):
                passes |= keys == key
                if barrier.clock:
                    self.ordering.tell(registers.active[keys == key], barrier.clock)
        return passes

    def mbarrier(self, statement: Statement) -> None:
        registers, kind = self._registers, statement.opcode[1]
        if kind == "try_wait":  # a thread runs it only once it can pass
            registers.write(statement.operands[0], np.ones(len(registers.active), np.bool_))
        elif kind == "init":
            place, count = statement.operands
            check_alignment(addresses := registers.address(place, is_short=True), 8)
            for address, arrivals in zip(addresses, registers.read(count, np.uint32), strict=True):
                self._barriers[int(address)] = Mbarrier(int(arrivals), int(arrivals))
        elif kind in ("arrive", "expect_tx"):
            self._arrive(statement)
        else:
            raise unknown(statement)

    def cp(self, statement: Statement) -> None:
        """Only `cp.async.mbarrier.arrive`. Like any copy, these land only when they must."""
        addresses = self._registers.address(statement.operands[0], is_short=True)
        for address in set(addresses.tolist()):
            barrier, threads = self.at(address), self._registers.active[addresses == address]
            barrier.flights.append((self.shared, threads[:0], threads[:0]))  # of no bytes
            barrier.handovers.append(self.shared.landing(threads))
            if "noinc" in statement.opcode:
                barrier.arrive(Clock(), count=len(threads))

    def mapa(self, statement: Statement) -> None:
        result, *operands = statement.operands
        address, rank = (self._registers.read(x, np.uint32) for x in operands)
        self._block(int(rank.max()))
        self._registers.write(result, address % (1 << RANK_SHIFT) | rank << RANK_SHIFT)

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
            block.send(offset + np.arange(row.size), row, block.at(counter), None)

    def _block(self, rank: int) -> Mbarriers:
        if rank >= len(self.cluster):
            raise SimulationError(f"a cluster of {len(self.cluster)} has no block {rank}")
        return self.cluster[rank]

    def _arrive(self, statement: Statement) -> None:
        registers, arrives = self._registers, statement.opcode[1] == "arrive"
        place, *given = statement.operands[arrives:]
        amounts = registers.read(given[0] if given else "1", np.uint32).tolist()
        places, threads = registers.address(place, True).tolist(), registers.active.tolist()
        for thread, address, amount in zip(threads, places, amounts, strict=True):
            (block, offset), clock = self.owner(address), self.ordering.heard[thread >> 5]
            if block is not self and statement.qualifiers.get("shared") != "cluster":
                raise SimulationError("another block's mbarrier needs `.shared::cluster`")
            barrier = block.at(offset)
            if not arrives:
                barrier.expected += amount
            elif "expect_tx" in statement.opcode:
                barrier.arrive(clock, nbytes=amount)
            else:
                if block in self.group:
                    barrier.handovers.append(self.shared.handover(thread))
                barrier.arrive(clock, count=amount)
