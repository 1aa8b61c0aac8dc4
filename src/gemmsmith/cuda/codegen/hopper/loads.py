"""The producer's work: one operand's part of each stage, for one tile."""

from __future__ import annotations

from collections.abc import Sequence

from gemmsmith import ir
from gemmsmith.cuda.codegen.hopper.barriers import Barrier
from gemmsmith.cuda.codegen.hopper.config import ITEMSIZE, LINE_BYTES, STAGE_DEPTH, StagedOperand
from gemmsmith.cuda.codegen.hopper.scheduler import Tile
from gemmsmith.cuda.codegen.hopper.tma import Plane
from gemmsmith.ir import I32, Value


class TileLoad:
    """From row or column `first` on. This block loads one `share`, for a mask of `sharers`.

    `nbytes` is what each stage gets from all of them.
    """

    def __init__(
        self,
        operand: StagedOperand,
        maps: Sequence[Value],
        tile: Tile,
        first: Value,
        share: Value,
        sharers: Value,
    ) -> None:
        length, lines = operand.box
        self._operand, self._first, self._k, self._line = operand, first, tile.k, share * lines
        self._blocks = sharers if operand.sharers > 1 else None
        self._plane = Plane.of(operand.array, maps, tile.batch)
        inside = ir.lesser(ir.greater(ir.as_value(operand.extent).to(I32) - first, 0), operand.size)
        if operand.is_along_k:
            map = ir.select(
                self._line + lines <= inside, self._plane.map, maps[operand.array.map + 1]
            )
            self._plane, self._has_box = self._plane._replace(map=map), [self._line < inside]
        else:
            inside = (inside + (length - 1)) & -length
            starts = range(0, operand.size, length)
            self._has_box = [(share < operand.shares) & (inside > start) for start in starts]
        self.nbytes = inside * LINE_BYTES

    def start(self, address: Value, step: Value, full: Barrier) -> None:
        length, k = self._operand.line_length, self._k + step * STAGE_DEPTH
        for number, has_box in enumerate(self._has_box):
            position, line = (
                (k, self._first) if self._operand.is_along_k else (self._first + number * length, k)
            )
            target = address + number * length * LINE_BYTES + self._line * (length * ITEMSIZE)
            self._plane.load(target, position, line + self._line, full, self._blocks, has_box)
