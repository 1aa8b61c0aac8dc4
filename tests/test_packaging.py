import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]

PROGRAM = """
import numpy as np, gemmsmith as gs
p, q = np.array([[1.0, 2], [3, 4]]), np.array([[5.0, 6], [7, 8]])
print(gs.__file__)
print(gs.fuse(lambda a, b: gs.relu(a @ b - 20))(p, q).tolist())
"""


def run(*arguments, **options):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_wheel_runs_outside_the_checkout_with_no_tools(tmp_path):
    source, wheels, site = tmp_path / "source", tmp_path / "wheels", tmp_path / "site"
    leftovers = shutil.ignore_patterns("__pycache__", "*.egg-info")
    shutil.copytree(ROOT / "src", source / "src", ignore=leftovers)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    run("-m", "pip", "wheel", "--no-deps", "--wheel-dir", wheels, source)
    (wheel,) = wheels.glob("gemmsmith-*-py3-none-any.whl")
    run("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)

    def modules(folder):
        return {path.relative_to(folder) for path in folder.rglob("*.py")}

    assert modules(site) == modules(source / "src")
    assert (site / "gemmsmith" / "py.typed").exists()
    environment = {"PATH": "", "PYTHONPATH": str(site), "HOME": str(tmp_path)}
    location, result = run("-c", PROGRAM, env=environment, cwd=tmp_path).splitlines()
    assert Path(location).is_relative_to(site)
    assert result == "[[0.0, 2.0], [23.0, 30.0]]"
