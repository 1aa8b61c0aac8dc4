"""Sets up a consumer warp's sinks: which rows it has, and how it reaches each of the views."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from gemmsmith.cuda.codegen.accessors import Accessor
from gemmsmith.cuda.codegen.fragments import Fragments
from gemmsmith.cuda.codegen.hopper import tma
from gemmsmith.cuda.codegen.hopper.barriers import Barrier
from gemmsmith.cuda.codegen.hopper.config import MESSAGE_BYTES, SLAB_ROWS, WARP_ROWS, HopperConfig
from gemmsmith.cuda.codegen.hopper.exchange import Mailboxes
from gemmsmith.cuda.codegen.hopper.scheduler import Tile
from gemmsmith.cuda.codegen.hopper.subtiles import Loads, StoreRing, Stores, Subtiles
from gemmsmith.cuda.codegen.sinks import Sink, Source, begin_run
from gemmsmith.cuda.codegen.states import ColumnStates, Output, RowStates, Split
from gemmsmith.ir import I64, Span, Value

_EPILOGUE_REGISTERS = 48
"""About what one needs for itself. Loads run ahead in half of those that then remain."""


class WarpMemory:
    """The shared memory of consumer `warp`, in the block that has this `rank` along its rows."""

    def __init__(self, config: HopperConfig, shared: Value, warp: Value, rank: Value) -> None:
        plan, self._tiling = config.shared, config.tiling
        self._plan = plan
        self._subtiles = shared + plan.subtiles_at + warp * (plan.subtiles * plan.subtile_bytes)
        first = plan.pipeline_barriers + warp * plan.warp_barriers
        self._barriers = Barrier(shared + plan.barriers_at)[first]
        self.mailboxes = None
        if plan.messages:
            messages = shared + plan.messages_at + warp * (plan.messages * MESSAGE_BYTES)
            barriers = self._barriers[plan.inputs * plan.input_subtiles]
            self.mailboxes = Mailboxes(messages, barriers, rank, plan.messages // 2)

    def for_outputs(self) -> Subtiles:
        return Subtiles(self._subtiles, self._plan.output_subtiles, self._tiling)

    def for_input(self, number: int) -> tuple[Subtiles, Barrier]:
        plan, first = self._plan, number * self._plan.input_subtiles
        address = self._subtiles + (plan.output_subtiles + first) * plan.subtile_bytes
        return Subtiles(address, plan.input_subtiles, self._tiling), self._barriers[first]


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
        self._config, self._memory, self._top, self._left = config, memory, top, tile.column
        problem, self._output, self._runs = config.problem, _output(config, words, tile), runs
        self._tile, self._bounds = tile, tile.bounds(config)
        self._ring = StoreRing(memory.for_outputs())
        self._planes = [x and tma.Plane.of(x, maps, tile) for x in config.mapped]
        self._loads: dict[int, Loads] = {}
        loaded = [number for sweep in problem.epilogue.sweeps for number in sweep.views("load")]
        for number, plane in enumerate(self._planes):
            if plane and (times := loaded.count(number)):
                room, format = memory.for_input(len(self._loads)), problem.views[number].format
                corner = top, tile.column
                self._loads[number] = Loads(plane, format, *room, corner, times, tile.round)
                self._loads[number].start()
        self._first = self._sink(0)
        self._first.prefetch()

    def take(self, planes: Callable[[int], Sequence[Source]]) -> None:
        """`planes` gives the accumulators of a slab."""
        for slab in range(self._config.tiling.slabs):
            (self._sink(slab) if slab else self._first).take(planes(slab))

    def _sink(self, slab: int) -> Sink:
        config, output, top = self._config, self._output, self._top + slab * SLAB_ROWS
        tile = config.warp_tile
        fragments = _fragments(config, self._tile, top)
        fragments = fragments.opaque_copy() if slab else fragments
        staged = {
            number: self._loads.get(number) or self._stores(number, top)
            for number, access in enumerate(config.accesses)
            if access in ("TMA", "shared memory")
        }
        exchange = self._memory.mailboxes.exchange if self._memory.mailboxes else None
        split = Split((top // WARP_ROWS).to(I64), top.to(I64))
        columns = ColumnStates(output, tile, split, self._left.to(I64), is_carried=False)
        tiling = config.tiling
        taken = (
            tiling.slabs * tiling.columns * config.problem.accumulators // 2 + _EPILOGUE_REGISTERS
        )
        spare = max((config.registers[1] - taken - tiling.slabs * config.state_registers) // 2, 8)
        run = self._runs[slab] if self._runs else None
        return Sink(output, tile, fragments, columns, spare, 0, staged, exchange, run)

    def _stores(self, number: int, top: Value) -> Accessor:
        output, ring = self._output, self._ring
        view = output.problem.views[number]
        if plane := self._planes[number]:
            return Stores(view.format, ring, self._left, partial(ring.send, plane, top))
        matrix, shape = view.matrix(output.buffer, output.batch), self._bounds
        return Stores(view.format, ring, self._left, partial(ring.copy, matrix, shape, top))
