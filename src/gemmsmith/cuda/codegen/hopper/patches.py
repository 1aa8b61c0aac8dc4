"""Ports that go through shared memory, in patches of 16 rows.

Each warp has patches of its own, so its epilogue waits for no other. A patch is swizzled as TMA
expects, which also keeps `ldmatrix` and `stmatrix` free of bank conflicts.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.cuda.codegen import ports, warps
from gemmsmith.cuda.codegen.hopper import tma
from gemmsmith.cuda.codegen.hopper.barriers import Barrier
from gemmsmith.cuda.codegen.hopper.config import ITEMSIZE, SLAB_ROWS, WARP_ROWS, Tiling
from gemmsmith.cuda.codegen.ports import Port
from gemmsmith.cuda.codegen.warps import WARP
from gemmsmith.ir import I32, I64, U16, U32, Int, Type, Value, gpu
from gemmsmith.kernel.formats import Format
from gemmsmith.kernel.matrices import Matrix

_SQUARE = 16
"""The side of what one `ldmatrix` or `stmatrix` moves: four fragments for each thread."""


class Patches(NamedTuple):
    """So many `slots`, from `address` on."""

    address: Value
    slots: int
    tiling: Tiling

    def start(self, number: int) -> Value:
        return self.address + number % self.slots * self.tiling.patch_bytes

    def offset(self, row: Value, column: Value) -> Value:
        line = self.tiling.patch_columns * ITEMSIZE
        plain = row * line + column * ITEMSIZE
        return plain ^ ((plain >> 7) & (line // 16 - 1)) << 4

    def square(self, number: int, column: int) -> Value:
        """This lane's address for the square that starts in a column of the tile."""
        lane, within = warps.lane_number(), column % self.tiling.patch_columns
        return self.start(number) + (self.offset(lane & 15, (lane >> 4) * 8) ^ within * ITEMSIZE)

    def ends_with(self, column: int) -> bool:
        return (column + _SQUARE) % self.tiling.patch_columns == 0


class Loads(Port):
    """Brings a view's patches for a warp's whole tile, by TMA, each as soon as there is room.

    The epilogue reads each slab's patches so many `times`. `round` counts the earlier tiles.
    """

    def __init__(
        self,
        plane: tma.Plane,
        format: Format,
        patches: Patches,
        barriers: Barrier,
        corner: tuple[Value, Value],
        times: int,
        round: Value,
    ) -> None:
        self._plane, self._format, self._patches = plane, format, patches
        self._barriers, self._corner, self._round = barriers, corner, round
        tiling = patches.tiling
        columns = [*range(0, tiling.columns, tiling.patch_columns)] * times
        self._places = [(SLAB_ROWS * slab, x) for slab in range(tiling.slabs) for x in columns]
        self._taken = 0
        self._words: list[Value] = []

    def start(self) -> None:
        """Those that have to wait for room at least come as far as L2."""
        is_elected, (top, left) = warps.is_elected(), self._corner
        early = self._places[: self._patches.slots]
        for number in range(len(early)):
            self._request(number, is_elected)
        for row, column in dict.fromkeys(x for x in self._places if x not in early):
            self._plane.prefetch(left + column, top + row, is_elected)

    def read(self, type: Type, i: int, j: int) -> Value:
        if not self._words:
            self._words = self._next_square(8 * j)
        return self._format.decode_as(self._words.pop(0).view(U16), type)

    def _next_square(self, column: int) -> list[Value]:
        patches, number = self._patches, self._taken
        if column % patches.tiling.patch_columns == 0:
            earlier, slot = divmod(number, patches.slots)
            each_tile = len(self._places[slot :: patches.slots])
            self._barriers[slot].wait((self._round * each_tile + earlier) & 1)
        opcode, address = "ldmatrix.sync.aligned.m8n8.x4.shared.b16", patches.square(number, column)
        words = gpu.instruction(opcode, f"{gpu.registers(4)}, [$]", [U32] * 4, address)
        if patches.ends_with(column):
            self._taken += 1
            warps.meet()
            if number + patches.slots < len(self._places):
                self._request(number + patches.slots, warps.is_elected())
        return words

    def _request(self, number: int, guard: Value) -> None:
        (top, left), (row, column) = self._corner, self._places[number]
        barrier, target = self._barriers[number % self._patches.slots], self._patches.start(number)
        barrier.expect(self._patches.tiling.patch_bytes, guard)
        self._plane.load(target, left + column, top + row, barrier, guard=guard)


class Outbox:
    """The patches that all of a warp's stores for one tile share, in a ring."""

    def __init__(self, patches: Patches) -> None:
        self.patches = patches
        self._opened = self._groups = 0
        self._group_of: dict[int, int] = {}

    def open(self) -> int:
        """The number of a patch that may be written."""
        number, self._opened = self._opened, self._opened + 1
        if number == 0:  # the last tile's
            tma.wait_for_stores(but=0)
        elif (group := self._group_of.get(number - self.patches.slots)) is not None:
            tma.wait_for_stores(but=self._groups - group - 1)
        warps.meet()
        return number

    def send(self, plane: tma.Plane, row: Value, number: int, column: Value) -> None:
        tma.fence()
        warps.meet()
        plane.store(self.patches.start(number), column, row, warps.is_elected())
        self._group_of[number], self._groups = self._groups, self._groups + 1

    def copy(
        self, matrix: Matrix, shape: tuple[Int, Int], row: Value, number: int, column: Value
    ) -> None:
        """To an array that TMA cannot take. Neighbouring lanes write neighbouring values."""
        patches, lane = self.patches, warps.lane_number()
        across = min(patches.tiling.patch_columns, WARP)
        own_row, own_column = lane // across, lane % across
        rows, columns = (ir.as_value(size).to(I32) for size in shape)
        origin = matrix.at((row + own_row).to(I64), (column + own_column).to(I64))
        warps.meet()
        with ir.loop(WARP_ROWS, step=8) as first:
            places = [
                (first.to(I32) + down, right)
                for down in range(0, 8, WARP // across)
                for right in range(0, patches.tiling.patch_columns, across)
            ]
            offsets = (patches.offset(own_row + i, own_column + j) for i, j in places)
            values = [gpu.in_shared(patches.start(number) + x).load(U16) for x in offsets]
            for (i, j), bits in zip(places, values, strict=True):
                exists = (row + own_row + i < rows) & (column + own_column + j < columns)
                ports.store(origin.address(i.to(I64), j), bits, exists)


class Stores(Port):
    """Gathers one slab's fragments into patches, and has `deliver(number, column)` take each."""

    def __init__(
        self, format: Format, outbox: Outbox, left: Value, deliver: Callable[[int, Value], None]
    ) -> None:
        self._format, self._outbox, self._left, self._deliver = format, outbox, left, deliver
        self._words: list[Value] = []
        self._number = 0

    def write(self, i: int, j: int, value: Value, plane: int = 0) -> None:
        self._words.append(self._format.encode(value).view(U32))
        if len(self._words) < 4:
            return
        patches, column = self._outbox.patches, 8 * (j - 1)
        within = column % patches.tiling.patch_columns
        if within == 0:
            self._number = self._outbox.open()
        opcode, address = (
            "stmatrix.sync.aligned.m8n8.x4.shared.b16",
            patches.square(self._number, column),
        )
        gpu.instruction(opcode, f"[$], {gpu.registers(4)}", (), address, *self._words)
        self._words = []
        if patches.ends_with(column):
            self._deliver(self._number, self._left + (column - within))
