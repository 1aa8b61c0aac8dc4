import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_example(name):
    command = [sys.executable, EXAMPLES / name]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_demo():
    _, error, *times = run_example("demo.py").splitlines()
    assert float(error.removeprefix("largest difference from NumPy:")) < 1e-4
    assert [line.split()[0] for line in times] == ["NumPy", "gemmsmith"]
