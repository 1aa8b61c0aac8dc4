"""The instructions that a whole warp runs together, with the layouts of NVIDIA's PTX manual.

Each public function is the instruction of its name.
"""

from __future__ import annotations

import numpy as np

from gemmsmith.cuda.simulator.memory import check_alignment
from gemmsmith.cuda.simulator.parser import SimulationError, Statement, unknown
from gemmsmith.cuda.simulator.registers import Array, Registers, dtype_of
from gemmsmith.cuda.simulator.shared import SharedMemory
from gemmsmith.graph import dtypes

_LANE = np.arange(32)
_GROUP, _IN_GROUP = _LANE >> 2, _LANE & 3
_DOUBLE_SHAPES = {"m8n8k4": (8, 4), "m16n8k4": (16, 4), "m16n8k8": (16, 8), "m16n8k16": (16, 16)}


def elect(statement: Statement, registers: Registers) -> None:
    registers.write(str(statement.operands[0]).partition("|")[2], registers.active % 32 == 0)


def vote(statement: Statement, registers: Registers) -> None:
    if statement.opcode[2:] != ["any", "pred"]:
        raise unknown(statement)
    result, source, _ = statement.operands
    votes = registers.read(source, np.bool_).reshape(-1, 32)
    registers.write(result, votes.any(axis=1).repeat(32))


def shfl(statement: Statement, registers: Registers) -> None:
    (result, source, lane, clamp, _), mode = statement.operands, statement.opcode[2]
    values, lanes = (registers.read(x, np.uint32).reshape(-1, 32) for x in (source, lane))
    if (registers.read(clamp, np.uint32) != (0 if mode == "up" else 31)).any():
        raise SimulationError("the simulator shuffles only whole warps")
    chosen = {"up": _LANE - lanes, "down": _LANE + lanes, "bfly": _LANE ^ lanes, "idx": lanes & 31}[
        mode
    ]
    chosen = np.where((chosen >= 0) & (chosen < 32), chosen, _LANE)
    registers.write(
        str(result).partition("|")[0], np.take_along_axis(values, chosen, axis=1).ravel()
    )


def ldmatrix(statement: Statement, registers: Registers, shared: SharedMemory) -> None:
    """Eight lanes point at the rows of each 8 x 8 matrix. A lane gets two neighbours of each."""
    results, operand = statement.operands
    points = registers.active % 32 < 8 * len(results)
    addresses = registers.address(operand, is_short=True)[points]
    check_alignment(addresses, 16)
    rows = shared.read(registers.active[points], addresses, 16, is_for_warp=True)
    matrices = rows.view(np.uint16).reshape(-1, len(results), 8, 8)
    if "trans" in statement.opcode:
        matrices = matrices.mT
    for i, result in enumerate(results):
        registers.write(result, np.ascontiguousarray(matrices[:, i]).view(np.uint32).ravel())


def stmatrix(statement: Statement, registers: Registers, shared: SharedMemory) -> None:
    operand, sources = statement.operands
    if "trans" in statement.opcode or len(sources) != 4:
        raise unknown(statement)
    check_alignment(addresses := registers.address(operand, is_short=True), 16)
    matrices = np.stack([registers.read(x, np.uint32).reshape(-1, 8, 4) for x in sources], axis=1)
    shared.write(registers.active, addresses, matrices.reshape(-1, 4).view(np.uint8))


def mma(statement: Statement, registers: Registers) -> None:
    """A 16 x K matrix by a K x 8 one. The sum is rounded once."""
    (results, a, b, c), (*_, accumulator, a_type, b_type, _) = statement.operands, statement.opcode
    if accumulator == "f64" and statement.opcode[3] in _DOUBLE_SHAPES:
        _mma_of_doubles(statement, registers)
        return
    if not statement.opcode[3].startswith("m16n8") or accumulator not in ("f32", "s32"):
        raise unknown(statement)
    left = _operand(registers, list(a), a_type, 16)
    right = _operand(registers, list(b), b_type, 8)
    product, dtype = np.einsum("wmk,wnk->wmn", left, right), np.dtype(dtype_of(accumulator))
    for i, (result, addend) in enumerate(zip(results, c, strict=True)):
        own = product[:, _GROUP + 8 * (i >> 1), 2 * _IN_GROUP + (i & 1)].ravel()
        total = own + registers.read(addend, dtype)
        registers.write(
            result, (total if accumulator == "f32" else total.astype(np.int64)).astype(dtype)
        )


def _mma_of_doubles(statement: Statement, registers: Registers) -> None:
    """A register holds one element. Each step of K is added in turn, though here not fused."""
    (results, a, b, c), (rows, depth) = statement.operands, _DOUBLE_SHAPES[statement.opcode[3]]
    if [len(x) for x in (results, a, b, c)] != [
        rows // 4,
        rows * depth // 32,
        depth // 4,
        rows // 4,
    ]:
        raise SimulationError(f"`{statement.text}` has the wrong number of registers")
    count, down = len(registers.active) // 32, rows // 8
    left, right = np.empty((count, rows, depth)), np.empty((count, depth, 8))
    for i, name in enumerate(a):
        places = _GROUP + 8 * (i % down), _IN_GROUP + 4 * (i // down)
        left[:, *places] = registers.read(name, np.float64).reshape(-1, 32)
    for i, name in enumerate(b):
        right[:, _IN_GROUP + 4 * i, _GROUP] = registers.read(name, np.float64).reshape(-1, 32)
    totals = [registers.read(name, np.float64).reshape(-1, 32) for name in c]
    for i, (result, total) in enumerate(zip(results, totals, strict=True)):
        terms = left[:, _GROUP + 8 * (i >> 1)] * right.mT[:, 2 * _IN_GROUP + (i & 1)]
        for k in range(depth):
            total = total + terms[..., k]
        registers.write(result, total.ravel())


def _operand(registers: Registers, names: list[str], type: str, rows: int) -> Array:
    """Each register is a word along K. Registers go down the rows first, eight at a time."""
    special = {"tf32": "float32", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
    dtype = dtypes.named(special[type]) if type in special else np.dtype(dtype_of(type))
    each, down = 4 // dtype.itemsize, rows // 8
    matrix = np.empty((len(registers.active) // 32, rows, len(names) // down * 4 * each))
    for i, name in enumerate(names):
        words = registers.read(name, np.uint32) & (0xFFFFE000 if type == "tf32" else 0xFFFFFFFF)
        steps = (i // down * 4 + _IN_GROUP[:, None]) * each + np.arange(each)
        matrix[:, _GROUP[:, None] + 8 * (i % down), steps] = words.view(dtype).reshape(-1, 32, each)
    return matrix
