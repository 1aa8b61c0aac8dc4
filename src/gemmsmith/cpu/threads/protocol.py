"""The structures that Python, the entry point, the pool and the kernels share."""

from __future__ import annotations

from gemmsmith import ir
from gemmsmith.ir import Field, Int, Pointer, Struct

MOST_THREADS = 256
SEAT_BYTES = COUNTER_BYTES = 2 * ir.CACHE_LINE  # lines are fetched in pairs

# The states of a seat. Only its own thread leaves IDLE for ASLEEP or OFFERED for BUSY.
IDLE, ASLEEP, OFFERED, BUSY = range(4)


class Launch(Struct):
    """Prepared once by Python. The kernel's run-time numbers follow it."""

    kernel = Field()
    cells = Field()
    threads = Field()
    scratch_bytes = Field()
    largest_claim = Field()
    homes = Field()  # the cells are in this many runs; with one, they are claimed in order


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
    claimed = Field()  # for each home, how many of its cells are taken
    openmp = Field()
    running = Field()


class Pool(Struct):
    """The header of the pool, which is followed by a `Seat` for each of its threads."""

    in_use = Field()
    seats = Field()
    openmp = Field()  # if not null, the `OpenMP` that supplies the threads
    openmp_team = Field()
    main_thread = Field()  # the identity of the one thread on which Python handles signals
    int_type = Field()

    def seat(self, index: Int) -> Seat:
        return Seat(self.at + (index + 1) * SEAT_BYTES)


class OpenMP(Struct):
    """The functions of one runtime. It never changes, so no caller can mix those of two."""

    parallel = Field()
    thread_number = Field()


class Seat(Struct):
    state = Field()
    place = Field()  # its thread's number
    job = Field()
    lock = Field()  # a PyThread lock, released to wake the thread


class Worker(Struct):
    """One thread's share of a job: the context that a kernel runs in."""

    words = Field()
    buffers = Field()
    scratch = Field()
    job = Field()
    fuel = Field()
    refuel = Field()

    def buffer(self, index: Int) -> Pointer:
        return (self.buffers.pointer() + index * ir.WORD).load_pointer()

    def check_in(self, work: Int) -> None:
        """Account for some multiply-adds, and leave the kernel if the job has been cancelled."""
        fuel = self.fuel.get() - work
        self.fuel.set(fuel)
        with ir.rarely(fuel < 0):
            with ir.when(ir.call_address(self.refuel.pointer(), ir.I64, self.at.address) != 0):
                ir.leave()
