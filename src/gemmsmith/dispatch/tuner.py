"""`Fused.tune`: times a call under each adjustment of each of its kernels."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from gemmsmith.cpu.plan.tuning import Tweak
from gemmsmith.dispatch.handle import Handle
from gemmsmith.dispatch.programs import NativeProgram

_ROUNDS = 5
_BURST = 0.002
_MARGIN = 0.98
"""A smaller gain than this is more likely to be noise."""


def tune(program: NativeProgram, handle: Handle, arrays: list[Any]) -> None:
    """Try one adjustment at a time, keeping each that helps."""
    best = [Tweak()] * len(program.kernels)
    for position in range(len(best)):
        for field in Tweak._fields:
            tweaks = [best[position], *best[position].neighbours(field)]
            options = [[*best[:position], tweak, *best[position + 1 :]] for tweak in tweaks]
            times = _race([program.adjusted(option) for option in options], handle, arrays)
            if min(times) < _MARGIN * times[0]:
                best = options[times.index(min(times))]
    program.keep(best)


def _race(programs: Sequence[NativeProgram], handle: Handle, arrays: list[Any]) -> list[float]:
    """Each program's best time for a call. They take turns, since a machine's speed drifts."""
    best = [float("inf")] * len(programs)
    for _ in range(_ROUNDS):
        for position, program in enumerate(programs):
            calls, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < _BURST or not calls:
                program.run(handle, arrays, None)
                calls += 1
            best[position] = min(best[position], elapsed / calls)
    return best
