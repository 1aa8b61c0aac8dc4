"""The rings in a chain's shared memory."""

from __future__ import annotations

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.chains.config import CELL_BYTES, CELL_STAGES, ChainConfig
from gemmsmith.cuda.codegen.hopper.barriers import Barrier
from gemmsmith.cuda.codegen.hopper.rings import WARPS, Ring, Turns
from gemmsmith.ir import Value


class Rings:
    """Each call of `stream` gives a place of its own in that stream's ring.

    A stage of `rows` has each consumer's slab of the first A, and then of any other.
    """

    def __init__(self, config: ChainConfig, shared: Value) -> None:
        plan, self._consumers = config.shared, config.tiling.consumers
        barriers, self._places = Barrier(shared + plan.barriers_at), []
        starts = [*plan.ring_addresses[:-1], plan.cells_at]
        sizes = [*plan.rings, (CELL_BYTES, CELL_STAGES)]
        for start, (nbytes, stages) in zip(starts, sizes, strict=True):
            self._places.append((shared + start, nbytes, stages, barriers))
            barriers = barriers[2 * stages]
        self.rows, self.cells = (Ring(*place) for place in self._places[-2:])
        self.turns, self.warp_barriers = Turns(barriers), barriers[2]

    def stream(self, number: int) -> Ring:
        return Ring(*self._places[number])

    def initialise(self) -> None:
        with ir.when(warps.warp_number() == 0), ir.when(warps.is_elected()):
            for address, nbytes, stages, barriers in self._places:
                ring = Ring(address, nbytes, stages, barriers)
                for number in range(stages):
                    ring.initialise_stage(number, self._consumers)
            self.turns.initialise()
            for warp in range(WARPS * self._consumers):
                self.warp_barriers[warp].initialise(1)
        warps.barrier()
