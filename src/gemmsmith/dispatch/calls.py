"""One function, traced for one set of shapes and values, and bound to where its results go."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gemmsmith.dispatch.handle import Handle, Settings
from gemmsmith.dispatch.outputs import Outputs, check_writable, collected, one_result_for_each_array
from gemmsmith.dispatch.programs import NativeProgram, ReferenceProgram
from gemmsmith.graph import dtypes
from gemmsmith.graph.nodes import in_order
from gemmsmith.graph.purity import Proof
from gemmsmith.graph.trace import Graph, trace
from gemmsmith.operands import arguments
from gemmsmith.operands.arrays import Array, is_on_gpu

if TYPE_CHECKING:
    from gemmsmith.dispatch.device_programs import DeviceProgram

    Program = NativeProgram | ReferenceProgram | DeviceProgram


def traced(
    function: Callable[..., Any],
    name: str,
    given: tuple[tuple[Any, ...], dict[str, Any]],
    arrays: list[Any],
    like: Graph | None = None,
) -> Graph:
    """`arrays` are those of the arguments."""

    def on_arrays(*traced: Any) -> Any:
        args, kwargs = arguments.substitute(given, iter(traced))
        return function(*args, **kwargs)

    for number, array in enumerate(() if like else arrays, 1):
        dtypes.supported(array.dtype, f"array argument {number} of {name}")
    return trace(on_arrays, arrays, name, like)


class Call:
    """Serves every call whose arguments have the same description, and whose graph is the same.

    While it `is_fresh`, that is known without a trace.
    """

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
        self.graph = one_result_for_each_array(graph, outs)
        self._name = name
        self._settings = settings
        written = outs and outs.arrays
        if settings.device is None:
            _check_one_device(name, graph, given, [*arrays, *(written or ())])
        self._is_swapped = any(not out.dtype.isnative for out in written or ())
        self._staged: Program | None = None
        self.gives_plain_arrays = not (graph.has_quantized or any(graph.is_planar))
        self._is_simple = not any(graph.is_planar) and all(node.shape for node in graph.results)
        self.program = self.program_for(self.graph, arrays, written, staged=self._is_swapped)

    def program_for(
        self,
        graph: Graph,
        arrays: list[Any],
        outs: Sequence[Array] | None = None,
        *,
        staged: bool = False,
    ) -> Program:
        target, device = self._settings.target, self._settings.device
        is_resident = any(map(is_on_gpu, (*arrays, *(outs or ()))))
        if self._settings.provider == "reference" and not is_resident:
            return ReferenceProgram(self._name, graph)
        written = None if staged else outs
        if is_resident or device not in (None, "cpu") or target.startswith("sm_"):
            from gemmsmith.dispatch.device_programs import DeviceProgram, DeviceReference

            if self._settings.provider == "reference":
                return DeviceReference(self._name, graph)
            return DeviceProgram(self._name, graph, arrays, written, self._settings)
        return NativeProgram(self._name, graph, arrays, written, self._settings, staged)

    def is_fresh(self, arrays: list[Any]) -> bool:
        proof, findings = self.proof, self.graph.findings
        is_pure = proof is not None and proof.hold()
        return is_pure and (not findings.ends or findings.hold_for(arrays))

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
        self._staged = self._staged or self.program_for(self.graph, arrays, outs, staged=True)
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
