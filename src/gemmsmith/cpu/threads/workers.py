"""Generates the pool: threads that wait for a job, and the caller's side of sharing one."""

from __future__ import annotations

from collections.abc import Callable

from gemmsmith import ir, platforms
from gemmsmith.cpu.threads import jobs
from gemmsmith.cpu.threads.protocol import (
    ASLEEP,
    BUSY,
    COUNTER_BYTES,
    IDLE,
    OFFERED,
    Job,
    OpenMP,
    Pool,
    PoolThread,
)
from gemmsmith.ir import I32, I64, PTR, Pointer, Value, branch, loop, repeat, when

_SPIN = 500_000
"""Nanoseconds that an idle thread stays awake: enough to bridge the Python between two calls."""


def define(module: ir.Module) -> None:
    with ir.function(module, "serve", [PTR]) as (address,):
        _serve(PoolThread(Pointer(address)))

    with ir.function(module, "join_team", [PTR]) as (address,):
        job = Job(Pointer(address))
        number = ir.call_address(OpenMP(job.openmp.pointer()).thread_number.pointer(), I32)
        jobs.take_part(job, number.to(I64))
        with when(jobs.this_thread() == job.main_thread.get()):  # OpenMP's wait ignores Ctrl-C
            _wait(job, lambda: job.running.atomic_get() == 0)


def share(pool: Pool, job: Job) -> None:
    """Run a job on the calling thread and the pool's. A caller that finds it in use works alone."""
    alone = ir.Variable(True)
    with when(job.threads.get() > 1):
        with when(pool.in_use.replace(0, 1)):
            alone.value = False
            size = job.threads.get() * COUNTER_BYTES
            job.claimed.set(counters := ir.stack(size))
            with loop(size, step=COUNTER_BYTES) as offset:
                ir.Cell(counters + offset).set(0)
            job.openmp.set(pool.openmp.atomic_get())
            with branch(job.openmp.pointer().is_null) as (ours, theirs):
                with ours:
                    _share_with_pool(pool, job)
                with theirs:
                    team, no_flags = pool.openmp_team.get().to(I32), ir.constant(0, I32)
                    parallel = OpenMP(job.openmp.pointer()).parallel.pointer()
                    task = ir.address_of("join_team").address
                    ir.call_address(parallel, None, task, job.at.address, team, no_flags)
            pool.in_use.exchange(0)
    with when(alone.value):
        job.threads.set(1)
        jobs.take_part(job, 0)


def _serve(thread: PoolThread) -> None:
    with repeat():
        deadline = jobs.clock() + _SPIN
        with repeat() as leave_if:
            leave_if(thread.state.atomic_get() == OFFERED)
            leave_if(jobs.clock() > deadline)
            _pause()
        with when(thread.state.replace(IDLE, ASLEEP)):
            lock = thread.lock.pointer().address
            ir.call("PyThread_acquire_lock", I32, lock, ir.constant(1, I32))
        with when(thread.state.replace(OFFERED, BUSY)):
            jobs.take_part(Job(thread.job.pointer()), thread.number.get())
            thread.state.exchange(IDLE)


def _share_with_pool(pool: Pool, job: Job) -> None:
    helpers = ir.lesser(job.threads.get() - 1, pool.threads.atomic_get())
    with loop(helpers) as index:
        thread = pool.thread(index)
        thread.job.set(job.at)
        with when(thread.state.exchange(OFFERED) == ASLEEP):
            ir.call("PyThread_release_lock", None, thread.lock.pointer().address)
    jobs.take_part(job, 0)
    with loop(helpers) as index:
        thread = pool.thread(index)
        thread.state.replace(OFFERED, IDLE)  # a thread that is slow to wake is not waited for
        _wait(job, lambda: thread.state.atomic_get() != BUSY)


def _wait(job: Job, is_over: Callable[[], Value]) -> None:
    """Spin for a moment, then give way to whichever thread may need this core."""
    spins = ir.Variable(0)
    with repeat() as leave_if:
        leave_if(is_over())
        _pause()
        spins.value += 1
        with when(spins.value > 1000):
            ir.call(platforms.YIELD_FUNCTION, I32)
            jobs.check_signals(job)


def _pause() -> None:
    if ir.machine_is("x86_64"):
        ir.call("llvm.x86.sse2.pause", None)
    elif ir.machine_is("aarch64"):
        ir.call("llvm.aarch64.hint", None, ir.constant(1, I32))
