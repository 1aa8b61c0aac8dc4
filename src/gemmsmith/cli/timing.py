"""The timing method: contenders take turns at short bursts, and each one's best burst counts."""

from __future__ import annotations

import time
import timeit
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar

Key = TypeVar("Key")

BURST_SECONDS = 0.1
PAUSE_SECONDS = 0.12  # OpenBLAS's idle threads spin for 0.1 s, on the next contender's clock


class Entry(NamedTuple):
    """The call to time, and the mode that a whole burst of calls runs in."""

    call: Callable[[], Any]
    mode: Callable[[], AbstractContextManager[Any]] = nullcontext


def best_times(entries: Mapping[Key, Entry], rounds: int) -> dict[Key, float]:
    """Seconds for one call of each entry."""
    counts = {key: calls_per_burst(entry) for key, entry in entries.items()}
    bursts: dict[Key, list[float]] = {key: [] for key in entries}
    for _ in range(rounds):
        for key, entry in entries.items():
            time.sleep(PAUSE_SECONDS)
            bursts[key].append(burst(entry, counts[key]))
    return {key: min(times) for key, times in bursts.items()}


def calls_per_burst(entry: Entry) -> int:
    time.sleep(PAUSE_SECONDS)
    count = 1
    while (seconds := burst(entry, count)) * count < BURST_SECONDS / 4:
        count *= 4
    return max(2, round(BURST_SECONDS / seconds))


def burst(entry: Entry, count: int) -> float:
    with entry.mode():
        return timeit.timeit(entry.call, number=count) / count
