import numpy as np
import pytest

from gemmsmith.cli import limits, machine
from gemmsmith.cli.limits import Limits, Work


@pytest.mark.parametrize(
    ("flops", "dtype", "read", "written", "seconds"),
    [
        (800, "float32", 1, 1, 8),
        (800, "complex64", 1, 1, 8),
        (800, "complex128", 1, 1, 16),
        (1, "float32", 50, 10, 20 / 5 + 40 / 10),
    ],
)
def test_the_tighter_limit_counts(flops, dtype, read, written, seconds):
    rates = Limits(1, {np.dtype("f4"): 100, np.dtype("f8"): 50}, read_bytes=10, copy_bytes=5)
    assert rates.least_seconds(Work(flops, np.dtype(dtype), read, written)) == seconds


def test_measured_limits_are_plausible(hurried):
    found = limits.measure(cores=1, rounds=1)
    for rate in (*found.flops.values(), found.read_bytes, found.copy_bytes):
        assert 1e7 < rate < 1e12


@pytest.mark.parametrize(("limit", "available"), [("max", 2048), ("1000", 1000), ("9999", 2048)])
def test_a_control_group_caps_the_available_memory(tmp_path, limit, available):
    for folder in ("proc", "sys/fs/cgroup"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "proc/meminfo").write_text("MemTotal:    8 kB\nMemAvailable:    2 kB\n")
    (tmp_path / "sys/fs/cgroup/memory.max").write_text(f"{limit}\n")
    assert machine.available_bytes(tmp_path) == available
