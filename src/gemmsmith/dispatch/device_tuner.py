"""`Fused.tune` on a GPU: times a call under the most promising choices for each of its kernels."""

from __future__ import annotations

import statistics
from functools import partial
from typing import Any

from gemmsmith.cuda.runtime.driver import Gpu
from gemmsmith.cuda.runtime.executable import Executable
from gemmsmith.dispatch.device_programs import DeviceProgram, word_of
from gemmsmith.dispatch.handle import Handle

_CANDIDATES = 10
_ROUNDS = 9
_MARGIN = 0.98
"""A smaller gain than this is more likely to be noise."""

_FLUSHED_BYTES = 128 << 20
"""Clearing so much empties L2, and keeps the device busy while the host launches."""


def tune(program: DeviceProgram, handle: Handle, arrays: list[Any]) -> None:
    device, stream = program.device, program.stream(handle)
    if not isinstance(device, Gpu):  # the simulator's times mean nothing
        return
    placed = program.placed(arrays, None, (), stream)
    planner, words = program.planner_for(placed), [word_of(array) for array in placed]
    flushed = program.library.bytes(device, _FLUSHED_BYTES, stream)

    def seconds(executable: Executable) -> float:
        workspace = program.library.bytes(device, executable.workspace_bytes, stream)
        device.clear(flushed.address, _FLUSHED_BYTES, stream)
        return device.seconds(partial(executable.launch, words, workspace.address, stream), stream)

    for position in range(len(planner.schedule.steps)):
        if choices := planner.choices(position)[:_CANDIDATES]:
            executables = [Executable([planner.plan({position: x})], device) for x in choices]
            rounds = [list(map(seconds, executables)) for _ in range(_ROUNDS)]
            times = list(map(statistics.median, zip(*rounds, strict=True)))
            best = times.index(min(times)) if min(times) < _MARGIN * times[0] else 0
            planner.keep(position, choices[best])
