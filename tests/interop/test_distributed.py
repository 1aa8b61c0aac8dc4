"""Two processes on this machine, which meet through a file and talk over the loopback interface."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import slow


@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")
@pytest.mark.parametrize(
    "check", ["ddp", *slow("optimised", "compiled", "fsdp", "flat_fsdp", "dtensors")]
)
def test_two_processes(check, tmp_path):
    command = [sys.executable, "-m", "tests.interop.ranks", tmp_path / "store"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    options = {"env": environment, "cwd": Path(__file__).parents[2]}
    ranks = [subprocess.Popen([*command, rank, check], **options) for rank in "01"]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
