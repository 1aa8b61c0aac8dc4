"""Accessors that stage the epilogue's matrices in shared memory, in subtiles of 16 rows.

Each warp has its own subtiles, so its epilogue waits for no other. A subtile is swizzled as TMA
expects, which also keeps `ldmatrix` and `stmatrix` free of bank conflicts.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.cuda.codegen import accessors, warps
from gemmsmith.cuda.codegen.accessors import Accessor
from gemmsmith.cuda.codegen.hopper import tma
from gemmsmith.cuda.codegen.hopper.barriers import Barrier
from gemmsmith.cuda.codegen.hopper.config import ITEMSIZE, WARP_ROWS
from gemmsmith.cuda.codegen.warps import WARP
from gemmsmith.ir import I32, I64, U16, U32, Int, Type, Value, gpu
from gemmsmith.kernel.formats import Format
from gemmsmith.kernel.matrices import Matrix

_SQUARE = 16
"""The side of what one `ldmatrix` or `stmatrix` moves: four fragments for each thread."""


class Subtiles(NamedTuple):
    """Room for `slots` subtiles of so many `columns`, from `address` on."""

    address: Value
    slots: int
    columns: int

    @property
    def nbytes(self) -> int:
        return WARP_ROWS * self.columns * ITEMSIZE

    def start(self, number: int) -> Value:
        return self.address + number % self.slots * self.nbytes

    def offset(self, row: Value, column: Value) -> Value:
        line = self.columns * ITEMSIZE
        plain = row * line + column * ITEMSIZE
        return plain ^ ((plain >> 7) & (line // 16 - 1)) << 4

    def square(self, number: int, column: int) -> Value:
        """This lane's address for the square that starts in a column of the tile."""
        lane, within = warps.lane_number(), column % self.columns
        return self.start(number) + (self.offset(lane & 15, (lane >> 4) * 8) ^ within * ITEMSIZE)

    def ends_with(self, column: int) -> bool:
        return (column + _SQUARE) % self.columns == 0


class Box(NamedTuple):
    """A subtile of an array, which lies `down` and `across` from a corner."""

    plane: tma.Plane
    corner: tuple[Value, Value]
    down: int
    across: int

    @property
    def place(self) -> tuple[Value, Value]:
        """As TMA has it: the column, and then the row."""
        return self.corner[1] + self.across, self.corner[0] + self.down


