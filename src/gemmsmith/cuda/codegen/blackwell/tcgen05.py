"""The `tcgen05` instructions. A `group` is the number of blocks that act as one: 1 or 2."""

from __future__ import annotations

from collections.abc import Sequence

from gemmsmith import ir
from gemmsmith.cuda.codegen.blackwell.memory import COLUMNS
from gemmsmith.cuda.codegen.fragments import WarpTile
from gemmsmith.cuda.codegen.hopper import wgmma
from gemmsmith.cuda.codegen.hopper.barriers import Barrier
from gemmsmith.cuda.codegen.hopper.config import StagedOperand
from gemmsmith.ir import U16, U32, U64, Type, Value, Variable, gpu

_VERSION = 1 << 46
"""All that tells a descriptor for `tcgen05` from one for `wgmma`."""
_MOST_REGISTERS = 32
"""For one load."""


def allocate(group: int, mailbox: Value) -> None:
    """One warp of each block takes all its columns. Their address is written to shared memory."""
    opcode = f"tcgen05.alloc.cta_group::{group}.sync.aligned.shared::cta.b32"
    gpu.instruction(opcode, f"[$], {COLUMNS}", (), mailbox)
    gpu.instruction(f"tcgen05.relinquish_alloc_permit.cta_group::{group}.sync.aligned")


def free(group: int, address: Value) -> None:
    opcode = f"tcgen05.dealloc.cta_group::{group}.sync.aligned.b32"
    gpu.instruction(opcode, f"$, {COLUMNS}", (), address)


def descriptor(operand: StagedOperand, address: Value) -> Value:
    return wgmma.descriptor(operand, address) | _VERSION


def multiply(
    opcode: str, to: Value, a: Value, b: Value, how: int, scales: Sequence[Value], adds: Value
) -> None:
    """One thread starts a product of two descriptors. `how` is its instruction descriptor."""
    operands = "[$], $, $, $, " + "[$], " * len(scales) + "$"
    gpu.instruction(opcode, operands, (), to, a, b, ir.constant(how, U32), *scales, adds)


def copy_scales(group: int, target: Value, source: Value) -> None:
    """Copy 32 lines of 16 bytes to four columns, in each quarter of the lanes.

    The lines are not swizzled, so each eight of them are 128 bytes from the next.
    """
    lines = ((source.view(U32) & 0x3FFFF) >> 4).to(U64) | ((128 >> 4) << 32 | _VERSION)
    opcode = f"tcgen05.cp.cta_group::{group}.32x128b.warpx4"
    gpu.instruction(opcode, "[$], $", (), target, lines)


def commit(group: int, barrier: Barrier, blocks: Value | None) -> None:
    """Arrive, here or in a mask of `blocks`, once this thread's products and copies have ended."""
    opcode = f"tcgen05.commit.cta_group::{group}.mbarrier::arrive::one.shared::cluster"
    if blocks is None:
        gpu.instruction(f"{opcode}.b64", "[$]", (), barrier.address)
    else:
        inputs = barrier.address, blocks.to(U16)
        gpu.instruction(f"{opcode}.multicast::cluster.b64", "[$], $", (), *inputs)


def load(tile: WarpTile, address: Value, columns: int, type: Type) -> list[Variable]:
    """Start loading so many columns of a warp's rows, laid out as its tile says.

    A thread's registers run along its row, or with two rows go pair by pair, each from the top.
    """
    shape, unit, each = ("32x32b", 1, 1) if tile.across == 1 else ("16x256b", 8, 4)
    registers: list[Value] = []
    while done := columns // unit - len(registers) // each:
        count = min(1 << (done.bit_length() - 1), _MOST_REGISTERS // each)
        opcode = f"tcgen05.ld.sync.aligned.{shape}.x{count}.b32"
        operands, at = (
            f"{gpu.registers(count * each)}, [$]",
            address + len(registers) // each * unit,
        )
        registers += gpu.instruction(opcode, operands, [type] * (count * each), at)
    return list(map(Variable, registers))


def wait_for_loads(loaded: Sequence[list[Variable]]) -> None:
    gpu.instruction("tcgen05.wait::ld.sync.aligned")
    for registers in loaded:
        gpu.update("", "", registers)  # so that LLVM reads them only from here on


def fence(side: str) -> None:
    """Order these instructions "before" or "after" a barrier between threads."""
    gpu.instruction(f"tcgen05.fence::{side}_thread_sync")
