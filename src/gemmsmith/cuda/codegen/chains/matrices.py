"""A matrix that every step of the middle reads, such as a bias, on its way through shared memory.

Read directly, each load would touch eight lines of the cache for a few bytes of each.
"""

from __future__ import annotations

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.accessors import Accessor
from gemmsmith.cuda.codegen.chains.config import StagedMatrix
from gemmsmith.cuda.codegen.hopper import tma
from gemmsmith.cuda.codegen.hopper.barriers import Barrier
from gemmsmith.cuda.codegen.hopper.config import WARP_ROWS
from gemmsmith.cuda.codegen.hopper.tma import Plane
from gemmsmith.ir import I32, AlignedPointer, Type, Value, Variable, gpu


class WarpMatrix(Accessor):
    """A warp's own rows for one step. It asks for the next step's as soon as it has read them."""

    def __init__(self, staged: StagedMatrix, address: Value, full: Barrier) -> None:
        self._staged, self._address, self._full = staged, address, full
        self._phase = Variable(ir.constant(0, I32))

    def request(self, plane: Plane, top: Value, key: Value, is_wanted: Value | bool = True) -> None:
        staged = self._staged
        tma.fence()  # or the copy can overtake the last step's reads
        warps.sync_warp()
        guard = warps.is_elected() & is_wanted
        self._full.expect(staged.nbytes, guard)
        for first in range(0, staged.keys, staged.line_length):
            target = self._address + first * WARP_ROWS * staged.format.itemsize
            plane.load(target, key + first, top, self._full, guard=guard)

    def wait(self) -> None:
        self._full.wait(self._phase.value)
        self._phase.value ^= 1

    def read(self, type: Type, i: int, j: int) -> Value:
        format, length = self._staged.format, self._staged.line_length
        (quad, lane), line = warps.quad_place(), length * format.itemsize
        box, column = divmod(8 * j, length)
        plain = quad * line + lane * (2 * format.itemsize)
        swizzled = plain ^ ((plain >> 7) & (line // 16 - 1)) << 4
        address = self._address + (swizzled ^ column * format.itemsize)
        place = gpu.in_shared(address + (box * WARP_ROWS + 8 * i) * line)
        return format.decode_as(AlignedPointer(place.address).load(format.stored.vector(2)), type)
