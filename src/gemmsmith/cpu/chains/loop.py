"""The loop of every chain: a tile of rows goes along its keys, as `kernel.chains` describes."""

from __future__ import annotations

import math
from dataclasses import replace

from gemmsmith import ir
from gemmsmith.cpu.chains.forms import Form, KeysInLanes, RowsInLanes, fill
from gemmsmith.cpu.chains.planner import ChainConfig
from gemmsmith.cpu.codegen.packing import pack
from gemmsmith.cpu.codegen.sweeps import RowSweep
from gemmsmith.cpu.threads.protocol import Worker
from gemmsmith.graph.dtypes import INT64, DType
from gemmsmith.ir import Int, Span, Value, blocks, loop
from gemmsmith.kernel.chains import UNCHANGED, Coordinate, Stage, Statistic, Tile
from gemmsmith.kernel.epilogue import Epilogue
from gemmsmith.kernel.formats import format_of
from gemmsmith.kernel.matrices import Matrix, coordinates
from gemmsmith.kernel.program import Instruction
from gemmsmith.kernel.views import View


def chain_loop(config: ChainConfig, worker: Worker, first: Value, stop: Value) -> None:
    """Compute the cells from `first` to `stop`."""
    problem = config.problem
    with loop(first, stop) as cell:
        *batch, number = coordinates(cell, (*problem.shape[:-2], config.down))
        work = _Cell(config, worker, batch, number)
        with ir.when(not problem.is_repeated or work.range()[-1] != UNCHANGED):
            work.compute()


class _Cell:
    """Generates the work on one tile of rows."""

    def __init__(
        self, config: ChainConfig, worker: Worker, batch: list[Value], number: Int
    ) -> None:
        self.config, self.problem, self.worker = config, config.problem, worker
        self.batch, self.number = batch, number
        start = number * self.problem.tile_rows
        self.rows = Span(start, ir.lesser(self.problem.rows - start, self.problem.tile_rows))
        form = RowsInLanes if config.has_rows_in_lanes else KeysInLanes
        self.form: Form = form(config, worker.scratch.pointer(), self.rows.size)

    def compute(self) -> None:
        problem, form = self.problem, self.form
        lengths = [*(term.depth for term in problem.firsts), *(x.width for x in problem.seconds)]
        operands = [self._matrix(term.b.T) for term in problem.firsts]
        operands += [self._matrix(second.b) for second in problem.seconds]

        def block(number: int, keys: Span) -> Matrix:
            source, region = operands[number].at(keys.start, 0), self.config.scratch.blocks[number]
            if region is None:
                return source
            pack(self.config.atom, source, form.matrix(region), keys.size, lengths[number])
            return form.matrix(region)

        form.begin([self._matrix(term.a).at(self.rows.start, 0) for term in problem.firsts])
        fill(form.peaks, 1, problem.tile_rows, self.config.atom, -math.inf)
        fill(form.totals, 1, problem.tile_rows, self.config.atom, 0)
        visited, whole = self._keys()
        with blocks(visited, problem.tile_keys) as keys:
            self.worker.poll(problem.tile_rows * problem.tile_keys * (sum(lengths) + 16))
            for number in range(len(problem.firsts)):
                form.multiply_first(number, block(number, keys), keys.size)
            self._run_middle(keys, whole)
            if problem.is_online or problem.needs_total:
                form.weigh(keys.size)
            for number in range(len(problem.seconds)):
                form.multiply_second(number, block(len(problem.firsts) + number, keys), keys.size)
        for number, second in enumerate(problem.seconds):
            self._run_epilogue(second.epilogue, [form.finished(number)], second.width)
        self._run_epilogue(problem.row_epilogue, [], 1)

    def range(self) -> list[Value]:
        assert self.problem.ranges is not None
        table = self._matrix(self.problem.ranges)
        return [table.load(self.number, i).to(ir.I64) for i in range(4)]

    def _keys(self) -> tuple[Span, Span | None]:
        """Those to visit, and those that no row masks."""
        problem, whole = self.problem, None
        first: Int = 0
        stop: Int = problem.keys
        if problem.ranges:
            first, low, high, stop = self.range()
            whole = Span(low, high - low)
        if not isinstance(problem.split_keys, int):
            start = self.batch[0] * problem.split_keys
            first, stop = ir.greater(first, start), ir.lesser(stop, start + problem.split_keys)
        return Span(first, stop - first), whole

    def _run_middle(self, keys: Span, whole: Span | None) -> None:
        def run(stage: Stage) -> None:
            operands = [self._operand(x, keys.start) for x in stage.operands]
            self.form.run_middle(_with_roundings(stage, self.problem.dtype), operands, keys.size)

        if whole is None:
            run(self.problem.middle)
            return
        with ir.branch((keys.start >= whole.start) & (keys.start < whole.stop)) as arms:
            for arm, stage in zip(arms, (self.problem.whole, self.problem.middle), strict=True):
                with arm:
                    run(stage)

    def _run_epilogue(self, stage: Stage, sums: list[Matrix], width: int) -> None:
        operands, lanes = [self._operand(x, 0) for x in stage.operands], self.config.atom.lanes
        with loop(self.rows.size if stage.instructions else 0) as row:
            epilogue = Epilogue(stage.instructions, [x.at(row, 0) for x in operands])
            sweep = RowSweep(epilogue, [x.at(row, 0) for x in sums])
            with loop(width - width % lanes, step=lanes) as column:
                sweep.finish(column, lanes)
            if rest := width % lanes:
                sweep.finish(width - rest, *((lanes, rest) if rest > 1 else (1, None)))

    def _operand(self, operand: View | Coordinate | Tile | Statistic, column: Int) -> Matrix:
        """A matrix that starts at the tile's first row, and at this column."""
        if isinstance(operand, Tile):
            return self.form.tile(operand.number)
        if isinstance(operand, Statistic):
            row = self.form.peaks if operand.name == "peak" else self.form.totals
            return replace(row, row_stride=row.itemsize, column_stride=0)
        if isinstance(operand, Coordinate):
            strides = [0] * len(self.problem.shape)
            strides[operand.axis] = INT64.itemsize
            operand = View(0, format_of(INT64), tuple(strides), is_ruler=True)
        return self._matrix(operand).at(self.rows.start, column)

    def _matrix(self, view: View) -> Matrix:
        return view.matrix(self.worker.buffer, self.batch)


def _with_roundings(stage: Stage, dtype: DType) -> tuple[Instruction, ...]:
    """A tile has the accumulators' dtype, so each weight is first rounded to its own."""
    steps = [step for step in stage.instructions if step.op != "store"]
    stores = []
    for step in stage.instructions[len(steps) :]:
        steps.append(Instruction("round", step.dtype, step.inputs))
        steps.append(Instruction("cast", dtype, (len(steps) - 1,)))
        stores.append(step._replace(inputs=(len(steps) - 1,)))
    return (*steps, *stores)
