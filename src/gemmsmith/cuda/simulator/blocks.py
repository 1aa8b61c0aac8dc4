"""Runs one cluster of blocks. Each goes on until all its threads wait, and then the next does.

Within a block, threads that branch apart take turns, furthest behind first, until they meet again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from gemmsmith.cuda.launches import Launch
from gemmsmith.cuda.simulator import arithmetic, collectives
from gemmsmith.cuda.simulator.mbarriers import Mbarriers
from gemmsmith.cuda.simulator.memory import GlobalMemory
from gemmsmith.cuda.simulator.named_barriers import NamedBarriers
from gemmsmith.cuda.simulator.ordering import Clock
from gemmsmith.cuda.simulator.parser import Kernel, SimulationError, Statement, unknown
from gemmsmith.cuda.simulator.registers import RANK_SHIFT, Array, Registers, several
from gemmsmith.cuda.simulator.shared import SharedMemory
from gemmsmith.cuda.simulator.tcgen05 import Tcgen05
from gemmsmith.cuda.simulator.tma import Tma
from gemmsmith.cuda.simulator.transfers import Transfers
from gemmsmith.cuda.simulator.wgmma import WARPGROUP, TensorCores

_JUMPS = ("bra", "ret", "exit")
_DONE = 1 << 30

_Action = Callable[["Block"], None]


class Program:
    """A kernel, with a function for each statement and the places where threads may meet."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.actions = [_action(statement) for statement in kernel.statements]
        self.together = [_together(statement) for statement in kernel.statements]
        self.waits = {i for i, x in enumerate(kernel.statements) if _waits(x)}
        self.is_interleaved = any(x.opcode[1:3] == ["relaxed", "gpu"] for x in kernel.statements)
        self.pauses = {
            i for i, x in enumerate(kernel.statements) if self.is_interleaved and _pauses(x)
        }
        collective = (i for i, count in enumerate(self.together) if count != 1)
        self.meetings = {*kernel.labels.values(), *collective}
        tcgen05 = (x.qualifiers for x in kernel.statements if x.opcode[0] == "tcgen05")
        self.group_size, *others = {int(x["cta_group"]) for x in tcgen05 if "cta_group" in x} or {1}
        if others:
            raise SimulationError("a kernel's `tcgen05` instructions differ in `.cta_group`")


def _together(statement: Statement) -> int:
    """How many threads must run it at once. 0 stands for the whole block."""
    match statement.opcode:
        case ["shfl" | "vote" | "ldmatrix" | "stmatrix" | "mma" | "elect", *_] | [
            "bar",
            "warp",
            *_,
        ]:
            return 32
        case ["wgmma" | "setmaxnreg", *_]:
            return WARPGROUP
        case ["tcgen05", *flags] if "aligned" in flags:
            return 32
        case ["bar" | "barrier", *_]:
            return 32 if _is_named_barrier(statement) else 0
    return 1


def _is_named_barrier(statement: Statement) -> bool:
    return statement.opcode[0] in ("bar", "barrier") and len(statement.operands) == 2


def _waits(statement: Statement) -> bool:
    match statement.opcode:
        case (
            [_, "try_wait", *_] | [_, "cluster", "wait", *_] | ["tcgen05", "alloc" | "dealloc", *_]
        ):
            return True
    return _is_named_barrier(statement) and "sync" in statement.opcode


def _pauses(statement: Statement) -> bool:
    """Whether other blocks may run after it."""
    return statement.opcode[0] == "atom" or statement.opcode[1:3] == ["relaxed", "gpu"]


