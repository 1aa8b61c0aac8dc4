"""Brings a chain's middle into the form that its kernel runs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from gemmsmith.graph import dtypes
from gemmsmith.graph.operations import OPERATIONS
from gemmsmith.kernel.chains import ChainProblem, Coordinate, Stage
from gemmsmith.kernel.operators import APPROXIMATE
from gemmsmith.kernel.program import Instruction

_BOUNDS: dict[str, Callable[[list[float]], float]] = {
    **dict.fromkeys(["add", "subtract"], sum),
    **dict.fromkeys(["negative", "absolute", "maximum", "minimum", "where", "cast"], max),
    **dict.fromkeys(["floor_divide", "remainder"], max),
    "multiply": math.prod,
}
"""How large an integer operation's result can be, from how large its arguments can."""


def prepared(problem: ChainProblem) -> ChainProblem:
    """`middle` and `whole` get one list of operands, so that a step loads each only once."""
    both = *problem.middle.operands, *problem.whole.operands
    operands = [x for place, x in enumerate(both) if x not in both[:place]]

    def renumbered(stage: Stage) -> Stage:
        steps = (
            step._replace(detail=operands.index(stage.operands[step.detail]))
            if step.op in ("load", "store")
            else step
            for step in _approximated(_narrowed(stage, problem.shape))
        )
        return Stage(tuple(steps), tuple(operands))

    return replace(problem, middle=renumbered(problem.middle), whole=renumbered(problem.whole))


def _approximated(steps: Iterable[Instruction]) -> Iterator[Instruction]:
    """What follows from a product has lost its last bits anyway. A mask's arithmetic has not."""
    is_inexact: list[bool] = []
    for step in steps:
        is_inexact.append(step.op == "accumulator" or any(is_inexact[i] for i in step.inputs))
        is_single = dtypes.carried(step.dtype) == dtypes.FLOAT32
        is_quick = is_inexact[-1] and is_single and step.op in OPERATIONS and not step.detail
        yield step._replace(detail=APPROXIMATE) if is_quick else step


def _narrowed(stage: Stage, shape: Sequence[int]) -> Sequence[Instruction]:
    """With int32 for int64, if every value fits. A GPU takes two instructions for the wider."""
    bounds: list[float] = []
    for op, dtype, inputs, detail in stage.instructions:
        bound = math.inf
        if op == "load" and isinstance(operand := stage.operands[detail], Coordinate):
            bound = shape[operand.axis]
        elif dtype.kind == "b":
            bound = 1
        elif op == "constant" and dtype == dtypes.INT64:
            bound = abs(detail)
        elif op in _BOUNDS and dtype == dtypes.INT64:
            bound = _BOUNDS[op]([bounds[i] for i in inputs])
        if dtype == dtypes.INT64 and not bound < 1 << 31:
            return stage.instructions
        bounds.append(bound)
    steps = stage.instructions
    return [x._replace(dtype=dtypes.INT32) if x.dtype == dtypes.INT64 else x for x in steps]
