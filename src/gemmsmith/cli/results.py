"""Runs one trial: verifies our result, and times it against NumPy's."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from threadpoolctl import threadpool_limits

import gemmsmith as gs
from gemmsmith.cli.flags import Settings
from gemmsmith.cli.limits import Limits, Work
from gemmsmith.cli.operation import Trial
from gemmsmith.cli.timing import Entry, best_times
from gemmsmith.operands.arrays import Array


@dataclass(frozen=True)
class Result:
    settings: Settings
    work: Work
    limits: Limits
    seconds: float
    numpy_seconds: float
    fault: str | None
    """What was wrong with our result, if anything."""

    @property
    def gflops(self) -> float:
        return self.work.flops / self.seconds / 1e9

    @property
    def gigabytes_per_second(self) -> float:
        return self.work.bytes_moved / self.seconds / 1e9

    @property
    def share_of_limit(self) -> float:
        return self.limits.least_seconds(self.work) / self.seconds

    @property
    def ratio_to_numpy(self) -> float:
        return self.numpy_seconds / self.seconds


def measure(settings: Settings, trial: Trial, limits: Limits, rounds: int) -> Result:
    threads = settings["threads"]
    with gs.Handle(threads=threads), threadpool_limits(threads, "blas"):
        found = np.asarray(trial.ours())
        work = Work(trial.flops, trial.dtype, trial.bytes_read, found.nbytes)
        fault = find_fault(found, trial.answer, trial.tolerance)
        times = best_times({"ours": Entry(trial.ours), "numpy": Entry(trial.numpy)}, rounds)
    return Result(settings, work, limits, times["ours"], times["numpy"], fault)


def find_fault(found: Array, answer: Array, tolerance: float) -> str | None:
    if found.shape != answer.shape:
        return f"its shape is {found.shape}, not {answer.shape}"
    widened = found.astype(complex if np.iscomplexobj(found) else float)
    error = np.max(np.abs(widened - answer) / (1 + np.abs(answer)))
    return None if error <= tolerance else f"off by {error:.1e}, where {tolerance:.1e} is allowed"