def _action(statement: Statement) -> _Action:
    match statement.opcode:
        case ["cp", "async", "bulk", *_]:
            return lambda block: block.tma.cp(statement)
        case (
            ["mbarrier" | "mapa" as name, *_]
            | ["st" as name, "async", *_]
            | ["cp" as name, "async", "mbarrier", *_]
        ):
            return lambda block: getattr(block.barriers, name)(statement)
        case ["ld" | "st" | "cp" | "atom" | "red" | "cvta" as name, *_]:
            return lambda block: getattr(block.transfers, name)(statement)
        case ["shfl" | "vote" | "mma" | "elect" as name, *_]:
            return lambda block: getattr(collectives, name)(statement, block.registers)
        case ["ldmatrix" | "stmatrix" as name, *_]:
            return lambda block: getattr(collectives, name)(
                statement, block.registers, block.shared
            )
        case ["wgmma", *_]:
            return lambda block: block.tensor_cores.wgmma(statement)
        case ["tcgen05", name, *_]:
            if not hasattr(Tcgen05, name):
                raise unknown(statement)
            return lambda block: getattr(block.tcgen05, name)(statement)
        case ["fence", "proxy", "async", *_]:
            return lambda block: block.shared.fence(block.registers.active)
        case ["bar", "warp", "sync"]:
            return lambda block: block.shared.warp_barrier(block.registers.active)
        case ["barrier", "cluster", "arrive", *_]:
            return Block.arrive
        case ["barrier", "cluster", "wait", *_]:
            return Block.leave
        case ["bar" | "barrier", *_] if _is_named_barrier(statement):
            return lambda block: block.named_barriers.bar(statement)
        case ["bar" | "barrier", *_]:
            return Block.synchronise
        case ["nanosleep", *_]:
            return lambda block: None
        case ["trap"]:
            return Block.trap
        case ["fence" | "griddepcontrol" | "prefetch" | "setmaxnreg" | "bra" | "ret" | "exit", *_]:
            return lambda block: None
    compute = arithmetic.prepare(statement)
    return lambda block: compute(block.registers)


class Cluster:
    """So many blocks as `size`, from block number `first` on."""

    def __init__(
        self,
        program: Program,
        memory: GlobalMemory,
        words: Sequence[int],
        launch: Launch,
        first: int,
        size: int,
    ) -> None:
        if size % program.group_size:
            raise SimulationError(f"a cluster of {size} is not made of pairs")
        self.size = size
        self.barriers: list[Mbarriers] = []
        self.tcgen05: list[Tcgen05] = []
        self.clocks: dict[int, Clock] = defaultdict(Clock)  # for each use of the cluster's barrier
        self.blocks = [Block(program, memory, words, launch, first + i, self) for i in range(size)]

    def run(self) -> int:
        """Gives the count of bank conflicts."""
        with np.errstate(all="ignore"):
            while running := [block for block in self.blocks if not block.barriers.has_ended]:
                if not sum(block.run() for block in running):
                    raise SimulationError(
                        f"deadlock: threads wait for ever, at {running[0].waiting_at()}"
                    )
        return sum(block.shared.bank_conflicts for block in self.blocks)


def _special_registers(launch: Launch, number: int, cluster_size: int) -> dict[str, int]:
    """Blocks, clusters and the grid all have one axis."""
    cluster, rank = divmod(number, cluster_size)
    places = {"tid": 0, "ctaid": number, "clusterid": cluster, "cluster_ctaid": rank}
    sizes = {"ntid": launch.threads, "nctaid": launch.blocks, "cluster_nctaid": cluster_size}
    sizes["nclusterid"] = launch.blocks // cluster_size
    return {
        **{f"%{name}.{axis}": int(name in sizes) for name in places | sizes for axis in "yz"},
        **{f"%{name}.x": value for name, value in (places | sizes).items() if name != "tid"},
        "%cluster_ctarank": rank,
        "%cluster_nctarank": cluster_size,
    }


