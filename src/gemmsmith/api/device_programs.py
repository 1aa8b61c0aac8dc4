"""A traced call made ready to run on a GPU, or on the simulator."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.api.device_plans import DevicePlan
from gemmsmith.api.handle import Handle, Settings
from gemmsmith.api.panels import Panels
from gemmsmith.api.programs import check_workspace
from gemmsmith.cuda import planner, targets
from gemmsmith.cuda.arrays import DeviceArray, remainder_of
from gemmsmith.cuda.blueprint import KernelPlan
from gemmsmith.cuda.devices import Device
from gemmsmith.cuda.simulator import Simulator
from gemmsmith.graph.trace import Graph
from gemmsmith.kernel.layout import Layout
from gemmsmith.kernel.orders import new_results
from gemmsmith.kernel.schedule import schedule


class Launch(NamedTuple):
    plan: KernelPlan
    buffers: list[DeviceArray]


@cache
def simulator() -> Simulator:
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


class DeviceProgram:
    """NumPy's arrays are copied to the device. If all were NumPy's, the results are copied back."""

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
        self._name, self._settings, self._inputs = name, settings, len(arrays)
        if settings.target in targets.TARGETS:  # only a plan is wanted
            self._target = targets.TARGETS[settings.target]
        else:
            self.device = device_for(settings, given)
            self._target = self.device.target
        layouts = [Layout(i, x.dtype, x.shape, x.strides) for i, x in enumerate(given)]
        inputs = layouts[: len(arrays)]
        self._results = layouts[len(arrays) :] or new_results(graph, inputs)
        tactics = planner.TACTICS._replace(is_uniform=settings.is_uniform)
        self._schedule = schedule(graph, inputs, self._results, tactics)
        self._planned = cache(self._plan)
        self.plan = self.plan_for(given)

    def plan_for(self, arrays: Sequence[Any]) -> DevicePlan:
        """For the inputs, followed by those of `out`."""
        return self._planned(tuple(remainder_of(_movable(array)) for array in arrays))

    def _plan(self, remainders: tuple[int, ...]) -> DevicePlan:
        """Loads are as wide as these arrays' alignment allows. Ours are fully aligned."""
        known, is_uniform = dict(enumerate(remainders)), self._settings.is_uniform
        steps = [
            planner.plan(
                step.work, self._target, [known.get(i, 0) for i in step.buffers], is_uniform
            )
            for step in self._schedule.steps
        ]
        workspace = self._schedule.peak_bytes + sum(step.zeroed_bytes for step in steps)
        check_workspace(self._name, workspace, self._settings.workspace_limit)
        return DevicePlan(f"{self._name} on {self._target.name}", steps, workspace)

    def run(self, handle: Handle, arrays: list[Any], outs: Sequence[Any] | None) -> list[Any]:
        from gemmsmith.api.device_runs import run_all

        return run_all(handle, [(self, arrays, outs)])[0]

    def start(
        self, arrays: list[Any], outs: Sequence[Any] | None, written: Sequence[Any], stream: int
    ) -> tuple[list[DeviceArray], Iterator[Launch]]:
        """An input that any of the `written` arrays could spoil is copied first."""
        placed = [self._placed(array, stream) for array in (*arrays, *(outs or ()))]
        for position, array in enumerate(placed[: self._inputs]):
            if any(self._spoils(out, array, position, placed) for out in written):
                placed[position] = array.copied(stream)
        self.plan = self.plan_for(placed)
        if not outs:
            placed += [DeviceArray.empty(self.device, layout, stream) for layout in self._results]
        return placed[self._inputs :], self._launches(self.plan, dict(enumerate(placed)), stream)

    def _placed(self, array: Any, stream: int) -> DeviceArray:
        if isinstance(array, DeviceArray):
            return array
        return DeviceArray.uploaded(self.device, _movable(array), stream)

    def _spoils(
        self, out: DeviceArray, array: DeviceArray, position: int, placed: list[Any]
    ) -> bool:
        if not np.may_share_memory(out.shadow, array.shadow):
            return False
        is_own = out in placed and out.address == array.address and not self._settings.is_uniform
        return not (
            is_own and self._schedule.can_overwrite(position, placed.index(out, self._inputs))
        )

    def _launches(
        self, plan: DevicePlan, buffers: dict[int, DeviceArray], stream: int
    ) -> Iterator[Launch]:
        for step, kernel in zip(self._schedule.steps, plan.kernels, strict=True):
            for number, temporary in step.created.items():
                if temporary.contents is None:
                    layout = Layout.contiguous(number, temporary.dtype, temporary.shape)
                    buffers[number] = DeviceArray.empty(self.device, layout, stream)
                else:
                    buffers[number] = DeviceArray.constant(
                        self.device, temporary.allocate(), stream
                    )
            own = [buffers[number] for number in step.buffers]
            if kernel.zeroed_bytes:
                own.append(
                    DeviceArray.constant(
                        self.device, np.zeros(kernel.zeroed_bytes, np.uint8), stream
                    )
                )
            yield Launch(kernel, own)
            for number in step.released:
                del buffers[number]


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
