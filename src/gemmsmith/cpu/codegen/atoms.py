"""The multiply-adds that tiles are built from, and how each wants its operands."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from gemmsmith import ir
from gemmsmith.cpu.instructions import DotProduct
from gemmsmith.cpu.targets import Target
from gemmsmith.graph.dtypes import DType
from gemmsmith.ir import U8, U32, Int, Type, Value
from gemmsmith.kernel.formats import Format, format_of
from gemmsmith.kernel.formats.nibbles import Int4, Nibbles
from gemmsmith.kernel.matrices import Folded, Matrix

Accumulators = list[list[Value]]


@dataclass(frozen=True)
class Atom:
    """One vector multiply-add: `lanes` products of `dtype`, each added to its own accumulator.

    With a `depth` above 1, that many neighbouring lanes hold successive steps of K for one column.
    B is packed to match. This fills the vectors when there are only a few columns.

    In the methods that load, `count` says how many columns exist, and `live` how many steps of K.
    """

    dtype: DType
    lanes: int
    depth: int

    @classmethod
    def widest(cls, target: Target, dtype: DType, depth: int = 1) -> Atom:
        return cls(dtype, target.vector_bytes // dtype.itemsize, depth)

    @property
    def type(self) -> Type:
        return Type.of(self.dtype).vector(self.lanes)

    @property
    def rows(self) -> int:
        return 1

    @property
    def columns(self) -> int:
        return self.lanes // self.depth

    @property
    def length(self) -> int:
        """The steps of K in a vector that runs along K."""
        return self.lanes

    @property
    def splits_lanes(self) -> bool:
        return self.depth > 1

    @property
    def formats(self) -> tuple[Format, Format]:
        """What A and B are packed as."""
        return format_of(self.dtype), format_of(self.dtype)

    def zero(self) -> Value:
        return ir.constant(0, self.type)

    def of_a(self, a: Sequence[Matrix], k: Int, live: Int | None = None) -> Value:
        """`depth` steps of `rows` rows, repeated for every column."""
        steps = a[0].read(self.type.vector(self.depth), 0, k, live)
        if self.depth == 1:
            return steps.splat(self.lanes)
        return ir.shuffle(steps, steps, [lane % self.depth for lane in range(self.lanes)])

    def of_b(self, b: Matrix, k: Int, column: Int, count: Int | None, live: Int | None) -> Value:
        """`depth` steps of `columns` columns."""
        if self.depth > 1:
            return b.address(k, column).load(self.type)
        return b.read(self.type, k, column, count)

    def along_a(self, a: Matrix, k: Int, live: Int | None) -> Value:
        """`length` steps of one row."""
        return a.read(self.type, 0, k, live)

    def along_b(self, column: Matrix, k: Int, live: Int | None) -> Value:
        return column.read(self.type, 0, k, live)

    def multiply_add(self, a: Value, b: Value, acc: Value) -> Value:
        return ir.multiply_add(a, b, acc)

    def totals(self, acc: list[Value]) -> Accumulators:
        """The accumulators of `rows` rows, with one lane for each column."""
        if self.depth == 1:
            return [acc]
        row = ir.join(acc)
        for _ in range(self.depth.bit_length() - 1):
            even, odd = (ir.shuffle(row, row, range(i, row.type.lanes, 2)) for i in (0, 1))
            row = even + odd
        return [[row]]


@dataclass(frozen=True)
class DistanceAtom(Atom):
    """Adds the square of a difference. Many CPUs subtract on other ports than they multiply on."""

    def multiply_add(self, a: Value, b: Value, acc: Value) -> Value:
        difference = a - b
        return ir.multiply_add(difference, difference, acc)


@dataclass(frozen=True)
class WordAtom(Atom):
    """A dot-product instruction: each lane takes a word of narrow numbers from A and one from B.

    B's numbers are packed as `b`. The instruction gets them plus `offset`, which moves them into
    the range that it takes. `scaling` subtracts what that adds to the result.
    """

    instruction: DotProduct
    a: Format
    b: Format
    offset: int

    @property
    def rows(self) -> int:
        return self.instruction.rows

    @property
    def columns(self) -> int:
        return self.lanes // self.rows

    @property
    def length(self) -> int:
        return self.lanes * self.a.fold

    @property
    def splits_lanes(self) -> bool:
        return False

    @property
    def formats(self) -> tuple[Format, Format]:
        return self.a, self.b

    def of_a(self, a: Sequence[Matrix], k: Int, live: Int | None = None) -> Value:
        steps = ir.join([row.recoded(self.a, 0, k, self.depth, live) for row in a])
        return steps.view(U32).splat(self.lanes)

    def of_b(self, b: Matrix, k: Int, column: Int, count: Int | None, live: Int | None) -> Value:
        flips_sign = self.rows == 1 and self.offset == 8 and b.is_plain  # all that adding 8 does
        if flips_sign and isinstance(b, Folded) and isinstance(b.format, Int4):
            return (b.format.four_steps(*b.words(k, column, self.lanes)) ^ 8).view(U32)
        if self.rows == 1:
            return self._shifted(words(b, self.b, k, column, self.lanes, count, live))
        # Two columns of two words each, which are half of two vectors. B is in padded panels.
        assert isinstance(column, int)
        fold, first = self.b.fold, column % self.lanes
        # If the second word lies beyond K, any word will do in its place: A has zeros there.
        later = fold if live is None else ir.select(live > fold, fold, 0)
        low, high = (
            words(b, self.b, k + step, column - first, self.lanes, None, _less(live, step))
            for step in (0, later)
        )
        lanes = [first + j + word for j in (0, 1) for word in (0, self.lanes)]
        return self._shifted(ir.shuffle(low, high, lanes))

    def along_a(self, a: Matrix, k: Int, live: Int | None) -> Value:
        return a.recoded(self.a, 0, k, self.length, live).view(U32)

    def along_b(self, column: Matrix, k: Int, live: Int | None) -> Value:
        return self._shifted(column.recoded(self.b, 0, k, self.length, live).view(U32))

    def _shifted(self, b: Value) -> Value:
        return (b.view(U8) + self.offset).view(U32) if self.offset else b

    def multiply_add(self, a: Value, b: Value, acc: Value) -> Value:
        x, y = (a, b) if self.a is self.instruction.x else (b, a)
        return self.instruction(x, y, acc)

    def totals(self, acc: list[Value]) -> Accumulators:
        if self.rows == 1:
            return [acc]
        pairs = list(zip(acc[::2], acc[1::2], strict=True))
        return [[ir.shuffle(*pair, [i, i + 1, i + 4, i + 5]) for pair in pairs] for i in (0, 2)]

    def row_total(self, a: Matrix, depth: Int) -> Value:
        """The sum of the first `depth` numbers in a row of A."""
        ones = ir.constant(1, self.a.stored.vector(self.length)).view(U32)
        total, whole = ir.Variable(self.zero()), depth & -self.length
        with ir.loop(whole, step=self.length) as k:
            total.value = self.multiply_add(self.along_a(a, k, None), ones, total.value)
        with ir.when(whole < depth):
            total.value = self.multiply_add(
                self.along_a(a, whole, depth - whole), ones, total.value
            )
        return ir.fold(total.value, operator.add) // self.rows


def _less(live: Int | None, steps: Int) -> Int | None:
    return None if live is None else live - steps


def words(
    source: Matrix,
    format: Format,
    row: Int,
    column: Int,
    lanes: int,
    count: Int | None = None,
    live: Int | None = None,
) -> Value:
    """For some columns, a word of `format` with the rows from this one on. `live` rows exist."""
    if isinstance(source, Folded) and source.is_plain:
        stored, step = source.words(row, column, lanes)
        if source.format is format:
            return stored
        if isinstance(source.format, Nibbles) and format.whole and format.bits == 8:
            return source.format.decode(source.format.four_steps(stored, step)).view(U32)
    has_lookup = format.name == "bfloat16" and lanes == 16 and ir.machine_has("lookup")
    is_whole = source.scales is None and live is None and count is None
    if (
        has_lookup
        and is_whole
        and isinstance(source, Folded)
        and isinstance(source.format, Nibbles)
    ):
        type = ir.I32.vector(lanes)
        zeros = source.zeros.read(type, row, column).splat(lanes) if source.zeros else None
        return source.format.two_bfloat16s(*source.words(row, column, lanes), zeros)

    def step_of(i: int) -> Value:
        there = row + (i if live is None else ir.lesser(live - 1, i))
        bits = source.recoded(format, there, column, lanes, count)
        placed = bits.view(bits.type.unsigned).to(U32) << (i * format.bits)
        return placed if live is None else ir.select(live > i, placed, 0)

    return reduce(operator.or_, map(step_of, range(format.fold)))
