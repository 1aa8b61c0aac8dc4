from typing import NamedTuple

import numpy as np
import pytest

from gemmsmith.cli import limits, timing
from gemmsmith.cli.interference import Interference
from gemmsmith.cli.main import main


class Ran(NamedTuple):
    status: int
    output: str
    errors: str


@pytest.fixture
def hurried(monkeypatch):
    monkeypatch.setattr(timing, "BURST_SECONDS", 1e-4)
    monkeypatch.setattr(timing, "PAUSE_SECONDS", 0)


@pytest.fixture
def command(hurried, monkeypatch, capsys, tmp_path):
    """Runs a command line in an empty folder, on a quiet machine of 100 GFLOP/s and 10 GB/s."""

    def measure(cores, rounds):
        return limits.Limits(cores, {np.dtype("f4"): 100e9, np.dtype("f8"): 50e9}, 10e9, 10e9)

    monkeypatch.setattr(limits, "measure", measure)
    monkeypatch.setattr(Interference, "cores", lambda self: 0)
    monkeypatch.chdir(tmp_path)
    return lambda line: Ran(main(line.split()), *capsys.readouterr())
