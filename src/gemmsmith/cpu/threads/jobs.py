"""Generates what each thread does with a job: claim cells, run the kernel, watch for Ctrl-C."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from gemmsmith import ir, platforms
from gemmsmith.cpu.threads.protocol import COUNTER_BYTES, Entry, Job, Launch, Worker
from gemmsmith.ir import I32, I64, PTR, Int, Pointer, Value, when

_POLL_INTERVAL = 1 << 21
"""Multiply-adds between readings of the clock: some 50 us of a large product."""

_SIGNAL_INTERVAL = 100_000_000
"""In nanoseconds. Taking the GIL may cost another Python thread's whole turn, so it is rare."""


def define(module: ir.Module) -> None:
    with ir.function(module, "clock", [], I64):
        ir.leave(_nanoseconds())

    with ir.function(module, "check_signals", [PTR]) as (address,):
        _check_signals(Job(Pointer(address)))

    with ir.function(module, "check_cancelled", [PTR], I64) as (address,):
        worker = Worker(Pointer(address))
        worker.countdown.set(_POLL_INTERVAL)
        job = Job(worker.job.pointer())
        check_signals(job)
        ir.leave(job.cancelled.atomic_get())

    with ir.function(module, "take_part", [PTR, I64]) as (address, number):
        _take_part(Job(Pointer(address)), number)

    with ir.function(module, "run_group", [PTR, I64, I64]) as (address, first, stop):
        _run_group(Worker(Pointer(address)), first, stop)


def clock() -> Value:
    return ir.call("clock", I64)


def check_signals(job: Job) -> None:
    ir.call("check_signals", None, job.at.address)


def take_part(job: Job, number: Int) -> None:
    """Work on a job as the thread of this number. The caller's is 0."""
    ir.call("take_part", None, job.at.address, ir.as_value(number))


def this_thread() -> Value:
    unsigned_long = I64 if platforms.LONG_BITS == 64 else ir.U32
    return ir.call("PyThread_get_thread_ident", unsigned_long).to(I64)


def _nanoseconds() -> Value:
    first = ir.stack(2 * ir.WORD)
    if platforms.MONOTONIC_CLOCK is not None:
        ir.call("clock_gettime", I32, ir.constant(platforms.MONOTONIC_CLOCK, I32), first.address)
        return first.load(I64) * 1_000_000_000 + (first + ir.WORD).load(I64)
    ir.call("QueryPerformanceCounter", I32, first.address)
    ir.call("QueryPerformanceFrequency", I32, (first + ir.WORD).address)
    return _scaled(first.load(I64), ir.as_value(1_000_000_000), (first + ir.WORD).load(I64))


def _check_signals(job: Job) -> None:
    """On the main thread, run Python's signal handlers. If one raises, cancel the job.

    Any other thread that asks for the GIL during shutdown is ended, with the job on its stack.
    """
    with when((this_thread() != job.main_thread.get()) | (job.cancelled.get() != 0)):
        ir.leave()
    now, due = clock(), job.next_signal_check.get()
    with when(now >= due):
        job.next_signal_check.set(now + _SIGNAL_INTERVAL)
        with when(due != 0):
            ir.call("PyEval_RestoreThread", None, job.python_state.pointer().address)
            job.cancelled.exchange(ir.call("PyErr_CheckSignals", I32).to(I64))
            ir.call("PyEval_SaveThread", PTR)