class Loads(Accessor):
    """Brings the `boxes` that a warp reads for one tile, by TMA, each as soon as there is room.

    Given a slot and how often a tile fills it, `earlier` counts the times it was filled before.
    """

    def __init__(
        self,
        boxes: Sequence[Box],
        format: Format,
        subtiles: Subtiles,
        barriers: Barrier,
        earlier: Callable[[int, int], Value],
    ) -> None:
        self._boxes, self._format, self._subtiles = boxes, format, subtiles
        self._barriers, self._earlier = barriers, earlier
        self._columns = 0  # of all the boxes, that have been taken into registers
        self._words: list[Value] = []
        self.place = 0
        """How many fragments have been read. Those that are to be read again stay in registers."""

    def uses(self, slot: int) -> int:
        return len(self._boxes[slot :: self._subtiles.slots])

    def start(self, guard: Value) -> None:
        """Load the first subtiles. Prefetching the rest would push the operands out of L2."""
        for number in range(min(len(self._boxes), self._subtiles.slots)):
            self._request(number, guard)

    def errands(self, registers: int) -> list[Callable[[], None]]:
        """Each takes a subtile into these `registers` ahead of time, and so makes room for more."""
        waiting = len(self._boxes) - self._subtiles.slots
        return [self._take_subtile] * min(waiting, registers * 4 * WARP // self._subtiles.nbytes)

    def read(self, type: Type, i: int, j: int) -> Value:
        if self.place == len(self._words):
            self._take_square()
        self.place += 1
        return self._format.decode_as(self._words[self.place - 1].view(U16), type)

    def _take_subtile(self) -> None:
        for _ in range(self._subtiles.columns // _SQUARE):
            self._take_square()

    def _take_square(self) -> None:
        subtiles, column = self._subtiles, self._columns
        number, self._columns = column // subtiles.columns, column + _SQUARE
        if column % subtiles.columns == 0:
            turn, slot = divmod(number, subtiles.slots)
            self._barriers[slot].wait((self._earlier(slot, self.uses(slot)) + turn) & 1)
        opcode, address = (
            "ldmatrix.sync.aligned.m8n8.x4.shared.b16",
            subtiles.square(number, column),
        )
        self._words += gpu.instruction(opcode, f"{gpu.registers(4)}, [$]", [U32] * 4, address)
        if subtiles.ends_with(column):
            tma.fence()  # or the refill can overtake this read, on a busy multiprocessor
            warps.sync_warp()
            if number + subtiles.slots < len(self._boxes):
                self._request(number + subtiles.slots, warps.is_elected())

    def _request(self, number: int, guard: Value) -> None:
        box, barrier = self._boxes[number], self._barriers[number % self._subtiles.slots]
        barrier.expect(self._subtiles.nbytes, guard)
        box.plane.load(self._subtiles.start(number), *box.place, barrier, guard=guard)


class StoreRing:
    """The subtiles that all of a warp's stores for one tile share, in a ring."""

    def __init__(self, subtiles: Subtiles) -> None:
        self.subtiles = subtiles
        self._opened = self._groups = 0
        self._group_of: dict[int, int] = {}

    def open(self) -> int:
        """The number of a subtile that may be written."""
        number, self._opened = self._opened, self._opened + 1
        if number == 0:  # the last tile's stores may still be reading
            tma.wait_for_stores(but=0)
        elif (group := self._group_of.get(number - self.subtiles.slots)) is not None:
            tma.wait_for_stores(but=self._groups - group - 1)
        warps.sync_warp()
        return number

    def send(self, plane: tma.Plane, row: Value, number: int, column: Value) -> None:
        tma.fence()
        warps.sync_warp()
        plane.store(self.subtiles.start(number), column, row, warps.is_elected())
        self._group_of[number], self._groups = self._groups, self._groups + 1

    def copy(
        self, matrix: Matrix, shape: tuple[Int, Int], row: Value, number: int, column: Value
    ) -> None:
        """Store to an array that TMA cannot take. Neighbouring lanes write neighbours."""
        subtiles, lane = self.subtiles, warps.opaque_copy(warps.lane_number())
        across = min(subtiles.columns, WARP)
        own_row, own_column = lane // across, lane % across
        rows, columns = (ir.as_value(size).to(I32) for size in shape)
        origin = matrix.at((row + own_row).to(I64), (column + own_column).to(I64))
        warps.sync_warp()
        with ir.loop(WARP_ROWS, step=8) as first:
            places = [
                (first.to(I32) + down, right)
                for down in range(0, 8, WARP // across)
                for right in range(0, subtiles.columns, across)
            ]
            offsets = (subtiles.offset(own_row + i, own_column + j) for i, j in places)
            values = [gpu.in_shared(subtiles.start(number) + x).load(U16) for x in offsets]
            for (i, j), bits in zip(places, values, strict=True):
                exists = (row + own_row + i < rows) & (column + own_column + j < columns)
                accessors.store(origin.address(i.to(I64), j), bits, exists)


class Stores(Accessor):
    """Gathers one slab's fragments into subtiles, and has `deliver(number, column)` take each."""

    def __init__(
        self, format: Format, ring: StoreRing, left: Value, deliver: Callable[[int, Value], None]
    ) -> None:
        self._format, self._ring, self._left, self._deliver = format, ring, left, deliver
        self._words: list[Value] = []
        self._half: Value
        self._number = 0

    def write(self, i: int, j: int, value: Value, plane: int = 0) -> None:
        """A fragment of one lane is half of a pair, whose other half is the next `plane`."""
        if value.type.lanes == 1:
            if plane == 0:
                self._half = value
                return
            value = ir.join([self._half, value])
        self._words.append(self._format.encode(value).view(U32))
        if len(self._words) < 4:
            return
        subtiles, column = self._ring.subtiles, 8 * (j - 1)
        within = column % subtiles.columns
        if within == 0:
            self._number = self._ring.open()
        opcode = "stmatrix.sync.aligned.m8n8.x4.shared.b16"
        address = subtiles.square(self._number, column)
        gpu.instruction(opcode, f"[$], {gpu.registers(4)}", (), address, *self._words)
        self._words = []
        if subtiles.ends_with(column):
            self._deliver(self._number, self._left + (column - within))
