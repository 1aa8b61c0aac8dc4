"""The instructions that move values to and from memory."""

from __future__ import annotations

import numpy as np

from gemmsmith.cuda.simulator.memory import GlobalMemory, check_alignment
from gemmsmith.cuda.simulator.parser import Operand, SimulationError, Statement, unknown
from gemmsmith.cuda.simulator.registers import Array, Registers, dtype_of, several
from gemmsmith.cuda.simulator.shared import SharedMemory

_SHARED_WINDOW = np.uint64(1 << 63)
"""Where shared memory lies among generic addresses."""


class Transfers:
    """Each public method is the instruction of its name."""

    def __init__(self, registers: Registers, memory: GlobalMemory, shared: SharedMemory) -> None:
        self._registers, self._memory, self._shared = registers, memory, shared

    def cvta(self, statement: Statement) -> None:
        result, source = statement.operands
        window = _SHARED_WINDOW * ("shared" in statement.opcode)
        self._registers.write(result, self._registers.read(source, np.uint64) ^ window)

    def ld(self, statement: Statement) -> None:
        (results, place), registers = statement.operands, self._registers
        dtype, names = np.dtype(dtype_of(statement.opcode[-1])), several(results)
        if "param" in statement.opcode and "%" not in place:  # a record's is in global memory
            registers.write(results, registers.read(str(place).strip("[]"), dtype))
            return
        size = dtype.itemsize * len(names)
        addresses, is_shared = self._locate(statement, place, size)
        if is_shared:
            rows = self._shared.read(registers.active, addresses, size)
        else:
            rows = self._memory.read(addresses, size)
        for i, name in enumerate(names):
            registers.write(name, rows.view(dtype)[:, i])

    def st(self, statement: Statement) -> None:
        (place, sources), registers = statement.operands, self._registers
        rows = registers.rows(sources, statement.opcode[-1])
        addresses, is_shared = self._locate(statement, place, rows.shape[1])
        if is_shared:
            self._shared.write(registers.active, addresses, rows)
        else:
            self._memory.write(addresses, rows)

    def red(self, statement: Statement) -> None:
        if ".".join(statement.opcode) != "red.relaxed.gpu.global.or.b64":
            raise unknown(statement)
        place, source = statement.operands
        addresses, _ = self._locate(statement, place, 8)
        self._memory.post(addresses, self._registers.rows(source, "b64"))

    def atom(self, statement: Statement) -> None:
        *flags, type = statement.opcode
        if flags != ["atom", "global", "add"] or type not in ("u32", "u64"):
            raise unknown(statement)
        dtype = np.dtype(dtype_of(type))
        (result, place, amount), earlier = statement.operands, []
        addresses, _ = self._locate(statement, place, dtype.itemsize)
        for address, added in zip(addresses, self._registers.read(amount, dtype), strict=True):
            cell = self._memory.span(int(address), dtype.itemsize).view(dtype)
            earlier.append(cell[0])
            cell += added
        self._registers.write(result, np.array(earlier))

    def cp(self, statement: Statement) -> None:
        registers, kind = self._registers, statement.opcode[2]
        if kind in ("commit_group", "wait_all"):
            self._shared.commit(registers.active)
        if kind in ("wait_group", "wait_all"):
            self._shared.wait(registers.active, int(str(next(iter(statement.operands), 0))))
        elif kind in ("ca", "cg"):
            self._start_copy(*statement.operands)
        elif kind != "commit_group":
            raise unknown(statement)

    def _start_copy(self, target: Operand, source: Operand, size: Operand, *read: Operand) -> None:
        """What is not read is filled with zeros."""
        registers, width = self._registers, int(str(size))
        targets, sources = registers.address(target, is_short=True), registers.address(source)
        counts = registers.read(read[0] if read else size, np.uint32)
        if counts.max() > width:
            raise SimulationError(f"a copy of {width} bytes is to read {counts.max()}")
        check_alignment(np.concatenate([targets, sources[counts > 0]]), width)
        rows = np.zeros((len(counts), width), np.uint8)
        for count in np.unique(counts[counts > 0]).tolist():
            rows[counts == count, :count] = self._memory.read(sources[counts == count], count)
        self._shared.start_copy(registers.active, targets, rows)

    def _locate(self, statement: Statement, place: Operand, size: int) -> tuple[Array, bool]:
        is_shared = "shared" in statement.opcode
        addresses = self._registers.address(place, is_shared)
        if "global" not in statement.opcode and (addresses >= _SHARED_WINDOW).all():
            addresses, is_shared = addresses ^ _SHARED_WINDOW ^ self._registers.window, True
        check_alignment(addresses, size)
        return addresses, is_shared
