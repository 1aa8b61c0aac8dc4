"""What the CUDA back end lacks, as errors that say so."""

from __future__ import annotations

from gemmsmith.cuda.codegen.sinks import REDUCTIONS
from gemmsmith.graph.dtypes import is_float
from gemmsmith.graph.errors import FusionError
from gemmsmith.graph.nodes import in_order
from gemmsmith.graph.trace import Graph
from gemmsmith.kernel.problem import Problem

_NEED_A_C_LIBRARY = ("sin", "cos", "tan", "fmod", "remainder", "floor_divide")
"""For floats, and only for huge ones. A GPU has no such library."""

_CALLED = {
    "largest": "topk",
    "smallest": "topk",
    "moments": "var and std",
    "take": "take_along_axis",
}


def lacks(what: str) -> FusionError:
    return FusionError(f"the CUDA back end lacks {what}\nRun this part on the CPU.")


def check_graph(graph: Graph) -> None:
    for node in in_order(graph.results):
        if node.op == "checked":
            raise lacks(_CALLED["take"])
        if node.op == "reduce" and (node.detail.block or node.detail.kind == "pairs"):
            raise lacks("quantize")
        if node.op == "reduce" and node.detail.kind not in REDUCTIONS:
            raise lacks(_CALLED.get(node.detail.kind, node.detail.kind))


def check_problem(problem: Problem) -> None:
    """Complex functions become these only while a graph is scheduled."""
    for step in problem.epilogue.instructions:
        if step.op in _NEED_A_C_LIBRARY and is_float(step.dtype):
            raise lacks(f"np.{step.op} of floats")
