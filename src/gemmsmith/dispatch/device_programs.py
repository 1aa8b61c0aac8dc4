"""A traced call made ready to run on a GPU, or on the simulator."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np

from gemmsmith.cuda import targets
from gemmsmith.cuda.plan.calls import CallPlanner, can_pass_by_value
from gemmsmith.cuda.plan.policy import fusion_policy
from gemmsmith.cuda.plan.support import check_graph
from gemmsmith.cuda.runtime.arrays import OURS, DeviceArray, Library, remainder_of
from gemmsmith.cuda.runtime.devices import Device
from gemmsmith.cuda.runtime.executable import Executable
from gemmsmith.dispatch import device_checks
from gemmsmith.dispatch.device_plans import DevicePlan
from gemmsmith.dispatch.handle import Handle, Settings
from gemmsmith.dispatch.programs import ReferenceProgram, check_workspace
from gemmsmith.graph.trace import Graph
from gemmsmith.kernel.layout import Layout
from gemmsmith.operands.panels import Panels
from gemmsmith.schedule.orders import new_results
from gemmsmith.schedule.passes import schedule

Run = tuple["DeviceProgram", list[Any], Sequence[Any] | None]
"""A program, its inputs and the arrays of its `out`."""


@cache
def simulator() -> Any:
    from gemmsmith.cuda.simulator import Simulator

    return Simulator(targets.TARGETS["sm_90"])


def device_for(settings: Settings, arrays: Sequence[Any]) -> Device:
    """The handle's device, which must be where the arrays are that are not on the host."""
    name = settings.device
    homes = {array.device for array in arrays if isinstance(array, DeviceArray)}
    if name == "cuda-sim":
        homes.add(simulator())
    elif settings.gpu and not (homes and name == "cuda"):
        homes.add(settings.gpu)
    if len(homes) > 1 or name == "cpu":
        names = sorted({*(home.name for home in homes), *["cpu"] * (name == "cpu")})
        raise ValueError(
            f"the arrays and the handle must have one device, not {' and '.join(names)}"
        )
    return homes.pop()


def library_of(arrays: Iterable[Any]) -> Library:
    found = (array.library for array in arrays if isinstance(array, DeviceArray))
    return next((library for library in found if library is not OURS), OURS)


class DeviceProgram:
    """What is on the host is copied to the device. If all inputs were, the results come back.

    Inputs `by_value` are single numbers, which travel with the launch.
    """

    may_fail_late = False

    def __init__(
        self,
        name: str,
        graph: Graph,
        arrays: Sequence[Any],
        outs: Sequence[Any] | None,
        settings: Settings,
    ) -> None:
        given = [_movable(array) for array in (*arrays, *(outs or ()))]
        self._name, self._settings, self.library = name, settings, library_of(given)
        if settings.target in targets.TARGETS:  # only a plan is wanted
            self._target = targets.TARGETS[settings.target]
        else:
            self.device = device_for(settings, given)
            self._target = self.device.target
        layouts = [Layout(i, x.dtype, x.shape, x.strides) for i, x in enumerate(given)]
        inputs = layouts[: len(arrays)]
        self.layouts = layouts[len(arrays) :] or new_results(graph, inputs)
        if not (outs or self.library.keeps_strides):
            self.layouts = [Layout.contiguous(x.buffer, x.dtype, x.shape) for x in self.layouts]
        packed = {node for node, x in zip(graph.inputs, arrays, strict=True) if type(x) is Panels}
        check_graph(graph)
        policy = fusion_policy(self._target, settings.is_uniform, packed)
        self._schedule = schedule(graph, inputs, self.layouts, policy)
        self.by_value = [
            position
            for position, array in enumerate(given[: len(arrays)])
            if _is_number(array) and can_pass_by_value(self._schedule, position)
        ]
        self._arrays = len(arrays) + len(self.layouts)
        self._plans: dict[tuple[int, ...], DevicePlan] = {}
        self._executables: dict[DevicePlan, Executable] = {}
        self.plan = self.plan_for(given)

    def planner_for(self, arrays: Sequence[Any]) -> CallPlanner:
        """For the inputs, followed by those of `out`. Their alignment decides how they are read."""
        remainders, is_uniform = self._remainders(arrays), self._settings.is_uniform
        return CallPlanner(self._schedule, self._target, remainders, self.by_value, is_uniform)

    def plan_for(self, arrays: Sequence[Any]) -> DevicePlan:
        if (plan := self._plans.get(key := self._remainders(arrays))) is None:
            plan = DevicePlan(self._name, self.planner_for(arrays).plan())
            check_workspace(self._name, plan.workspace_bytes, self._settings.workspace_limit)
            self._plans[key] = plan
        return plan

    def _remainders(self, arrays: Sequence[Any]) -> tuple[int, ...]:
        own = [0 if i in self.by_value else remainder_of(_movable(x)) for i, x in enumerate(arrays)]
        return (*own, *[0] * (self._arrays - len(own)))

    def executable(self, plan: DevicePlan) -> Executable:
        if plan not in self._executables:
            self._executables[plan] = Executable([plan.call], self.device)
        return self._executables[plan]

    def stream(self, handle: Handle) -> int:
        return self.library.stream(self.device) if handle._stream is None else handle._stream

    def run(self, handle: Handle, arrays: list[Any], outs: Sequence[Any] | None) -> list[Any]:
        return run_all(handle, [(self, arrays, outs)])[0]

    def placed(
        self, arrays: list[Any], outs: Sequence[Any] | None, written: Sequence[Any], stream: int
    ) -> list[Any]:
        """The inputs and the results. An input that a `written` array could spoil is copied."""
        placed = [
            array if position in self.by_value else self._on_device(array, stream)
            for position, array in enumerate((*arrays, *(outs or ())))
        ]
        for position, array in enumerate(arrays if written else ()):
            if any(self._spoils(out, array, position, outs or ()) for out in written):
                placed[position] = self.library.copied(array, stream)
        if not outs:
            placed += [self.library.empty(self.device, x, stream) for x in self.layouts]
        return placed

    def _on_device(self, array: Any, stream: int) -> DeviceArray:
        if not isinstance(array, DeviceArray):
            return self.library.uploaded(self.device, _movable(array), stream)
        if array.stream != stream:
            array.library.lend(array, stream)
        return array

    def _spoils(self, out: DeviceArray, array: Any, position: int, outs: Sequence[Any]) -> bool:
        if not (isinstance(array, DeviceArray) and out.may_overlap(array)):
            return False
        own = [x.buffer for x, other in zip(self.layouts, outs, strict=False) if other is out]
        is_same = own and out.address == array.address and not self._settings.is_uniform
        return not (is_same and self._schedule.can_overwrite(position, own[0]))


