"""Plans a chain's kernel: which chains it takes, the keys of a step, and its shared memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from gemmsmith.cuda.codegen.chains.config import (
    LONGEST,
    CellOrder,
    ChainConfig,
    ChainStorage,
    KeyTiling,
    Link,
    Reach,
    Stream,
)
from gemmsmith.cuda.codegen.hopper.atoms import Atom
from gemmsmith.cuda.codegen.hopper.config import (
    ITEMSIZE,
    SLAB_ROWS,
    WARP_ROWS,
    FastDivmod,
    Mapped,
    Pass,
    StagedOperand,
    Tiling,
)
from gemmsmith.cuda.codegen.warps import WARP
from gemmsmith.cuda.launches import SHARED_BYTES, AnyMap
from gemmsmith.cuda.plan import ampere, middles
from gemmsmith.cuda.plan.kernels import ALIGNED, Buffers, KernelPlan, Scratch
from gemmsmith.cuda.plan.operands import for_tma
from gemmsmith.cuda.plan.tensor_maps import Lines
from gemmsmith.cuda.targets import Target
from gemmsmith.graph.dtypes import FLOAT32
from gemmsmith.kernel.chains import ChainProblem, ChainSizes, ChainTiling, Stage
from gemmsmith.kernel.parameters import Runtime
from gemmsmith.kernel.problem import Problem, ReductionSplits
from gemmsmith.kernel.program import Program
from gemmsmith.kernel.views import View

_STEPS = (128, 64, 32)
"""The keys that a step may take. With fewer than 128, the first products wait for shared memory."""

_WIDEST = 256
"""The greatest depth, and the most columns that the second products may have in all."""

_TILE_REGISTERS = 200
"""Of a consumer's 240, those for its accumulators, its weights and the middle's loads."""

_MOST_STAGES = 4
_SECTION_BYTES = 16 << 20
"""The keys of the matrices that are in flight together stay in L2 if they take so much."""

_CELL_STEPS, _MERGE_STEPS = 2, 6
"""Estimates of what starting and ending a cell costs, and merging splits, in the longest steps."""


def chain_tiling(sizes: ChainSizes, target: Target, ignores_batch: bool) -> ChainTiling | None:
    """None if the kernel cannot take it. If it `ignores_batch`, other rows change no row's bits."""
    *batch, rows, keys = sizes.shape
    widths = sum(map(_padded, sizes.widths))
    if not (
        target.architecture.has_wgmma
        and sizes.dtype == FLOAT32
        and {x.name for x in sizes.operands} in ({"float16"}, {"bfloat16"})
        and min(*sizes.shape, *sizes.depths, *sizes.widths) > 0
        and max(*sizes.depths, widths) <= _WIDEST
        and max(keys, rows, math.prod(batch) * -(-rows // SLAB_ROWS)) < LONGEST // 2
    ):
        return None
    height = SLAB_ROWS * (1 + (rows > SLAB_ROWS))
    cells = math.prod(batch) * -(-rows // height)
    split_keys = 0 if ignores_batch else _split_keys(cells, keys, target.room_for(1))
    return ChainTiling(height, _STEPS[-1], split_keys)


def _split_keys(cells: int, keys: int, blocks: int) -> int:
    """Few cells share out their keys, so that every multiprocessor has some to read."""
    steps = -(-keys // _STEPS[0])

    def time(splits: int) -> int:
        waves = -(-cells * splits // blocks)
        return waves * (-(-steps // splits) + _CELL_STEPS) + _MERGE_STEPS * (splits > 1)

    counts = [min(max(waves * blocks // cells, 1), steps) for waves in (0, 1, 2, 4)]
    best = min(counts, key=time)
    return -(-steps // best) * _STEPS[0] if best > 1 else 0


def _padded(size: int) -> int:
    """As lines of 32, 64 or 128 bytes hold it."""
    return 16 if size <= 16 else -(-size // 32) * 32


class Planner:
    """Operands that TMA cannot take are first copied, by kernels of their own."""

    def __init__(self, problem: ChainProblem, target: Target, buffers: Buffers) -> None:
        self._target, self._buffers = target, buffers
        self._copies: list[KernelPlan] = []
        self._problem = middles.prepared(self._loadable(problem))
        shape = self._problem.shape
        self._middle_reaches = tuple(self._reaches(self._problem.middle, shape))
        self._tickets: int | None = None
        if problem.ranges and self._cells > target.room_for(1):
            self._tickets = buffers.add(Scratch(8, is_zeroed=True))

    def plan(self) -> list[KernelPlan]:
        return [*self._copies, next(filter(None, map(self.kernel, self.tilings())))]

    def tilings(self) -> list[KeyTiling]:
        """Those that the registers allow, the most promising first. The last needs the fewest."""
        problem = self._problem
        options = [
            KeyTiling(problem.tile_rows // SLAB_ROWS, keys, overlaps)
            for keys in _STEPS
            for overlaps in (True, False)
            if keys == _STEPS[-1] or 2 * problem.keys > keys
        ]
        return [x for x in options[:-1] if self._registers(x) <= _TILE_REGISTERS] + options[-1:]

    def kernel(self, tiling: KeyTiling) -> KernelPlan | None:
        """None if shared memory is too small for it."""
        problem, maps = self._problem, list[AnyMap]()
        streams, firsts, seconds = self._links(tiling, maps)
        if (shared := self._shared(tiling, streams, firsts, seconds)) is None:
            return None
        widths = [*(second.width for second in problem.seconds), 1]
        reaches = tuple(
            tuple(self._reaches(stage, (*problem.shape[:-1], width), maps))
            for stage, width in zip(problem.epilogues, widths, strict=True)
        )
        room = self._target.room_for(1)
        blocks = min(self._cells, room)
        config = ChainConfig(
            *(self._target.architecture, problem.for_any_size(), tiling, streams, firsts, seconds),
            order=self._order(streams),
            shared=shared,
            middle_reaches=self._middle_reaches,
            epilogue_reaches=reaches,
            has_whole_tiles=problem.keys % tiling.keys == 0,
            overlaps_next=Runtime(4 * blocks > 3 * room),
        )
        family = f"chain of {firsts[0].product.atom.opcode(tiling.keys)}"
        return KernelPlan(config, family, blocks, tiling.threads, shared.nbytes, maps=tuple(maps))

    @property
    def _down(self) -> int:
        return -(-self._problem.rows // self._problem.tile_rows)

    @property
    def _cells(self) -> int:
        return self._problem.matrices * self._down

    def _loadable(self, problem: ChainProblem) -> ChainProblem:
        known: list[tuple[Lines, View]] = []

        def loadable(view: View, count: int, length: int) -> View:
            lines = Lines(view, (*problem.shape[:-2], count, length))
            for earlier, found in known:
                if earlier == lines:
                    return found
            found, copy = for_tma(_with_unit_strides(lines), "either", self._buffers)
            if copy:
                architecture = self._target.architecture
                self._copies.append(ampere.plan(copy, architecture, self._buffers, False))
            known.append((lines, found))
            return found

        rows, keys = problem.shape[-2:]
        firsts = tuple(
            x._replace(a=loadable(x.a, rows, x.depth), b=loadable(x.b.T, keys, x.depth).T)
            for x in problem.firsts
        )
        seconds = tuple(x._replace(b=loadable(x.b, keys, x.width)) for x in problem.seconds)
        return replace(problem, firsts=firsts, seconds=seconds)

    def _registers(self, tiling: KeyTiling) -> int:
        problem, slab = self._problem, tiling.keys // 2
        sums = sum(_padded(second.width) for second in problem.seconds) // 2
        tiles = max(len(problem.firsts), problem.tiles) * slab
        weights = problem.tiles * slab // 2 * tiling.overlaps
        loads = 0
        for view, reach in zip(problem.middle.operands, self._middle_reaches, strict=True):
            if isinstance(view, View) and view.column_stride and not view.is_ruler:
                words = -(-view.itemsize // 4)
                pair = -(-view.itemsize // 2) if reach == "vectors" else 2 * words
                loads += pair * slab // 2 if view.row_stride else words * tiling.keys // WARP
        return sums + tiles + weights + loads

    def _links(
        self, tiling: KeyTiling, maps: list[AnyMap]
    ) -> tuple[tuple[Stream, ...], tuple[Link, ...], tuple[Link, ...]]:
        """An array that several products read goes by only once."""
        problem, format = self._problem, self._problem.firsts[0].a.format
        batch, atom = problem.shape[:-2], Atom(format, format, tiling.keys)
        streams: list[Stream] = []
        arrays: list[Lines] = []

        def staged(lines: Lines, size: int) -> StagedOperand:
            """`size` of its rows, with their columns as K."""
            is_along_k, depth = lines.fit_tma(self._buffers), _padded(lines.shape[-1])
            operand = StagedOperand(Mapped(0, ()), size, size, is_along_k, 1, depth, ITEMSIZE)
            return operand._replace(
                array=(lines if is_along_k else lines.T).mapped(operand.box, maps)
            )

        def stream(view: View, length: int, is_early: bool) -> tuple[StagedOperand, int]:
            if (lines := Lines(view, (*batch, problem.keys, length))) not in arrays:
                operand = staged(lines, tiling.keys)
                streams.append(Stream(operand if is_early else _turned(operand), is_early))
                arrays.append(lines)
            found = streams[number := arrays.index(lines)]
            return found.operand if found.is_early == is_early else _turned(found.operand), number

        firsts, seconds = [], []
        for view, b, depth in problem.firsts:
            a = staged(Lines(view, (*batch, problem.rows, depth)), SLAB_ROWS)
            operand, number = stream(b.T, depth, is_early=True)
            firsts.append(Link(Pass(atom, a, (operand,), (), -(-depth // atom.step)), number))
        for second in problem.seconds:
            operand, number = stream(second.b, second.width, is_early=False)
            steps = tiling.keys // atom.step
            seconds.append(Link(Pass(atom, operand, (operand,), (), steps), number))
        return tuple(streams), tuple(firsts), tuple(seconds)

    def _shared(
        self,
        tiling: KeyTiling,
        streams: tuple[Stream, ...],
        firsts: tuple[Link, ...],
        seconds: tuple[Link, ...],
    ) -> ChainStorage | None:
        """The least that keeps the loads ahead, then a second subtile, and then more stages."""
        held = {x.stream for x in firsts} & {x.stream for x in seconds} if tiling.overlaps else ()
        rings = [(x.operand.nbytes, 2 + (number in held)) for number, x in enumerate(streams)]
        rings.append((tiling.consumers * sum(x.product.a.nbytes for x in firsts), 1))
        subtile = max(Tiling(SLAB_ROWS, x.product.columns, 1).subtile_bytes for x in seconds)
        plan = ChainStorage(tuple(rings), 4 * tiling.consumers, 1, subtile)
        if plan.nbytes > SHARED_BYTES:
            return None
        if (larger := plan._replace(subtiles=2)).nbytes <= SHARED_BYTES:
            plan = larger
        for most in range(3, _MOST_STAGES + 1):
            for number, (nbytes, stages) in enumerate(plan.rings):
                is_wanted = stages < (most if number < len(streams) else 2)
                grown = *plan.rings[:number], (nbytes, stages + 1), *plan.rings[number + 1 :]
                if is_wanted and (larger := plan._replace(rings=grown)).nbytes <= SHARED_BYTES:
                    plan = larger
        return plan

    def _reaches(
        self, stage: Stage, shape: tuple[int, ...], maps: list[AnyMap] | None = None
    ) -> Iterator[Reach]:
        """With `maps`, one matrix of 16-bit values may be stored by TMA."""
        sized = Problem(shape, FLOAT32, (), (), Program(()), (), ReductionSplits())
        stored = {step.detail for step in stage.instructions if step.op == "store"}
        for number, view in enumerate(stage.operands):
            if not isinstance(view, View):
                yield None
                continue
            # TMA writes whole groups of 16 bytes, even at the end of a line.
            is_even = view.itemsize == ITEMSIZE and not shape[-1] * ITEMSIZE % ALIGNED
            lines = Lines(view, shape)
            if maps is not None and number in stored and is_even and lines.fit_tma(self._buffers):
                columns = Tiling(SLAB_ROWS, _padded(shape[-1]), 1).subtile_columns
                yield lines.mapped((columns, WARP_ROWS), maps)
                maps = None
            else:
                yield self._buffers.direct_access(view, sized, lanes=2)

    def _order(self, streams: tuple[Stream, ...]) -> CellOrder:
        problem, height = self._problem, 1
        if problem.ranges:
            each_key = ITEMSIZE * sum(
                x.operand.depth if x.is_early else x.operand.size for x in streams
            )
            most = max(_SECTION_BYTES // (each_key * problem.keys), 1)
            height = -(-problem.matrices // -(-problem.matrices // most))
        return CellOrder(
            Runtime(self._cells),
            Runtime(self._down),
            tuple(map(FastDivmod.of, problem.shape[1:-2])),
            section=FastDivmod.of(height * self._down),
            height=FastDivmod.of(height),
            last_height=FastDivmod.of(problem.matrices % height or height),
            whole_sections=Runtime(problem.matrices // height),
            tickets=self._tickets,
        )


def _turned(operand: StagedOperand) -> StagedOperand:
    """The same stage, with its other axis as K."""
    size, depth = operand.depth, operand.size
    return operand._replace(size=size, extent=size, depth=depth, is_along_k=not operand.is_along_k)


def _with_unit_strides(lines: Lines) -> Lines:
    """Any stride is right for an axis of length 1, and TMA needs a contiguous one."""
    view, pairs = lines.view, zip(lines.shape[-2:], lines.view.strides[-2:], strict=True)
    last = (view.itemsize if size == 1 else stride for size, stride in pairs)
    return lines._replace(view=replace(view, strides=(*view.strides[:-2], *last)))
