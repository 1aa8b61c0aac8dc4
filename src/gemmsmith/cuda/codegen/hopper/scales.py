"""The scales and zero points that a consumer's thread needs. They load one stage ahead."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache, partial

from gemmsmith import ir
from gemmsmith.cuda.codegen import overflows, warps
from gemmsmith.cuda.codegen.fragments import Fragments, WarpTile
from gemmsmith.cuda.codegen.hopper.atoms import BFLOAT16
from gemmsmith.cuda.codegen.hopper.config import SLAB_ROWS, WARP_ROWS, HopperConfig, Pass
from gemmsmith.cuda.codegen.hopper.scheduler import Tile, buffer
from gemmsmith.ir import (
    F32,
    I32,
    I64,
    U32,
    AlignedPointer,
    Int,
    Pointer,
    Span,
    Value,
    Variable,
    gpu,
)
from gemmsmith.kernel.matrices import Matrix, is_fixed
from gemmsmith.kernel.views import View

_PREFETCHED_STAGES = 4
"""A decoded weight's scales come from memory, which takes longer than one stage does."""


class _Blocks:
    """One value for each of some lines of an operand, and each block of K in a stage.

    The view's rows are the lines, and its columns are K. With `lanes`, each thread loads one line,
    and takes its values from those lanes. That saves registers, and frees the one that the next
    load needs: otherwise ptxas waits for that load before the product, in order to move it.
    """

    def __init__(
        self,
        view: View,
        origin: Pointer,
        lines: Sequence[Value],
        lanes: Sequence[Int],
        k: Value,
        depth: Int,
        stage: int,
    ) -> None:
        self._view, self._lanes, self._k, self._depth, self._stage = view, lanes, k, depth, stage
        self._starts = [origin + _block_of(line, view.block[0]) * view.row_stride for line in lines]
        self._block = min(view.block[1], stage) if _changes_along_k(view) else stage
        self._upcoming = [list(map(Variable, x)) for x in self._loaded(ir.constant(0, I32))]
        self._values: list[list[Value]] = []

    def advance(self, step: Value) -> None:
        """Take this stage's values, and start loading the next one's."""
        decode = self._view.format.decode_as
        self._values = [[decode(x.value, F32) for x in line] for line in self._upcoming]
        if self._lanes:
            (own,) = self._values
            self._values = [[warps.shuffled(x, "idx", lane) for x in own] for lane in self._lanes]
        if _changes_along_k(self._view):
            for line, loaded in zip(self._upcoming, self._loaded(step.to(I32) + 1), strict=True):
                for variable, bits in zip(line, loaded, strict=True):
                    variable.value = bits

    def prefetch(self, step: Value) -> None:
        """Bring a stage's values into L2."""
        for start in self._starts if _changes_along_k(self._view) else ():
            for offset in self._offsets(step.to(I32)):
                gpu.instruction("prefetch.global.L2", "[$]", (), start + offset - ir.null())

    def at(self, line: int, k: int) -> Value:
        return self._values[line][k // self._block]

    def _loaded(self, step: Value) -> list[list[Value]]:
        offsets, type = self._offsets(step), self._view.format.stored
        return [
            [AlignedPointer((start + x).address).load(type) for x in offsets]
            for start in self._starts
        ]

    def _offsets(self, step: Value) -> list[Value]:
        view, last = self._view, ir.as_value(self._depth).to(I32) - 1
        starts = (self._k + step * self._stage + k for k in range(0, self._stage, self._block))
        return [_block_of(ir.lesser(k, last), view.block[1]) * view.column_stride for k in starts]


class TileScales:
    """For one pass over a tile, in a warp whose rows start at `top`.

    Global scales, and those of B's whole columns, wait until the tile's sums are complete.
    """

    def __init__(
        self, config: HopperConfig, product: Pass, words: Sequence[Value], tile: Tile, top: Value
    ) -> None:
        a, b, depth = config.problem.terms[product.planes[0]]
        self._config, self._pass, self._tile, self._top = config, product, tile, top
        self._words, self._atom, (quad, lane) = words, product.atom, warps.quad_place()
        across = b.T.scales if b.T.scales and _changes_along_k(b.T.scales) else None
        self._late = [a.scales and a.scales.scales, across.scales if across else b.scales]
        height, width = (ir.as_value(size).to(I32) for size in tile.bounds(config))
        count = 2 * config.tiling.slabs  # a thread's rows, which are also its quad's
        row = top + quad + (lane & count - 1 & 2) * (SLAB_ROWS // 2) + (lane & 1) * 8
        keepers = [4 * quad + i for i in range(count)]
        self._is_one_column = bool(across) and has_one_scale(b.scales, product.columns, config)
        columns = [
            tile.column + 2 * lane + (j + i) for j in range(0, product.columns, 8) for i in (0, 1)
        ]

        def blocks(
            view: View | None, lines: Sequence[Value], extent: Value, lanes: Sequence[Int] = ()
        ) -> _Blocks | None:
            if view is None:
                return None
            origin = self._matrix(view).origin
            nearest = [ir.lesser(line, extent - 1) for line in lines]
            return _Blocks(view, origin, nearest, lanes, tile.k, depth, product.atom.depth)

        self._rows, self._zeros = (blocks(x, [row], height, keepers) for x in (a.scales, a.zeros))
        if self._is_one_column:
            self._columns = blocks(across, [tile.column], width, [lane])
        else:
            self._columns = blocks(across, columns, width)
        self._product, self.exist = cache(self._scale), bool(self._rows or self._columns)
        self._of_weight = [x for x in (self._rows, self._zeros) if x and product.atom.codes]
        for own, step in itertools.product(self._of_weight, range(1, _PREFETCHED_STAGES)):
            own.prefetch(ir.constant(step, I32))

    def advance(self, step: Value) -> None:
        self._product.cache_clear()
        for blocks in filter(None, (self._rows, self._zeros, self._columns)):
            blocks.advance(step)
        for blocks in self._of_weight:
            blocks.prefetch(step + _PREFETCHED_STAGES)

    def of_codes(self, slab: int, i: int, k: int) -> tuple[Value | None, Value | None]:
        """The zero point and the scale to decode a row of A with."""
        zero = self._zeros.at(2 * slab + i, k) if self._zeros else None
        return zero, self._product(2 * slab + i, 0, k) if self._atom.scales_codes else None

    def of_accumulator(self, slab: int, register: int, k: int) -> Value | None:
        if self._atom.scales_codes or not self.exist:
            unit = self._atom.code_unit
            return None if unit == 1 else ir.constant(1 / unit, F32)
        is_shared = self._is_one_column or not self._columns
        column = 0 if is_shared else register // 4 * 2 + register % 2
        return self._product(2 * slab + register // 2 % 2 if self._rows else 0, column, k)

    def finish(self, slabs: Sequence[Sequence[Variable]]) -> None:
        """Apply the remaining scales to each slab's sums, and redo those that have overflowed."""
        atom, tile, late = self._atom, self._tile, [x for x in self._late if x]
        if not (late or (atom.b is BFLOAT16 and self.exist and not atom.scales_codes)):
            return
        a, b, depth = self._config.problem.terms[self._pass.planes[0]]
        rows, columns = tile.bounds(self._config)
        length = ir.lesser(tile.steps(self._pass) * atom.depth, ir.as_value(depth).to(I32) - tile.k)
        for number, slab in enumerate(slabs):
            corner = (self._top + number * SLAB_ROWS).to(I64), tile.column.to(I64)
            own = Fragments.of(
                WarpTile(WARP_ROWS, self._pass.columns), corner, Span(0, rows), columns
            )
            sums = [[slab[j : j + 2] for j in range(2 * i, len(slab), 4)] for i in (0, 1)]
            with nullcontext() if tile.is_padding is None else ir.when(~tile.is_padding):
                for view in late:
                    overflows.scale(sums, own, self._matrix(view))
            overflows.mend(sums, own, self._matrix(a), self._matrix(b), Span(tile.k, length))

    def _matrix(self, view: View) -> Matrix:
        return view.matrix(partial(buffer, self._words), [x.to(I64) for x in self._tile.batch])

    def _scale(self, row: int, column: int, k: int) -> Value:
        pairs = (self._rows, row), (self._columns, column)
        first, *other = (blocks.at(line, k) for blocks, line in pairs if blocks)
        scale = first * other[0] if other else first
        scale = scale if self._atom.code_unit == 1 else scale * (1 / self._atom.code_unit)
        is_padding = self._tile.is_padding
        return scale if is_padding is None else ir.select(is_padding, 0, scale)


def has_one_scale(scales: View | None, columns: int, config: HopperConfig) -> bool:
    """Whether all the columns of a tile share each of B's scales."""
    assert scales is not None
    is_aligned = config.order.ragged != "columns"
    return is_fixed(scales.column_stride, 0) or (is_aligned and scales.block[1] % columns == 0)


def _changes_along_k(view: View) -> bool:
    return not is_fixed(view.column_stride, 0)


def _block_of(position: Value, block: int) -> Value:
    return (position.view(U32) // block).to(I64)
