"""Generates the two METH_FASTCALL functions that Python calls.

`launch(record, workspace, *buffers)` is bound to the pool, and takes NumPy arrays, or for a
buffer its address. It runs a kernel, or returns False, having done nothing, if the workspace is in
use or too small.

`layouts(a, b)` is bound to the ndarray type. It returns bytes that tell its arguments' dtypes,
shapes and strides, which are empty unless both are plain arrays. Building such a key in Python
takes longer than a 16 x 16 x 16 product.
"""

from __future__ import annotations

from gemmsmith import ir
from gemmsmith.cpu.threads import jobs, workers
from gemmsmith.cpu.threads.protocol import Job, Launch, Pool
from gemmsmith.ir import I64, PTR, Field, Pointer, Struct, Value, loop, when

EXPORTS = ("launch", "layouts", "run_group", "serve")
PYTHON_API = (
    "PyBool_FromLong",
    "PyBytes_FromStringAndSize",
    "PyErr_CheckSignals",
    "PyEval_RestoreThread",
    "PyEval_SaveThread",
    "PyLong_AsVoidPtr",
    "PyThread_acquire_lock",
    "PyThread_get_thread_ident",
    "PyThread_release_lock",
)
OBJECT_HEADER = object.__basicsize__
_MOST_AXES = 64
WORKSPACE_HEADER = 2 * ir.CACHE_LINE
"""Room for the word that marks a workspace as in use, and for aligning what follows."""


class _Array(Struct):
    """What follows the object header in NumPy's stable ABI."""

    data = Field()
    ndim = Field()  # a C int
    shape = Field()
    strides = Field()
    base = Field()
    dtype = Field()


class _DType(Struct):
    scalar_type = Field()
    identity = Field()  # its kind, letter, byte order and number


def generate(machine: ir.Machine) -> ir.Module:
    module = ir.Module(machine)
    jobs.define(module)
    workers.define(module)
    with ir.function(module, "launch", [PTR, PTR, I64], PTR) as (pool, arguments, count):
        _launch(Pool(_data(Pointer(pool))), Pointer(arguments), count)
    with ir.function(module, "layouts", [PTR, PTR, I64], PTR) as (ndarray, arguments, _):
        _layouts(ndarray, Pointer(arguments))
    return module


def _launch(pool: Pool, arguments: Pointer, count: Value) -> None:
    data = ir.stack(count * ir.WORD)
    with loop(count * ir.WORD, step=ir.WORD) as offset:
        argument = (arguments + offset).load_pointer()
        with ir.branch(_type_of(argument) == pool.int_type.pointer().address) as (number, array):
            with number:
                (data + offset).store(ir.call("PyLong_AsVoidPtr", PTR, argument.address))
            with array:
                (data + offset).store(_data(argument).address)
    launch, workspace = Launch(data.load_pointer()), (data + ir.WORD).load_pointer()

    size = _Array((arguments + ir.WORD).load_pointer() + OBJECT_HEADER).shape.pointer().load(I64)
    with when(size < WORKSPACE_HEADER + launch.threads.get() * launch.scratch_bytes.get()):
        ir.leave(ir.call("PyBool_FromLong", PTR, 0))
    in_use = ir.Cell(workspace)
    with when(~in_use.replace(0, 1)):
        ir.leave(ir.call("PyBool_FromLong", PTR, 0))
    job = Job.on_stack(
        launch=launch.at,
        buffers=data + 2 * ir.WORD,
        workspace=((data + ir.WORD).load(I64) + WORKSPACE_HEADER) & -ir.CACHE_LINE,
        threads=launch.threads.get(),
        main_thread=pool.main_thread.get(),
        python_state=Pointer(ir.call("PyEval_SaveThread", PTR)),
    )
    workers.share(pool, job)
    ir.call("PyEval_RestoreThread", None, job.python_state.pointer().address)
    in_use.set(0)
    with when(job.cancelled.get() != 0):
        ir.leave(ir.null().address)  # the signal handler's exception is pending
    ir.leave(ir.call("PyBool_FromLong", PTR, 1))


def _layouts(ndarray: Value, arguments: Pointer) -> None:
    key, size = ir.stack(2 * (2 + 2 * _MOST_AXES) * ir.WORD), ir.Variable(0)

    def append(word: Value) -> None:
        (key + size.value).store(word)
        size.value += ir.WORD

    with loop(2 * ir.WORD, step=ir.WORD) as offset:
        thing = (arguments + offset).load_pointer()
        with when(_type_of(thing) != ndarray):
            ir.leave(ir.call("PyBytes_FromStringAndSize", PTR, key.address, 0))
        array = _Array(thing + OBJECT_HEADER)
        ndim = array.ndim.at.load(ir.I32).to(I64)
        append(ndim)
        append(_DType(array.dtype.pointer() + OBJECT_HEADER).identity.get())
        with loop(ndim * ir.WORD, step=ir.WORD) as axis:
            append((array.shape.pointer() + axis).load(I64))
            append((array.strides.pointer() + axis).load(I64))
    ir.leave(ir.call("PyBytes_FromStringAndSize", PTR, key.address, size.value))


def _type_of(thing: Pointer) -> Value:
    return (thing + (OBJECT_HEADER - ir.WORD)).load(PTR)


def _data(array: Pointer) -> Pointer:
    return _Array(array + OBJECT_HEADER).data.pointer()
