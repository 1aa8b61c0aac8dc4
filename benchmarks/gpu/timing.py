"""Times calls on a GPU: on the device with a cold L2, or on the host."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import cache
from typing import TypeVar

import torch

Call = Callable[[], object]
Key = TypeVar("Key")

_HEAD_START = 200_000
"""Cycles for which the device is kept busy, so that it never waits for the host's launches."""


@cache
def _larger_than_l2() -> torch.Tensor:
    return torch.zeros(1 << 25, device="cuda")


def on_device(call: Call, repeats: int, head_start: int = _HEAD_START) -> list[float]:
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for start, stop in events:
        torch.cuda._sleep(head_start)
        _larger_than_l2().max()
        start.record()
        call()
        stop.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(stop) / 1e3 for start, stop in events]


def on_host(call: Call, repeats: int) -> list[float]:
    """Each burst is short enough never to fill the device's queue."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        for _ in range(200):
            call()
        times.append((time.perf_counter() - start) / 200)
        torch.cuda.synchronize()
    return times


def medians(
    calls: Mapping[Key, Call], timer: Callable[[Call], list[float]], rounds: int, pause: float
) -> dict[Key, float]:
    """They take turns, with a `pause` before each: a card at its power limit slows the next."""
    times: dict[Key, list[float]] = {name: [] for name in calls}
    for turn in range(rounds):
        for name in list(calls)[:: -1 if turn % 2 else 1]:
            time.sleep(pause)
            times[name] += timer(calls[name])
    return {name: statistics.median(own) for name, own in times.items()}
