"""A warpgroup multiplies 64 rows of A by up to 256 columns of B, which is in shared memory.

`wgmma` is asynchronous. ptxas serialises it if anything touches the accumulator before `wait`.
"""

from __future__ import annotations

from collections.abc import Sequence

from gemmsmith import ir
from gemmsmith.cuda.codegen.hopper.config import SLAB_ROWS, Pass, StagedOperand
from gemmsmith.ir import F32, I32, U32, U64, Value, Variable, gpu

_SWIZZLES = {128: 1, 64: 2, 32: 3}
"""A descriptor's code for lines of so many bytes."""

Slab = list[Variable]
"""A thread's accumulators for 64 rows."""


def new_slab(product: Pass) -> Slab:
    zero = ir.constant(0, I32 if product.atom.is_integer else F32)
    return [Variable(zero) for _ in range(product.columns // 2)]


def multiply(
    product: Pass, slab: Slab, a: Value | Sequence[Value], b: Value, *, adds: bool | Value
) -> None:
    """Start one instruction. `a` is a descriptor, or the four registers of a fragment."""
    atom, inputs = product.atom, [a, b] if isinstance(a, Value) else [*a, b]
    opcode = atom.opcode(product.columns)
    flags: list[object] = [
        "$" if isinstance(adds, Value) else int(adds),
        *(() if atom.is_integer else (1, 1)),
    ]
    if atom.can_transpose:
        operands = [product.a, product.bs[0]] if isinstance(a, Value) else product.bs[:1]
        flags += [int(not x.is_along_k) for x in operands]
    left = "$" if isinstance(a, Value) else gpu.registers(4)
    text = f"{gpu.registers(len(slab))}, {left}, $, {', '.join(map(str, flags))}"
    if adds is not False:
        gpu.update(opcode, text, slab, *inputs, *([] if adds is True else [adds]))
        return
    types = [I32 if atom.is_integer else F32] * len(slab)
    for register, value in zip(slab, gpu.instruction(opcode, text, types, *inputs), strict=True):
        register.value = value


def fence() -> None:
    """Order this thread's use of registers before the instructions that follow."""
    gpu.instruction("wgmma.fence.sync.aligned")


def commit() -> None:
    gpu.instruction("wgmma.commit_group.sync.aligned")


def wait(slabs: Sequence[Slab], pending: int = 0) -> None:
    """Wait until only so many of the latest groups are still being multiplied."""
    gpu.instruction("wgmma.wait_group.sync.aligned", str(pending))
    for slab in () if pending else slabs:
        gpu.update("", "", slab)  # so that LLVM reads them only from here on


def descriptor(operand: StagedOperand, address: Value) -> Value:
    """An operand's start, its strides between boxes and groups of 8 lines, and its swizzle.

    All are in units of 16 bytes.
    """
    line = operand.line_bytes
    box = 16 if operand.is_along_k else operand.lines * line
    fields = (box >> 4) << 16 | (8 * line >> 4) << 32 | _SWIZZLES[line] << 62
    return ((address.view(U32) & 0x3FFFF) >> 4).to(U64) | fields


def advanced(descriptor: Value, operand: StagedOperand, k: int, slab: int = 0) -> Value:
    """The descriptor of one slab of the operand, from a step of K on."""
    if operand.is_along_k:
        box, within = divmod(k * operand.itemsize, operand.line_bytes)
        offset = box * operand.size * operand.line_bytes + within
    else:
        offset = k * operand.line_bytes
    return descriptor + ((slab * SLAB_ROWS * operand.row_step + offset) >> 4)
