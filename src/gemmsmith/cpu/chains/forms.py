"""The two ways in which a chain's tile lies in vectors.

With its rows in the lanes, both products broadcast the keys' operands from where they are, and a
maximum or a sum along a row takes no shuffle. That needs enough rows to fill the vectors.
"""

from __future__ import annotations

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from gemmsmith import ir
from gemmsmith.cpu.chains.planner import ChainConfig
from gemmsmith.cpu.chains.products import multiply_dots, multiply_outer
from gemmsmith.cpu.codegen.atoms import Atom, DistanceAtom
from gemmsmith.cpu.codegen.config import Region
from gemmsmith.cpu.codegen.packing import pack
from gemmsmith.cpu.codegen.sweeps import RowSweep
from gemmsmith.ir import Int, Pointer, Span, Value, Variable, blocks, loop
from gemmsmith.kernel.epilogue import Epilogue
from gemmsmith.kernel.formats import format_of
from gemmsmith.kernel.matrices import Matrix, is_fixed
from gemmsmith.kernel.operators import apply
from gemmsmith.kernel.program import Instruction
from gemmsmith.kernel.rulers import Ruler

_maximum = partial(apply, "maximum")


class Form(ABC):
    """Generates the steps of the loop. Each `b` is a block of keys by a depth or a width."""

    def __init__(self, config: ChainConfig, scratch: Pointer, rows: Int) -> None:
        self.config, self.problem, self.atom = config, config.problem, config.atom
        self.scratch, self.rows, self.registers = scratch, rows, config.target.registers
        regions = config.scratch.a, config.scratch.tiles, config.scratch.sums
        self.a, self.tiles, self.sums = ([self.matrix(x) for x in each] for each in regions)
        statistics = self.matrix(config.scratch.statistics)
        self.peaks, self.totals, self.factors = (statistics.at(i, 0) for i in range(3))
        element = self.atom.type.scalar
        self.scale = ir.as_value(self.problem.scale).to(element.signed).view(element)

    def matrix(self, region: Region) -> Matrix:
        return region.matrix(self.scratch, format_of(self.problem.dtype))

    @abstractmethod
    def begin(self, a: Sequence[Matrix]) -> None:
        """Take the tile's rows of the first products, and clear the sums."""

    @abstractmethod
    def multiply_first(self, number: int, b: Matrix, keys: Int) -> None: ...

    @abstractmethod
    def tile(self, number: int) -> Matrix:
        """As rows by keys."""

    @abstractmethod
    def run_middle(
        self, steps: Sequence[Instruction], operands: Sequence[Matrix], keys: Int
    ) -> None: ...

    @abstractmethod
    def weigh(self, keys: Int) -> None:
        """Add the first tile to the totals. Online, first turn its scores into weights."""

    @abstractmethod
    def multiply_second(self, number: int, b: Matrix, keys: Int) -> None: ...

    @abstractmethod
    def finished(self, number: int) -> Matrix:
        """A second product, with contiguous rows."""

    def _first_atom(self, number: int) -> Atom:
        return DistanceAtom(**vars(self.atom)) if number in self.problem.distances else self.atom

    def _raise_peaks(self, row: Int, highest: Value) -> Value:
        """From this row on. Scales their totals to match, and gives what to take off a score."""
        before = self.peaks.load(0, row, highest.type.lanes)
        self.peaks.store(0, row, peak := _maximum(before, highest))
        shift = ir.select(peak == -math.inf, 0, peak)
        self.factors.store(0, row, factor := self._weight(before, shift))
        self.totals.store(0, row, self.totals.load(0, row, highest.type.lanes) * factor)
        return shift

    def _weight(self, score: Value, shift: Value) -> Value:
        return ir.math.exp_nonpositive((score - shift) * self.scale)

    def _add_to_totals(self, row: Int, total: Value) -> None:
        self.totals.store(0, row, self.totals.load(0, row, total.type.lanes) + total)


