"""One function, traced for one set of shapes and values, and bound to where its results go."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from gemmsmith.dispatch.handle import Handle
from gemmsmith.dispatch.outputs import Outputs, check_writable, collected, one_result_for_each_array
from gemmsmith.dispatch.programs import Program
from gemmsmith.dispatch.settings import Settings
from gemmsmith.graph.nodes import in_order
from gemmsmith.graph.purity import Proof
from gemmsmith.graph.trace import Graph, trace, without_unused
from gemmsmith.operands import arguments
from gemmsmith.operands.arrays import footprint, is_on_gpu
from gemmsmith.operands.panels import Panels


class Call:
    """Serves every call whose arguments have the same description, and whose graph is the same.

    While it `is_fresh`, that is known without a trace.
    """

    family: Any = None  # the one that made it from a recording

    def __init__(
        self,
        graph: Graph,
        name: str,
        given: tuple[tuple[Any, ...], dict[str, Any]],
        arrays: list[Any],
        outs: Outputs | None,
        settings: Settings,
    ) -> None:
        self.proof: Proof | None = None
        self.doubts = 0  # how many traces in a row have had no proof
        self.traced = graph
        graph, self.read = without_unused(graph, arguments.count_passed(given, arrays))
        arrays = self.among(arrays)
        self.graph = one_result_for_each_array(graph, outs)
        self.name, self.settings = name, settings
        written = outs.arrays if outs else []
        if settings.device is None:
            _check_one_device(name, graph, given, [*arrays, *written])
        if settings.provider == "reference" and any(map(is_on_gpu, written)):
            raise TypeError("the reference provider cannot write to `out` for arrays on a GPU")
        self.gives_plain_arrays = not (graph.has_quantized or any(graph.is_planar))
        self._is_simple = not any(graph.is_planar) and all(node.shape for node in graph.results)

        is_swapped = any(not out.dtype.isnative for out in written)
        self.program = Program(name, self.graph, arrays, written, settings, is_swapped)
        self._staged = self.program if is_swapped else None
        self._copies: dict[int, Program] = {}
        steps, results = self.program.plan.schedule, range(len(arrays), self.program.plan.arrays)
        self.must_stage = is_swapped or bool(steps and steps.may_fail_after_writing(results))
        self._overwritable: dict[tuple[int, ...], bool] = {}
        self.reads_ends = bool(graph.findings.ends.keys() - graph.findings.unread)

    def is_fresh(self, arrays: list[Any]) -> bool:
        is_pure = self.proof is not None and self.proof.hold()
        return is_pure and (not self.reads_ends or self.traced.findings.hold_for(arrays))

    def among(self, arrays: list[Any]) -> list[Any]:
        """Those that its program takes. An object may hold arrays that the function never uses."""
        return arrays if self.read is None else [arrays[i] for i in self.read]

    @cached_property
    def nbytes(self) -> int:
        """Of the constants that it keeps alive."""
        return sum(len(x.detail) for x in in_order(self.graph.results) if x.op == "constant")

    def run(self, handle: Handle, arrays: list[Any]) -> Any:
        return self.collect(self.program.run(handle, arrays))

    def collect(self, results: list[Any]) -> Any:
        """The program's new arrays, in the form that the function returned."""
        results = self.program.memory.results(results)
        return self.graph.collect(results) if self._is_simple else collected(self.graph, results)

    def run_into(self, handle: Handle, arrays: list[Any], outs: Sequence[Any]) -> None:
        check_writable(outs)
        if self.must_stage or self._would_clobber(arrays, outs):
            self.deliver(handle, self.staged(arrays, outs).run(handle, arrays), outs)
        else:
            self.program.run(handle, arrays, outs)

    def staged(self, arrays: list[Any], outs: Sequence[Any]) -> Program:
        """The program whose results `deliver` is to copy into `outs`."""
        if self._staged is None:
            self._staged = Program(self.name, self.graph, arrays, outs, self.settings, True)
        return self._staged

    def deliver(self, handle: Handle, results: Sequence[Any], outs: Sequence[Any]) -> None:
        for position, (result, out) in enumerate(zip(results, outs, strict=True)):
            if type(out) is np.ndarray:
                out[...] = result
                continue
            if position not in self._copies:  # only a kernel can write a GPU's strided array
                graph = trace(lambda x: x, [result], "copy")
                self._copies[position] = Program("copy", graph, [result], [out], self.settings)
            copy = self._copies[position]
            copy.launch([result, out], copy.memory.stream(handle._streams))

    def _would_clobber(self, arrays: list[Any], outs: Sequence[Any]) -> bool:
        """Whether a result could be written over an input that is still to be read."""
        for result, out in enumerate(map(footprint, outs), len(arrays)):
            for position, array in enumerate(arrays):
                if type(array) is not Panels and np.may_share_memory(out, read := footprint(array)):
                    is_same = read is out or read.ctypes.data == out.ctypes.data
                    if not is_same or not self._can_overwrite(position, result):
                        return True
        return False

    def _can_overwrite(self, *buffers: int) -> bool:
        if buffers not in self._overwritable:
            steps = self.program.plan.schedule
            self._overwritable[buffers] = bool(steps and steps.can_overwrite(*buffers))
        return self._overwritable[buffers]


def _check_one_device(name: str, graph: Graph, given: Any, arrays: list[Any]) -> None:
    """Beside an array on a GPU, only numbers, `ends` and our own operands may be on the host."""
    if (resident := next(filter(is_on_gpu, arrays), None)) is None:
        return
    excused = {id(array) for array in arguments.travellers(given)}
    excused |= {id(arrays[x.detail]) for x in in_order(graph.findings.ends) if x.op == "input"}
    for number, array in enumerate(arrays, 1):
        is_input = number <= len(graph.inputs)
        if not is_on_gpu(array) and id(array) not in excused and (array.shape or not is_input):
            what = f"array argument {number}" if is_input else "`out`"
            raise ValueError(
                f"the arrays of {name} must have one device, not cpu and {resident.device}: "
                f"{what}, of shape {array.shape}, is on the cpu"
            )
