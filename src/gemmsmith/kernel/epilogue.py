"""The one lowering of an epilogue: from a sweep's instructions to code for a fragment."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from gemmsmith import ir
from gemmsmith.graph.dtypes import DType
from gemmsmith.ir import Int, Type, Value
from gemmsmith.kernel import operators
from gemmsmith.kernel.formats import format_of
from gemmsmith.kernel.program import LOOKUPS, Instruction

_FOR_EACH_ELEMENT = ("store", "accumulate", *LOOKUPS)


@dataclass(frozen=True)
class Fragment:
    """`lanes` neighbours in a row of the product, of which `count` exist (None: all of them)."""

    column: Int
    lanes: int
    count: Int | None
    accumulator: Callable[[int], Value]


class Operand(Protocol):
    """What a sweep reads or writes: a `Matrix`, or on a GPU, one thread's access to it."""

    @property
    def has_uniform_rows(self) -> bool: ...

    def read(self, type: Type, row: Int, column: Int, count: Int | None = None) -> Value: ...

    def total(self, slices: Int, stride: Int, column: Int, lanes: int, count: Int | None) -> Value:
        """The finished sum of a split product, from its slices in order."""

    def store(self, row: Int, column: Int, value: Value, count: Int | None = None) -> None: ...

    def store_pairs(self, column: Int, real: Value, imag: Value, count: Int | None) -> None: ...


class ColumnStates(Protocol):
    """The states of the reductions down the columns, as one row sees them."""

    def absorb(
        self, kind: str, fields: Sequence[int], value: Value, fragment: Fragment
    ) -> None: ...


class Lookups(Protocol):
    """Generates the `LOOKUPS`, for a back end whose policy asks for them."""

    def generate(self, step: Instruction, args: Sequence[Value], fragment: Fragment) -> Value: ...


class Epilogue:
    """Generates a sweep for fragments of the row at which `matrices` start.

    What does not change along the row is computed once, as scalars, when this is made.
    `operate` generates each element-wise step.
    """

    def __init__(
        self,
        instructions: Sequence[Instruction],
        matrices: Sequence[Operand] | Mapping[int, Operand],
        column_states: ColumnStates | None = None,
        lookups: Lookups | None = None,
        operate: Callable[..., Value] = operators.generate,
    ) -> None:
        self._instructions, self._operate = instructions, operate
        self._matrices = matrices
        self._column_states = column_states
        self._lookups = lookups
        self._along_row: dict[int, Value] = {}
        for position, step in enumerate(instructions):
            if step.op == "load" and matrices[step.detail].has_uniform_rows:
                self._along_row[position] = matrices[step.detail].read(_type(step), 0, 0)
            elif step.op == "constant":
                self._along_row[position] = constant(step.detail, step.dtype)
            elif (
                step.inputs
                and step.op not in _FOR_EACH_ELEMENT
                and self._along_row.keys() >= {*step.inputs}
            ):
                args = [self._along_row[i] for i in step.inputs]
                self._along_row[position] = operate(step, *args)

    def finish(self, fragment: Fragment) -> None:
        column, lanes, count = fragment.column, fragment.lanes, fragment.count
        values = dict(self._along_row)
        for position, step in enumerate(self._instructions):
            if position in values:
                continue
            args = [values[i] for i in step.inputs]
            if step.op == "accumulator":
                values[position] = fragment.accumulator(step.detail)
            elif step.op == "load":
                type = _type(step).vector(lanes)
                values[position] = self._matrices[step.detail].read(type, 0, column, count)
            elif step.op == "total":
                view, slices, stride = step.detail
                values[position] = self._matrices[view].total(slices, stride, column, lanes, count)
            elif step.op == "store" and len(args) == 2:
                real, imag = (arg.splat(lanes) for arg in args)
                self._matrices[step.detail].store_pairs(column, real, imag, count)
            elif step.op == "store":
                self._matrices[step.detail].store(0, column, args[0].splat(lanes), count)
            elif step.op == "accumulate":
                assert self._column_states is not None
                kind, fields = step.detail
                self._column_states.absorb(kind, fields, args[0].splat(lanes), fragment)
            elif step.op in LOOKUPS:
                assert self._lookups is not None
                values[position] = self._lookups.generate(step, args, fragment)
            else:
                values[position] = self._operate(step, *args)


def _type(step: Instruction) -> Type:
    return format_of(step.dtype).carried


def constant(bits: Int, dtype: DType) -> Value:
    type = format_of(dtype).carried
    return ir.as_value(bits).to(type.signed).view(type)
