import os
import signal
import subprocess
import sys
from importlib import metadata

import pytest

from gemmsmith.cpu import targets
from gemmsmith.jit import store
from tests import processes

COMMAND = [sys.executable, "-m", "gemmsmith"]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("", "required: {profile,info,cache}"),
        ("polish", "invalid choice: 'polish'"),
        ("cache", "required: {clear}"),
        ("profile --colour", "unrecognized arguments: --colour"),
        ("profile --operation sort", "--operation: invalid choice"),
        ("profile --m", "--m: expected one argument"),
        ("profile --m 0", "--m: '0' is not a positive whole number"),
        ("profile --n -4", "--n: '-4' is not a positive whole number"),
        ("profile --k 1.5", "--k: '1.5' is not a positive whole number"),
        ("profile --k 8,,9", "--k: '' is not a positive whole number"),
        (f"profile --k {10**400}", "is too large"),
        ("profile --m 9:8", "ends before it starts"),
        ("profile --m 1:8:0", "'0' is not a positive whole number"),
        ("profile --m 1:8:x1", "never ends"),
        ("profile --m 1:2:3:4", "is not FIRST:LAST"),
        ("profile --m 1:1000000000000", "add a step"),
        ("profile --m 1:200 --n 1:200", "40,000 cases"),
        ("profile --dtype float33", "--dtype: 'float33' is not one of float16, "),
        ("profile --layout nx", "--layout: 'nx' is not one of nn, "),
        ("profile --split-k-mode both", "--split-k-mode: 'both' is not one of"),
        ("profile --threads 0", "--threads: '0' is not"),
        ("profile --rounds 0", "--rounds: '0' is not"),
        ("profile --dtype complex64 --epilogue bias-relu", "does not apply to --dtype complex64"),
        ("profile --m 8,100000000 --n 100000000", "GiB of memory"),
        ("profile --csv absent/out.csv", "cannot write absent/out.csv: No such file"),
        ("profile --csv .", "cannot write .: Is a directory"),
        ("profile --plot roof.doc", "does not end in one of .png"),
        ("profile --plot roof.png --csv ./roof.png", "both name roof.png"),
    ],
    ids=lambda text: text[:40],
)
def test_a_mistake_gets_one_line_before_anything_runs(command, line, complaint):
    status, output, errors = command(line)
    assert (status, output) == (2, "")
    (message,) = errors.splitlines()
    assert message.startswith("gemmsmith: ")
    assert complaint in message


def test_version(command, capsys):
    with pytest.raises(SystemExit) as stopped:
        command("--version")
    assert stopped.value.code == 0
    assert capsys.readouterr().out == f"gemmsmith {metadata.version('gemmsmith')}\n"


@pytest.mark.parametrize("line", ["info", "profile"])
def test_a_mistake_in_the_environment_gets_one_line(command, monkeypatch, line):
    monkeypatch.setenv("GEMMSMITH_NUM_THREADS", "many")
    message = "gemmsmith: GEMMSMITH_NUM_THREADS is 'many', not a positive whole number\n"
    assert command(line) == (2, "", message)


def test_help_names_the_operations_flags(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        command("profile --help")
    assert "--split-k-mode" in capsys.readouterr().out


def test_info(command, monkeypatch, tmp_path):
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("GEMMSMITH_NUM_THREADS", "7")
    status, output, _ = command("info")
    facts = {line[:16].strip(): line[18:] for line in output.splitlines()}
    assert status == 0
    assert facts["CPU"]
    assert f"portable (using {targets.host().name})" in facts["Instruction sets"]
    assert facts["Threads"].startswith("7 ")
    assert facts["Cache folder"] == str(tmp_path)


def test_clearing_the_cache_removes_only_kernels(command, monkeypatch, tmp_path):
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", str(tmp_path))
    notes, lookalike = tmp_path / "notes.txt", tmp_path / "linux.kernel"
    folder, link = (tmp_path / f"{digit * 64}.kernel" for digit in "01")
    for path in (notes, lookalike, tmp_path / "draft-1-2-0123abcd.kernel"):
        path.touch()
    folder.mkdir()
    link.symlink_to(notes)
    store.write("kernel", b"code")

    assert command("cache clear") == (0, f"Removed 2 kernels from {tmp_path}.\n", "")
    assert set(tmp_path.iterdir()) == {notes, lookalike, folder, link}


@pytest.mark.parametrize(("folder", "reply"), [("absent", "Removed 0"), ("", "The cache is off")])
def test_clearing_no_cache(command, monkeypatch, folder, reply):
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", folder)
    status, output, _ = command("cache clear")
    assert status == 0
    assert output.startswith(reply)
    assert not os.listdir()


def test_ctrl_c_exits_quietly():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "profile", "--rounds", "1"], **pipes) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=60)
    assert (process.returncode, errors) == (130, b"")


def test_a_closed_pipe_exits_quietly():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*COMMAND, "info"], stdout=writing, stderr=subprocess.PIPE, timeout=60)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


def test_the_library_does_not_import_the_command_line():
    loaded = processes.run("check(); print(*sys.modules)").split()
    assert not {"gemmsmith.cli", "rich", "matplotlib"} & set(loaded)
