"""What the figures were measured on."""

import os
import platform
import re
import time
from importlib import metadata
from pathlib import Path

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpu_model() -> str:
    source = Path("/proc/cpuinfo")
    text = source.read_text() if source.exists() else ""
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", text, re.MULTILINE))
    name = fields.get("model name") or platform.processor() or platform.machine()
    if "cpu family" in fields:  # virtual machines often blur the name
        return f"{name} (family {fields['cpu family']}, model {fields['model']})"
    return name


def others_cpu_seconds() -> float:
    """A clock of the time that other processes spend on our cores. It runs only on Linux."""
    source = Path("/proc/stat")
    if not source.exists():
        return 0.0
    ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    lines = [line.split() for line in source.read_text().splitlines()]
    ticks = sum(int(busy) for name, *counts in lines if name in ours for busy in counts[:3])
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()


def version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "(not installed)"
