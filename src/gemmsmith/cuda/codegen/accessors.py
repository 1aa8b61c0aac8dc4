"""How a thread's epilogue reads and writes an array in global memory."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from gemmsmith import ir
from gemmsmith.cuda.codegen.fragments import Fragments
from gemmsmith.ir import U8, U16, U32, AlignedPointer, Int, Pointer, Type, Value, gpu
from gemmsmith.kernel.formats import Format
from gemmsmith.kernel.matrices import Matrix, Spread, is_fixed
from gemmsmith.kernel.rulers import Ruler

Access = Literal["by value", "scalars", "vectors", "shared memory", "TMA"]
"""How a view is accessed. `Direct` does scalars and vectors, and `hopper.subtiles` the last two."""

_WIDEST = 16
_SLICES_AT_ONCE = (16, 4)
"""A split product's slices are loaded so many at a time, to hide the latency of memory."""


class Accessor:
    """Reads or writes a thread's fragments. They come column by column, each from the top."""

    has_uniform_rows = False

    def prefetch(self) -> None:
        """Start the first loads."""

    def read(self, type: Type, i: int, j: int) -> Value:
        raise NotImplementedError

    def total(self, slices: Int, stride: Int, i: int, j: int) -> Value:
        raise NotImplementedError

    def write(self, i: int, j: int, value: Value, plane: int = 0) -> None:
        """Plane 1 is the imaginary part of interleaved complex numbers."""
        raise NotImplementedError


class ByValue(Accessor):
    """One number from the host, which comes in place of its buffer's address."""

    has_uniform_rows = True

    def __init__(self, format: Format, word: Value) -> None:
        self._format, self._word = format, word

    def read(self, type: Type, i: int, j: int) -> Value:
        stored = self._format.stored
        return self._format.decode_as(self._word.to(stored.unsigned).view(stored), type)


class Counted(Accessor):
    """A ruler. It may be read beyond the result's edges."""

    def __init__(self, ruler: Ruler, fragments: Fragments) -> None:
        self.has_uniform_rows = ruler.has_uniform_rows
        self._rows = [ruler.at(row, fragments.left) for row in fragments.rows]
        self._offsets = fragments.offsets

    def read(self, type: Type, i: int, j: int) -> Value:
        return self._rows[i].read(type, 0, self._offsets[j])


class Direct(Accessor):
    """Each thread loads and stores its own fragments. Loads run ahead by so many `registers`.

    With `is_vector`, each fragment is aligned, and exists whole or not at all.
    """

    def __init__(
        self, matrix: Matrix, fragments: Fragments, is_vector: bool, registers: int = 0
    ) -> None:
        self.has_uniform_rows = matrix.has_uniform_rows
        self._fragments, self._format = fragments, matrix.format
        self._rows = [matrix.at(row, fragments.left) for row in fragments.rows]
        self._piece = fragments.lanes if is_vector else 1
        self._is_plain = matrix.is_plain and not isinstance(matrix, Spread)
        is_one_row = self._is_plain and is_fixed(matrix.row_stride, 0)
        self._distinct_rows = 1 if is_one_row else len(self._rows)
        pieces = fragments.lanes // self._piece
        self._ahead = registers // (pieces * max(self._piece * matrix.itemsize // 4, 1))
        self._loaded: list[list[Value]] = []

    def prefetch(self) -> None:
        if self._is_plain and not self.has_uniform_rows:
            self._load(self._ahead)

    def read(self, type: Type, i: int, j: int) -> Value:
        row, fragments = self._rows[i], self._fragments
        if self.has_uniform_rows:
            return row.read(type, 0, 0)
        if not self._is_plain:
            columns = (fragments.nearest(j, lane) for lane in range(fragments.lanes))
            return ir.join([row.read(type.scalar, 0, column) for column in columns])
        number = j * self._distinct_rows + i % self._distinct_rows
        self._load(number + max(self._ahead, 1))
        return self._format.decode_as(ir.join(self._loaded[number]), type)

    def total(self, slices: Int, stride: Int, i: int, j: int) -> Value:
        def part(number: Int) -> Value:
            matrix = replace(self._rows[i], origin=self._rows[i].origin + number * stride)
            return self._format.decode(ir.join(self._pieces(matrix, j)))

        return _sum_in_order(part, slices, self._format.carried.vector(self._fragments.lanes))

    def write(self, i: int, j: int, value: Value, plane: int = 0) -> None:
        fragments, bits = self._fragments, self._format.encode(value)
        for lane in range(0, fragments.lanes, self._piece):
            at = self._rows[i].address(0, fragments.offsets[j] + lane)
            exists = fragments.has_row[i] & fragments.has_column(j, lane)
            store(at + plane * self._format.itemsize, ir.part(bits, lane, self._piece), exists)

    def _load(self, count: int) -> None:
        """Issue the loads of the first `count` fragments, unless they have been issued."""
        count = min(count, self._distinct_rows * len(self._fragments.offsets))
        for number in range(len(self._loaded), count):
            j, i = divmod(number, self._distinct_rows)
            self._loaded.append(self._pieces(self._rows[i], j))

    def _pieces(self, row: Matrix, j: int) -> list[Value]:
        fragments, stored = self._fragments, self._format.stored.vector(self._piece)
        lanes = range(0, fragments.lanes, self._piece)
        places = (row.address(0, fragments.nearest(j, lane, self._piece)) for lane in lanes)
        return [AlignedPointer(at.address).load(stored) for at in places]


def store(at: Pointer, bits: Value, exists: Value) -> None:
    """An aligned store to global memory, by the threads whose value `exists`."""
    size, address = bits.type.itemsize * bits.type.lanes, at - ir.null()
    if size < U32.itemsize:
        short = bits.view(U16) if size == U16.itemsize else bits.view(U8).to(U16)
        gpu.instruction(f"st.global.b{8 * size}", "[$], $", (), address, short, guard=exists)
        return
    words = bits.view(U32)
    for start in range(0, size, _WIDEST):
        own = [words[i] for i in range(start // 4, min(start + _WIDEST, size) // 4)]
        opcode = f"st.global{f'.v{len(own)}' * (len(own) > 1)}.b32"
        operands = f"[$+{start}], {gpu.registers(len(own))}"
        gpu.instruction(opcode, operands, (), address, *own, guard=exists)


def _sum_in_order(part: Callable[[Int], Value], count: Int, type: Type) -> Value:
    """Many parts at a time while so many remain, and then a few."""
    (many, few), first = _SLICES_AT_ONCE, ir.Variable(0)
    total = ir.Variable(-ir.constant(0, type))
    with ir.loop(count - (many - 1), step=many) as start:
        for value in [part(start + i) for i in range(many)]:
            total.value += value
        first.value = start + many
    with ir.loop(first.value, count, step=few) as start:
        for i, value in enumerate([part(ir.lesser(start + i, count - 1)) for i in range(few)]):
            total.value = ir.select(start + i < count, total.value + value, total.value)
    return total.value
