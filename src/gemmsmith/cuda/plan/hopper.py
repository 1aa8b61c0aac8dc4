"""Plans a warp-specialised kernel: picks a tiling, and then lays out its loads and its memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from gemmsmith.cuda.codegen.accessors import Access
from gemmsmith.cuda.codegen.hopper import wgmma
from gemmsmith.cuda.codegen.hopper.config import (
    ITEMSIZE,
    LINE_BYTES,
    STAGE_DEPTH,
    WARP_ROWS,
    FastDivmod,
    HopperConfig,
    Mapped,
    Pass,
    SharedStorage,
    StagedOperand,
    TileOrder,
    Tiling,
)
from gemmsmith.cuda.launches import SHARED_BYTES, TensorMap
from gemmsmith.cuda.plan import ampere, costs
from gemmsmith.cuda.plan.costs import Workload
from gemmsmith.cuda.plan.kernels import ALIGNED, Buffers, KernelPlan, stored_views
from gemmsmith.cuda.plan.tensor_maps import Lines
from gemmsmith.cuda.targets import Target
from gemmsmith.kernel.parameters import Runtime
from gemmsmith.kernel.problem import Problem
from gemmsmith.kernel.views import View

_MOST_STAGES = 16
_ENOUGH_STAGES = 4
"""Subtiles get more than the least room only while so many stages remain."""
_MOST_STAGED_VIEWS = 4
_MOST_SUBTILES = 4
_ALTERNATIVES_SHOWN = 3

_RESIDENT_BYTES = 16 << 20
"""An operand of this size stays in L2 while the other streams by."""
_BAND_ROWS = 2048


class Choice(NamedTuple):
    """Transposed, the kernel computes B'A', which puts a weight on the 64-row side of `wgmma`."""

    tiling: Tiling
    is_transposed: bool

    def __str__(self) -> str:
        tiling, swapped = self.tiling, ", operands swapped" * self.is_transposed
        cluster = "cluster {} x {}".format(*tiling.cluster)
        return f"{tiling.rows} x {tiling.columns}, {tiling.schedule}, {cluster}{swapped}"


def takes(problem: Problem) -> bool:
    """Whether the policy scheduled it for this pipeline, whose warps alone have so few rows."""
    return bool(problem.terms) and problem.splits.rows == WARP_ROWS


class Planner:
    """Operands that TMA cannot take are first copied, by the kernels in `copies`."""

    def __init__(self, problem: Problem, target: Target, buffers: Buffers) -> None:
        self._target, self._buffers = target, buffers
        self.copies: list[KernelPlan] = []
        problem, self._slice_depth = replace(problem, cut=None), problem.cut and problem.cut.unit
        problem, loadable = problem.with_unit_strides(), dict[Lines, View]()

        def operand(view: View, rows: int, depth: int) -> View:
            if (lines := Lines(view, (*problem.shape[:-2], rows, depth))) not in loadable:
                loadable[lines] = self._loadable(lines)
            return loadable[lines]

        terms = (
            x._replace(
                a=operand(x.a, problem.rows, x.depth), b=operand(x.b.T, problem.columns, x.depth).T
            )
            for x in problem.terms
        )
        self._problem = replace(problem, terms=tuple(terms))

    def _loadable(self, lines: Lines) -> View:
        if lines.fit_tma(self._buffers) or lines.T.fit_tma(self._buffers):
            return lines.view
        is_transposed = 0 < abs(lines.view.row_stride) < abs(lines.view.column_stride)
        is_transposed &= lines.shape[-2] >= STAGE_DEPTH  # shorter lines would be mostly padding
        copy, problem = (lines.T if is_transposed else lines).copied(self._buffers)
        self.copies.append(ampere.plan(problem, self._target.architecture, self._buffers, False))
        return copy.view.T if is_transposed else copy.view

    def ranked(self) -> list[tuple[float, Choice]]:
        """The choices that give the same bits, with their estimated seconds. The best is first."""
        found = [
            (costs.seconds(work, tiling, self._target), Choice(tiling, is_transposed))
            for is_transposed in (False, True)[: 1 if self._problem.reduces else 2]
            for work in [self._workload(self._oriented(is_transposed))]
            for tiling in costs.tilings(work, self._target)
        ]
        found.sort()
        if self._holds_whole_rows:  # a row's sum depends on where it is cut
            return [x for x in found if x[1].tiling.columns == found[0][1].tiling.columns]
        return found

    def plan(self, tuned: Choice | None = None) -> KernelPlan:
        ranked = self.ranked()
        least, choice = next((x for x in ranked if x[1] == tuned), ranked[0])
        alternatives = [(str(x), seconds / least) for seconds, x in ranked if x != choice]
        alone = choice._replace(tiling=choice.tiling._replace(cluster=(1, 1)))
        has_fallback = alone != choice and not self._holds_whole_rows
        return self.kernel(choice)._replace(
            fallback=self.kernel(alone) if has_fallback else None,
            alternatives=tuple(alternatives[:_ALTERNATIVES_SHOWN]),
            is_tuned=choice == tuned,
        )

    def kernel(self, choice: Choice) -> KernelPlan:
        problem, tiling = self._oriented(choice.is_transposed), choice.tiling
        maps: list[TensorMap] = []
        passes = tuple(self._passes(problem, tiling, maps))
        accesses = self._accesses(problem, tiling.subtile_columns)
        box = tiling.subtile_columns, WARP_ROWS
        mapped: list[Mapped | None] = [
            Lines(view, problem.shape).mapped(box, maps) if access == "TMA" else None
            for view, access in zip(problem.views, accesses, strict=True)
        ]
        order, shared = (
            self._order(problem, tiling),
            self._shared(problem, tiling, passes, accesses),
        )
        # The fewest clusters that take no more waves. Idle ones leave power and L2 to the rest.
        waves = -(-order.tiles // self._target.room_for(tiling.cluster_size))
        blocks = -(-order.tiles // waves) * tiling.cluster_size
        config = HopperConfig(
            *(self._target.architecture, problem.for_any_size(), tiling, passes, order, shared),
            accesses=accesses,
            mapped=tuple(mapped),
            split_columns=problem.splits.columns if problem.reduces else None,
            # Otherwise the next kernel's blocks would all crowd onto the idle multiprocessors.
            overlaps_next=Runtime(
                4 * blocks > 3 * self._target.room_for(1) and not self._slice_depth
            ),
            has_whole_tiles=self._holds_whole_rows and problem.columns % tiling.columns == 0,
            is_transposed=choice.is_transposed,
        )
        sizes = blocks, tiling.threads, shared.nbytes, tiling.cluster_size
        return KernelPlan(config, wgmma.name(passes[0]), *sizes, tuple(maps))

    @property
    def _holds_whole_rows(self) -> bool:
        return self._problem.splits.columns is None

    def _oriented(self, is_transposed: bool) -> Problem:
        return self._problem.transposed() if is_transposed else self._problem

    def _sharing_a(self, problem: Problem) -> list[list[int]]:
        """The terms of each pass."""
        groups: dict[object, list[int]] = {}
        for plane, (a, b, depth) in enumerate(problem.terms):
            key = a, depth, self._is_along_k(problem, b.T, problem.columns, depth)
            groups.setdefault(key, []).append(plane)
        return list(groups.values())

    def _is_along_k(self, problem: Problem, view: View, rows: int, depth: int) -> bool:
        return Lines(view, (*problem.shape[:-2], rows, depth)).fit_tma(self._buffers)

    def _steps(self, depth: int) -> int:
        return -(-(self._slice_depth or depth) // STAGE_DEPTH)

    def _workload(self, problem: Problem) -> Workload:
        groups, terms = self._sharing_a(problem), problem.terms
        passes = tuple((len(planes), self._steps(terms[planes[0]].depth)) for planes in groups)
        is_along_k = all(self._is_along_k(problem, b.T, problem.columns, k) for _, b, k in terms)
        unit = costs.SPLIT_COLUMNS if problem.reduces else 8 if is_along_k else 32
        strides = (max(x.strides[-2:]) for term in terms for x in term[:2])
        return Workload.of(problem, passes)._replace(
            unit=unit,
            is_split=bool(self._slice_depth),
            straddles=any(x % LINE_BYTES for x in strides) and not self._holds_whole_rows,
        )

    def _passes(self, problem: Problem, tiling: Tiling, maps: list[TensorMap]) -> Iterator[Pass]:
        def staged(view: View, rows: int, depth: int, size: int, sharers: int) -> StagedOperand:
            lines = Lines(view, (*problem.shape[:-2], rows, depth))
            is_along_k = lines.fit_tma(self._buffers)
            operand = StagedOperand(Mapped(0, ()), size, Runtime(rows), is_along_k, sharers)
            length, height = operand.box
            array = (lines if is_along_k else lines.T).mapped((length, height), maps)
            if is_along_k:
                lines.mapped((length, rows % height or height), maps)
            return operand._replace(array=array)

        down, across = tiling.cluster
        for planes in self._sharing_a(problem):
            a, _, depth = problem.terms[planes[0]]
            left = staged(a, problem.rows, depth, tiling.rows, across)
            bs = (problem.terms[plane].b.T for plane in planes)
            right = tuple(staged(b, problem.columns, depth, tiling.columns, down) for b in bs)
            yield Pass(a.format, left, right, tuple(planes), Runtime(-(-depth // STAGE_DEPTH)))

    def _accesses(self, problem: Problem, subtile_columns: int) -> tuple[Access, ...]:
        """Matrices of 16-bit values go through subtiles. Wider ones fill sectors as they are."""
        buffers, stored = self._buffers, stored_views(problem)
        accesses = [buffers.direct_access(view, problem, lanes=2) for view in problem.views]
        wide = [sweep for sweep in problem.epilogue.sweeps if sweep.width is None]
        numbers = [number for op in ("store", "load") for x in wide for number in x.views(op)]
        staged = 0
        for number in dict.fromkeys(x for x in numbers if x < len(accesses)):
            view = problem.views[number]
            is_plain = view.itemsize == ITEMSIZE and not view.scales and view.block == (1, 1)
            is_matrix = view.column_stride == ITEMSIZE and view.row_stride and problem.rows > 1
            if not (is_plain and is_matrix and subtile_columns >= 16 and problem.columns > 1):
                continue
            # TMA writes whole groups of 16 bytes, even at the end of a line.
            spills_over = number in stored and problem.columns * ITEMSIZE % ALIGNED
            fits = Lines(view, problem.shape).fit_tma(buffers) and not spills_over
            if (fits or number in stored) and staged < _MOST_STAGED_VIEWS:
                accesses[number], staged = "TMA" if fits else "shared memory", staged + 1
        return tuple(accesses)

    def _shared(
        self,
        problem: Problem,
        tiling: Tiling,
        passes: tuple[Pass, ...],
        accesses: tuple[Access, ...],
    ) -> SharedStorage:
        """Two subtiles for each view if there is room, then stages, and then more subtiles."""
        staged = {i for i, access in enumerate(accesses) if access in ("TMA", "shared memory")}
        outputs = len(staged & stored_views(problem))
        messages = 2 * tiling.cluster_size * (self._holds_whole_rows and tiling.cluster_size > 1)
        plan = SharedStorage(
            stages=2,
            stage_bytes=max(x.nbytes for x in passes),
            warps=4 * tiling.consumers,
            subtile_bytes=tiling.subtile_bytes,
            output_subtiles=outputs,
            inputs=len(staged) - outputs,
            input_subtiles=1,
            messages=messages,
        )
        for name, most in (
            ("stages", _ENOUGH_STAGES),
            ("input_subtiles", 2),
            ("output_subtiles", 2 * outputs),
            ("stages", _MOST_STAGES),
            ("input_subtiles", _MOST_SUBTILES),
            ("output_subtiles", _MOST_SUBTILES * outputs),
        ):
            while getattr(plan, name) < most:
                larger = plan._replace(**{name: getattr(plan, name) + 1})
                if larger.nbytes > SHARED_BYTES:
                    break
                plan = larger
        return plan

    def _order(self, problem: Problem, tiling: Tiling) -> TileOrder:
        """Along the rows if B stays in L2, and down the columns if A does."""
        height, width = tiling.rows * tiling.cluster[0], tiling.columns * tiling.cluster[1]
        down, across = -(-problem.rows // height), -(-problem.columns // width)
        line = (self._slice_depth or problem.depth) * ITEMSIZE
        if problem.columns * problem.accumulators * line <= _RESIDENT_BYTES:
            band = 1
        else:
            band = min(max(_BAND_ROWS, _RESIDENT_BYTES // line) // height, down)
        return TileOrder(
            Runtime(problem.matrices * down * across),
            tuple(map(FastDivmod.of, problem.shape[1:-2])),
            each=FastDivmod.of(down * across),
            band=FastDivmod.of(band * across),
            height=FastDivmod.of(band),
            last_height=FastDivmod.of(down % band or band),
            whole_bands=Runtime(down // band),
            across=Runtime(across),
            slice_depth=Runtime(self._slice_depth) if self._slice_depth else None,
        )
