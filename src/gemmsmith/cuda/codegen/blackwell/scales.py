"""Gathers block scales, in any layout, into the one that the tensor cores read.

A word has four scales of one line, for successive blocks of K. In a stage, the words of lines i,
i + 32, i + 64 and i + 96 lie together, from byte 16i on. Further words of K follow in the same way.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial, reduce

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.blackwell.atoms import E4M3, TILE_ROWS
from gemmsmith.cuda.codegen.hopper.config import SCALE_WORD_BYTES, HopperConfig, Pass
from gemmsmith.cuda.codegen.hopper.scheduler import Tile, buffer
from gemmsmith.cuda.codegen.warps import WARP
from gemmsmith.ir import I32, I64, U8, U32, AlignedPointer, Value, gpu


class ScaleGather:
    """One warp's work for a tile: the scales of A if `side` is 0, and of B if it is 1."""

    def __init__(
        self, config: HopperConfig, product: Pass, words: Sequence[Value], tile: Tile, side: int
    ) -> None:
        a, b, depth = config.problem.terms[product.planes[0]]
        view = (a, b.T)[side].scales
        assert view is not None
        self._view, self._atom, self._k = view, product.atom, tile.k
        self._depth = ir.as_value(depth).to(I32)
        if tile.is_padding is not None:
            self._depth = ir.select(tile.is_padding, 0, self._depth)
        origin = view.matrix(partial(buffer, words), [x.to(I64) for x in tile.batch]).origin
        first = (tile.row, tile.column)[side] + warps.lane_number()
        last = ir.as_value(tile.bounds(config)[side]).to(I32) - 1
        lines = (ir.lesser(first + i, last).view(U32) for i in range(0, TILE_ROWS, WARP))
        self._starts = [origin + (x // view.block[0]).to(I64) * view.row_stride for x in lines]
        size = self._atom.scale_words * SCALE_WORD_BYTES
        self._offset = product.offsets[-1] + side * size + warps.lane_number() * 16

    def load(self, step: Value) -> list[Value]:
        """A vector for each word of this step of K."""
        atom, first = self._atom, self._k + step.to(I32) * self._atom.depth
        return [self._words(first + k) for k in range(0, atom.depth, 4 * atom.block)]

    def store(self, stage: Value, loaded: Sequence[Value]) -> None:
        for number, vector in enumerate(loaded):
            at = gpu.in_shared(stage + self._offset + number * SCALE_WORD_BYTES)
            AlignedPointer(at.address).store(vector)

    def _words(self, first: Value) -> Value:
        """Beyond K the values are zeros, so their scales must not be NaN."""
        view, found = self._view, []
        for byte in range(4):
            k = first + byte * self._atom.block
            exists = k < self._depth
            block = (ir.select(exists, k, 0).view(U32) // view.block[1]).to(I64)
            codes = ((start + block * view.column_stride).load(U8) for start in self._starts)
            found.append(ir.join([ir.select(exists, x.to(U32), 0) for x in codes]) << 8 * byte)
        words = reduce(operator.or_, found)
        if self._atom.scales is E4M3:  # it has no sign here, so a negative one becomes NaN
            is_negative = (words & (words & 0x7F7F7F7F) + 0x7F7F7F7F) >> 7 & 0x01010101
            words = words & 0x7F7F7F7F | is_negative * 0x7F
        return words
