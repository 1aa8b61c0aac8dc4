"""mbarriers. A phase ends once enough threads have arrived and the bytes expected have landed."""

from __future__ import annotations

from dataclasses import dataclass

from gemmsmith import ir
from gemmsmith.cuda.codegen.hopper.config import BARRIER_BYTES
from gemmsmith.cuda.codegen.warps import MOST_POLLS
from gemmsmith.ir import I32, Int, Value, gpu

_WAIT = f"""{{
.reg .pred p; .reg .u32 polls; mov.u32 polls, 0;
poll_${{:uid}}: mbarrier.try_wait.parity%s.shared::cta.b64 p, [$0], $1; @p bra passed_${{:uid}};
add.u32 polls, polls, 1; setp.lt.u32 p, polls, {MOST_POLLS}; @p bra poll_${{:uid}}; trap;
passed_${{:uid}}: }}"""


@dataclass(frozen=True)
class Barrier:
    address: Value

    def __getitem__(self, number: Int) -> Barrier:
        """The barrier that lies so many further on."""
        return Barrier(self.address + number * BARRIER_BYTES)

    def initialise(self, arrivals: Int) -> None:
        count, inputs = ("$", [arrivals]) if isinstance(arrivals, Value) else (arrivals, [])
        gpu.instruction("mbarrier.init.shared::cta.b64", f"[$], {count}", (), self.address, *inputs)

    def wait(self, parity: Value, order: str = "") -> None:
        """Wait until the latest phase of this parity has ended. A new barrier's phase 1 has.

        An `order` such as ".acquire.cluster" is for writes that other blocks' threads have made.
        """
        gpu.assembly(_WAIT % order, (), [self.address, parity])

    def arrive(self, guard: Value) -> None:
        gpu.instruction("mbarrier.arrive.shared::cta.b64", "_, [$]", (), self.address, guard=guard)

    def arrive_in(self, rank: Value, guard: Value, order: str = "") -> None:
        """Arrive at the same barrier of another block of the cluster."""
        opcode, remote = f"mbarrier.arrive{order}.shared::cluster.b64", in_block(rank, self.address)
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
