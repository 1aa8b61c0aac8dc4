"""What a warp-specialised kernel keeps in shared memory: stages, and the epilogue's subtiles."""

from __future__ import annotations

from typing import NamedTuple

from gemmsmith.cuda.codegen.accessors import Access
from gemmsmith.cuda.codegen.hopper.config import (
    GATHERERS,
    ITEMSIZE,
    SPLITTERS,
    Pass,
    Reach,
    SharedStorage,
    Tiling,
)
from gemmsmith.cuda.launches import SHARED_BYTES
from gemmsmith.cuda.plan import blackwell, crowded, heads
from gemmsmith.cuda.plan.kernels import ALIGNED, Buffers, stored_views
from gemmsmith.cuda.plan.orders import Ragged
from gemmsmith.cuda.plan.tensor_maps import Lines
from gemmsmith.kernel.problem import Problem

_MOST_STAGES = 16
_ENOUGH_STAGES = 4
"""Subtiles get more than the least room only while so many stages remain."""
_MOST_STAGED_VIEWS = 4
_MOST_SUBTILES = 4


class Storage(NamedTuple):
    problem: Problem
    tiling: Tiling
    passes: tuple[Pass, ...]
    buffers: Buffers
    has_tcgen05: bool
    transposes_sums: bool

    def accesses(self, lanes: int, ragged: Ragged) -> tuple[Access, ...]:
        """Matrices of 16-bit values go through subtiles. Wider ones fill sectors as they are."""
        problem, tiling, buffers = self.problem, self.tiling, self.buffers
        stored, subtile_columns = stored_views(problem), tiling.subtile_columns
        accesses = [buffers.direct_access(view, problem, lanes) for view in problem.views]
        if ragged == "columns":  # a group may start at any address
            return tuple("scalars" if access == "vectors" else access for access in accesses)
        if self.has_tcgen05:
            return tuple(accesses)
        wide = [sweep for sweep in problem.epilogue.sweeps if sweep.width is None]
        numbers = [number for op in ("store", "load") for x in wide for number in x.views(op)]
        staged, most = 0, _MOST_STAGED_VIEWS
        if self.transposes_sums:
            most = crowded.staged_views(self.passes[0].atom)
        for number in dict.fromkeys(x for x in numbers if x < len(accesses)):
            view = problem.views[number]
            is_plain = view.itemsize == ITEMSIZE and not view.scales and view.block == (1, 1)
            is_matrix = view.column_stride == ITEMSIZE and view.row_stride and problem.rows > 1
            if not (is_plain and is_matrix and subtile_columns >= 16 and problem.columns > 1):
                continue
            # TMA writes whole groups of 16 bytes, even at the end of a line.
            spills_over = number in stored and problem.columns * ITEMSIZE % ALIGNED
            fits = Lines(view, problem.shape).fit_tma(buffers) and not spills_over
            if (fits or number in stored) and staged < most:
                accesses[number], staged = "TMA" if fits else "shared memory", staged + 1
        return tuple(accesses)

    def shared(self, accesses: tuple[Access, ...], sections: tuple[Reach, ...]) -> SharedStorage:
        """Two subtiles for each view if there is room, then stages, and then more subtiles."""
        problem, tiling, passes = self.problem, self.tiling, self.passes
        staged = {i for i, access in enumerate(accesses) if access in ("TMA", "shared memory")}
        outputs = len(staged & stored_views(problem))
        messages = (
            2 * tiling.cluster_size * (problem.splits.columns is None and tiling.cluster_size > 1)
        )
        plan = SharedStorage(
            stages=2,
            stage_bytes=max(x.nbytes for x in passes),
            warps=4 * tiling.consumers,
            subtile_bytes=tiling.subtile_bytes,
            output_subtiles=outputs,
            inputs=len(staged) - outputs,
            input_subtiles=1,
            messages=messages,
            preparers=SPLITTERS * passes[0].atom.splits,
            gatherers=GATHERERS * any(view.indices for view in problem.operands),
            sum_bytes=tiling.rows * tiling.columns * problem.dtype.itemsize * self.transposes_sums,
        )
        plan = heads.with_subtiles(plan, problem, sections)
        most_stages, outputs = _MOST_STAGES, plan.output_subtiles
        if self.has_tcgen05:
            plan = blackwell.with_barriers(plan, tiling, passes[0])
            most_stages = min(most_stages, blackwell.most_stages(tiling, passes))
        for name, most in (
            ("stages", _ENOUGH_STAGES),
            ("input_subtiles", 2),
            ("output_subtiles", 2 * outputs),
            ("stages", most_stages),
            ("input_subtiles", _MOST_SUBTILES),
            ("output_subtiles", _MOST_SUBTILES * outputs),
        ):
            while getattr(plan, name) < most:
                larger = plan._replace(**{name: getattr(plan, name) + 1})
                if larger.nbytes > SHARED_BYTES:
                    break
                plan = larger
        return plan
