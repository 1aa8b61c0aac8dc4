"""`gemmsmith info`: what gemmsmith has found out about this machine."""

from __future__ import annotations

import argparse
import platform

from gemmsmith import platforms
from gemmsmith.cli import machine
from gemmsmith.cpu import hardware, targets
from gemmsmith.jit import store


def run(options: argparse.Namespace) -> int:
    machine.check_environment()
    packages = [f"{name} {machine.version(name)}" for name in ("gemmsmith", "numpy", "llvmlite")]
    usable = [name for name, target in targets.TARGETS.items() if target.runs_here]
    l1, l2 = hardware.caches()
    facts = {
        "Versions": ", ".join([*packages, f"Python {platform.python_version()}"]),
        "CPU": platforms.cpu_model(),
        "Data caches": f"L1 {l1 >> 10} KiB, L2 {l2 >> 10} KiB",
        "Instruction sets": f"{', '.join(usable)} (using {targets.host().name})",
        "Threads": f"{hardware.default_threads()} (usable cores: {platforms.usable_cores()})",
        "Cache folder": store.folder() or "none, because GEMMSMITH_CACHE_DIR is empty",
    }
    width = max(map(len, facts))
    for label, fact in facts.items():
        print(f"{label:<{width}}  {fact}")
    return 0
