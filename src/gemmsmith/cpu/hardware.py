"""What the operating system says of this machine: its caches, and how many cores we may use."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple


class Caches(NamedTuple):
    """Bytes of data cache for each core. The defaults are small enough for any recent CPU."""

    l1: int = 32 << 10
    l2: int = 512 << 10


@cache
def caches() -> Caches:
    sizes = {}
    for index in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with suppress(OSError, ValueError):
            kind, level, size = (_read(index / name) for name in ("type", "level", "size"))
            if kind != "Instruction" and level in ("1", "2"):
                sizes[f"l{level}"] = max(int(size.removesuffix("K")) << 10, 16 << 10)
    return Caches(**sizes)


def default_threads() -> int:
    if ours := os.environ.get("GEMMSMITH_NUM_THREADS", "").strip():
        if not ours.isdecimal() or int(ours) < 1:
            raise ValueError(f"GEMMSMITH_NUM_THREADS is {ours!r}, not a positive whole number")
        return int(ours)
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if outermost.isdecimal() and int(outermost) > 0:
        return int(outermost)
    return usable_cores()


def usable_cores(root: Path = Path("/")) -> int:
    """The cores in our affinity mask, or fewer if a control group rations CPU time."""
    has_mask = hasattr(os, "sched_getaffinity")
    visible = len(os.sched_getaffinity(0)) if has_mask else os.cpu_count() or 1
    return min([visible, *(math.ceil(quota) for quota in _quotas(root))])


def _quotas(root: Path) -> Iterator[float]:
    """The CPU limit of our control group and of each one above it, in either version's files."""
    groups = []
    with suppress(OSError):
        groups = [line.split(":", 2) for line in _read(root / "proc/self/cgroup").splitlines()]
    for _, controllers, path in groups:
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / ("cpu" if controllers else "") / group
            with suppress(OSError, ValueError):  # no such file, or no limit: "max"
                quota, period = map(int, " ".join(_read(folder / name) for name in files).split())
                if quota > 0:
                    yield quota / period


def _read(path: Path) -> str:
    return path.read_text().strip()
