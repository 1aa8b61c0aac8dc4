"""Runs many prepared calls in one launch, for `Fused.grouped`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from gemmsmith.api.calls import Call
from gemmsmith.api.handle import Handle
from gemmsmith.api.plan import Plan
from gemmsmith.api.programs import NativeProgram, check_workspace
from gemmsmith.cpu import planner
from gemmsmith.cpu.threads import pool
from gemmsmith.cpu.threads.bundles import Member, bundle

_MOST_AT_ONCE = 8192
"""The entry point keeps a launch's pointers on the stack."""

Prepared = tuple[Call, list[Any]]
"""A call and its arrays."""


def run_together(name: str, handle: Handle, calls: Sequence[Prepared]) -> list[Any]:
    """Each call's result. Calls of several kernels advance in step, a launch for each round."""
    programs = [call.program for call, _ in calls if isinstance(call.program, NativeProgram)]
    if not programs:
        return [call.run(handle, arrays) for call, arrays in calls]
    limit, distinct = handle._settings.workspace_limit, list(dict.fromkeys(programs))
    held = sum(program.held_bytes for program in programs)
    kernels = [kernel for program in distinct for kernel in program.kernels]
    scratch = max((kernel.scratch_bytes for kernel in kernels), default=0)
    threads = planner.threads_for(sum(p.cycles for p in programs), handle._settings.threads)
    if limit is not None and scratch:
        threads = max(min(threads, (limit - held) // scratch), 1)
    check_workspace(name, held + threads * scratch, limit)

    the_pool = pool.the_pool()
    if threads > 1:
        the_pool.provide(threads)
    runs = [p.start(arrays, None) for p, (_, arrays) in zip(programs, calls, strict=True)]
    for launches in zip_longest(*(launches for _, launches in runs)):
        members = [Member(*launch) for launch in launches if launch]
        for first in range(0, len(members), _MOST_AT_ONCE):
            record, buffers = bundle(members[first : first + _MOST_AT_ONCE], threads, scratch)
            workspace = handle._reserve(threads * scratch)
            while not the_pool.launch(record, workspace, *buffers):
                workspace = pool.workspace(threads * scratch)

    note = f"{len(calls)} groups share each launch, on {threads} threads; equal ones are shown once"
    title = f"{name} on {handle._settings.target}"
    handle.last_operation = Plan(title, kernels, held + threads * scratch, [note])
    return [call.collect(results) for (call, _), (results, _) in zip(calls, runs, strict=True)]
