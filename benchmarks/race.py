"""Runs one row: checks every contender's result, then times those that are right."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import gemmsmith as gs
from benchmarks import data, peers
from benchmarks.data import Array
from benchmarks.row import Contender, Inputs, Row
from gemmsmith.cli.interference import Interference
from gemmsmith.cli.limits import Work
from gemmsmith.cli.timing import Entry, best_times

# As a share of the answer's largest magnitude: room for any order of summation, but none for a
# narrower type or for GELU's tanh form.
TOLERANCES = {np.dtype(np.float32): 2e-5, np.dtype(np.float64): 1e-13}


class Disqualified(Exception):
    """A contender could not run, or gave a wrong result."""


@dataclass(frozen=True)
class Outcome:
    row: Row
    work: Work
    workspace_bytes: int
    seconds: float
    peer_seconds: dict[str, float]
    failures: list[str]
    interference: float
    """How many cores other processes kept busy during the timing, on average."""

    @property
    def ratio(self) -> float:
        return min(self.peer_seconds.values()) / self.seconds


class Judge:
    """Holds a row's inputs and its float64 answer."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self.inputs = Inputs(data.make(row.operands), row.constant)
        self.widened = [widened(x) for x in self.inputs.arrays.values()]
        self.dtype = summed_in(self.inputs.arrays.values())
        self.tolerance = TOLERANCES[self.dtype] if row.tolerance is None else row.tolerance
        self.answer = row.answer(*self.widened)

    def admit(self, contender: Contender) -> Entry:
        try:
            entry = contender.prepare(self.inputs)
            with entry.mode():
                self.check(as_arrays(entry.call()))
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            raise Disqualified(f"{self.row.name}, {contender.name}: {reason}") from error
        return entry

    def check(self, results: list[Array]) -> None:
        found = self.row.compared(results[0] if len(results) == 1 else results, *self.widened)
        if found.shape != self.answer.shape:
            raise ValueError(f"the result's shape is {found.shape}, not {self.answer.shape}")
        error = np.abs(found - self.answer).max() / np.abs(self.answer).max()
        if not error <= self.tolerance:
            raise ValueError(f"the result is off by {error:.1e} of its largest value")


def is_inexact(x: Array) -> bool:
    """Unlike `np.inexact`, this takes in bfloat16 and FP8."""
    return not np.issubdtype(x.dtype, np.integer)


def summed_in(arrays: Iterable[Array]) -> np.dtype[Any]:
    """The real type, float32 at least, that holds these operands' floats."""
    floats = [np.promote_types(x.dtype, np.float32) for x in arrays if is_inexact(x)]
    return np.finfo(np.result_type(np.float32, *floats)).dtype


def widened(x: Array) -> Array:
    return x.astype(np.promote_types(x.dtype, np.float64)) if is_inexact(x) else x


def as_arrays(result: Any) -> list[Array]:
    return [peers.to_numpy(x) for x in (result if isinstance(result, tuple | list) else [result])]


def prepare_ours(row: Row, inputs: Inputs) -> Entry:
    if row.our_operands:
        return Entry(partial(row.ours, *row.our_operands(*inputs.arrays.values())))
    operands = [
        gs.pack(x) if name in inputs.constant and x.ndim > 1 else x
        for name, x in inputs.arrays.items()
    ]
    return Entry(partial(row.ours, *operands))


def race(row: Row, libraries: Collection[str], rounds: int) -> Outcome:
    """Race against the peers from `libraries`. Only our own disqualification is raised."""
    judge = Judge(row)
    ours = judge.admit(Contender("gemmsmith", partial(prepare_ours, row)))
    with gs.Handle() as handle:
        written = sum(x.nbytes for x in as_arrays(ours.call()))
        workspace_bytes = handle.last_operation.workspace_bytes
    read = row.bytes_read or sum(x.nbytes for x in judge.inputs.arrays.values())

    entries, failures = {"gemmsmith": ours}, []
    for peer in row.peers:
        if peer.library in libraries:
            try:
                entries[peer.name] = judge.admit(peer)
            except Disqualified as reason:
                failures.append(str(reason))

    others = Interference()
    times = best_times(entries, rounds)
    interference = others.cores()

    seconds = times.pop("gemmsmith")
    work = Work(row.flops, judge.dtype, read, written)
    return Outcome(row, work, workspace_bytes, seconds, times, failures, interference)
