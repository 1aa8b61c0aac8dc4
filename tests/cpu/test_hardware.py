import os

import pytest

from gemmsmith import platforms
from gemmsmith.cpu import hardware
from tests import processes


@pytest.mark.parametrize(
    ("ours", "openmp", "threads"),
    [("3", "5", 3), (" 3 ", "", 3), ("", "5", 5), ("", "4,2", 4), ("", "0", 32), ("", "x", 32)],
)
def test_thread_variables(monkeypatch, ours, openmp, threads):
    monkeypatch.setattr(platforms, "usable_cores", lambda: 32)
    monkeypatch.setenv("GEMMSMITH_NUM_THREADS", ours)
    monkeypatch.setenv("OMP_NUM_THREADS", openmp)
    assert hardware.default_threads() == threads


@pytest.mark.parametrize("value", ["0", "-1", "1.5", "many"])
def test_a_bad_thread_count_is_named(monkeypatch, value):
    monkeypatch.setenv("GEMMSMITH_NUM_THREADS", value)
    with pytest.raises(ValueError, match=f"GEMMSMITH_NUM_THREADS is '{value}'"):
        hardware.default_threads()


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs affinity masks")
def test_the_affinity_mask_sets_the_default():
    code = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); print(gs.Handle())"
    assert "threads=1," in processes.run(code, GEMMSMITH_NUM_THREADS=None, OMP_NUM_THREADS=None)
