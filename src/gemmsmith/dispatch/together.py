"""Runs many prepared calls in one launch, for `Fused.grouped`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, zip_longest
from typing import Any

from gemmsmith.cpu.launches import threads_for
from gemmsmith.cpu.threads import pool
from gemmsmith.cpu.threads.grouped import Member, grouped_launch
from gemmsmith.dispatch.calls import Call
from gemmsmith.dispatch.handle import Handle
from gemmsmith.dispatch.outputs import check_writable, may_overlap
from gemmsmith.dispatch.plan import Plan
from gemmsmith.dispatch.programs import NativeProgram, check_workspace
from gemmsmith.operands.arrays import Array

_MOST_AT_ONCE = 8192
"""The entry point keeps a launch's pointers on the stack."""

Prepared = tuple[Call, list[Any], list[Array] | None]
"""A call, its arrays and those of its `out`. It is planned with no limit on its workspace."""

_Run = tuple[Any, list[Any], list[Array] | None]


def run_together(name: str, handle: Handle, calls: Sequence[Prepared]) -> list[Any]:
    """Each call's result, unless it has an `out`, which may be any group's operand."""
    written = [out for *_, outs in calls for out in outs or ()]
    check_writable(written)
    if any(hasattr(call.program, "device") for call, *_ in calls):
        return _on_device(name, handle, calls)
    is_staged = bool(written) and (
        any(call.must_stage for call, *_ in calls)
        or may_overlap(written, [array for _, arrays, _ in calls for array in arrays])
    )
    runs: list[_Run] = [
        (call.staged(arrays, outs), arrays, None)
        if outs and is_staged
        else (call.program, arrays, outs)
        for call, arrays, outs in calls
    ]
    results = _run(name, handle, runs)
    if is_staged:
        for out, result in zip(written, chain.from_iterable(results), strict=True):
            out[...] = result
    if written:
        return []
    return [call.collect(arrays) for (call, *_), arrays in zip(calls, results, strict=True)]


def _on_device(name: str, handle: Handle, calls: Sequence[Prepared]) -> list[Any]:
    from gemmsmith.dispatch.device_programs import DeviceProgram, run_all

    runs = [
        (call.program, arrays, outs)
        for call, arrays, outs in calls
        if isinstance(call.program, DeviceProgram)
    ]
    if len(runs) < len(calls):
        raise ValueError("all groups must be on one device")
    check_workspace(
        name, sum(run[0].plan.workspace_bytes for run in runs), handle._settings.workspace_limit
    )
    results = run_all(handle, runs)
    handle.last_operation = runs[-1][0].plan
    return [
        call.collect(found)
        for (call, _, outs), found in zip(calls, results, strict=True)
        if not outs
    ]


def _run(name: str, handle: Handle, calls: Sequence[_Run]) -> list[list[Array]]:
    """Programs of several kernels advance in step, a launch for each round."""
    programs = [program for program, *_ in calls if isinstance(program, NativeProgram)]
    if not programs:
        if calls:
            handle.last_operation = calls[-1][0].plan
        return [program.run(handle, arrays, outs) for program, arrays, outs in calls]
    limit, held = handle._settings.workspace_limit, sum(p.held_bytes for p in programs)
    if limit is not None:
        programs = [program.within(limit - held) for program in programs]
    distinct = dict.fromkeys(programs)
    kernels = [kernel for program in distinct for kernel in program.kernels]
    scratch = max((kernel.scratch_bytes for kernel in kernels), default=0)
    threads = threads_for(sum(p.cycles for p in programs), handle._settings.threads)
    if limit is not None and scratch:
        threads = max(min(threads, (limit - held) // scratch), 1)
    check_workspace(name, held + threads * scratch, limit)

    the_pool = pool.the_pool()
    if threads > 1:
        the_pool.provide(threads)
    runs = [p.start(arrays, outs) for p, (_, arrays, outs) in zip(programs, calls, strict=True)]
    for launches in zip_longest(*(launches for _, launches in runs)):
        members = [Member(*launch) for launch in launches if launch]
        for first in range(0, len(members), _MOST_AT_ONCE):
            record, buffers = grouped_launch(
                members[first : first + _MOST_AT_ONCE], threads, scratch
            )
            handle._launch(the_pool.launch, record, threads * scratch, buffers)

    note = f"{len(calls)} groups share each launch, on {threads} threads; equal ones are shown once"
    title = f"{name} on {handle._settings.target}"
    handle.last_operation = Plan(title, kernels, held + threads * scratch, [note])
    return [results for results, _ in runs]
