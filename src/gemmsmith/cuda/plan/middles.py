"""Brings a chain's middle into the form that its kernel runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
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
            for step in _approximated(stage.instructions, problem.is_online)
        )
        return Stage(tuple(steps), tuple(operands))

    return replace(problem, middle=renumbered(problem.middle), whole=renumbered(problem.whole))


def _approximated(steps: Sequence[Instruction], is_online: bool) -> Iterator[Instruction]:
    """What follows from a product has lost its last bits anyway. A mask's arithmetic has not."""
    is_inexact: list[bool] = []
    for step in steps:
        is_inexact.append(step.op == "accumulator" or any(is_inexact[i] for i in step.inputs))
    exact = _scalings_of_fills(steps, is_inexact, is_online)
    for place, step in enumerate(steps):
        is_single = dtypes.carried(step.dtype) == dtypes.FLOAT32
        is_quick = is_inexact[place] and is_single and step.op in OPERATIONS and not step.detail
        yield step._replace(detail=APPROXIMATE) if is_quick and place not in exact else step


def _scalings_of_fills(
    steps: Sequence[Instruction], is_inexact: Sequence[bool], is_online: bool
) -> set[int]:
    """The steps that may scale a fill such as -1e9 on its way to a peak, or to losing one.

    Each kernel must round these alike, since a last bit there is a factor of e^64 in a weight.
    """
    linear = ("where", "cast", "add", "subtract", "multiply", "divide")
    filled: set[int] = set()
    for place, step in enumerate(steps):
        values = step.inputs[step.op == "where" :]
        is_fill = step.op in ("where", "add", "subtract") and not all(is_inexact[i] for i in values)
        if is_fill or (step.op in linear and not filled.isdisjoint(values)):
            filled.add(place)
    scores: set[int] = set()
    for place, step in reversed(list(enumerate(steps))):
        if step.op == "subtract" or (step.op == "store" and is_online):
            scores.add(step.inputs[0])
        if place in scores and step.op in linear:
            scores.update(step.inputs)
    return {i for i in filled & scores if steps[i].op in ("multiply", "divide")}