def _take_part(job: Job, number: Value) -> None:
    """A thread starts on its own partition, where the last call left data in its caches."""
    launch = Launch(job.launch.pointer())
    with when(number >= job.threads.get()):
        ir.leave()
    worker = Worker.on_stack(
        words=launch.at + Launch.size(),
        buffers=job.buffers.pointer(),
        scratch=job.workspace.pointer() + number * launch.scratch_bytes.get(),
        job=job.at,
        countdown=_POLL_INTERVAL,
        check_cancelled=ir.address_of("check_cancelled"),
        is_prepared=0,
        packed_row=0,
        packed_column=0,
        packed_stop=0,
    )

    def compute(first: Int, stop: Value) -> None:
        ir.call_address(launch.kernel.pointer(), None, worker.at.address, ir.as_value(first), stop)

    with _ieee_arithmetic(), ir.branch(job.threads.get() == 1) as (alone, together):
        with alone:
            compute(0, launch.cells.get())
        with together:
            job.running.increase(1)
            with ir.loop(number, number + launch.partitions.get()) as turn:
                with _claims(job, launch, turn % launch.partitions.get()) as (first, stop):
                    compute(first, stop)
            job.running.increase(-1)


@contextmanager
def _claims(job: Job, launch: Launch, partition: Value) -> Iterator[tuple[Value, Value]]:
    """Claims shrink as a partition's cells run out, so that all threads finish together."""
    cells, partitions = launch.cells.get(), launch.partitions.get()
    each, extra = cells // partitions, cells % partitions
    start = partition * each + ir.lesser(partition, extra)
    size = each + ir.select(partition < extra, 1, 0)
    claimed = ir.Cell(job.claimed.pointer() + partition * COUNTER_BYTES)
    with ir.repeat() as leave_if:
        taken = claimed.atomic_get()
        leave_if((taken >= size) | (job.cancelled.atomic_get() != 0))
        claim = ir.lesser(ir.greater((size - taken) // 2, 1), launch.largest_claim.get())
        with when(claimed.replace(taken, taken + claim)):
            yield start + taken, start + taken + claim


def _run_group(worker: Worker, first: Value, stop: Value) -> None:
    """A grouped launch's kernel: passes a range of shares on to the members that own them."""
    table, buffers = worker.words.pointer(), worker.buffers.pointer()
    job = Job(worker.job.pointer())
    offset, reached = ir.Variable(0), ir.Variable(first)
    with ir.repeat() as leave_if:
        leave_if((reached.value == stop) | (job.cancelled.get() != 0))
        entry = Entry(table + offset.value)
        offset.value += Entry.size()
        with when(entry.stop.get() > reached.value):
            own, shares = buffers + entry.buffer.get() * ir.WORD, entry.shares.get()
            member, start = Launch(own.load_pointer()), entry.stop.get() - shares
            bounds = reached.value, ir.lesser(entry.stop.get(), stop)
            cells = [_scaled(share - start, member.cells.get(), shares) for share in bounds]
            worker.words.set(member.at + Launch.size())
            worker.buffers.set(own + ir.WORD)
            worker.packed_stop.set(0)
            ir.call_address(member.kernel.pointer(), None, worker.at.address, *cells)
            reached.value = bounds[1]
    worker.words.set(table)
    worker.buffers.set(buffers)


def _scaled(share: Value, cells: Value, shares: Value) -> Value:
    """`share * cells / shares`, in floats so that it cannot overflow. Both ends are exact."""
    return (share.to(ir.F64) / shares.to(ir.F64) * cells.to(ir.F64)).to(I64)


@contextmanager
def _ieee_arithmetic() -> Iterator[None]:
    """Round to nearest and keep subnormals, on every thread alike, whatever its own mode is."""
    if ir.machine_is("x86_64"):
        saved, standard = ir.stack(4), ir.stack(4)
        ir.call("llvm.x86.sse.stmxcsr", None, saved.address)
        standard.store((saved.load(I32) & 0x3F) | 0x1F80)
        ir.call("llvm.x86.sse.ldmxcsr", None, standard.address)
        yield
        ir.call("llvm.x86.sse.ldmxcsr", None, saved.address)
    elif ir.machine_is("aarch64"):
        mode = ir.call("llvm.aarch64.get.fpcr", I64)
        ir.call("llvm.aarch64.set.fpcr", None, 0)
        yield
        ir.call("llvm.aarch64.set.fpcr", None, mode)
    else:
        yield
