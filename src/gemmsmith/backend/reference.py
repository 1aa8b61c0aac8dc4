"""The back end that evaluates a graph with NumPy: the oracle for the others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gemmsmith.backend.interface import Backend, Executable
from gemmsmith.backend.plans import Launch, Plan, Printer
from gemmsmith.backend.requests import Request
from gemmsmith.backend.support import Support
from gemmsmith.graph.evaluate import evaluate

_PRINTER = Printer(("llvm", "asm"), lambda launch, form: "", lambda graph: ("", ()))


class _Reference(Backend):
    support = Support("reference", lacks={}, remarks={})
    takes_addresses = False

    def plan(self, request: Request) -> Plan:
        arrays = len(request.inputs) + len(request.results)
        launch = Launch(request.graph, tuple(range(arrays)))
        return Plan(request.name, "reference", _PRINTER, None, arrays, [[launch]])

    def compile(self, plan: Plan) -> Executable:
        return _Evaluation(plan)


class _Evaluation(Executable):
    workspace_bytes = 0

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def launch(self, buffers: Sequence[Any], workspace: Any, stream: Any) -> Plan:
        for graph, numbers in self._plan.rounds[0]:
            arrays = [buffers[number] for number in numbers]
            results = evaluate(graph.results, arrays)
            for out, result in zip(arrays[len(graph.inputs) :], results, strict=True):
                out[...] = result
        return self._plan


REFERENCE = _Reference()
