"""Merges the reductions of rows that span a cluster, through its blocks' shared memory."""

from __future__ import annotations

from functools import reduce

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.hopper.barriers import Barrier, in_block
from gemmsmith.cuda.codegen.hopper.config import MESSAGE_BYTES
from gemmsmith.cuda.codegen.reducers import Merge
from gemmsmith.ir import I32, U64, AlignedPointer, Value, Variable, gpu

_SEND = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b64"


class Mailboxes:
    """A warp has two, each with a barrier and room for a message from each of so many `blocks`.

    They take turns. No block can be two exchanges ahead, since each needs all the others' messages.
    """

    def __init__(self, address: Value, barriers: Barrier, rank: Value, blocks: int) -> None:
        self._address, self._barriers, self._rank, self._blocks = address, barriers, rank, blocks
        self._count = Variable(ir.constant(0, I32))

    def exchange(self, values: list[Value], merge: Merge) -> list[Value]:
        """For a thread's two rows. Every block merges in the same order, and gets the same bits."""
        count, (quad, lane), type = self._count.value, warps.quad_place(), values[0].type
        self._count.value = count + 1
        barrier = self._barriers[count & 1]
        box = self._address + (count & 1) * (self._blocks * MESSAGE_BYTES) + quad * 16
        barrier.expect(self._blocks * MESSAGE_BYTES, warps.lane_number() == 0)
        words = [value.view(type.unsigned).to(U64) for value in values]
        for first in range(0, self._blocks, 4):  # each lane of a quad writes to another block
            other = ir.lesser(lane + first, self._blocks - 1)
            target = in_block(other, box + self._rank * MESSAGE_BYTES)
            inputs = target, *words, in_block(other, barrier.address)
            gpu.instruction(_SEND, "[$], {$, $}, [$]", (), *inputs, guard=other == lane + first)
        barrier.wait(count >> 1 & 1)
        places = (gpu.in_shared(box + block * MESSAGE_BYTES) for block in range(self._blocks))
        messages = [AlignedPointer(at.address).load(U64.vector(2)) for at in places]
        return [
            reduce(merge, (x[i].to(type.unsigned).view(type) for x in messages)) for i in (0, 1)
        ]
