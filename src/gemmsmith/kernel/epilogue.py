"""The one lowering of an epilogue: from a sweep's instructions to code for a fragment."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.ir import Int, Type, Value
from gemmsmith.kernel import operators
from gemmsmith.kernel.formats import format_of
from gemmsmith.kernel.matrices import Matrix
from gemmsmith.kernel.program import Instruction
from gemmsmith.kernel.reducers import REDUCERS

_EFFECTS = ("store", "accumulate")


@dataclass(frozen=True)
class Fragment:
    """`lanes` neighbours in a row of the product, of which `count` exist (None: all of them)."""

    column: Int
    lanes: int
    count: Int | None
    sums: Callable[[int], Value]


class Downwards(NamedTuple):
    """For reductions down the columns: their states, this row's index, and if it is their first."""

    states: Sequence[Matrix]
    row: Int
    is_first: Value


class Epilogue:
    """Generates a sweep for fragments of the row at which `matrices` start.

    What does not change along the row is computed once, as scalars, when this is made.
    """

    def __init__(
        self,
        instructions: Sequence[Instruction],
        matrices: Sequence[Matrix],
        downwards: Downwards | None = None,
    ) -> None:
        self._instructions = instructions
        self._matrices = matrices
        self._downwards = downwards
        self._along_row: dict[int, Value] = {}
        for position, step in enumerate(instructions):
            if step.op == "load" and matrices[step.detail].has_uniform_rows:
                self._along_row[position] = matrices[step.detail].read(_type(step), 0, 0)
            elif step.op == "constant":
                self._along_row[position] = _constant(step)
            elif (
                step.inputs and step.op not in _EFFECTS and self._along_row.keys() >= {*step.inputs}
            ):
                args = [self._along_row[i] for i in step.inputs]
                self._along_row[position] = operators.generate(step, *args)

    def finish(self, fragment: Fragment) -> None:
        column, lanes, count = fragment.column, fragment.lanes, fragment.count
        values = dict(self._along_row)
        for position, step in enumerate(self._instructions):
            if position in values:
                continue
            args = [values[i] for i in step.inputs]
            if step.op == "sum":
                values[position] = fragment.sums(step.detail)
            elif step.op == "load":
                type = _type(step).vector(lanes)
                values[position] = self._matrices[step.detail].read(type, 0, column, count)
            elif step.op == "total":
                values[position] = self._total(step, fragment)
            elif step.op == "store" and len(args) == 2:
                real, imag = (arg.splat(lanes) for arg in args)
                self._matrices[step.detail].store_pairs(column, real, imag, count)
            elif step.op == "store":
                self._matrices[step.detail].store(0, column, args[0].splat(lanes), count)
            elif step.op == "accumulate":
                self._accumulate(step, args[0].splat(lanes), fragment)
            else:
                values[position] = operators.generate(step, *args)

    def _total(self, step: Instruction, fragment: Fragment) -> Value:
        """The finished sum of a split product, from its slices in order."""
        (view, slices, stride), where = (
            step.detail,
            (fragment.column, fragment.lanes, fragment.count),
        )
        first: Matrix = self._matrices[view]
        total = ir.Variable(first.load(0, *where))
        with ir.loop(1, slices) as i:
            total.value += replace(first, origin=first.origin + i * stride).load(0, *where)
        return total.value

    def _accumulate(self, step: Instruction, value: Value, fragment: Fragment) -> None:
        assert self._downwards is not None
        (kind, fields), (states, row, is_first) = step.detail, self._downwards
        reducer, kept = REDUCERS[kind], [states[field] for field in fields]
        reducer.absorb(
            reducer.of_value(value, row), kept, is_first, fragment.column, fragment.count
        )


def _type(step: Instruction) -> Type:
    return format_of(step.dtype).carried


def _constant(step: Instruction) -> Value:
    type = _type(step)
    return ir.as_value(step.detail).to(type.signed).view(type)
