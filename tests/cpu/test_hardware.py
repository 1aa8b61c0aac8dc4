import os

import pytest

from gemmsmith.cpu import hardware
from tests import processes

V1 = {"cpu/job/cpu.cfs_period_us": "100000"}


@pytest.fixture
def many_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(32)), raising=False)


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        (None, {}, 32),
        ("0::/", {}, 32),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 32),
        ("0::/", {"cpu.max": "max 100000"}, 32),
        ("0::/", {"cpu.max": ""}, 32),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "300000 100000"}, 3),
        ("0::/a/b", {"a/b/cpu.max": "200000 100000", "a/cpu.max": "max 100000"}, 2),
        ("0::/not/mounted", {"cpu.max": "400000 100000"}, 4),
        ("0::/a:b", {"a:b/cpu.max": "400000 100000"}, 4),
        ("3:cpu,cpuacct:/job\n0::/", {**V1, "cpu/job/cpu.cfs_quota_us": "150000"}, 2),
        ("3:cpu,cpuacct:/job", {**V1, "cpu/job/cpu.cfs_quota_us": "-1"}, 32),
        ("3:cpuset:/job", {**V1, "cpu/job/cpu.cfs_quota_us": "150000"}, 32),
    ],
)
def test_cpu_quota(many_cores, tmp_path, groups, files, cores):
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (tree | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert hardware.usable_cores(tmp_path) == cores


@pytest.mark.parametrize(
    ("ours", "openmp", "threads"),
    [("3", "5", 3), (" 3 ", "", 3), ("", "5", 5), ("", "4,2", 4), ("", "0", 32), ("", "x", 32)],
)
def test_thread_variables(monkeypatch, ours, openmp, threads):
    monkeypatch.setattr(hardware, "usable_cores", lambda: 32)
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
