"""Brings a chain's middle into the form that its kernel runs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from gemmsmith.graph import dtypes
from gemmsmith.graph.operations import OPERATIONS
from gemmsmith.kernel.chains import ChainProblem, Stage
from gemmsmith.kernel.operators import APPROXIMATE
from gemmsmith.kernel.program import Instruction


def prepared(problem: ChainProblem) -> ChainProblem:
    """`middle` and `whole` get one list of operands, so that a step loads each only once."""
    both = *problem.middle.operands, *problem.whole.operands
    operands = [x for place, x in enumerate(both) if x not in both[:place]]

    def renumbered(stage: Stage) -> Stage:
        steps = (
            step._replace(detail=operands.index(stage.operands[step.detail]))
            if step.op in ("load", "store")
            else step
            for step in _approximated(stage.instructions)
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
