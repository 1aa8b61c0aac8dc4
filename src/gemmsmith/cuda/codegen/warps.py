"""A thread's place in its block, and how the threads of a warp exchange values."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from gemmsmith import ir
from gemmsmith.ir import BOOL, I32, I64, U32, Int, Value, gpu

WARP = 32

MOST_POLLS = 1 << 26
"""A wait that has polled so often, which takes seconds, traps. So a fault cannot hang the GPU."""


def thread_number() -> Value:
    return ir.call("llvm.nvvm.read.ptx.sreg.tid.x", I32)


def lane_number() -> Value:
    return thread_number() & (WARP - 1)


def warp_number() -> Value:
    """In a form that ptxas knows to be the same in every lane."""
    return shuffled(thread_number() >> 5, "idx", 0)


def block_number() -> Value:
    return ir.call("llvm.nvvm.read.ptx.sreg.ctaid.x", I32).to(I64)


def block_count() -> Value:
    return ir.call("llvm.nvvm.read.ptx.sreg.nctaid.x", I32).to(I64)


def quad_place() -> tuple[Value, Value]:
    """Which four of its warp a thread is among, and which of those. Fragments are laid out so."""
    return lane_number() >> 2, lane_number() & 3


def is_elected() -> Value:
    """True in one lane of the warp, and always in the same one."""
    return gpu.instruction("elect.sync", "_|$, -1", [BOOL])[0]


def barrier() -> None:
    gpu.instruction("bar.sync", "0")


def meet() -> None:
    """A barrier for the lanes of one warp."""
    gpu.instruction("bar.warp.sync", "-1")


def follow_previous_kernel() -> None:
    """Wait until its writes can be read. Global memory must not be touched before this."""
    gpu.instruction("griddepcontrol.wait")


def let_next_kernel_start(guard: Value) -> None:
    """Once every block has said so, or ended. It then waits in `follow_previous_kernel`."""
    gpu.instruction("griddepcontrol.launch_dependents", guard=guard)


def shuffled(x: Value, mode: str, lane: Int) -> Value:
    """Another lane's `x`: at "idx" `lane`, that many "up", or at this one's number "bfly" it."""
    if x.type.bits == 64:
        return ir.join([shuffled(x.view(U32)[i], mode, lane) for i in (0, 1)]).view(x.type)
    bits = x.view(x.type.unsigned)
    operands = f"$, $, $, {0 if mode == 'up' else WARP - 1}, -1"
    inputs = bits.to(U32), ir.as_value(lane).to(I32)
    (moved,) = gpu.instruction(f"shfl.sync.{mode}.b32", operands, [U32], *inputs)
    return moved.to(bits.type).view(x.type)


def combined(x: Value, merge: Callable[[Value, Value], Value], distances: Iterable[int]) -> Value:
    """One value from those of the lanes whose numbers differ in these bits. All of them get it."""
    for distance in distances:
        x = merge(x, shuffled(x, "bfly", distance))
    return x
