"""`Fused.tune`: times the plans that a back end puts forward for a call."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from gemmsmith.backend.plans import Plan
from gemmsmith.dispatch.handle import Handle
from gemmsmith.dispatch.programs import Program

_ROUNDS = 7
_MARGIN = 0.98
"""A smaller gain than this is more likely to be noise."""


def tune(program: Program, handle: Handle, arrays: list[Any]) -> None:
    def race(plans: Sequence[Plan]) -> int:
        times = _times(plans, program, handle, arrays)
        return times.index(min(times)) if min(times) < _MARGIN * times[0] else 0

    program.backend.tune(program.request, race)


def _times(plans: Sequence[Plan], like: Program, handle: Handle, arrays: list[Any]) -> list[float]:
    """Each plan's second best time. They take turns, since a machine's speed drifts."""
    backend, memory, stream = like.backend, like.memory, like.memory.stream(handle._streams)
    executables = list(map(backend.compile, plans))
    size = max(executable.workspace_bytes for executable in executables)
    buffers = like.buffers(arrays, memory.new(like.layouts, stream))
    bound, workspace, _held = memory.bind(buffers, like.written, size, stream)
    launches = [partial(x.launch, bound, workspace, stream) for x in executables]
    rounds = [[backend.seconds(launch, stream) for launch in launches] for _ in range(_ROUNDS)]
    return [sorted(times)[1] for times in zip(*rounds, strict=True)]
