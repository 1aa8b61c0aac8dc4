"""What figures are measured on."""

from __future__ import annotations

import os
import platform
import re
from importlib import metadata
from pathlib import Path

from gemmsmith.cli.errors import CommandError
from gemmsmith.cpu import hardware, targets

_GROUP_LIMITS = ("sys/fs/cgroup/memory.max", "sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_environment() -> None:
    try:
        targets.host()
        hardware.default_threads()
    except ValueError as error:
        raise CommandError(error) from error


def cpu_model() -> str:
    fields = _fields(Path("/proc/cpuinfo"))
    name = fields.get("model name") or platform.processor() or platform.machine()
    if "cpu family" in fields:  # virtual machines often blur the name
        return f"{name} (family {fields['cpu family']}, model {fields['model']})"
    return name


def available_bytes(root: Path = Path("/")) -> int:
    """The memory that we can fill. Linux grants more, and kills the process that touches it."""
    if free := _fields(root / "proc/meminfo").get("MemAvailable"):
        size = int(free.removesuffix("kB")) << 10
    else:
        size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [_text(root / path) for path in _GROUP_LIMITS]
    return min([size, *(int(limit) for limit in limits if limit.isdecimal())])


def version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _fields(path: Path) -> dict[str, str]:
    return dict(re.findall(r"^(.+?)[ \t]*: +(.*)$", _text(path), re.MULTILINE))


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
