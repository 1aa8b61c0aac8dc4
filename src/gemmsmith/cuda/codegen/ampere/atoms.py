"""How a warp multiplies a stage: on tensor cores, or with one multiply-add for each element.

Either way, of each 16 x 8 results a thread holds rows g and g + 8 and columns 2t and 2t + 1, where
(g, t) is its `quad_place`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.cuda.codegen.ampere.stages import StageLayout
from gemmsmith.cuda.codegen.warps import lane_number, quad_place
from gemmsmith.cuda.targets import Architecture
from gemmsmith.graph.dtypes import FLOAT32, FLOAT64, INT32, DType
from gemmsmith.ir import F32, F64, I32, U32, Type, Value, Variable, gpu
from gemmsmith.kernel.formats import FORMATS, TF32_PIECES, Format, format_of
from gemmsmith.kernel.problem import Term

Accumulator = list[list[list[Variable]]]
"""For each eighth row and each eighth column of a warp's tile, a thread's two neighbours."""

_NAMES = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "tf32",
    "int8": "s8",
    "uint8": "u8",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
}


class StagedTile(NamedTuple):
    """A warp's part of an operand in shared memory, from its `first` row or column on."""

    base: Value
    layout: StageLayout
    first: Value

    def address(self, row: Value, k: Value) -> Value:
        return self.base + self.layout.offset(self.first + row, k)


@dataclass(frozen=True)
class Atom:
    """Plain multiply-adds, for any type. `a` and `b` are what the stages hold."""

    a: Format
    b: Format

    @property
    def name(self) -> str:
        return f"multiply-add in {self.a}"

    @property
    def accumulator(self) -> Type:
        return self.a.carried

    @property
    def can_transpose(self) -> bool:
        """Whether it can read a stage whose lines run across K."""
        return True

    @property
    def period(self) -> int:
        """After so many stages the accumulators are added to a running total. 0 for never."""
        return 16 if self.accumulator == F32 else 0

    def multiply(self, a: StagedTile, b: StagedTile, accumulator: Accumulator) -> None:
        g, t = quad_place()
        with ir.loop(a.layout.depth) as step:

            def element(staged: StagedTile, row: Value) -> Value:
                return gpu.in_shared(staged.address(row, step.to(I32))).load(self.accumulator)

            columns = [
                [element(b, 8 * j + 2 * t + i) for i in (0, 1)] for j in range(len(accumulator[0]))
            ]
            for i, row in enumerate(accumulator):
                x = element(a, 8 * i + g)
                for totals, pair in zip(row, columns, strict=True):
                    for total, y in zip(totals, pair, strict=True):
                        total.value = self._step(x, y, total.value)

    def _step(self, x: Value, y: Value, total: Value) -> Value:
        return ir.multiply_add(x, y, total)


@dataclass(frozen=True)
class DistanceAtom(Atom):
    """Adds the square of a difference, which no tensor core can."""

    @property
    def name(self) -> str:
        return f"subtract and multiply-add in {self.a}"

    def _step(self, x: Value, y: Value, total: Value) -> Value:
        difference = x - y
        return ir.multiply_add(difference, difference, total)


