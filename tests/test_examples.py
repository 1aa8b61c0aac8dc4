import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import slow

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_example(name):
    command = [sys.executable, EXAMPLES / name]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_demo():
    _, error, *times = run_example("demo.py").splitlines()
    peer, bound = ("PyTorch", 0.04) if shutil.which("nvidia-smi") else ("NumPy", 1e-4)
    assert float(error.removeprefix(f"largest difference from {peer}:")) < bound
    assert [line.split()[0] for line in times] == [peer, "gemmsmith"]


@pytest.mark.parametrize(
    "name",
    [
        "cross_entropy",
        "kmeans_digits",
        "mixture_of_experts",
        *slow("dask_search", "llama_layers", "neighbours_digits", "qwen3_generation"),
    ],
)
def test_an_example_agrees_with_its_peer(name):
    """Each one checks itself, and fails if they disagree."""
    assert run_example(f"{name}.py")
