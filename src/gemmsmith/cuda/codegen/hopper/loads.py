"""The producer's work: one operand's part of each stage, for one tile."""

from __future__ import annotations

from collections.abc import Sequence

from gemmsmith import ir
from gemmsmith.cuda.codegen.hopper.barriers import Barrier
from gemmsmith.cuda.codegen.hopper.config import StagedOperand
from gemmsmith.cuda.codegen.hopper.im2col import Patches
from gemmsmith.cuda.codegen.hopper.scheduler import Tile
from gemmsmith.cuda.codegen.hopper.tma import Plane
from gemmsmith.ir import I32, Int, Value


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
        self._operand, self._first, self._line = operand, first, share * lines
        self._k = tile.k >> 1 if operand.has_pairs else tile.k
        self._blocks = sharers if operand.sharers > 1 else None
        plane = Plane.of(operand.array, maps, tile)
        if tile.is_padding is not None:  # a plane that does not exist reads as zeros
            plane = plane._replace(number=ir.select(tile.is_padding, -1, plane.number))
        inside: Int = ir.lesser(
            ir.greater(ir.as_value(operand.extent).to(I32) - first, 0), operand.size
        )
        if operand.is_along_k and (operand.unfolded or operand.is_ragged):
            inside, self._has_box = operand.size, [share < operand.shares] * operand.boxes
        elif operand.is_along_k:
            map = ir.select(self._line + lines <= inside, plane.map, maps[operand.array.map + 1])
            plane = plane._replace(map=map)
            self._has_box = [self._line < inside] * operand.boxes
        else:
            inside = (inside + (length - 1)) & -length
            starts = range(0, operand.size, length)
            self._has_box = [(share < operand.shares) & (inside > start) for start in starts]
        self._plane = Patches(plane, operand.unfolded) if operand.unfolded else plane
        self.nbytes = inside * operand.row_bytes

    def start(self, address: Value, step: Value, full: Barrier) -> None:
        operand = self._operand
        length, k = operand.line_length, self._k + step * operand.depth
        for number, has_box in enumerate(self._has_box):
            if operand.is_along_k:
                position, line = k + number * length if number else k, self._first
            else:
                position, line = self._first + number * length, k
            box = number * operand.lines * operand.line_bytes
            target = address + box + self._line * operand.line_bytes
            self._plane.load(target, position, line + self._line, full, self._blocks, has_box)
