"""The producer's work: one operand's part of each stage, for one tile."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.cuda.codegen.hopper.barriers import Barrier
from gemmsmith.cuda.codegen.hopper.config import StagedOperand
from gemmsmith.cuda.codegen.hopper.im2col import Patches
from gemmsmith.cuda.codegen.hopper.scheduler import Tile
from gemmsmith.cuda.codegen.hopper.tma import Plane
from gemmsmith.ir import I32, Int, Value


class _Share(NamedTuple):
    """The lines from `line` on, of each box that the tile has."""

    source: Plane | Patches
    line: Value
    has_box: list[Value]


class TileLoad:
    """From row or column `first` on. This block loads one `share`, for a mask of `sharers`.

    Given none, it loads them all for itself. `nbytes` is what each stage gets in either case.
    """

    def __init__(
        self,
        operand: StagedOperand,
        maps: Sequence[Value],
        tile: Tile,
        first: Value,
        share: Value | None = None,
        sharers: Value | None = None,
    ) -> None:
        self._operand, self._maps, self._tile, self._first = operand, maps, tile, first
        self._k = tile.k >> 1 if operand.has_pairs else tile.k
        self._blocks = sharers if operand.sharers > 1 else None
        plane = Plane.of(operand.array, maps, tile)
        if tile.is_padding is not None:  # a plane that does not exist reads as zeros
            plane = plane._replace(number=ir.select(tile.is_padding, -1, plane.number))
        inside: Int = ir.lesser(
            ir.greater(ir.as_value(operand.extent).to(I32) - first, 0), operand.size
        )
        if not operand.is_along_k:
            inside = (inside + (operand.line_length - 1)) & -operand.line_length
        elif operand.unfolded or operand.is_ragged:
            inside = operand.size
        own = [ir.constant(i, I32) for i in range(operand.shares)] if share is None else [share]
        self._shares = [self._share(number, plane, inside) for number in own]
        self.nbytes = inside * operand.row_bytes

    def _share(self, number: Value, plane: Plane, inside: Int) -> _Share:
        operand, (length, lines) = self._operand, self._operand.box
        line = number * lines
        if not operand.is_along_k:
            starts = range(0, operand.size, length)
            has_box = [(number < operand.shares) & (inside > start) for start in starts]
        elif operand.unfolded or operand.is_ragged:
            has_box = [number < operand.shares] * operand.boxes
        else:
            map = ir.select(line + lines <= inside, plane.map, self._maps[operand.array.map + 1])
            plane, has_box = plane._replace(map=map), [line < inside] * operand.boxes
        source = Patches(plane, operand.unfolded, self._tile) if operand.unfolded else plane
        return _Share(source, line, has_box)

    def start(self, address: Value, step: Value, full: Barrier) -> None:
        for source, offset, place, has_box in self._boxes(step):
            source.load(address + offset, *place, full, self._blocks, has_box)

    def prefetch(self, step: Value) -> None:
        for source, _, place, has_box in self._boxes(step):
            assert isinstance(source, Plane)
            source.prefetch(*place, has_box)

    def _boxes(
        self, step: Value
    ) -> Iterator[tuple[Plane | Patches, Value, tuple[Value, Value], Value]]:
        """Each one's source, its offset in a stage, its position and line, and if it exists."""
        operand = self._operand
        length, k = operand.line_length, self._k + step * operand.depth
        for source, own_line, guards in self._shares:
            for number, has_box in enumerate(guards):
                if operand.is_along_k:
                    position, line = k + number * length if number else k, self._first
                else:
                    position, line = self._first + number * length, k
                offset = (number * operand.lines + own_line) * operand.line_bytes
                yield source, offset, (position, line + own_line), has_box
