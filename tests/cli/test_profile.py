import csv
import sys
from pathlib import Path

import numpy as np
import pytest
import threadpoolctl

import gemmsmith as gs
from gemmsmith.cli import gemm, profile
from gemmsmith.cli.epilogues import EPILOGUES
from gemmsmith.cli.flags import Flag, counts
from gemmsmith.cli.interference import Interference
from gemmsmith.cli.operation import Operation, Trial

SMALL = "profile --m 9 --n 17 --k 33"


def rows():
    with open("out.csv", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def spy(monkeypatch):
    """Puts `function(matmul, a, b, **options)` in place of `gs.matmul`."""
    matmul = gs.matmul
    return lambda function: monkeypatch.setattr(
        gs, "matmul", lambda a, b, **options: function(matmul, a, b, **options)
    )


def test_a_sweep_has_a_row_for_every_combination(command):
    status, output, errors = command("profile --m 8:16:8 --n 4,5 --k=3 --csv out.csv")
    assert (status, errors) == (0, "")
    sizes = [["8", "4"], ["8", "5"], ["16", "4"], ["16", "5"]]
    assert [[row["m"], row["n"]] for row in rows()] == sizes
    headings, *lines = output.splitlines()[-5:]
    assert headings.split()[:3] == ["m", "n", "Time,"]
    assert [line.split()[:2] for line in lines] == sizes
    assert "k=3" in output


def test_the_figures_follow_from_the_time(command):
    command(f"{SMALL} --batch 2 --epilogue bias --csv out.csv")
    (row,) = rows()
    seconds, moved = float(row["ms"]) / 1e3, 4 * (2 * (9 * 33 + 33 * 17 + 9 * 17) + 17)
    assert float(row["gflop_per_s"]) == pytest.approx(2 * 2 * 9 * 17 * 33 / seconds / 1e9, 1e-4)
    assert float(row["gb_per_s"]) == pytest.approx(moved / seconds / 1e9, 1e-4)
    assert float(row["share_of_limit"]) == pytest.approx(moved / 10e9 / seconds, 1e-4)
    assert float(row["ratio_to_numpy"]) > 0


@pytest.mark.parametrize(
    "flags",
    [
        *(f"--dtype {dtype}" for dtype in gemm.DTYPES),
        *(f"--epilogue {epilogue}" for epilogue in EPILOGUES),
        "--layout nt,tn,tt --batch 3",
        "--dtype int8,float16 --epilogue bias-relu",
        "--dtype complex64 --epilogue abs,residual",
        "--split-k 3 --split-k-mode parallel,serial --epilogue none,bias",
    ],
)
@pytest.mark.sweep(2)
def test_every_choice_verifies(command, flags):
    status, _, errors = command(f"{SMALL} {flags} --csv out.csv")
    assert (status, errors) == (0, "")
    assert {row["verified"] for row in rows()} == {"true"}


def test_the_flags_reach_the_product(command, spy):
    seen = set()

    def record(matmul, a, b, **options):
        blas = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
        threads = max((library["num_threads"] for library in blas), default=1)
        seen.add((a.strides, b.strides, threads, *options.items()))
        return matmul(a, b)

    spy(record)
    command(f"{SMALL} --layout tn --split-k 3 --split-k-mode serial --threads 1")
    assert seen == {((4, 36), (68, 4), 1, ("split_k", 3), ("split_k_mode", "serial"))}


@pytest.mark.parametrize(
    "spoil",
    [
        lambda matmul, a, b: matmul(a[:, 1:], b[1:]),
        lambda matmul, a, b: matmul(a, b) * np.nan,
        lambda matmul, a, b: matmul(a, b).astype(np.float16),
        lambda matmul, a, b: matmul(a, b)[None],
    ],
    ids=["a lost term", "NaN", "a narrower type", "another shape"],
)
def test_a_wrong_result_fails_but_the_sweep_goes_on(command, spy, spoil):
    spy(lambda matmul, a, b: spoil(matmul, a, b) if len(a) == 8 else matmul(a, b))
    status, output, errors = command(f"{SMALL} --m 8,9 --csv out.csv")
    assert status == 1
    assert [line.split()[-1] for line in output.splitlines()[-2:]] == ["NO", "yes"]
    assert [row["verified"] for row in rows()] == ["false", "true"]
    assert errors.startswith("gemmsmith: wrong result for operation=gemm m=8 ")


def test_an_interrupted_sweep_keeps_its_finished_rows(command, spy):
    def interrupt(matmul, a, b):
        if len(a) == 9:
            raise KeyboardInterrupt
        return matmul(a, b)

    spy(interrupt)
    status, _, errors = command(f"{SMALL} --m 8,9 --csv out.csv")
    assert (status, errors) == (130, "")
    assert [row["m"] for row in rows()] == ["8"]


def test_a_busy_machine_gets_a_warning(command, monkeypatch):
    monkeypatch.setattr(Interference, "cores", lambda self: 1)
    status, _, errors = command(SMALL)
    assert status == 0
    assert "other processes kept 1.0 cores busy" in errors


def test_running_out_of_memory_is_one_line(command, spy):
    def exhaust(matmul, a, b):
        raise MemoryError

    spy(exhaust)
    status, _, errors = command(SMALL)
    assert (status, errors) == (2, "gemmsmith: out of memory\n")


@pytest.mark.parametrize(("name", "start"), [("roof.png", b"\x89PNG"), ("roof.svg", b"<?xml")])
def test_a_roofline_is_drawn(command, name, start):
    assert command(f"{SMALL} --m 8,9 --dtype float32,float64 --plot {name}").status == 0
    assert Path(name).read_bytes().startswith(start)


def test_a_plot_needs_matplotlib_and_nothing_else_does(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    advice = "gemmsmith: --plot needs matplotlib: pip install 'gemmsmith[plot]'\n"
    assert command(f"{SMALL} --plot roof.png") == (2, "", advice)
    assert command(SMALL).status == 0


def test_a_refused_run_leaves_files_as_they_were(command):
    Path("old.csv").write_text("precious")
    for name in ("old.csv", "new.csv"):
        assert command(f"{SMALL} --csv {name} --plot absent/roof.png").status == 2
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"old.csv": "precious"}


def test_an_operation_joins_with_one_record(command, monkeypatch):
    class Doubling:
        peak_bytes = 0

        def __init__(self, length):
            self.x = np.ones(length)

        def prepare(self):
            x = self.x
            return Trial(lambda: x + x, lambda: 2 * x, 2 * x, 0, x.size, x.dtype, x.nbytes)

    operation = Operation("double", [Flag("length", counts, "8", "values")], Doubling)
    monkeypatch.setitem(profile.OPERATIONS, "double", operation)
    assert command("profile --length 1:2 --operation double --csv out.csv").status == 0
    assert [row["length"] for row in rows()] == ["1", "2"]
    assert command("profile --operation double --m 8").status == 2


@pytest.mark.parametrize("operation", ["cumsum", "segment_sum"])
def test_scans_verify(command, operation):
    flags = "--length 1000 --segment-size 7,auto --dtype float16,int8 --csv out.csv"
    status, _, errors = command(f"profile --operation {operation} {flags}")
    assert (status, errors) == (0, "")
    assert [row["segment_size"] for row in rows()] == ["7", "7", "auto", "auto"]


@pytest.mark.parametrize(
    "flags", ["--direction forward,grad-input,grad-weight", "--dtype int8,float16 --layout first"]
)
def test_convolutions_verify(command, flags):
    sizes = "--batch 2 --size 9 --channels 4 --outputs 6 --stride 2"
    status, _, errors = command(f"profile --operation conv {sizes} {flags} --csv out.csv")
    assert (status, errors) == (0, "")
    assert len(rows()) == flags.count(",") + 1
