"""One function, traced for one set of shapes and values, and bound to where its results go."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gemmsmith.api import arguments
from gemmsmith.api.arrays import Array, check_output
from gemmsmith.api.handle import Handle, Settings
from gemmsmith.api.programs import NativeProgram, ReferenceProgram
from gemmsmith.graph import dtypes, elementwise
from gemmsmith.graph.trace import Graph, trace
from gemmsmith.graph.watch import Watch


class Call:
    """Serves every call whose arguments have the same description, while `watch` sees no change."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        given: tuple[tuple[Any, ...], dict[str, Any]],
        arrays: list[Any],
        outs: Sequence[Array] | None,
        settings: Settings,
    ) -> None:
        def on_arrays(*traced: Any) -> Any:
            args, kwargs = arguments.substitute(given, iter(traced))
            return function(*args, **kwargs)

        for number, array in enumerate(arrays, 1):
            dtypes.supported(array.dtype, f"array argument {number} of {name}")
        graph = trace(on_arrays, [(array.shape, array.dtype) for array in arrays], name)
        self.watch = Watch([function, arguments.substitute(given, itertools.repeat(None))])
        self.watch.refuse_arrays_among(graph.scalar_arrays)
        self._graph = graph if outs is None else _stored_in(outs, graph)
        self._name = name
        self._settings = settings
        self._is_swapped = any(not out.dtype.isnative for out in outs or ())
        self._fresh: NativeProgram | ReferenceProgram | None = None
        self._has_scalars = any(not result.shape for result in graph.results)
        self.program = self._program(arrays, outs, staged=self._is_swapped)

    def _program(
        self, arrays: list[Any], outs: Sequence[Array] | None, *, staged: bool
    ) -> NativeProgram | ReferenceProgram:
        if self._settings.provider == "reference":
            return ReferenceProgram(self._name, self._graph)
        written = None if staged else outs
        return NativeProgram(self._name, self._graph, arrays, written, self._settings, staged)

    def run(self, handle: Handle, arrays: list[Any]) -> Any:
        results = self.program.run(handle, arrays, None)
        handle.last_operation = self.program.plan
        if self._has_scalars:
            results = [result if result.shape else result[()] for result in results]
        return self._graph.collect(results)

    def run_into(self, handle: Handle, arrays: list[Any], outs: Sequence[Array]) -> None:
        for position, out in enumerate(outs):
            if not out.flags.writeable:
                raise ValueError("`out` is read-only")
            if any(np.shares_memory(out, other) for other in outs[:position]):
                raise ValueError("the arrays of `out` overlap each other")
        program = self.program
        if self._is_swapped or program.may_fail_late or self._would_clobber(arrays, outs):
            program = self._fresh = self._fresh or self._program(arrays, outs, staged=True)
            for out, result in zip(outs, program.run(handle, arrays, None), strict=True):
                out[...] = result
        else:
            program.run(handle, arrays, outs)
        handle.last_operation = program.plan

    def _would_clobber(self, arrays: list[Any], outs: Sequence[Array]) -> bool:
        """Whether a result could be written over an input that is still to be read."""
        for result, out in enumerate(outs, len(arrays)):
            for position, array in enumerate(arrays):
                if type(array) is np.ndarray and np.may_share_memory(out, array):
                    is_same = array is out or array.ctypes.data == out.ctypes.data
                    if not is_same or not self.program.can_overwrite(position, result):
                        return True
        return False


def _stored_in(outs: Sequence[Array], graph: Graph) -> Graph:
    """The graph with each result in the dtype of its `out`."""
    if len(outs) != len(graph.results):
        raise ValueError(
            f"`out` has {len(outs)} arrays, but there are {len(graph.results)} results"
        )
    results = []
    for out, result in zip(outs, graph.results, strict=True):
        dtype = check_output(out, result.shape, result.dtype)
        results.append(result if dtype == result.dtype else elementwise.astype(result, dtype))
    return replace(graph, results=tuple(results))
