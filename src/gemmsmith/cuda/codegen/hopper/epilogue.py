"""Sets up a consumer warp's sinks: which rows it has, and how it reaches each of the views."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.accessors import Accessor
from gemmsmith.cuda.codegen.fragments import Fragments
from gemmsmith.cuda.codegen.hopper import tma
from gemmsmith.cuda.codegen.hopper.barriers import Barrier
from gemmsmith.cuda.codegen.hopper.config import (
    ITEMSIZE,
    MESSAGE_BYTES,
    SLAB_ROWS,
    WARP_ROWS,
    HopperConfig,
)
from gemmsmith.cuda.codegen.hopper.exchange import Mailboxes
from gemmsmith.cuda.codegen.hopper.heads import Section, sections_of
from gemmsmith.cuda.codegen.hopper.scheduler import Tile
from gemmsmith.cuda.codegen.hopper.subtiles import Box, Loads, StoreRing, Stores, Subtiles
from gemmsmith.cuda.codegen.sinks import Sink, Source, begin_run
from gemmsmith.cuda.codegen.states import ColumnStates, Output, RowStates, Split
from gemmsmith.ir import I32, I64, Span, Value
from gemmsmith.kernel.matrices import is_fixed

_EPILOGUE_REGISTERS = 48
"""About what one needs for itself. Loads run ahead in half of those that then remain."""
_TABLE_REGISTERS = 32


class WarpMemory:
    """The shared memory of consumer `warp`, in the block that has this `rank` along its rows."""

    def __init__(self, config: HopperConfig, shared: Value, warp: Value, rank: Value) -> None:
        self._plan = plan = config.shared
        self._columns = plan.subtile_bytes // (WARP_ROWS * ITEMSIZE)
        self.phases = ir.Variable(ir.constant(0, I32))
        """A bit for the barrier of each input's subtile, if not every tile uses them alike."""
        self._subtiles = shared + plan.subtiles_at + warp * (plan.subtiles * plan.subtile_bytes)
        first = plan.pipeline_barriers + warp * plan.warp_barriers
        self._barriers = Barrier(shared + plan.barriers_at)[first]
        self.mailboxes = None
        if plan.messages:
            messages = shared + plan.messages_at + warp * (plan.messages * MESSAGE_BYTES)
            barriers = self._barriers[plan.inputs * plan.input_subtiles]
            self.mailboxes = Mailboxes(messages, barriers, rank, plan.messages // 2)

    def for_outputs(self) -> Subtiles:
        return Subtiles(self._subtiles, self._plan.output_subtiles, self._columns)

    def for_input(self, number: int) -> tuple[Subtiles, Barrier]:
        plan, first = self._plan, number * self._plan.input_subtiles
        address = self._subtiles + (plan.output_subtiles + first) * plan.subtile_bytes
        return Subtiles(address, plan.input_subtiles, self._columns), self._barriers[first]


@contextmanager
def run_states(
    config: HopperConfig, words: Sequence[Value], first: Tile, top: Value
) -> Iterator[list[RowStates]]:
    """Each slab's states, if a run of tiles starts with this one. They are finished afterwards."""
    if config.order.run_columns is None:
        yield []
        return
    assert first.run is not None
    output, split = _output(config, words, first), Split(first.run.to(I64), first.column.to(I64))
    tile, slabs = config.warp_tile, range(config.tiling.slabs)
    starts = [_fragments(config, first, top + slab * SLAB_ROWS) for slab in slabs]
    states = [begin_run(output, tile, fragments, split, is_long=True) for fragments in starts]
    yield states
    for own in states:
        Sink(output, tile, own.fragments, None, 0, run=own).finish_run()


def _output(config: HopperConfig, words: Sequence[Value], tile: Tile) -> Output:
    return Output(config.problem, config.accesses, words, [x.to(I64) for x in tile.batch])


def _fragments(config: HopperConfig, tile: Tile, top: Value) -> Fragments:
    own, (rows, columns) = config.warp_tile, tile.bounds(config)
    fragments = Fragments.of(own, (top.to(I64), tile.column.to(I64)), Span(0, rows), columns)
    return replace(fragments, room=None) if config.has_whole_tiles else fragments


def _split(config: HopperConfig, tile: Tile, top: Value) -> Split:
    """Of a warp's rows. A ragged group may start inside another's, so it skips a number."""
    number = (top // WARP_ROWS).to(I64)
    if config.order.ragged == "rows" and tile.is_padding is not None:
        number += (tile.batch[0].to(I32) + tile.is_padding.to(I32)).to(I64)
    return Split(number, top.to(I64))


class TileEpilogue:
    """For a warp whose rows start at `top`. Make it before the main loop: its loads start here."""

    def __init__(
        self,
        config: HopperConfig,
        maps: Sequence[Value],
        words: Sequence[Value],
        memory: WarpMemory,
        tile: Tile,
        top: Value,
        runs: Sequence[RowStates],
    ) -> None:
        accumulators = (
            config.tiling.slabs * config.tiling.columns * config.problem.accumulators // 2
        )
        states = config.tiling.slabs * config.state_registers
        spare = max((config.registers[1] - accumulators - states - _EPILOGUE_REGISTERS) // 2, 8)
        self._sections = [
            _SectionEpilogue(section, maps, words, memory, runs, spare)
            for section in sections_of(config, tile, top)
        ]

    @property
    def errands(self) -> list[Callable[[], None]]:
        """Work that may be done, in order, while the tensor cores multiply."""
        return [errand for section in self._sections for errand in section.errands]

    def take(self, planes: Callable[[int], Sequence[Source]]) -> None:
        """`planes` gives the accumulators of a slab."""
        for section in self._sections:
            section.take(planes)


class _SectionEpilogue:
    """A sink for each head of each slab. Their loads run ahead in so many `spare` registers."""

    def __init__(
        self,
        section: Section,
        maps: Sequence[Value],
        words: Sequence[Value],
        memory: WarpMemory,
        runs: Sequence[RowStates],
        spare: int,
    ) -> None:
        self._section, self._config, self._memory = section, section.config, memory
        self._words, self._runs, self._spare = words, runs, spare
        config, (_, is_its, heads) = section.config, section
        self._order = [(x, head) for x in range(config.tiling.slabs) for head in range(len(heads))]
        self._ring = StoreRing(memory.for_outputs())
        self._planes = [
            [x and tma.Plane.of(x, maps, own.tile) for own in heads] for x in config.mapped
        ]
        self._loads: dict[int, Loads] = {}
        loaded = [x for sweep in config.problem.epilogue.sweeps for x in sweep.views("load")]
        for number, mapped in enumerate(config.mapped):
            if mapped and number in loaded:
                self._loads[number] = self._begin_loads(number, loaded.count(number))
        self._first = None if is_its is not None else self._sink(0, 0)
        if self._first:
            self._first.prefetch()

    def _is_table(self, view: int) -> bool:
        """Whether all the heads read one matrix, as in a rotation, and there is room for it."""
        mapped, has_room = self._config.mapped[view], self._spare >= _TABLE_REGISTERS
        is_shared = len(self._section.heads) > 1 and mapped and is_fixed(mapped.plane_steps[0], 0)
        return has_room and bool(is_shared)

    def _begin_loads(self, view: int, times: int) -> Loads:
        """Each sink reads the view so many `times`."""
        (config, is_its, heads), number = self._section, len(self._loads)
        subtiles, barriers = self._memory.for_input(number)
        boxes = [
            Box(plane, (heads[head].top, heads[head].tile.column), SLAB_ROWS * slab, across)
            for slab, head in self._order
            if not (head and self._is_table(view))
            for across in [*range(0, config.warp_tile.columns, subtiles.columns)] * times
            if (plane := self._planes[view][head])
        ]

        def earlier(slot: int, uses: int) -> Value:
            if is_its is None:
                return heads[0].tile.round * uses
            return self._memory.phases.value >> number * subtiles.slots + slot

        loads = Loads(boxes, config.problem.views[view].format, subtiles, barriers, earlier)
        loads.start(warps.is_elected() if is_its is None else warps.is_elected() & is_its)
        return loads

    @property
    def errands(self) -> list[Callable[[], None]]:
        """Only where nothing else hides the epilogue's waits, and no reduction needs registers."""
        config = self._config
        if not self._first or config.tiling.is_pingpong or config.problem.epilogue.reductions:
            return []
        is_alone = all(access == "TMA" for access in config.accesses)
        registers = (3 * self._spare // 2 if is_alone else self._spare) // max(len(self._loads), 1)
        each = (loads.errands(registers) for loads in self._loads.values())
        return [errand for together in zip(*each, strict=False) for errand in together]

    def take(self, planes: Callable[[int], Sequence[Source]]) -> None:
        section, slots = self._section, range(self._config.shared.input_subtiles)
        with nullcontext() if section.is_its is None else ir.when(section.is_its):
            tables = [loads for view, loads in self._loads.items() if self._is_table(view)]
            for slab, head in self._order:
                if head == 0:
                    starts = [table.place for table in tables]
                for table, start in zip(tables, starts, strict=True):
                    table.place = start
                sink = self._first if self._first and not slab else self._sink(slab, head)
                sink.take(section.parts(planes(slab), head))
            if section.is_its is not None:
                uses = (loads.uses(slot) for loads in self._loads.values() for slot in slots)
                self._memory.phases.value ^= sum(x % 2 << bit for bit, x in enumerate(uses))

    def _sink(self, slab: int, head: int) -> Sink:
        config, (tile, first_row) = self._config, self._section.heads[head]
        output, top = _output(config, self._words, tile), first_row + slab * SLAB_ROWS
        fragments = _fragments(config, tile, top)
        fragments = fragments.opaque_copy() if slab else fragments
        staged = {
            number: self._loads.get(number) or self._stores(output, number, head, top)
            for number, access in enumerate(config.accesses)
            if access in ("TMA", "shared memory")
        }
        exchange = self._memory.mailboxes.exchange if self._memory.mailboxes else None
        own, split, (stop, _) = config.warp_tile, _split(config, tile, top), tile.bounds(config)
        columns = ColumnStates(output, own, split, tile.column.to(I64), stop, is_carried=False)
        run = self._runs[slab] if self._runs else None
        return Sink(output, own, fragments, columns, self._spare, 0, staged, exchange, run)

    def _stores(self, output: Output, number: int, head: int, top: Value) -> Accessor:
        view, ring, (tile, _) = output.problem.views[number], self._ring, self._section.heads[head]
        if plane := self._planes[number][head]:
            return Stores(view.format, ring, tile.column, partial(ring.send, plane, top))
        matrix, shape = view.matrix(output.buffer, output.batch), tile.bounds(self._config)
        return Stores(view.format, ring, tile.column, partial(ring.copy, matrix, shape, top))
