"""Moves a tile between an array and shared memory. Each warp moves the runs of its own threads."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.scans.config import Access
from gemmsmith.cuda.codegen.scans.threads import Threads
from gemmsmith.cuda.codegen.warps import WARP
from gemmsmith.ir import I64, U32, U64, Int, Span, Type, Value, gpu
from gemmsmith.kernel.formats import Format
from gemmsmith.kernel.matrices import Matrix, times

_REGISTERS_IN_FLIGHT = 16
"""What a thread's plain loads may fill before it waits for the first."""


class Window(NamedTuple):
    """What of a tile is in the array: so many `lines`, and of each these `positions`."""

    lines: Value
    positions: Span


class _Place(NamedTuple):
    """Where some neighbours are: in the tile, in the array, and in shared memory."""

    line: Value
    position: Value
    address: Value
    offset: Value


def bits_of(number: float, format: Format) -> Value:
    return format.encode(ir.constant(number, format.carried)).view(format.stored.unsigned)


class Transfer:
    """`matrix` starts at the tile's corner, and the runs at `offset` in their rows."""

    def __init__(
        self, threads: Threads, matrix: Matrix, window: Window, access: Access, offset: int
    ) -> None:
        self._threads, self._matrix, self._window, self._access = threads, matrix, window, access
        self._bits, self._turns = matrix.format.stored.unsigned, threads.tile.run // access.lanes
        row, element = self._split(threads.lane)
        start = _Place(*(ir.constant(0, U32),) * 2, matrix.origin - ir.null(), _number(offset))
        flip = access.flip(matrix.itemsize) if access.lanes == 1 else 0
        self._first = self._moved(start, row + (threads.number - threads.lane), element, flip)

    def start_loading(self, padding: float) -> None:
        """What lies outside the array becomes `padding`."""
        load = partial(self._load, bits_of(padding, self._matrix.format))
        if not self._access.is_vector:
            self._in_batches(load)
            return

        def copy(place: _Place, is_inside: Value) -> None:
            addresses = self._threads.address(place.offset), self._lowest(place)
            opcode = "cp.async.cg.shared.global"
            gpu.instruction(opcode, "[$], [$], 16", (), *addresses, guard=is_inside)

        self._in_vectors(copy, load)

    def store(self) -> None:
        warps.sync_warp()
        if not self._access.is_vector:
            self._in_batches(self._store)
            return

        def copy(place: _Place, is_inside: Value) -> None:
            words = self._threads.shared(place.offset).load(U32.vector(4))
            inputs = self._lowest(place), *(words[i] for i in range(4))
            operands = f"[$], {gpu.registers(4)}"
            gpu.instruction("st.global.v4.b32", operands, (), *inputs, guard=is_inside)

        self._in_vectors(copy, self._store)

    def _in_vectors(
        self, whole: Callable[[_Place, Value], None], by_value: Callable[[Sequence[_Place]], None]
    ) -> None:
        """Vectors that are not wholly in the array go value by value."""
        places = [self._place(turn) for turn in range(self._turns)]
        are_inside = [self._has(place, 0, self._access.lanes) for place in places]
        for place, is_inside in zip(places, are_inside, strict=True):
            whole(place, is_inside)
        with ir.when(~reduce(operator.and_, are_inside)), ir.loop(_number(self._turns)) as turn:
            place = self._place(turn)
            with ir.when(~self._has(place, 0, self._access.lanes)):
                by_value([place])

    def _in_batches(self, move: Callable[[Sequence[_Place]], None]) -> None:
        registers = self._access.lanes * -(-self._bits.itemsize // 4)
        count = min(_REGISTERS_IN_FLIGHT // registers, self._turns)
        with ir.loop(_number(self._turns // count)) as batch:
            first = self._place(batch * count)
            move([self._moved(first, *self._split(turn * WARP)) for turn in range(count)])

    def _load(self, fill: Value, places: Sequence[_Place]) -> None:
        loaded = [
            [_load_if(*self._element(place, i), fill) for i in self._order] for place in places
        ]
        for place, values in zip(places, loaded, strict=True):
            bits = ir.join(values)
            self._threads.shared(place.offset).store(bits.view(U32) if len(values) > 1 else bits)

    def _store(self, places: Sequence[_Place]) -> None:
        for place in places:
            type = U32.vector(4) if self._access.lanes > 1 else self._bits
            values = self._threads.shared(place.offset).load(type).view(self._bits)
            for lane, i in enumerate(self._order):
                store_if(*self._element(place, i), values[lane])

    @property
    def _order(self) -> Sequence[int]:
        """Which neighbour each lane of a vector in shared memory is."""
        return range(self._access.lanes)[:: -1 if self._access.is_flipped else 1]

    def _element(self, place: _Place, i: int) -> tuple[Value, Value]:
        return self._has(place, i, 1), place.address + times(i, self._matrix.column_stride)

    def _lowest(self, place: _Place) -> Value:
        return place.address + self._order[0] * self._matrix.column_stride

    def _has(self, place: _Place, first: int, count: int) -> Value:
        """Whether the array has these neighbours. Before the window, the difference wraps."""
        lines, (start, size) = self._window
        starts = ir.as_value(ir.greater(size - (count - 1), 0)).to(U32)
        if self._threads.tile.lines > 1:
            starts = ir.select(place.line < lines.to(U32), starts, 0)
        return place.position - ir.as_value(start).to(U32) + first < starts

    def _place(self, turn: Int) -> _Place:
        return self._moved(self._first, *self._split(turn * WARP))

    def _split(self, number: Int) -> tuple[Int, Int]:
        """The warp's row and the place in that row, for its numbered group of `lanes` values.

        This and `_moved` only rearrange bits. So a turn's part of an address can be added to the
        thread's, and is a constant where the turn is.
        """
        tile = self._threads.tile
        lines = tile.warp_lines if self._access.is_across else 1
        along = number // lines * self._access.lanes
        return number % lines + along // tile.run * lines, along % tile.run

    def _moved(self, place: _Place, row: Int, element: Int, flip: int = 0) -> _Place:
        tile, matrix = self._threads.tile, self._matrix
        line, position = row % tile.lines, row // tile.lines * tile.run + element
        down, along = (x if isinstance(x, int) else x.to(I64) for x in (line, position))
        return _Place(
            place.line + line,
            place.position + position,
            place.address + times(down, matrix.row_stride) + times(along, matrix.column_stride),
            place.offset + row * self._threads.config.pitch + (element ^ flip) * matrix.itemsize,
        )


def finish_loading(accesses: Sequence[Access]) -> None:
    if any(access.is_vector for access in accesses):
        gpu.instruction("cp.async.wait_all")
    warps.sync_warp()


def _number(x: int) -> Value:
    return ir.constant(x, U32)


def _register(bits: Type) -> Type:
    return U64 if bits.bits == 64 else U32


def _load_if(condition: Value, address: Value, otherwise: Value) -> Value:
    text, type = f"@$1 ld.global.u{otherwise.type.bits} $0, [$2];", otherwise.type
    (loaded,) = gpu.assembly(text, (), [condition, address], tied=[otherwise.to(_register(type))])
    return loaded.to(type)


def store_if(condition: Value, address: Value, bits: Value) -> None:
    inputs = address, bits.to(_register(bits.type))
    gpu.instruction(f"st.global.u{bits.type.bits}", "[$], $", (), *inputs, guard=condition)
