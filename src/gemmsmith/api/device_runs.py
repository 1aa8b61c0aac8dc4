"""Runs prepared calls on a device. Those that share a kernel share its launch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, zip_longest
from typing import Any

import numpy as np

from gemmsmith.api import device_checks
from gemmsmith.api.device_programs import DeviceProgram, Launch
from gemmsmith.api.handle import Handle
from gemmsmith.cuda import kernels
from gemmsmith.cuda.arrays import DeviceArray
from gemmsmith.cuda.devices import Device
from gemmsmith.cuda.simulator import Simulator

Run = tuple[DeviceProgram, list[Any], Sequence[Any] | None]


def run_all(handle: Handle, runs: Sequence[Run]) -> list[list[Any]]:
    """Programs of several kernels advance in step."""
    device, stream = runs[0][0].device, handle._stream
    if any(program.device is not device for program, *_ in runs):
        raise ValueError("all groups must be on one device")
    written = [out for *_, outs in runs for out in outs or () if isinstance(out, DeviceArray)]
    started = [program.start(arrays, outs, written, stream) for program, arrays, outs in runs]
    if not isinstance(device, Simulator):
        device_checks.check(
            device, [x.family for program, *_ in runs for x in program.plan.kernels]
        )

    conflicts = getattr(device, "bank_conflicts", 0)
    for launches in zip_longest(*(launches for _, launches in started)):
        _launch_all(device, [launch for launch in launches if launch], stream)
    if isinstance(device, Simulator):
        note = f"simulated, with {device.bank_conflicts - conflicts} bank conflicts"
        runs[-1][0].plan = runs[-1][0].plan.with_note(note)
    return [_delivered(results, *run[1:]) for (results, _), run in zip(started, runs, strict=True)]


def _launch_all(device: Device, launches: Sequence[Launch], stream: int) -> None:
    alike = defaultdict(list)
    for plan, buffers in launches:
        template, numbers = kernels.lift(plan, is_listed=len(launches) > 1)
        alike[template, plan.threads].append([plan.blocks, *(x.address for x in buffers), *numbers])
    for (template, threads), rows in alike.items():
        blocks, *words = rows[0]
        if template.is_listed:
            table = np.array(rows, np.int64)
            table[:, 0] = stops = list(accumulate(row[0] for row in rows))
            uploaded = DeviceArray.constant(device, table, stream)
            blocks, words = stops[-1], [uploaded.address, len(rows)]
        device.launch(kernels.ptx(template), blocks, threads, words, stream)


def _delivered(
    results: list[DeviceArray], arrays: list[Any], outs: Sequence[Any] | None
) -> list[Any]:
    if outs is None:
        stays = any(isinstance(array, DeviceArray) for array in arrays)
        return list(results) if stays else list(map(np.asarray, results))
    for out, result in zip(outs, results, strict=True):
        if not isinstance(out, DeviceArray):
            out[...] = np.asarray(result)
    return list(outs)
