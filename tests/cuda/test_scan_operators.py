"""The other operators on a GPU, with the shrunken tiles of `test_scans.py`."""

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.cuda.codegen.scans import main_loop
from gemmsmith.cuda.plan import scans
from gemmsmith.cuda.simulator.interleaving import Interleaving
from gemmsmith.jit import cache
from tests.cuda.families import BF16, F16
from tests.cuda.test_assembly import assert_assembles
from tests.cuda.test_scans import LARGE, huge, simulated, small  # noqa: F401
from tests.scans.loops import OPERATORS, check, check_at_random, cut_by, operands, wild_cases
from tests.support import assert_identical, slow, whole_numbers

WILD = wild_cases(3100)
QUICK = ["cumprod overflows for a moment", "linear only a part overflows"]


@pytest.fixture
def unrepaired(monkeypatch):
    """A repair would hide any fault of the first launch. This one writes no number instead."""

    def spoil(config, buffer, cell):
        flag = (buffer(config.flag_buffer) + 8).load(main_loop.U32)
        with main_loop.ir.when(flag != 0):
            target = config.problem.target.matrix(buffer, [0] * (len(config.problem.shape) - 2))
            target.store(0, 0, main_loop.ir.constant(np.nan, target.format.carried))

    monkeypatch.setattr(main_loop, "repair", spoil)
    monkeypatch.setattr(cache, "_texts", {})
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", "")


@pytest.mark.usefixtures("small", "unrepaired")
@pytest.mark.parametrize("size", [1500, *slow(None, 4, 48, 64, "ragged")])
@pytest.mark.parametrize("name", OPERATORS)
def test_segments_across_tiles(handle, name, size):
    start = {"initial": 3.0} if name == "linear_scan" else {}
    options = {"reverse": size in (48, 1500), **start, **cut_by(size, 3100)}
    check(name, *operands(name, 3100), rtol=1e-6, **options)


@pytest.mark.usefixtures("small", "unrepaired")
@pytest.mark.parametrize("size", [None, *slow("ragged", 333)])
@pytest.mark.parametrize(
    "setting", [("MOST_STATE_BYTES", 3300), *slow(("MANY_STRIPS", 1), ("THREADS", 64))], ids=str
)
def test_columns_with_their_own_initial_states(handle, monkeypatch, setting, size):
    monkeypatch.setattr(scans, *setting)
    a, b = operands("linear_scan", 450, 13)
    check("linear_scan", a[:, :1], b, axis=0, initial=whole_numbers(13), **cut_by(size, 450))


@pytest.mark.usefixtures("small")
@pytest.mark.parametrize("case", [*QUICK, *slow(*(key for key in WILD if key not in QUICK))])
def test_wild_values_give_what_the_loop_gives(handle, case):
    name, arrays, options = WILD[case]
    check(name, *arrays, **options)


@pytest.mark.slow
@pytest.mark.usefixtures("small")
@pytest.mark.parametrize("setting", [("MOST_STATE_BYTES", 200), ("THREADS", 64)], ids=str)
@pytest.mark.parametrize("place", [15, 511, 1023, 2047, 3071])
def test_every_kind_of_border_is_checked(handle, monkeypatch, setting, place):
    monkeypatch.setattr(scans, *setting)
    x = np.ones(4200)
    x[[0, place - 1, place]] = 1e200, 1e200, 1e-200
    check("cumprod", x)
    check("cumprod", np.stack([x, x])[:, ::-1], reverse=True, ends=[5, 4200])


@pytest.mark.usefixtures("small")
@pytest.mark.parametrize("dtype", ["i1", *slow("?", "u8", "i4", F16, BF16, "f8")], ids=str)
def test_dtypes(handle, dtype):
    x = whole_numbers(1100, dtype=dtype)
    check("cummax", x, reverse=True, segment_size=1050)
    if dtype != "i1":
        check("cummin", x, segment_size=3)
        check("cumprod", x, segment_size=5)


@pytest.mark.usefixtures("small")
@pytest.mark.parametrize("name", ["logcumsumexp", *slow("cummax", "cummin")])
def test_infinities_and_nan(handle, name):
    (x,) = operands(name, 3100)
    x[:1100], x[[1200, 1300, 1600, 2900]] = -np.inf, [np.inf, np.inf, np.nan, 1e30]
    check(name, x, rtol=1e-6, reverse=True, segment_size=1500)


@pytest.mark.parametrize(
    ("handle", "length"),
    [
        pytest.param("cuda", 2_200_000, marks=pytest.mark.gpu),
        pytest.param("cuda-sim", 20_000, marks=pytest.mark.slow),
    ],
    indirect=["handle"],
)
@pytest.mark.parametrize("name", ["linear_scan", "cumprod"])
def test_whole_tiles_need_no_repair(handle, unrepaired, length, name):
    check(name, *operands(name, length), rtol=1e-6)


@simulated
@pytest.mark.slow
@pytest.mark.usefixtures("small", "unrepaired")
def test_the_bits_do_not_depend_on_timing(handle, device, monkeypatch):
    (a, b), results = operands("linear_scan", 64 * 18, 16, dtype=np.float64), []
    scan = gs.fuse(lambda a, b: gs.linear_scan(a, b, 0))
    for seed, resident in enumerate([1, 3, 18]):
        monkeypatch.setattr(device, "interleaving", Interleaving(resident, seed))
        results.append(scan(a, b))
        assert_identical(results[-1], results[0])
    assert np.isfinite(results[0]).all()


@pytest.mark.parametrize("name", ["linear_scan", *slow(*OPERATORS[:-1])])
@pytest.mark.parametrize("kind", [("f4", None), *slow((BF16, 1000), ("f8", 4096))], ids=str)
def test_large_scans_move_vectors_and_spill_nothing(name, kind, tmp_path):
    x, scan = huge(LARGE, dtype=kind[0]), getattr(gs, name)
    fused = gs.fuse(lambda *arrays: scan(*arrays, segment_size=kind[1]))
    plan = fused.plan(*[x] * (1 + (name == "linear_scan")), target="sm_90")
    ptx, *repair = (plan.printer.source(launch, "ptx") for launch in plan.launches)
    assert "cp.async.cg" in ptx and "st.global.v4" in ptx
    for text in (ptx, *repair):
        assert_assembles(text, "sm_90", tmp_path)


@pytest.mark.slow
@pytest.mark.usefixtures("small", "unrepaired")
@pytest.mark.parametrize("seed", range(20))
def test_random_layouts_and_segments(handle, resident, seed):
    check_at_random(seed, [1, 2, 5], [3, 70, 1100], resident)
