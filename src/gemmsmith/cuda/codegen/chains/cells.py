"""The producer chooses each of a block's cells, and tells the consumers through shared memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.chains.config import ChainConfig
from gemmsmith.cuda.codegen.hopper import tma
from gemmsmith.cuda.codegen.hopper.config import Mapped
from gemmsmith.cuda.codegen.hopper.rings import Ring
from gemmsmith.cuda.codegen.hopper.scheduler import Tile, divided
from gemmsmith.ir import I32, I64, U32, Int, Pointer, Value, Variable, gpu
from gemmsmith.kernel.matrices import Matrix, is_fixed
from gemmsmith.kernel.views import View

_WORD = I32.itemsize


class Cell(NamedTuple):
    """A tile of rows. It visits the keys from `first` to `stop`, and some of those need no mask."""

    matrix: Value
    row: Value
    first: Value
    whole_first: Value
    whole_stop: Value
    stop: Value


class Arrays:
    """The kernel's arrays, at one matrix of the batch."""

    def __init__(
        self, config: ChainConfig, maps: Sequence[Value], words: Sequence[Value], matrix: Value
    ) -> None:
        self._maps, self._words = maps, words
        self.batch = [matrix.view(U32)] if len(config.problem.shape) > 2 else []
        for size in reversed(config.order.batch):
            self.batch[:1] = divided(self.batch[0], size)

    def matrix(self, view: View) -> Matrix:
        return view.matrix(self._buffer, [x.to(I64) for x in self.batch])

    def plane(self, array: Mapped) -> tma.Plane:
        zero = ir.constant(0, I32)
        return tma.Plane.of(array, self._maps, Tile(self.batch, zero, zero, zero, zero))

    def _buffer(self, number: Int) -> Pointer:
        assert isinstance(number, int)
        return gpu.in_global(self._words[number])


@contextmanager
def chosen_cells(config: ChainConfig, words: Sequence[Value], ring: Ring) -> Iterator[Cell]:
    """Run the producer's body for each cell. A negative matrix then stops the consumers."""
    order, number = config.order, Variable(warps.block_number().to(U32))
    is_upwards = _has_longer_rows_below(config, words)
    with ir.repeat() as leave_if:
        cell = _cell(config, words, number.value, is_upwards)
        _send(ring, cell)
        yield cell
        if order.tickets is not None:
            counter = words[order.tickets]
            (ticket,) = gpu.instruction("atom.global.add.u64", "$, [$], 1", [I64], counter)
            number.value = ticket.to(U32)
        number.value += warps.block_count().to(U32)
        leave_if(number.value >= _unsigned(order.cells))
    _send(ring, [ir.constant(-1, I32)] * len(Cell._fields))


@contextmanager
def told_cells(ring: Ring) -> Iterator[Cell]:
    """Run a consumer's body for each cell. Shuffles show ptxas that all lanes have the same.

    Only the lane that releases the message reads it, which compute-sanitizer can tell is safe.
    """
    with ir.repeat() as leave_if:
        with ring.filled_stage() as message:
            is_first = warps.lane_number() == 0
            load = partial(gpu.instruction, "ld.shared.b32", "$, [$]", [I32], guard=is_first)
            words = [load(message + place * _WORD)[0] for place in range(len(Cell._fields))]
        cell = Cell(*(warps.shuffled(word, "idx", 0) for word in words))
        ring.release_previous()
        leave_if(cell.matrix < 0)
        yield cell


def _send(ring: Ring, fields: Sequence[Value]) -> None:
    with ring.empty_stage(None) as stage:
        for place, field in enumerate(fields):
            gpu.in_shared(stage.address + place * _WORD).store(field)
        stage.full.arrive(ir.as_value(True))


def _cell(config: ChainConfig, words: Sequence[Value], number: Value, is_upwards: Value) -> Cell:
    order, problem = config.order, config.problem
    section, number = divided(number, order.section)
    is_whole = section < _unsigned(order.whole_sections)
    heights = zip(order.height, order.last_height, strict=True)
    down, matrix = divided(number, [ir.select(is_whole, *map(_unsigned, x)) for x in heights])
    matrix += section * _unsigned(order.height.value)
    down = ir.select(is_upwards, _unsigned(order.down) - 1 - down, down)
    arrays = Arrays(config, (), words, matrix)
    first, whole_first, whole_stop, stop = _range(config, arrays, down)
    if not is_fixed(problem.split_keys, 0):
        start = (arrays.batch[0] * _unsigned(problem.split_keys)).view(I32)
        first = ir.greater(first, start)
        stop = ir.lesser(stop, start + _unsigned(problem.split_keys).view(I32))
    first = ir.select(first < stop, first & -config.tiling.keys, stop)
    row = down.view(I32) * problem.tile_rows
    return Cell(matrix.view(I32), row, first, whole_first, whole_stop, stop)


def _range(config: ChainConfig, arrays: Arrays, down: Value) -> list[Value]:
    if config.problem.ranges is None:
        return [ir.constant(0, I32)] * 2 + [ir.as_value(config.problem.keys).to(I32)] * 2
    ranges = arrays.matrix(config.problem.ranges)
    return [ranges.read(I32, down.to(I64), column) for column in range(4)]


def _has_longer_rows_below(config: ChainConfig, words: Sequence[Value]) -> Value:
    """As under a causal mask, and unlike in the gradient of its keys."""
    arrays = Arrays(config, (), words, _unsigned(0))
    ends = _unsigned(0), _unsigned(config.order.down) - 1
    top, bottom = (_range(config, arrays, down) for down in ends)
    return bottom[-1] - bottom[0] > top[-1] - top[0]


def _unsigned(number: Int) -> Value:
    return ir.as_value(number).to(U32)
