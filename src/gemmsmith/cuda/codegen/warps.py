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


def cluster_size() -> Value:
    return gpu.pure("mov.u32", "$, %cluster_nctarank", I32)


def cluster_rank() -> Value:
    return gpu.pure("mov.u32", "$, %cluster_ctarank", I32)


def quad_place() -> tuple[Value, Value]:
    """The number of this thread's group of four lanes, and its number in that group."""
    return lane_number() >> 2, lane_number() & 3


def is_elected() -> Value:
    """True in one lane of the warp, and always in the same one."""
    return gpu.instruction("elect.sync", "_|$, -1", [BOOL])[0]


def barrier() -> None:
    gpu.instruction("bar.sync", "0")


def sync_warp() -> None:
    """A barrier for the lanes of one warp."""
    gpu.instruction("bar.warp.sync", "-1")


def follow_previous_kernel() -> None:
    """Wait until its writes are visible. Global memory must not be touched before this."""
    gpu.instruction("griddepcontrol.wait")


def let_next_kernel_start(guard: Value) -> None:
    """The next one starts once every block has called this or ended, and then waits for our end."""
    gpu.instruction("griddepcontrol.launch_dependents", guard=guard)


def shuffled(x: Value, mode: str, lane: Int) -> Value:
    """Another lane's `x`, by `shfl.sync` in the mode "idx", "up" or "bfly"."""
    if x.type.bits > 32:
        words = [x.view(U32)[i] for i in range(x.type.bits // 32)]
        return ir.join([shuffled(word, mode, lane) for word in words]).view(x.type)
    bits = x.view(x.type.unsigned)
    operands = f"$, $, $, {0 if mode == 'up' else WARP - 1}, -1"
    inputs = bits.to(U32), ir.as_value(lane).to(I32)
    (moved,) = gpu.instruction(f"shfl.sync.{mode}.b32", operands, [U32], *inputs)
    return moved.to(bits.type).view(x.type)


def any_lane(holds: Value) -> Value:
    return gpu.instruction("vote.sync.any.pred", "$, $, -1", [BOOL], holds)[0]


def all_reduce(x: Value, merge: Callable[[Value, Value], Value], distances: Iterable[int]) -> Value:
    """Merge the values of the lanes whose numbers differ in these bits. All get the result."""
    for distance in distances:
        x = merge(x, shuffled(x, "bfly", distance))
    return x


def opaque_copy(value: Value) -> Value:
    """A copy that ptxas cannot see through, so it recomputes what it would keep live and spill."""
    return shuffled(value, "idx", lane_number())