def run_all(handle: Handle, runs: Sequence[Run]) -> list[list[Any]]:
    """Each run's results. Those that share a kernel share its launch."""
    first = runs[0][0]
    device, stream = first.device, first.stream(handle)
    if any(program.device is not device for program, *_ in runs):
        raise ValueError("all groups must be on one device")
    written = [out for *_, outs in runs for out in outs or () if isinstance(out, DeviceArray)]
    placed = [program.placed(arrays, outs, written, stream) for program, arrays, outs in runs]
    plans = [program.plan_for(own) for (program, *_), own in zip(runs, placed, strict=True)]
    device_checks.check(device, plans, stream)
    if len(runs) == 1:
        executable = first.executable(plans[0])
    else:
        executable = Executable([plan.call for plan in plans], device)

    conflicts = getattr(device, "bank_conflicts", None)
    size = executable.workspace_bytes
    workspace = first.library.bytes(device, size, stream) if size else None
    words = [word_of(array) for own in placed for array in own]
    executable.launch(words, workspace.address if workspace else 0, stream)
    if conflicts is not None:
        note = f"simulated, with {simulator().bank_conflicts - conflicts} bank conflicts"
        plans[-1] = plans[-1].with_note(note)
    runs[-1][0].plan = plans[-1]
    return [_delivered(own[len(run[1]) :], *run) for own, run in zip(placed, runs, strict=True)]


def word_of(array: Any) -> int:
    """What a kernel is given for it: its address, or if it is passed by value, its bits."""
    return (
        array.address if type(array) is DeviceArray else int.from_bytes(array.tobytes(), "little")
    )


def _delivered(
    results: list[DeviceArray],
    program: DeviceProgram,
    arrays: list[Any],
    outs: Sequence[Any] | None,
) -> list[Any]:
    if outs is None:
        stays = any(isinstance(array, DeviceArray) for array in arrays)
        return program.library.results(results) if stays else list(map(np.asarray, results))
    for out, result in zip(outs, results, strict=True):
        if not isinstance(out, DeviceArray):
            out[...] = np.asarray(result)
    return list(outs)


class DeviceReference(ReferenceProgram):
    """Runs a graph in NumPy, for arrays on a GPU. Its results go there too."""

    def run(self, handle: Handle, arrays: list[Any], outs: Sequence[Any] | None) -> list[Any]:
        if outs:
            raise TypeError("the reference provider cannot write to `out` for arrays on a GPU")
        device, library = device_for(handle._settings, arrays), library_of(arrays)
        stream, results = library.stream(device), []
        for values in super().run(handle, arrays, None):
            layout = Layout.contiguous(0, values.dtype, values.shape)
            results.append(library.empty(device, layout, stream))
            device.upload(results[-1].address, values.reshape(-1).view(np.uint8), stream)
        return library.results(results)


def _is_number(array: Any) -> bool:
    return type(array) is np.ndarray and array.size == 1 and array.dtype.kind != "c"


def _movable(array: Any) -> Any:
    """What a host array is copied from: itself, unless its strides are odd or mostly gaps."""
    if isinstance(array, DeviceArray):
        return array
    if isinstance(array, Panels):
        return array.unpack()
    reach = sum(
        abs(step) * (size - 1) for step, size in zip(array.strides, array.shape, strict=True)
    )
    is_odd = any(step % array.itemsize for step in array.strides)
    return array.copy(order="K") if is_odd or reach > 4 * array.nbytes + (1 << 20) else array
