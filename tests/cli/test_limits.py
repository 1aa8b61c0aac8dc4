import numpy as np
import pytest

from gemmsmith.cli import limits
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
