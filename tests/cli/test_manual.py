"""Every `gemmsmith` command in the manual runs as it is written."""

import pytest

from tests.manual import PAGES, commands

ALL = commands("gemmsmith")
QUICK = commands("gemmsmith", [page for page in PAGES if not page.name.startswith("performance")])


def test_the_commands_are_found():
    assert {"--version", "info", "cache", "profile"} <= {line.split()[0] for line in QUICK}


@pytest.mark.parametrize(
    "line", [line if line in QUICK else pytest.param(line, marks=pytest.mark.slow) for line in ALL]
)
def test_a_command_succeeds(command, line, monkeypatch, tmp_path, capsys):
    if line == "cache clear":  # the other tests' kernels stay
        monkeypatch.setenv("GEMMSMITH_CACHE_DIR", str(tmp_path))
    try:
        status, output, errors = command(line)
    except SystemExit as exit:  # how argparse ends after printing the version or the help
        status, (output, errors) = exit.code, capsys.readouterr()
    assert (status, errors) == (0, "") and output
