"""A kernel's problem in words, as every back end's plans print it."""

from __future__ import annotations

from collections.abc import Iterator

from gemmsmith.kernel.problem import Problem
from gemmsmith.kernel.program import Instruction, Reduction
from gemmsmith.kernel.scans import ScanProblem

_AXES = {"rows": "M", "depth": "K"}


def headline(problem: Problem | ScanProblem) -> str:
    if isinstance(problem, ScanProblem):
        how, lines = problem.how, problem.size // problem.length
        kind = "exclusive " * how.exclusive + "reverse " * how.reverse + how.operator
        kind = "segment totals" if how.totals else kind
        segments = (
            f"{problem.segments} ragged segments" if problem.ends else f"segments of {how.size}"
        )
        return f"{kind}, {lines} x {problem.length}, in {segments}"
    batch = f"{problem.matrices} of " if problem.matrices > 1 else ""
    size = f"{batch}{problem.rows} x {problem.columns}"
    if not problem.terms:
        return f"{'reduction' if problem.reduces else 'element-wise'}, {size}"
    products = "product" if len(problem.terms) == 1 else f"{len(problem.terms)} products"
    products += " in one accumulator" * problem.sums_terms
    if problem.is_distance:
        products = "squared distances"
    if any(view.windows for view in problem.operands):
        products = f"convolution as {'a ' * (len(problem.terms) == 1)}{products}"
    cut = problem.cut and f", cut along {_AXES[problem.cut.axis]} into {problem.cut.groups} groups"
    products += " of gathered rows" * any(view.indices for view in problem.operands)
    serial = f", serial split-K in {problem.slices}" * (problem.slices > 1)
    return f"{products}, {size} x {problem.depth}{cut or ''}{serial}, summed in {problem.dtype}"


def epilogue_of(problem: Problem) -> Iterator[str]:
    for section in problem.sections:
        steps = "; ".join(epilogue_of(section))
        yield f"on {section.shape[0]} heads of {problem.head_width}: {steps}"
    for part in (*problem.epilogue.along, *problem.epilogue.after):
        if isinstance(part, Reduction):
            yield f"{part.kind} along rows"
            continue
        names = [_name(step, len(problem.views)) for step in part.instructions]
        if any(names):
            yield ", ".join(filter(None, names))


def _name(step: Instruction, views: int) -> str | None:
    """None for a step that only moves values about inside the kernel."""
    match step.op:
        case "accumulate":
            return f"{step.detail[0]} down columns"
        case "total":
            return f"add {step.detail[1]} split-K slices"
        case "store":
            return "store" if step.detail < views else None
    return None if step.op in ("accumulator", "constant", "load") else step.op