class RowsInLanes(Form):
    """Everything with rows is transposed, and padded to a whole tile of them."""

    def begin(self, a: Sequence[Matrix]) -> None:
        problem = self.problem
        for source, packed, term in zip(a, self.a, problem.firsts, strict=True):
            with ir.when(self.rows < problem.tile_rows):  # stale bits could be slow subnormals
                fill(packed, term.depth, problem.tile_rows, self.atom, 0)
            pack(self.atom, source.T, packed, term.depth, self.rows)
        for sums, second in zip(self.sums, problem.seconds, strict=True):
            fill(sums, second.width, problem.tile_rows, self.atom, 0)

    def multiply_first(self, number: int, b: Matrix, keys: Int) -> None:
        sizes = keys, self.problem.tile_rows, self.problem.firsts[number].depth
        operands = b, self.a[number], self.tiles[number]
        multiply_outer(self._first_atom(number), self.registers, *operands, *sizes)

    def tile(self, number: int) -> Matrix:
        return replace(self.tiles[number], panel_width=0).T

    def run_middle(
        self, steps: Sequence[Instruction], operands: Sequence[Matrix], keys: Int
    ) -> None:
        stored = {step.detail for step in steps if step.op == "store"}
        regions, staged = iter(self.config.scratch.views), []
        for number, source in enumerate(x.T for x in operands):
            if not (number in stored or source.has_uniform_rows or isinstance(source, Ruler)):
                source = self._packed(source, next(regions), keys)
            staged.append(source)
        lanes = min(2 * self.atom.lanes, self.problem.tile_rows)
        _sweep(tuple(steps), tuple(staged), tuple(self.tiles), keys, self.problem.tile_rows, lanes)

    def _packed(self, source: Matrix, region: Region, keys: Int) -> Matrix:
        is_one_line = is_fixed(source.row_stride, 0)
        stride = 0 if is_one_line else self.problem.tile_rows * source.itemsize
        target = Matrix(self.scratch + region.offset, source.format, stride, source.itemsize)
        pack(self.atom, source, target, 1 if is_one_line else keys, self.rows)
        return target

    def weigh(self, keys: Int) -> None:
        tile, lanes, is_online = self.tiles[0], self.problem.tile_rows, self.problem.is_online
        if is_online:
            highest = Variable(tile.load(0, 0, lanes))
            with loop(1, keys) as key:
                highest.value = _maximum(highest.value, tile.load(key, 0, lanes))
            shift = self._raise_peaks(0, highest.value)
        total = Variable(ir.constant(0, self.atom.type.vector(lanes)))
        with loop(keys) as key:
            weights = tile.load(key, 0, lanes)
            if is_online:
                tile.store(key, 0, weights := self._weight(weights, shift))
            total.value += weights
        self._add_to_totals(0, total.value)

    def multiply_second(self, number: int, b: Matrix, keys: Int) -> None:
        second = self.problem.seconds[number]
        factors = replace(self.factors, row_stride=0) if self.problem.is_online else 1
        operands = b.T, self.tiles[second.tile], self.sums[number]
        sizes = second.width, self.problem.tile_rows, keys
        multiply_outer(self.atom, self.registers, *operands, *sizes, factors)

    def finished(self, number: int) -> Matrix:
        source = replace(self.sums[number], panel_width=0).T
        target = self.matrix(self.config.scratch.views[-1])
        pack(self.atom, source, target, self.rows, self.problem.seconds[number].width)
        return target


class KeysInLanes(Form):
    """For a few rows, which are all that a matrix has. The keys' operands go by only once."""

    def begin(self, a: Sequence[Matrix]) -> None:
        for source, packed, term in zip(a, self.a, self.problem.firsts, strict=True):
            pack(self.atom, source, packed, self.rows, term.depth)
        for sums, second in zip(self.sums, self.problem.seconds, strict=True):
            fill(sums, self.problem.tile_rows, second.width, self.atom, 0)

    def multiply_first(self, number: int, b: Matrix, keys: Int) -> None:
        sizes = self.problem.tile_rows, keys, self.problem.firsts[number].depth
        operands = self.a[number], b.T, self.tiles[number]
        multiply_dots(self._first_atom(number), self.registers, *operands, *sizes)

    def tile(self, number: int) -> Matrix:
        return self.tiles[number]

    def run_middle(
        self, steps: Sequence[Instruction], operands: Sequence[Matrix], keys: Int
    ) -> None:
        _sweep(tuple(steps), tuple(operands), tuple(self.tiles), self.rows, keys, self.atom.lanes)

    def weigh(self, keys: Int) -> None:
        tile, lanes, is_online = self.tiles[0], self.problem.tile_keys, self.problem.is_online
        with loop(self.rows) as row:
            nothing = -math.inf if is_online else 0
            weights = ir.select(ir.first_lanes(keys, lanes), tile.load(row, 0, lanes), nothing)
            if is_online:
                shift = self._raise_peaks(row, ir.fold(weights, _maximum))
                tile.store(row, 0, weights := self._weight(weights, shift))
            self._add_to_totals(row, ir.fold(weights, operator.add))

    def multiply_second(self, number: int, b: Matrix, keys: Int) -> None:
        second = self.problem.seconds[number]
        factors = replace(self.factors, row_stride=0).T if self.problem.is_online else 1
        operands = self.tiles[second.tile], b, self.sums[number]
        sizes = self.problem.tile_rows, second.width, keys
        multiply_outer(self.atom, self.registers, *operands, *sizes, factors)

    def finished(self, number: int) -> Matrix:
        return self.sums[number]


def fill(target: Matrix, lines: int, length: int, atom: Atom, value: float) -> None:
    with loop(lines) as line:
        for column in range(0, length, atom.lanes):
            target.store(line, column, ir.constant(value, atom.type))


@ir.subroutine
def _sweep(
    steps: Sequence[Instruction],
    operands: Sequence[Matrix],
    products: Sequence[Matrix],
    lines: Int,
    length: Int,
    lanes: int,
) -> None:
    """Run the middle along each line. A `length` that is known is a multiple of the `lanes`."""
    with loop(lines) as line:
        epilogue = Epilogue(steps, [x.at(line, 0) for x in operands])
        sweep = RowSweep(epilogue, [x.at(line, 0) for x in products])
        with blocks(Span(0, length), lanes) as part:
            sweep.finish(part.start, lanes, None if isinstance(length, int) else part.size)
