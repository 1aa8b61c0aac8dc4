"""Everything that differs between operating systems, with a fallback for those that lack it."""

from __future__ import annotations

import ctypes
import math
import os
import platform
import re
import signal
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

SIGPIPE: int = getattr(signal, "SIGPIPE", 13)
HAS_JITLINK = sys.platform != "win32"  # llvmlite refuses it there

# What generated code needs to know of the system's C library.
MONOTONIC_CLOCK: int | None = getattr(time, "CLOCK_MONOTONIC", None)  # Windows has none
YIELD_FUNCTION = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
LONG_BITS = 8 * ctypes.sizeof(ctypes.c_long)

_FORKED_WITHOUT_EXEC = 0x40  # among the flags in /proc/self/stat
_MEMORY_LIMITS = ("sys/fs/cgroup/memory.max", "sys/fs/cgroup/memory/memory.limit_in_bytes")


def register_at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, on systems that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def open_without_blocking(path: str, flags: int) -> int:
    """An `opener` that does not wait for a writer if the path turns out to be a named pipe."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def is_own_file(path: Path, status: os.stat_result) -> bool:
    """Whether this is a regular file of this user's.

    Windows reports no owner. There the file must lie in the user's home folder, which is closed
    to other users.
    """
    if not stat.S_ISREG(status.st_mode):
        return False
    if hasattr(os, "geteuid"):
        return status.st_uid == os.geteuid()
    with suppress(RuntimeError):  # no home folder
        return path.resolve().is_relative_to(Path.home().resolve())
    return False


def is_private_file(path: Path, status: os.stat_result) -> bool:
    """Whether only this user can have written the file. Windows's mode bits say nothing of that."""
    others_write = hasattr(os, "geteuid") and status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return is_own_file(path, status) and not others_write


def loaded_libraries(word: str) -> list[str]:
    """The paths of this process's shared libraries that contain `word`. Only Linux tells."""
    lines = [line for line in _text(Path("/proc/self/maps")).split("\n") if word in line]
    return re.findall(r"/\S.*\.so[.\d]*$", "\n".join(lines), re.MULTILINE)


def loaded_library(path: str) -> ctypes.CDLL:
    """One of `loaded_libraries`. Raises OSError rather than load it a second time."""
    if not hasattr(os, "RTLD_NOLOAD"):
        raise OSError(f"cannot tell whether {path} is loaded")
    return ctypes.CDLL(path, mode=os.RTLD_NOLOAD)


def is_forked() -> bool:
    """Whether this process is a fork that has not run a new program since. Only Linux tells."""
    fields = _text(Path("/proc/self/stat")).rpartition(")")[2].split()
    return bool(fields and int(fields[6]) & _FORKED_WITHOUT_EXEC)


def cpu_model() -> str:
    fields = _fields(Path("/proc/cpuinfo"))
    name = fields.get("model name") or platform.processor() or platform.machine()
    if "cpu family" in fields:  # virtual machines often blur the name
        return f"{name} (family {fields['cpu family']}, model {fields['model']})"
    return name


def data_caches() -> dict[int, int]:
    """The bytes of the first core's data caches, by level. Only Linux tells."""
    sizes = {}
    for index in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        kind, level, size = (_text(index / name) for name in ("type", "level", "size"))
        if kind != "Instruction":
            with suppress(ValueError):
                sizes[int(level)] = int(size.removesuffix("K")) << 10
    return sizes


def usable_cores(root: Path = Path("/")) -> int:
    """The cores in our affinity mask, or fewer if a control group rations CPU time."""
    return min([len(_affinity()), *(math.ceil(quota) for quota in _cpu_quotas(root))])


def others_cpu_seconds() -> float:
    """The CPU time that other processes have had on our cores so far. Only Linux tells."""
    lines = [line.split() for line in _text(Path("/proc/stat")).splitlines()]
    if not lines or not hasattr(os, "sysconf"):
        return 0.0
    ours = {f"cpu{core}" for core in _affinity()}
    ticks = sum(int(busy) for name, *counts in lines if name in ours for busy in counts[:3])
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()


def available_bytes(root: Path = Path("/")) -> int:
    """The memory that we can fill. Linux grants more, and kills the process that touches it."""
    if free := _fields(root / "proc/meminfo").get("MemAvailable"):
        size = int(free.removesuffix("kB")) << 10
    elif hasattr(os, "sysconf"):
        size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        size = sys.maxsize  # Windows refuses an allocation that it cannot back
    limits = [_text(root / path) for path in _MEMORY_LIMITS]
    return min([size, *(int(limit) for limit in limits if limit.isdecimal())])


def _affinity() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _cpu_quotas(root: Path) -> Iterator[float]:
    """The CPU limit of our control group and of each one above it, in either version's files."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / ("cpu" if controllers else "") / group
            with suppress(ValueError):  # no such file, or no limit: "max"
                quota, period = map(int, " ".join(_text(folder / name) for name in files).split())
                if quota > 0:
                    yield quota / period


def _fields(path: Path) -> dict[str, str]:
    return dict(re.findall(r"^(.+?)[ \t]*: +(.*)$", _text(path), re.MULTILINE))


def _text(path: Path) -> str:
    """A system file's contents, which are empty if there is no such file."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
