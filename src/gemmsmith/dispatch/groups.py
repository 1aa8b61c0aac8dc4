"""Runs a list of calls in one launch for each of their kernels, for `Fused.grouped`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from gemmsmith.dispatch.cache import CallCache
from gemmsmith.dispatch.calls import Call
from gemmsmith.dispatch.handle import Handle
from gemmsmith.dispatch.outputs import check_writable, may_overlap
from gemmsmith.dispatch.programs import Launcher, Program


class Group(NamedTuple):
    """A call, its arrays and those of its `out`. It is planned with no limit on its workspace."""

    call: Call
    arrays: list[Any]
    outs: Sequence[Any]


def run_together(name: str, handle: Handle, groups: Sequence[Group], cache: CallCache) -> list[Any]:
    """Each call's result, unless it has an `out`, which may be any group's operand."""
    if not groups:
        return []
    written = [out for group in groups for out in group.outs]
    check_writable(written)
    is_staged = bool(written) and (
        any(group.call.must_stage for group in groups)
        or may_overlap(written, [array for group in groups for array in group.arrays])
    )
    programs = [x.call.staged(x.arrays, x.outs) if is_staged else x.call.program for x in groups]
    launcher = _launcher(name, handle, programs, cache)
    stream = launcher.memory.stream(handle._streams)

    buffers: list[Any] = []
    results = []
    for program, (_, arrays, outs) in zip(programs, groups, strict=True):
        is_direct = outs and not is_staged
        results.append(outs if is_direct else program.memory.new(program.layouts, stream))
        buffers += program.buffers(arrays, results[-1])
    handle.last_operation = launcher.launch(buffers, stream)

    if not written:
        return [x.call.collect(list(own)) for x, own in zip(groups, results, strict=True)]
    for group, own in zip(groups, results, strict=True) if is_staged else ():
        group.call.deliver(handle, own, group.outs)
    return []


def _launcher(name: str, handle: Handle, programs: list[Program], cache: CallCache) -> Launcher:
    """Only the latest is kept, since lists are long and their sizes often differ each time."""
    limits = handle._settings.limits._replace(is_uniform=True)
    known, launcher = cache.get("list", (None, None))
    if known == (limits, programs):
        return launcher  # type: ignore[no-any-return]
    backend, memory = programs[0].backend, programs[0].memory
    if any(program.backend != backend for program in programs):
        raise ValueError("all groups must be on one device")
    written, count = list[int](), 0
    for program in programs:
        count += program.plan.arrays
        written += range(count - len(program.layouts), count)
    plan = backend.combine(name, [program.plan for program in programs], limits)
    launcher = Launcher(backend, memory, plan, written)
    cache.keep("list", ((limits, programs), launcher))
    return launcher
