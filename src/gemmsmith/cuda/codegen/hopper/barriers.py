"""mbarriers. A phase ends once enough threads have arrived and the bytes expected have landed."""

from __future__ import annotations

from dataclasses import dataclass

from gemmsmith import ir
from gemmsmith.cuda.codegen.hopper.config import BARRIER_BYTES
from gemmsmith.cuda.codegen.warps import MOST_POLLS
from gemmsmith.ir import I32, Int, Value, gpu

_WAIT = f"""{{
.reg .pred p; .reg .u32 polls; mov.u32 polls, 0;
poll_${{:uid}}: mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1; @p bra passed_${{:uid}};
add.u32 polls, polls, 1; setp.lt.u32 p, polls, {MOST_POLLS}; @p bra poll_${{:uid}}; trap;
passed_${{:uid}}: }}"""


@dataclass(frozen=True)
class Barrier:
    address: Value

    def __getitem__(self, number: Int) -> Barrier:
        """The barrier that lies so many further on."""
        return Barrier(self.address + number * BARRIER_BYTES)

    def initialise(self, arrivals: int) -> None:
        gpu.instruction("mbarrier.init.shared::cta.b64", f"[$], {arrivals}", (), self.address)

    def wait(self, parity: Value) -> None:
        """Wait until the latest phase of this parity has ended. A new barrier's phase 1 has."""
        gpu.assembly(_WAIT, (), [self.address, parity])

    def arrive(self, guard: Value) -> None:
        gpu.instruction("mbarrier.arrive.shared::cta.b64", "_, [$]", (), self.address, guard=guard)

    def arrive_in(self, rank: Value, guard: Value) -> None:
        """Arrive at the same barrier of another block of the cluster."""
        opcode, remote = "mbarrier.arrive.shared::cluster.b64", in_block(rank, self.address)
        gpu.instruction(opcode, "_, [$]", (), remote, guard=guard)

    def expect(self, nbytes: Int, guard: Value | None = None) -> None:
        """Arrive, and hold this phase open until so many bytes have landed."""
        opcode = "mbarrier.arrive.expect_tx.shared::cta.b64"
        gpu.instruction(
            opcode, "_, [$], $", (), self.address, ir.as_value(nbytes).to(I32), guard=guard
        )


def in_block(rank: Value, address: Value) -> Value:
    """The same place in the shared memory of another block of the cluster."""
    return gpu.pure("mapa.shared::cluster.u32", "$, $, $", I32, address, rank)
