"""Generates the function that Python calls to launch a kernel.

It is a METH_FASTCALL function, `launch(record, workspace, *buffers)`, bound to the pool. All its
arguments are NumPy arrays. It returns False, having done nothing, if the workspace is in use.
"""

from __future__ import annotations

from gemmsmith import ir
from gemmsmith.cpu.threads import crew, jobs
from gemmsmith.cpu.threads.protocol import Job, Launch, Pool
from gemmsmith.ir import I64, PTR, Pointer, Value, loop, when

EXPORTS = ("launch", "serve")
PYTHON_API = (
    "PyBool_FromLong",
    "PyErr_CheckSignals",
    "PyEval_RestoreThread",
    "PyEval_SaveThread",
    "PyThread_acquire_lock",
    "PyThread_get_thread_ident",
    "PyThread_release_lock",
)
OBJECT_HEADER = object.__basicsize__
WORKSPACE_HEADER = 2 * ir.CACHE_LINE
"""Room for the word that marks a workspace as in use, and for aligning what follows."""


def generate(machine: ir.Machine) -> ir.Module:
    module = ir.Module(machine)
    jobs.define(module)
    crew.define(module)
    with ir.function(module, "launch", [PTR, PTR, I64], PTR) as (pool, arguments, count):
        _launch(Pool(_data(Pointer(pool))), Pointer(arguments), count)
    return module


def _launch(pool: Pool, arguments: Pointer, count: Value) -> None:
    data = ir.stack(count * ir.WORD)
    with loop(count * ir.WORD, step=ir.WORD) as offset:
        (data + offset).store(_data((arguments + offset).load_pointer()).address)
    launch, workspace = Launch(data.load_pointer()), (data + ir.WORD).load_pointer()

    in_use = ir.Cell(workspace)
    with when(~in_use.replace(0, 1)):
        ir.leave(ir.call("PyBool_FromLong", PTR, 0))
    job = Job.on_stack(
        launch=launch.at,
        buffers=data + 2 * ir.WORD,
        workspace=((data + ir.WORD).load(I64) + WORKSPACE_HEADER) & -ir.CACHE_LINE,
        threads=launch.threads.get(),
        caller=jobs.this_thread(),
        python_state=Pointer(ir.call("PyEval_SaveThread", PTR)),
    )
    crew.share(pool, job)
    ir.call("PyEval_RestoreThread", None, job.python_state.pointer().address)
    in_use.set(0)
    with when(job.cancelled.get() != 0):
        ir.leave(ir.null().address)  # the signal handler's exception is pending
    ir.leave(ir.call("PyBool_FromLong", PTR, 1))


def _data(array: Pointer) -> Pointer:
    """NumPy's stable ABI puts the data pointer first in an array object."""
    return (array + OBJECT_HEADER).load_pointer()
