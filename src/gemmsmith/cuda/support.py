"""What the CUDA back end lacks, as errors that say so."""

from __future__ import annotations

from gemmsmith.graph.dtypes import is_float
from gemmsmith.graph.errors import FusionError
from gemmsmith.kernel.problem import Problem
from gemmsmith.kernel.scans import ScanProblem
from gemmsmith.kernel.steps import IndexCheck, Work

REDUCTIONS = ("sum", "prod", "max", "min")

_NEED_A_C_LIBRARY = ("sin", "cos", "tan", "fmod", "remainder", "floor_divide")
"""For floats, and only for huge ones. A GPU has no such library."""

_CALLED = {"largest": "topk", "smallest": "topk", "moments": "var and std", "pairs": "quantize"}


def lacks(what: str) -> FusionError:
    return FusionError(f"the CUDA back end lacks {what}\nRun this part on the CPU.")


def check(work: Work) -> Problem | ScanProblem:
    if isinstance(work, IndexCheck):
        raise lacks("take_along_axis")
    if isinstance(work, Problem):
        steps = work.epilogue.instructions
        kinds = [step.detail[0] for step in steps if step.op == "accumulate"]
        kinds += ["pairs" if x.block else x.kind for x in work.epilogue.reductions]
        if work.stretches.rows != work.stretches.columns:  # its blocks run down the columns
            kinds.append("pairs")
        for kind in kinds:
            if kind not in REDUCTIONS:
                raise lacks(_CALLED.get(kind, kind))
        for step in steps:
            if step.op in _NEED_A_C_LIBRARY and is_float(step.dtype):
                raise lacks(f"np.{step.op} of floats")
    return work
