"""One function, traced for one set of shapes and values, and bound to where its results go."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gemmsmith.api import arguments
from gemmsmith.api.arrays import Array, is_on_gpu
from gemmsmith.api.handle import Handle, Settings
from gemmsmith.api.outputs import Outputs, check_writable, collected, one_result_for_each_array
from gemmsmith.api.programs import NativeProgram, ReferenceProgram
from gemmsmith.graph import dtypes
from gemmsmith.graph.trace import trace
from gemmsmith.graph.watch import Watch

if TYPE_CHECKING:
    from gemmsmith.api.device_programs import DeviceProgram

    Program = NativeProgram | ReferenceProgram | DeviceProgram


class Call:
    """Serves every call whose arguments have the same description, for as long as it `is_fresh`."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        given: tuple[tuple[Any, ...], dict[str, Any]],
        arrays: list[Any],
        outs: Outputs | None,
        settings: Settings,
    ) -> None:
        def on_arrays(*traced: Any) -> Any:
            args, kwargs = arguments.substitute(given, iter(traced))
            return function(*args, **kwargs)

        for number, array in enumerate(arrays, 1):
            dtypes.supported(array.dtype, f"array argument {number} of {name}")
        graph = trace(on_arrays, arrays, name)
        self._watch = Watch([function, arguments.substitute(given, itertools.repeat(None))])
        self._watch.refuse_arrays_among(graph.findings.scalar_arrays)
        self.graph = one_result_for_each_array(graph, outs)
        self._name = name
        self._settings = settings
        written = outs and outs.arrays
        self._is_swapped = any(not out.dtype.isnative for out in written or ())
        self._staged: Program | None = None
        self._is_simple = not any(graph.is_planar) and all(node.shape for node in graph.results)
        self.program = self._program(arrays, written, staged=self._is_swapped)

    def _program(self, arrays: list[Any], outs: Sequence[Array] | None, *, staged: bool) -> Program:
        if self._settings.provider == "reference":
            return ReferenceProgram(self._name, self.graph)
        written = None if staged else outs
        target, device = self._settings.target, self._settings.device
        is_elsewhere = device not in (None, "cpu") or target.startswith("sm_")
        if is_elsewhere or any(map(is_on_gpu, (*arrays, *(outs or ())))):
            from gemmsmith.api.device_programs import DeviceProgram

            return DeviceProgram(self._name, self.graph, arrays, written, self._settings)
        return NativeProgram(self._name, self.graph, arrays, written, self._settings, staged)

    def is_fresh(self, arrays: list[Any]) -> bool:
        findings = self.graph.findings
        return self._watch.unchanged() and (not findings.ends or findings.hold_for(arrays))

    def run(self, handle: Handle, arrays: list[Any]) -> Any:
        results = self.program.run(handle, arrays, None)
        handle.last_operation = self.program.plan
        return self.collect(results)

    def collect(self, results: list[Array]) -> Any:
        return self.graph.collect(results) if self._is_simple else collected(self.graph, results)

    @property
    def must_stage(self) -> bool:
        return self._is_swapped or self.program.may_fail_late

    def staged(self, arrays: list[Any], outs: Sequence[Array]) -> Program:
        """The program for results that are to be copied into `outs` afterwards."""
        self._staged = self._staged or self._program(arrays, outs, staged=True)
        return self._staged

    def run_into(self, handle: Handle, arrays: list[Any], outputs: Outputs) -> None:
        check_writable(outputs.arrays)
        program, outs = self.program, outputs.arrays
        if self.must_stage or self._would_clobber(arrays, outs):
            program = self.staged(arrays, outs)
            for out, result in zip(outs, program.run(handle, arrays, None), strict=True):
                out[...] = result
        else:
            program.run(handle, arrays, outs)
        handle.last_operation = program.plan

    def _would_clobber(self, arrays: list[Any], outs: Sequence[Array]) -> bool:
        """Whether a result could be written over an input that is still to be read."""
        if not isinstance(self.program, NativeProgram):  # the others see to that themselves
            return False
        for result, out in enumerate(outs, len(arrays)):
            for position, array in enumerate(arrays):
                if type(array) is np.ndarray and np.may_share_memory(out, array):
                    is_same = array is out or array.ctypes.data == out.ctypes.data
                    if not is_same or not self.program.can_overwrite(position, result):
                        return True
        return False
