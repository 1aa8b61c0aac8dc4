import os
import re

import pytest

from gemmsmith import platforms
from gemmsmith.cpu import targets
from gemmsmith.cpu.threads import entry
from gemmsmith.jit import compiler, store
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
    assert platforms.usable_cores(tmp_path) == cores


@pytest.mark.parametrize(("limit", "available"), [("max", 2048), ("1000", 1000), ("9999", 2048)])
def test_a_control_group_caps_the_available_memory(tmp_path, limit, available):
    for folder in ("proc", "sys/fs/cgroup"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "proc/meminfo").write_text("MemTotal:    8 kB\nMemAvailable:    2 kB\n")
    (tmp_path / "sys/fs/cgroup/memory.max").write_text(f"{limit}\n")
    assert platforms.available_bytes(tmp_path) == available


WITHOUT_POSIX = """
import os, signal
import numpy, platformdirs, threadpoolctl  # they go by the name of the system, which is unchanged
for name in "register_at_fork fork geteuid getuid O_NONBLOCK sched_getaffinity sysconf".split():
    delattr(os, name)
del os.RTLD_NOLOAD, signal.SIGPIPE
"""


def test_products_the_cache_and_the_command_line_need_nothing_of_posix(tmp_path):
    settings = {"HOME": tmp_path, "GEMMSMITH_CACHE_DIR": tmp_path / "cache"}
    processes.run("with gs.Handle(threads=2): check()", before=WITHOUT_POSIX, **settings)
    stored = len(list((tmp_path / "cache").iterdir()))
    again = """
        from gemmsmith import platforms
        from gemmsmith.cli.main import main
        from gemmsmith.jit import compiler

        compiler.object_code = None  # so that everything must come from the disk
        with gs.Handle(threads=2):
            check()
        assert platforms.others_cpu_seconds() == 0
        assert main(["info"]) == main(["cache", "clear"]) == 0
    """
    assert f"Removed {stored} kernels" in processes.run(again, before=WITHOUT_POSIX, **settings)


def test_without_owners_only_a_cache_in_the_home_folder_is_trusted(monkeypatch, tmp_path):
    home, shared = tmp_path / "home", tmp_path / "shared"
    home.mkdir(), shared.mkdir(), (home / "link").symlink_to(shared)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delattr(os, "geteuid")
    for folder, found in ((home / "cache", b"code"), (shared, None), (home / "link", None)):
        monkeypatch.setenv("GEMMSMITH_CACHE_DIR", str(folder))
        store.write("kernel", b"code")
        assert store.read("kernel") == found
        assert store.clear() == (found is not None)


def test_the_pool_calls_only_what_windows_has(monkeypatch):
    monkeypatch.setattr(platforms, "MONOTONIC_CLOCK", None)
    monkeypatch.setattr(platforms, "YIELD_FUNCTION", "SwitchToThread")
    monkeypatch.setattr(platforms, "LONG_BITS", 32)
    machine = targets.AVX2.machine._replace(triple="x86_64-pc-windows-msvc")
    text = compiler.optimised_ir(entry.generate(machine))
    declared = set(re.findall(r"^declare .*@(\w+)\(", text, re.MULTILINE)) - set(entry.PYTHON_API)
    assert declared == {"QueryPerformanceCounter", "QueryPerformanceFrequency", "SwitchToThread"}
    assert "declare i32 @PyThread_get_thread_ident" in text