class Block:
    def __init__(
        self,
        program: Program,
        memory: GlobalMemory,
        words: Sequence[int],
        launch: Launch,
        number: int,
        cluster: Cluster,
    ) -> None:
        self._program, self._number, self._cluster = program, number, cluster
        kernel, rank = program.kernel, number % cluster.size
        constants = {name: x % (1 << 64) for name, x in zip(kernel.parameters, words, strict=True)}
        constants |= {name: x | rank << RANK_SHIFT for name, x in kernel.arrays.items()}
        constants |= _special_registers(launch, number, cluster.size)
        self.registers = Registers(launch.threads, constants, rank)
        self.registers.write("%tid.x", self.registers.threads)
        self.registers.write("%laneid", self.registers.threads % 32)
        self.shared = SharedMemory(kernel.shared_bytes + launch.shared_bytes, launch.threads)
        self.transfers = Transfers(self.registers, memory, self.shared)
        self.barriers = Mbarriers(self.registers, self.shared, cluster.barriers, program.group_size)
        self.named_barriers = NamedBarriers(self.registers, self.shared, self.barriers.ordering)
        self.tma = Tma(self.registers, memory, self.barriers)
        self.tensor_cores = TensorCores(self.registers, self.shared)
        self.tcgen05 = Tcgen05(self.registers, self.barriers, cluster.tcgen05)
        cluster.barriers.append(self.barriers)
        cluster.tcgen05.append(self.tcgen05)
        self._places = np.zeros(launch.threads, np.intp)
        self._arrivals = 0
        self._polled = b""
        self._is_paused = self.is_spinning = False

    def run(self) -> bool:
        """Run until all threads wait or have ended, or some pause. Tells if any has moved."""
        has_moved = self._is_paused = self.is_spinning = False
        while not self._is_paused and (found := self._next()):
            self._advance(*found)
            has_moved = True
        if (self._places == _DONE).all():
            self.tcgen05.memory.check_free()
            self.shared.check_idle()
            self.barriers.end()
        return has_moved

    def waiting_at(self) -> str:
        places = np.unique(self._places[self._places != _DONE]).tolist()
        return " and ".join(f"`{self._program.kernel.statements[place].text}`" for place in places)

    def synchronise(self) -> None:
        ordering, threads = self.barriers.ordering, self.registers.threads
        self.shared.barrier()
        if any(ordering.heard):
            ordering.tell(threads, ordering.told_by(threads))

    def arrive(self) -> None:
        """At the cluster's barrier."""
        self._arrivals += 1
        self._cluster.clocks[self._arrivals] |= self.barriers.ordering.told_by(
            self.registers.active
        )
        if self._have_all_arrived():
            for block in self._cluster.blocks:
                block.shared.barrier()

    def leave(self) -> None:
        self.barriers.ordering.tell(self.registers.active, self._cluster.clocks[self._arrivals])

    def trap(self) -> None:
        raise SimulationError("the kernel trapped")

    def _next(self) -> tuple[int, Array] | None:
        """The earliest statement that any threads can run, and those threads."""
        program, live = self._program, self._places != _DONE
        for place in np.unique(self._places[live]).tolist():
            here, together = self._places == place, program.together[place]
            if together > 1:
                here = here.reshape(-1, together).all(axis=1).repeat(together)
            if not here.any() or (not together and (here != live).any()):
                continue
            threads = self.registers.threads if here.all() else np.flatnonzero(here)
            if place in program.waits:
                threads = self._passing(program.kernel.statements[place], threads)
            if len(threads):
                return place, threads
        return None

    def _have_all_arrived(self) -> bool:
        return all(block._arrivals >= self._arrivals for block in self._cluster.blocks)

    def _passing(self, statement: Statement, threads: Array) -> Array:
        """Those that need not wait at it."""
        self.registers.active = threads
        if statement.guard and not (runs := self.registers.read(statement.guard, np.bool_)).all():
            skipping: Array = threads[~runs]
            return skipping
        if statement.opcode[0] == "mbarrier":
            passes = self.barriers.can_pass(statement)
        elif _is_named_barrier(statement):
            passes = self.named_barriers.can_pass(statement)
        elif statement.opcode[0] == "tcgen05":
            passes = np.full(len(threads), self.tcgen05.has_met_peer())
        else:
            passes = np.full(len(threads), self._have_all_arrived())
        return threads if passes.all() else threads[passes]

    def _advance(self, place: int, threads: Array) -> None:
        """Run until a jump, or until these threads may have to wait for others."""
        registers, program = self.registers, self._program
        while True:
            statement, registers.active = program.kernel.statements[place], threads
            if statement.guard:
                registers.active = threads[registers.read(statement.guard, np.bool_)]
            if statement.opcode[0] in _JUMPS:
                self._places[threads] = place + 1
                target = statement.operands and str(statement.operands[0])
                self._places[registers.active] = program.kernel.labels[target] if target else _DONE
                return
            if len(registers.active):
                self._execute(statement, program.actions[place])
                if place in program.pauses:
                    self._pause(statement)
            place += 1
            if self._is_paused:
                self._places[threads] = place
                return
            is_apart = threads is not registers.threads
            if place in program.waits or (is_apart and place in program.meetings):
                self._places[threads] = place
                return

    def _pause(self, statement: Statement) -> None:
        """A block spins if it has read the same values from the same places twice running."""
        polled = b""
        if statement.opcode[0] == "ld":
            results, place = statement.operands
            values = [self.registers.read(x, np.uint64) for x in several(results)]
            polled = np.stack([self.registers.address(place), *values]).tobytes()
        self._is_paused, self.is_spinning = True, bool(polled) and polled == self._polled
        self._polled = polled

    def _execute(self, statement: Statement, action: _Action) -> None:
        try:
            action(self)
        except SimulationError as error:
            raise SimulationError(
                f"{error}\n  in block {self._number}, at `{statement.text}`"
            ) from None
