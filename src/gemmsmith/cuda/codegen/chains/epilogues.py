"""After a cell's last step: each second product's epilogue, and then the one for each row."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from gemmsmith import ir
from gemmsmith.cuda.codegen import quotients, warps
from gemmsmith.cuda.codegen.accessors import Accessor
from gemmsmith.cuda.codegen.chains import operands
from gemmsmith.cuda.codegen.chains.cells import Arrays
from gemmsmith.cuda.codegen.chains.config import ChainConfig, Reach, subtile_columns
from gemmsmith.cuda.codegen.fragments import Fragments, WarpTile
from gemmsmith.cuda.codegen.hopper.config import WARP_ROWS, Mapped
from gemmsmith.cuda.codegen.hopper.subtiles import StoreRing, Stores, Subtiles
from gemmsmith.cuda.codegen.hopper.wgmma import Slab
from gemmsmith.ir import I32, I64, Span, Value
from gemmsmith.kernel.chains import Coordinate, Stage, Statistic
from gemmsmith.kernel.views import View

_AHEAD = 16
"""The registers in which each operand's loads run ahead."""


@dataclass(frozen=True)
class Epilogues:
    """For a warp whose rows start at `top`, and whose subtiles are at the address `subtiles`."""

    config: ChainConfig
    arrays: Arrays
    top: Value
    subtiles: Value
    statistics: Mapping[str, Sequence[Value]]

    def take(self, sums: Sequence[Slab]) -> None:
        problem, (*wide, narrow) = self.config.problem, self.config.epilogue_reaches
        for second, reaches, slab in zip(problem.seconds, wide, sums, strict=True):
            fragments = self._fragments(2 * len(slab), second.width)
            self._run(second.epilogue, reaches, fragments, [slab])
        own, leads = self._fragments(8, 8), warps.quad_place()[1] == 0
        has_row = [exists & leads for exists in own.has_row]
        once = Fragments(own.rows, has_row, ir.as_value(0), range(1), 1, None)
        self._run(problem.row_epilogue, narrow, once, [])

    def _run(
        self, stage: Stage, reaches: Sequence[Reach], fragments: Fragments, slabs: Sequence[Slab]
    ) -> None:
        pairs = zip(stage.operands, reaches, strict=True)
        accessors = [self._accessor(operand, reach, fragments) for operand, reach in pairs]
        operands.run(stage, dict(enumerate(accessors)), fragments, slabs, quotients.generate)

    def _accessor(self, operand: object, reach: Reach, fragments: Fragments) -> Accessor:
        if isinstance(operand, Statistic):
            return operands.ForEachRow(self.statistics[operand.name])
        assert isinstance(operand, View | Coordinate)
        if not isinstance(reach, Mapped):
            return operands.accessor(operand, reach, self.arrays, fragments, _AHEAD)
        assert isinstance(operand, View)
        columns = subtile_columns(fragments.offsets.stop)
        ring = StoreRing(Subtiles(self.subtiles, self.config.shared.subtiles, columns))
        send = partial(ring.send, self.arrays.plane(reach), self.top)
        return Stores(operand.format, ring, ir.constant(0, I32), send)

    def _fragments(self, columns: int, width: int) -> Fragments:
        rows, corner = Span(0, self.config.problem.rows), (self.top.to(I64), 0)
        fragments = Fragments.of(WarpTile(WARP_ROWS, columns), corner, rows, width)
        return replace(fragments, room=None) if columns == width else fragments
