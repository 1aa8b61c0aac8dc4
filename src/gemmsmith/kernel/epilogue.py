"""The one lowering of an epilogue: from its instructions to code for a fragment."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gemmsmith import ir
from gemmsmith.ir import Int, Value
from gemmsmith.kernel import operators
from gemmsmith.kernel.formats import format_of
from gemmsmith.kernel.problem import Instruction
from gemmsmith.kernel.views import Matrix, is_fixed


@dataclass(frozen=True)
class Fragment:
    """`lanes` neighbours in a row of the product, of which `count` exist (None: all of them)."""

    row: Int
    column: Int
    lanes: int
    count: Int | None
    sums: Callable[[int], Value]


class Epilogue:
    """Generates an epilogue for fragments of one row.

    What does not change along the row is computed once, as scalars, when this is made.
    """

    def __init__(
        self, instructions: Sequence[Instruction], matrices: Sequence[Matrix], row: Int
    ) -> None:
        self._instructions = instructions
        self._matrices = matrices
        self._along_row: dict[int, Value] = {}
        for position, step in enumerate(instructions):
            if step.op == "load" and is_fixed(matrices[step.detail].column_stride, 0):
                self._along_row[position] = matrices[step.detail].load(row, 0)
            elif step.op == "constant":
                self._along_row[position] = _constant(step)
            elif step.inputs and step.op != "store" and self._along_row.keys() >= {*step.inputs}:
                args = [self._along_row[i] for i in step.inputs]
                self._along_row[position] = operators.generate(step.op, step.dtype, *args)

    def finish(self, fragment: Fragment) -> None:
        row, column, lanes, count = fragment.row, fragment.column, fragment.lanes, fragment.count
        values = dict(self._along_row)
        for position, step in enumerate(self._instructions):
            if position in values:
                continue
            args = [values[i] for i in step.inputs]
            if step.op == "sum":
                values[position] = fragment.sums(step.detail)
            elif step.op == "load":
                values[position] = self._matrices[step.detail].load(row, column, lanes, count)
            elif step.op == "store":
                self._matrices[step.detail].store(row, column, args[0].splat(lanes), count)
            else:
                values[position] = operators.generate(step.op, step.dtype, *args)


def _constant(step: Instruction) -> Value:
    type = format_of(step.dtype).carried
    return ir.as_value(step.detail).to(type.signed).view(type)
