"""The executor: a graph planned for one set of operands, compiled when first run, and launched."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from gemmsmith.backend.interface import Backend, Executable
from gemmsmith.backend.plans import Plan
from gemmsmith.backend.requests import Request
from gemmsmith.dispatch.handle import Handle
from gemmsmith.dispatch.settings import Settings, backend_for
from gemmsmith.graph.dtypes import real_part
from gemmsmith.graph.trace import Graph
from gemmsmith.kernel.layout import Layout
from gemmsmith.operands.memory import Memory
from gemmsmith.operands.panels import Panels
from gemmsmith.schedule.orders import new_results


class Launcher:
    """A plan, and the back end and memory that run it. Its results are the buffers `written`."""

    def __init__(self, backend: Backend, memory: Memory, plan: Plan, written: Sequence[int]):
        self.backend, self.memory, self.plan, self.written = backend, memory, plan, written
        self.executable: Executable | None = None
        self.is_verified = False

    def launch(self, buffers: list[Any], stream: Any) -> Plan:
        if not self.is_verified:
            self.executable = self.executable or self.backend.compile(self.plan)
            self.is_verified = self.backend.verify(self.plan, stream)
        executable: Any = self.executable
        size = executable.workspace_bytes
        bound, workspace, held = self.memory.bind(buffers, self.written, size, stream)
        ran: Plan = executable.launch(bound, workspace, stream)
        if held:
            self.memory.release(held)
        return ran


class Program(Launcher):
    """Runs a graph on operands that are laid out like these.

    Its results are new arrays, unless there are `outs`. If it `is_staged`, they are new arrays
    that are then copied to those.
    """

    def __init__(
        self,
        name: str,
        graph: Graph,
        arrays: Sequence[Any],
        outs: Sequence[Any],
        settings: Settings,
        is_staged: bool = False,
    ) -> None:
        backend, memory = backend_for(settings, [*arrays, *outs])
        backend.support.check(graph)
        inputs = [_layout(backend, memory, buffer, x) for buffer, x in enumerate(arrays)]
        if outs and not is_staged:
            self.layouts = [memory.layout(buffer, x) for buffer, x in enumerate(outs, len(arrays))]
        else:
            self.layouts = list(map(memory.result_layout, new_results(graph, inputs)))
        self.request = Request(
            name,
            graph,
            inputs,
            self.layouts,
            settings.limits,
            list(map(memory.remainder, (*arrays, *(() if is_staged else outs)))),
            frozenset(buffer for buffer, x in enumerate(arrays) if _is_number(x)),
            frozenset(buffer for buffer, x in enumerate(arrays) if getattr(x, "is_packed", False)),
            is_staged,
        )
        written = range(len(inputs), len(inputs) + len(self.layouts))
        super().__init__(backend, memory, backend.plan(self.request), written)
        self._readers = _readers(self.request, self.plan, arrays)

    def run(self, handle: Handle, arrays: list[Any], outs: Sequence[Any] = ()) -> list[Any]:
        """The new results as the memory made them, or `outs`."""
        stream = self.memory.stream(handle._streams)
        results = [*outs] if outs else self.memory.new(self.layouts, stream)
        handle.last_operation = self.launch(self.buffers(arrays, results), stream)
        return results

    def buffers(self, arrays: list[Any], results: Sequence[Any]) -> list[Any]:
        buffers = [*arrays, *results]
        for position, read in self._readers:
            buffers[position] = read(buffers[position])
        return buffers


def _layout(backend: Backend, memory: Memory, buffer: int, array: Any) -> Layout:
    if type(array) is not Panels:
        return memory.layout(buffer, array)
    if width := backend.panel_width(real_part(array.dtype)):
        return array.layout(buffer, width)
    return Layout.contiguous(buffer, array.dtype, array.shape)


def _is_number(array: Any) -> bool:
    return type(array) is np.ndarray and array.size == 1 and array.dtype.kind != "c"


def _readers(
    request: Request, plan: Plan, arrays: Sequence[Any]
) -> list[tuple[int, Callable[[Any], Any]]]:
    """The inputs that are not handed over as they are, each with what gives its buffer."""
    unpacked = plan.schedule.unpacked if plan.schedule else ()
    readers: dict[int, Callable[[Any], Any]] = dict.fromkeys(plan.by_value, _bits)
    for buffer in (i for i in request.packed if type(arrays[i]) is Panels):
        is_read = request.inputs[buffer].panel_width and buffer not in unpacked
        readers[buffer] = attrgetter("memory") if is_read else Panels.unpack
    return list(readers.items())


def _bits(number: Any) -> int:
    return int.from_bytes(number.tobytes(), "little")