@dataclass(frozen=True)
class TensorAtom(Atom):
    """`mma.sync` of a 16 x 8 tile, over 32 bytes of K."""

    @property
    def depth(self) -> int:
        return 32 // self.a.itemsize

    @property
    def name(self) -> str:
        acc, a, b = "s32" if self.a.whole else "f32", _NAMES[self.a.name], _NAMES[self.b.name]
        return f"mma.sync.aligned.m16n8k{self.depth}.row.col.{acc}.{a}.{b}.{acc}"

    @property
    def accumulator(self) -> Type:
        return I32 if self.a.whole else F32

    @property
    def can_transpose(self) -> bool:
        return self.a.bits == 16

    @property
    def period(self) -> int:
        return 0

    def multiply(self, a: StagedTile, b: StagedTile, accumulator: Accumulator) -> None:
        for k in range(0, a.layout.depth, self.depth):
            squares = [
                self._fragment(b, first, k) for first in range(0, 8 * len(accumulator[0]), 16)
            ]
            columns = [square[half::2] for square in squares for half in (0, 1)]
            for i in range(0, len(accumulator), 2):
                rows = self._fragment(a, 8 * i, k)
                for j, column in enumerate(columns):
                    totals = [*accumulator[i][j], *accumulator[i + 1][j]]
                    added = self.multiply_add(rows, column, [total.value for total in totals])
                    for total, value in zip(totals, added, strict=True):
                        total.value = value

    def multiply_add(self, a: list[Value], b: list[Value], acc: list[Value]) -> list[Value]:
        operands = ", ".join(map(gpu.registers, (4, 4, 2, 4)))
        return gpu.instruction(self.name, operands, [self.accumulator] * 4, *a, *b, *acc)

    def _fragment(self, staged: StagedTile, first: int, k: int) -> list[Value]:
        """16 rows by `depth`, as four squares: down, then along K. Each lane points at one line."""
        lane = lane_number()
        row, step = first + (lane & 8), k + (lane >> 4) * (self.depth // 2)
        if staged.layout.is_along_k:
            address, transposed = staged.address(row + (lane & 7), step), ""
        else:
            address, transposed = staged.address(row, step + (lane & 7)), ".trans"
        opcode = f"ldmatrix.sync.aligned.m8n8.x4{transposed}.shared.b16"
        return gpu.instruction(opcode, f"{gpu.registers(4)}, [$]", [U32] * 4, address)


@dataclass(frozen=True)
class DoubleAtom(Atom):
    """`mma.sync` in float64, of a tile of `rows` x 8 over `depth` steps of K.

    Of each 8 rows by 4 steps of either operand, a thread holds row g at step t.
    """

    rows: int
    depth: int

    @property
    def name(self) -> str:
        return f"mma.sync.aligned.m{self.rows}n8k{self.depth}.row.col.f64.f64.f64.f64"

    def multiply(self, a: StagedTile, b: StagedTile, accumulator: Accumulator) -> None:
        for _ in self.steps(a, b, accumulator):
            pass

    def steps(self, a: StagedTile, b: StagedTile, accumulator: Accumulator) -> Iterator[None]:
        """Multiply, with a pause after each row of instructions, in which to start some copies.

        ptxas moves no load past a copy, so each row's operands are loaded a row ahead.
        """
        down, loaded = self.rows // 8, self._operands(a, b, len(accumulator), len(accumulator[0]))
        upcoming = next(loaded, None)
        while upcoming:
            (i, rows, columns), upcoming = upcoming, next(loaded, None)
            for j, column in enumerate(columns):
                totals = [total for row in accumulator[i : i + down] for total in row[j]]
                inputs = rows, column, [total.value for total in totals]
                operands = ", ".join(gpu.registers(len(x)) for x in (totals, *inputs))
                values = (value for group in inputs for value in group)
                added = gpu.instruction(self.name, operands, [F64] * len(totals), *values)
                for total, value in zip(totals, added, strict=True):
                    total.value = value
            yield

    def _operands(
        self, a: StagedTile, b: StagedTile, down: int, across: int
    ) -> Iterator[tuple[int, list[Value], list[list[Value]]]]:
        """For each row of instructions: its place in the accumulator, its A and each one's B."""
        for k in range(0, a.layout.depth, self.depth):
            columns = [self._fragment(b, 8 * j, 8, k) for j in range(across)]
            for i in range(0, down, self.rows // 8):
                yield i, self._fragment(a, 8 * i, self.rows, k), columns

    def count_steps(self, layout: StageLayout, rows: int) -> int:
        return layout.depth // self.depth * (rows // self.rows)

    def _fragment(self, staged: StagedTile, first: int, rows: int, k: int) -> list[Value]:
        """Down, then along K. `ldmatrix` would cut a float64 in two, so each is loaded alone."""
        (base, layout, corner), (g, t) = staged, quad_place()
        own = layout.offset(corner + g, t)
        return [
            ir.AlignedPointer(gpu.in_shared(layout.moved(base, own, row, step)).address).load(F64)
            for step in range(k, k + self.depth, 4)
            for row in range(first, first + rows, 8)
        ]


_DOUBLE_SHAPES = {80: (8, 4), 90: (16, 8)}
"""Rows and depth, from each capability on. An H100 reaches only half its peak with the first."""


def atom_for(term: Term, dtype: DType, architecture: Architecture) -> Atom:
    """Tensor cores take only what they can hold exactly."""
    a, b = formats = term.a.format, term.b.format
    float16, bfloat16 = FORMATS["float16"], FORMATS["bfloat16"]
    are_bytes = all(x.bits == 8 and x.name in _NAMES for x in formats)
    if dtype == FLOAT64:
        shape = _DOUBLE_SHAPES[90 if architecture.capability >= 90 else 80]
        return DoubleAtom(format_of(dtype), format_of(dtype), *shape)
    if not term.a.scales and not term.b.scales:
        if are_bytes and dtype == INT32:
            return TensorAtom(a, b)
        if are_bytes and dtype == FLOAT32 and architecture.has_float8 and not (a.whole or b.whole):
            return TensorAtom(a, b)
        if dtype == FLOAT32 and all(x.fits_bfloat16 for x in formats):
            return TensorAtom(bfloat16, bfloat16)
        if dtype == FLOAT32 and all(x is float16 or x.bits <= 8 for x in formats):
            return TensorAtom(float16, float16)
        if all(x in TF32_PIECES or x.fits_bfloat16 for x in formats) and dtype == FLOAT32:
            return TensorAtom(FORMATS["float32"], FORMATS["float32"])
    return Atom(format_of(dtype), format_of(dtype))
