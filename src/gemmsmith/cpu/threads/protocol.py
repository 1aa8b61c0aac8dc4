"""The structures that Python, the entry point, the pool and the kernels share."""

from __future__ import annotations

from gemmsmith import ir
from gemmsmith.ir import Field, Int, Pointer, Struct
from gemmsmith.kernel.matrices import is_fixed
from gemmsmith.kernel.prologues import PRIVATE

MOST_THREADS = 256
THREAD_BYTES = COUNTER_BYTES = 2 * ir.CACHE_LINE  # lines are fetched in pairs

# The states of a pool thread. Only the thread itself leaves IDLE for ASLEEP or OFFERED for BUSY.
IDLE, ASLEEP, OFFERED, BUSY = range(4)


class Launch(Struct):
    """Prepared once by Python. The kernel's run-time numbers follow it."""

    kernel = Field()
    cells = Field()
    threads = Field()
    scratch_bytes = Field()
    largest_claim = Field()
    partitions = Field()  # each thread starts on its own run of cells; with one, they go in order


class Entry(Struct):
    """One member of a grouped launch: its shares of the work, and where its record is."""

    stop = Field()
    shares = Field()
    buffer = Field()


class Job(Struct):
    """One launch in progress. It lives on the caller's stack."""

    launch = Field()
    buffers = Field()
    workspace = Field()
    threads = Field()
    main_thread = Field()
    python_state = Field()  # the caller's, while it has let go of the GIL
    next_signal_check = Field()
    cancelled = Field()
    claimed = Field()  # for each partition, how many of its cells are taken
    openmp = Field()
    running = Field()


class Pool(Struct):
    """The header of the pool, which is followed by a `PoolThread` for each thread."""

    in_use = Field()
    threads = Field()
    openmp = Field()  # if not null, the `OpenMP` that supplies the threads
    openmp_team = Field()
    main_thread = Field()  # the identity of the one thread on which Python handles signals
    int_type = Field()

    def thread(self, index: Int) -> PoolThread:
        return PoolThread(self.at + (index + 1) * THREAD_BYTES)


class OpenMP(Struct):
    """The functions of one OpenMP runtime. Never changed, so no caller can mix those of two."""

    parallel = Field()
    thread_number = Field()


class PoolThread(Struct):
    """Where a caller offers a job to one of the pool's threads."""

    state = Field()
    number = Field()  # counting the caller as 0
    job = Field()
    lock = Field()  # a PyThread lock, released to wake the thread


class Worker(Struct):
    """One thread's share of a job: the context that a kernel runs in."""

    words = Field()
    buffers = Field()
    scratch = Field()
    job = Field()
    countdown = Field()  # multiply-adds until the next check for Ctrl-C
    check_cancelled = Field()  # the function that checks, and restarts the countdown
    is_prepared = Field()  # whether it has run the kernel's prologues
    packed_row = Field()  # where the block of B that is in its scratch starts
    packed_column = Field()
    packed_stop = Field()  # of its columns, or 0 if there is none

    def buffer(self, index: Int) -> Pointer:
        """Private memory is at the start of the scratch."""
        if is_fixed(index, PRIVATE):
            return self.scratch.pointer()
        return (self.buffers.pointer() + index * ir.WORD).load_pointer()

    def poll(self, work: Int) -> None:
        """Account for some multiply-adds, and leave the kernel if the job has been cancelled."""
        countdown = self.countdown.get() - work
        self.countdown.set(countdown)
        with ir.rarely(countdown < 0):
            is_cancelled = ir.call_address(self.check_cancelled.pointer(), ir.I64, self.at.address)
            with ir.when(is_cancelled != 0):
                ir.leave()
