"""The disk cache, as whole processes meet it."""

import shutil
from pathlib import Path

import gemmsmith as gs
from gemmsmith.cpu import targets
from tests import processes

COUNTING = """
from gemmsmith.jit import compiler
compiled, object_code = [], compiler.object_code
compiler.object_code = lambda module: compiled.append(module) or object_code(module)
"""
ONE_PRODUCT = COUNTING, "check(2); print(len(compiled))"
MODULES = 2  # the entry point and one kernel


def compiles(folder, **variables):
    return int(processes.run(*ONE_PRODUCT, GEMMSMITH_CACHE_DIR=folder, **variables))


def test_four_processes_fill_one_cache_and_the_next_compiles_nothing(tmp_path):
    folder = tmp_path / "not" / "yet"
    racers = [processes.start(*ONE_PRODUCT, GEMMSMITH_CACHE_DIR=folder) for _ in range(4)]
    assert sum(int(processes.finish(racer)) for racer in racers) >= MODULES
    assert len(list(folder.iterdir())) == MODULES
    assert compiles(folder) == 0


def test_truncated_entries_are_compiled_again_and_mended(tmp_path):
    assert compiles(tmp_path) == MODULES
    for entry in tmp_path.iterdir():
        entry.write_bytes(entry.read_bytes()[:-100])
    assert [compiles(tmp_path), compiles(tmp_path)] == [MODULES, 0]


def test_no_usable_folder(tmp_path):
    (tmp_path / "file").touch()
    assert compiles(tmp_path / "file" / "cache") == MODULES


def test_the_default_folder_and_turning_it_off(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    home = {"HOME": tmp_path, "XDG_CACHE_HOME": None}
    assert compiles("", **home) == MODULES
    assert not list(tmp_path.iterdir())
    assert [compiles(None, **home), compiles(None, **home)] == [MODULES, 0]
    assert len(list(tmp_path.rglob("gemmsmith/*"))) == MODULES


def test_entries_of_another_cpu_or_version_are_not_used(tmp_path):
    cache, copy = tmp_path / "cache", tmp_path / "other" / "gemmsmith"
    assert compiles(cache) == MODULES
    assert compiles(cache, GEMMSMITH_ISA="portable") == (targets.host() != targets.PORTABLE)
    older = "import llvmlite.binding; llvmlite.__version__ = '0.1'"
    assert compiles(cache, before=older) == MODULES

    shutil.copytree(Path(gs.__file__).parent, copy)
    assert compiles(cache, PYTHONPATH=copy.parent) == 0
    with open(copy / "cpu" / "tiles.py", "a") as source:
        source.write("# another version\n")
    assert compiles(cache, PYTHONPATH=copy.parent) == MODULES


def test_functions_without_source_are_told_apart(tmp_path):
    code = "x = np.full((2, 2), 2.0); print(gs.fuse(lambda x: x @ x {})(x)[0, 0])"
    results = [
        processes.run(code.format(tail), GEMMSMITH_CACHE_DIR=tmp_path)
        for tail in ("+ 3", "- 3", "+ 4")
    ]
    assert results == ["11.0", "5.0", "12.0"]
