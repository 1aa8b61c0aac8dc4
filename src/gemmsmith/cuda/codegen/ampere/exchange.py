"""Merges the reductions of a row that all the warps of a block share."""

from __future__ import annotations

from functools import reduce

from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.ampere.config import MESSAGE_BYTES
from gemmsmith.cuda.codegen.reducers import Merge
from gemmsmith.ir import U64, AlignedPointer, Int, Value, gpu, when


def exchange(shared: Value, count: int, values: list[Value], merge: Merge) -> list[Value]:
    """Among `count` warps. Each merges in the same order, and gets the same bits."""
    (value,) = values

    def message(warp: Int) -> AlignedPointer:
        return AlignedPointer(gpu.in_shared(shared + warp * MESSAGE_BYTES).address)

    with when(warps.lane_number() == 0):
        message(warps.thread_number() // warps.WARP).store(value.view(value.type.unsigned).to(U64))
    warps.barrier()
    words = [message(warp).load(U64) for warp in range(count)]
    warps.barrier()  # the next exchange has the same memory
    return [reduce(merge, (word.to(value.type.unsigned).view(value.type) for word in words))]
