"""Runs one block. Threads that branch apart take turns, hindmost first, until they meet again."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from gemmsmith.cuda.simulator import arithmetic, collectives
from gemmsmith.cuda.simulator.memory import GlobalMemory, SharedMemory
from gemmsmith.cuda.simulator.parser import Kernel, SimulationError, Statement
from gemmsmith.cuda.simulator.registers import Array, Registers
from gemmsmith.cuda.simulator.transfers import Transfers

_BY_WARP = ("shfl", "ldmatrix", "mma")
_BY_BLOCK = ("bar", "barrier")
_JUMPS = ("bra", "ret", "exit")
_DONE = 1 << 30
_MOST_POLLS = 100
"""Blocks run one at a time, so one that keeps waiting for another will wait for ever."""


class Program:
    """A kernel, with a function for each statement and the places where threads may meet."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.actions = [_action(statement) for statement in kernel.statements]
        together = (
            i for i, x in enumerate(kernel.statements) if x.opcode[0] in _BY_WARP + _BY_BLOCK
        )
        self.meetings = {*kernel.names.values(), *together}


def _action(statement: Statement) -> Callable[[Block], None]:
    match statement.opcode[0]:
        case "ld" | "st" | "cp" | "atom" | "cvta" as name:
            return lambda block: getattr(block.transfers, name)(statement)
        case "shfl":
            return lambda block: collectives.shuffle(statement, block.registers)
        case "mma":
            return lambda block: collectives.multiply(statement, block.registers)
        case "ldmatrix":
            return lambda block: collectives.load_matrices(statement, block.registers, block.shared)
        case name if name in _BY_BLOCK + _JUMPS:
            return lambda block: block.shared.barrier()
    compute = arithmetic.prepare(statement)
    return lambda block: compute(block.registers)


class Block:
    def __init__(
        self,
        program: Program,
        memory: GlobalMemory,
        words: Sequence[int],
        number: int,
        threads: int,
    ) -> None:
        kernel, self._program, self._number = program.kernel, program, number
        given = {name: x % (1 << 64) for name, x in zip(kernel.parameters, words, strict=True)}
        sizes = {"%ctaid.x": number, "%ntid.x": threads}
        self.registers = Registers(threads, kernel.names | given | sizes)
        self.registers.write("%tid.x", self.registers.threads)
        self.shared = SharedMemory(kernel.shared_bytes, threads)
        self.transfers = Transfers(self.registers, memory, self.shared)
        self._places = np.zeros(threads, np.intp)
        self._polls = 0

    def run(self) -> None:
        with np.errstate(all="ignore"):
            while (self._places != _DONE).any():
                self._advance(*self._next())

    def _next(self) -> tuple[int, Array]:
        """The earliest statement that any threads can run, and those threads."""
        live = self._places != _DONE
        for place in np.unique(self._places[live]).tolist():
            name, here = self._program.kernel.statements[place].opcode[0], self._places == place
            if name in _BY_WARP:
                here = here.reshape(-1, 32).all(axis=1).repeat(32)
            if here.any() and (name not in _BY_BLOCK or (here == live).all()):
                return place, self.registers.threads if here.all() else np.flatnonzero(here)
        raise SimulationError("deadlock: threads wait for each other at different instructions")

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
                self._places[registers.active] = program.kernel.names[target] if target else _DONE
                return
            if len(registers.active):
                self._execute(statement, program.actions[place])
            place += 1
            if threads is not registers.threads and place in program.meetings:
                self._places[threads] = place
                return

    def _execute(self, statement: Statement, action: Callable[[Block], None]) -> None:
        try:
            self._polls += "acquire" in statement.opcode
            if self._polls > _MOST_POLLS:
                raise SimulationError("deadlock: it waits for a block that has yet to start")
            action(self)
        except SimulationError as error:
            raise SimulationError(
                f"{error}\n  in block {self._number}, at `{statement.text}`"
            ) from None
