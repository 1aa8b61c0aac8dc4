"""The waits before a first result: importing, compiling, and loading from the disk cache."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

CASES = {"matmul": "matmul 256 x 256 x 256", "gelu": "gelu(x @ w + bias) 64 x 128 x 96"}
IMPORT_LIMIT, COLD_LIMIT, WARM_LIMIT = 0.3, 0.5, 0.05


class Wait(NamedTuple):
    name: str
    seconds: float
    limit: float


class Process(NamedTuple):
    importing: float
    calling: float


def run(case: str, cache: str) -> Process:
    printed = subprocess.check_output(
        [sys.executable, "-m", "benchmarks.first_call", case],
        cwd=Path(__file__).parents[1],
        env={**os.environ, "GEMMSMITH_CACHE_DIR": cache},
    )
    return Process(*map(float, printed.split()))


def measure(rounds: int) -> list[Wait]:
    """The best of `rounds` fresh processes for each wait."""
    imports, calls = [], []
    for case, work in CASES.items():
        cold, warm = [], []
        for _ in range(rounds):
            with TemporaryDirectory() as cache:
                cold.append(run(case, cache))
                warm.append(run(case, cache))
        imports += [process.importing for process in cold + warm]
        calls += [
            Wait(f"{work}, empty cache", min(process.calling for process in cold), COLD_LIMIT),
            Wait(f"{work}, warm cache", min(process.calling for process in warm), WARM_LIMIT),
        ]
    return [Wait("import gemmsmith, beyond NumPy", min(imports), IMPORT_LIMIT), *calls]
