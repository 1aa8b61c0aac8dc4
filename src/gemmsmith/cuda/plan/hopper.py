"""Plans a warp-specialised kernel: picks a tiling, and then lays out its loads and its memory."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from gemmsmith.cuda.codegen.blackwell import atoms as tcgen05_atoms
from gemmsmith.cuda.codegen.fragments import WarpTile
from gemmsmith.cuda.codegen.hopper.atoms import LINE_BYTES, Atom
from gemmsmith.cuda.codegen.hopper.config import (
    WARP_ROWS,
    Gathered,
    HopperConfig,
    Mapped,
    Pass,
    StagedOperand,
    Tiling,
)
from gemmsmith.cuda.launches import AnyMap
from gemmsmith.cuda.plan import atoms, blackwell, costs, crowded, gathers, heads, images, splits
from gemmsmith.cuda.plan.costs import Workload
from gemmsmith.cuda.plan.kernels import Buffers, KernelPlan, stored_views
from gemmsmith.cuda.plan.operands import lines_of, make_loadable, with_groups_as_batch
from gemmsmith.cuda.plan.orders import Ragged, tile_order
from gemmsmith.cuda.plan.storage import Storage
from gemmsmith.cuda.plan.tensor_maps import Lines
from gemmsmith.cuda.targets import Target
from gemmsmith.graph import tapes
from gemmsmith.kernel.parameters import Runtime
from gemmsmith.kernel.problem import Problem
from gemmsmith.kernel.views import View

_ALTERNATIVES_SHOWN = 3
_WARP_TILE = WarpTile(WARP_ROWS, costs.SPLIT_COLUMNS)
_LIST_REGISTERS = 128
"""The most that the sorted lists of a top k may take, which hold 128 floats for each row."""

_TYPICAL_ROWS = 4096
_LISTED_COLUMNS = 128
"""Sizes and addresses take registers in a list, so wider tiles would spill."""


class Choice(NamedTuple):
    """Transposed, the kernel computes B'A', which puts a weight on the 64-row side of `wgmma`.

    A weight that is decoded lies there in any case. If this is not transposed, its sums then are.
    """

    tiling: Tiling
    is_transposed: bool

    def __str__(self) -> str:
        tiling, swapped = self.tiling, ", operands swapped" * self.is_transposed
        cluster = "cluster {} x {}".format(*tiling.cluster)
        return f"{tiling.rows} x {tiling.columns}, {tiling.schedule}, {cluster}{swapped}"


def takes(problem: Problem) -> bool:
    """Whether the policy scheduled it for this pipeline, whose warps alone have so few rows."""
    return bool(problem.terms) and problem.splits.rows == WARP_ROWS


def family(config: HopperConfig, product: Pass) -> str:
    """The instruction that multiplies."""
    if config.architecture.has_tcgen05:
        return tcgen05_atoms.name(product.atom, config.tiling)
    return product.atom.opcode(product.columns)


class Planner:
    """Operands that TMA cannot take are first copied, by the kernels in `copies`."""

    def __init__(self, problem: Problem, target: Target, buffers: Buffers) -> None:
        self._target, self._buffers = target, buffers
        self._has_tcgen05 = target.architecture.has_tcgen05
        atom, must_swap = atoms.of_term(problem.terms[0], problem.dtype, target)
        self._depth, cut, self._slice_depth = atom.depth, problem.cut, 0
        if cut and cut.axis == "depth" and cut.slice_depth and cut.slice_depth % atom.depth == 0:
            problem, self._slice_depth = replace(problem, cut=None), cut.slice_depth
        elif problem.is_ragged:
            problem = with_groups_as_batch(problem)
        room = _LIST_REGISTERS // (4 if problem.splits.columns is None or atom.period else 1)
        problem = splits.with_lists_in_registers(problem.with_unit_strides(), _WARP_TILE, room)
        self._problem, self.copies = make_loadable(problem, atom, target.architecture, buffers)
        self._decodes, self._must_swap = bool(atom.codes), must_swap
        self._orientations = [must_swap and not problem.reduces]
        if not (atom.codes or atom.splits or problem.reduces):
            self._orientations.append(True)

    def ranked(self) -> list[tuple[float, Choice]]:
        """The choices that give the same bits, with their estimated seconds. The best is first."""
        found = [
            (costs.seconds(estimated, tiling, self._target), Choice(tiling, is_transposed))
            for is_transposed in self._orientations
            for work in [self._workload(self._oriented(is_transposed), self._ragged(is_transposed))]
            for estimated in [self._for_estimates(work)]
            for tiling in self._tilings(work)
            if heads.suits(tiling, self._problem)
        ]
        found += self._squares()
        suited = [x for x in found if gathers.suits(self._oriented(x[1][1]), x[1].tiling)]
        found = sorted(suited or found)
        if not self._holds_whole_rows:
            return found
        width = found[0][1].tiling.columns  # a row's sum depends on where it is cut
        if self._problem.splits.ignore_batch:
            work = self._workload(self._problem, None)._replace(matrices=1, rows=_TYPICAL_ROWS)
            offered = (choice.tiling for _, choice in found)
            width = min((costs.seconds(work, x, self._target), x.columns) for x in offered)[1]
        return [x for x in found if x[1].tiling.columns == width]

    def plan(self, tuned: Choice | None = None) -> KernelPlan:
        ranked = self.ranked()
        least, choice = next((x for x in ranked if x[1] == tuned), ranked[0])
        alternatives = [(str(x), seconds / least) for seconds, x in ranked if x != choice]
        alone = choice._replace(tiling=choice.tiling._replace(cluster=(1, 1)))
        has_fallback = alone != choice and not (self._holds_whole_rows or self._has_tcgen05)
        return self.kernel(choice)._replace(
            fallback=self.kernel(alone) if has_fallback else None,
            alternatives=tuple(alternatives[:_ALTERNATIVES_SHOWN]),
            is_tuned=choice == tuned,
        )

    def for_list(self) -> KernelPlan:
        """One tiling for every size, with a block for each tile. The device balances them."""
        columns = _LISTED_COLUMNS >> (len(self._problem.terms) - 1).bit_length()
        kernel = self.kernel(Choice(Tiling(128, columns, 2), is_transposed=False))
        assert isinstance(kernel.config, HopperConfig)
        return kernel._replace(blocks=int(kernel.config.order.tiles))

    def kernel(self, choice: Choice) -> KernelPlan:
        problem, tiling = self._oriented(choice.is_transposed), choice.tiling
        maps: list[AnyMap] = []
        ragged = self._ragged(choice.is_transposed)
        work = self._workload(problem, ragged)
        passes = tuple(self._passes(problem, tiling, ragged, maps))
        own = self._warp_tile(problem, tiling, ragged)
        transposes_sums = self._must_swap and not choice.is_transposed
        storage = Storage(
            problem, tiling, passes, self._buffers, self._has_tcgen05, transposes_sums
        )
        accesses = storage.accesses(own.lanes, ragged)
        box = tiling.subtile_columns, WARP_ROWS
        clipped = stored_views(problem) if ragged == "rows" else set()
        mapped: list[Mapped | None] = [
            Lines(view, problem.shape).mapped(box, maps, "end" if number in clipped else None)
            if accesses[number] == "TMA"
            else None
            for number, view in enumerate(problem.views)
        ]
        sections = tuple(heads.reaches(problem, self._buffers, maps, not self._has_tcgen05))
        order = tile_order(problem, tiling, ragged, self._slice_depth)
        shared = storage.shared(accesses, sections)
        # The fewest clusters that take no more waves. Idle ones leave power and L2 to the rest.
        room, least = (
            costs.room_for(work, tiling, self._target),
            costs.least_cluster(work, tiling, self._target),
        )
        waves = -(-order.tiles // room)
        clusters = min(order.tiles, room) if ragged else -(-order.tiles // waves)
        blocks = clusters * tiling.cluster_size
        config = HopperConfig(
            *(self._target.architecture, problem.for_any_size(), tiling, passes, order, shared),
            accesses=accesses,
            mapped=tuple(mapped),
            state_registers=work.state_registers,
            is_staggered=costs.is_staggered(work, tiling, self._target),
            # Otherwise the next kernel's blocks would all crowd onto the idle multiprocessors.
            overlaps_next=Runtime(
                not self._slice_depth
                and tapes.derived(operator.gt, 4 * blocks, 3 * self._target.room_for(1))
            ),
            has_whole_tiles=bool(problem.epilogue.reductions)
            and problem.columns % tiling.columns == 0,
            is_transposed=choice.is_transposed,
            warp_tile=own,
            may_split_cluster=least < tiling.cluster_size,
            sections=sections,
        )
        sizes = blocks, tiling.threads, shared.nbytes, least
        preferred = tiling.cluster_size * config.may_split_cluster
        return KernelPlan(
            config, family(config, passes[0]), *sizes, tuple(maps), preferred_cluster_size=preferred
        )

    @property
    def _holds_whole_rows(self) -> bool:
        return self._problem.splits.columns is None

    def _tilings(self, work: Workload) -> Iterable[Tiling]:
        if not self._problem.reduces or self._problem.sections:
            return costs.tilings(work, self._target)
        return crowded.for_reducing(work, self._target, self._decodes, self._must_swap)

    def _squares(self) -> list[tuple[float, Choice]]:
        """A weight that must take the rows may also be swapped back before the epilogue."""
        if self._orientations != [True] or len(self._problem.terms) > crowded.MOST_PRODUCTS:
            return []
        work = self._for_estimates(self._workload(self._oriented(True), self._ragged(True)))
        return [(seconds, Choice(x, False)) for seconds, x in crowded.squares(work, self._target)]

    def _for_estimates(self, work: Workload) -> Workload:
        """Only where a tile's width changes the bits must nearby sizes be told apart."""
        if not self._holds_whole_rows:
            return tapes.roughly(work)
        rows, columns = (tapes.fixed(costs.in_whole_tiles(x)) for x in (work.rows, work.columns))
        return work._replace(rows=rows, columns=columns)

    def _oriented(self, is_transposed: bool) -> Problem:
        return self._problem.transposed() if is_transposed else self._problem

    def _ragged(self, is_transposed: bool) -> Ragged:
        axis = self._problem.cut and self._problem.cut.axis
        return "columns" if axis == "rows" and is_transposed else axis

    def _atom(self, problem: Problem, plane: int) -> Atom:
        return atoms.of_term(problem.terms[plane], problem.dtype, self._target).atom

    def _sharing_a(self, problem: Problem) -> list[list[int]]:
        """The terms of each pass. One that promotes, scales or unfolds B has a pass to itself."""
        groups: dict[object, list[int]] = {}
        for plane, (a, b, depth) in enumerate(problem.terms):
            atom = self._atom(problem, plane)
            is_along_k = self._is_along_k(problem, b.T, problem.columns, depth)
            is_alone = atom.period or atom.scales or b.windows
            key = plane if is_alone else (a, depth, atom, is_along_k)
            groups.setdefault(key, []).append(plane)
        return list(groups.values())

    def _is_along_k(self, problem: Problem, view: View, rows: int, depth: int) -> bool:
        if view.windows:
            return view.windows.has_pixels_for_rows
        if view.indices:
            return True
        is_cut = problem.cut is not None and problem.cut.axis == "depth"
        return not is_cut and lines_of(problem, view, rows, depth).fit_tma(self._buffers)

    def _workload(self, problem: Problem, ragged: Ragged) -> Workload:
        groups, terms = self._sharing_a(problem), problem.terms
        count = problem.cut.groups if problem.cut else 1
        depths = (self._slice_depth or terms[x[0]].depth for x in groups)
        depths = (-(-depth // count) if ragged == "depth" else depth for depth in depths)
        passes = tuple((len(x), -(-k // self._depth)) for x, k in zip(groups, depths, strict=True))
        is_along_k = all(self._is_along_k(problem, b.T, problem.columns, k) for _, b, k in terms)
        unit = costs.SPLIT_COLUMNS if problem.reduces else 8 if is_along_k else 32
        if not is_along_k:  # a box of patches has whole lines
            unit = max(
                [unit, *(images.line_bytes(b) // b.itemsize for _, b, _ in terms if b.windows)]
            )
        strides = (max(x.strides[-2:]) for term in terms for x in term[:2])
        blocks = [b.scales.block[1] for _, b, _ in terms if b.scales and all(b.scales.strides[-2:])]
        work = Workload.of(problem, passes)._replace(
            unit=unit,
            is_split=bool(self._slice_depth or ragged),
            state_registers=splits.state_registers(problem, _WARP_TILE)
            * (not self._holds_whole_rows),
            straddles=any(x % LINE_BYTES for x in strides) and not self._holds_whole_rows,
            scale_columns=math.gcd(*blocks, bool(blocks) and ragged == "columns"),
            ragged=ragged,
            patch_lines=(images.lines_for(terms[0].a), images.lines_for(terms[0].b)),
            overlaps=(images.overlap(terms[0].a), images.overlap(terms[0].b)),
        )
        if ragged in ("rows", "columns"):
            length = getattr(work, ragged)
            work = work._replace(matrices=min(count, length), **{ragged: -(-length // count)})
        return heads.with_heads(work, problem).multiplied_by(self._atom(problem, 0))

    def _passes(
        self, problem: Problem, tiling: Tiling, ragged: Ragged, maps: list[AnyMap]
    ) -> Iterator[Pass]:
        def staged(view: View, side: int, depth: int) -> StagedOperand:
            """`side` is 0 for A, and 1 for B."""
            count, size = problem.shape[side - 2], tiling[side]
            assert isinstance(size, int)
            halves = tiling.blocks if side else 1
            size, sharers = size // halves, tiling.cluster[1 - side] // halves
            lines = lines_of(problem, view, count, depth)
            is_along_k = self._is_along_k(problem, view, count, depth)
            operand = StagedOperand(
                *(Mapped(0, ()), size, Runtime(count), is_along_k, sharers),
                depth=self._depth // view.block[1],
                itemsize=view.itemsize,
                has_pairs=view.block[1] == 2,
                is_ragged=ragged == ("rows", "columns")[side],
            )
            if view.indices:
                gathered = Gathered(view.with_parts(View.generalised), Runtime(depth))
                return operand._replace(sharers=1, gathered=gathered)
            if view.windows:
                operand = operand._replace(longest_line=images.line_bytes(view))
                array, unfolded = images.mapped(lines, operand.box, maps)
                return operand._replace(array=array, unfolded=unfolded)
            (length, height), stored = operand.box, lines if is_along_k else lines.T
            array = stored.mapped(operand.box, maps, "start" if ragged == "depth" else None)
            if is_along_k and not operand.is_ragged:
                lines.mapped((length, (count - 1) % height + 1), maps)
            return operand._replace(array=array)

        for planes in self._sharing_a(problem):
            a, _, depth = problem.terms[planes[0]]
            left = staged(a, 0, depth)
            right = tuple(staged(problem.terms[plane].b.T, 1, depth) for plane in planes)
            atom, steps = self._atom(problem, planes[0]), -(-depth // self._depth)
            yield Pass(atom, left, right, tuple(planes), Runtime(steps))

    def _warp_tile(self, problem: Problem, tiling: Tiling, ragged: Ragged) -> WarpTile:
        is_free = self._has_tcgen05 and ragged != "columns"
        rows = blackwell.row_for_each_thread(problem, tiling, self._buffers) if is_free else None
        return rows or WarpTile(WARP_ROWS, tiling.columns)
