"""float64 and complex128 on tensor cores."""

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.cuda.descriptions import PRINTER
from gemmsmith.cuda.plan import ampere as planner
from gemmsmith.cuda.targets import TARGETS
from tests.cuda.families import check
from tests.cuda.test_assembly import assert_assembles
from tests.support import assert_identical, normal, slow, whole_numbers


def whole(*shape, seed=0):
    return whole_numbers(*shape, dtype=np.float64, seed=seed)


def complexes(*shape):
    return whole(*shape) + 1j * whole(*shape, seed=1)


def stored(layout, m, n, k):
    """Each letter says how an operand lies: as it is, transposed, or with its last column cut."""
    forms = {
        "n": whole,
        "t": lambda *shape: whole(*shape[::-1]).T,
        "c": lambda rows, columns: whole(rows, columns + 1)[:, :-1],
        "s": lambda rows, columns: whole(2 * rows, 3 * columns)[::-2, ::3],
    }
    return forms[layout[0]](m, k), forms[layout[1]](k, n)


@pytest.fixture
def large_tiles(monkeypatch):
    monkeypatch.setattr(planner, "_SMALL_TILES_SPEED", 0)


@pytest.mark.parametrize(
    ("layout", "shape"),
    [
        ("nt", (70, 40, 134)),
        *(
            pytest.param(layout, shape, marks=pytest.mark.slow)
            for layout, shape in [
                ("tn", (130, 66, 128)),
                ("cc", (33, 129, 131)),
                ("ss", (9, 35, 101)),
                ("nn", (1153, 130, 3)),  # a whole band of tiles, and part of one
            ]
        ),
    ],
)
def test_large_tiles(handle, large_tiles, layout, shape):
    a, b = stored(layout, *shape)
    assert_identical(gs.fuse(np.matmul)(a, b), a @ b)
    said = str(handle.last_operation)
    assert "128 x 128" in said and "plain" not in said
    assert layout == "ss" or "simulated" not in said or "with 0 bank conflicts" in said


@pytest.mark.parametrize("target", ["sm_80", *slow("sm_90")])
def test_small_tiles_keep_nan_in_its_row_and_column(handle, retarget, target):
    if not handle._settings.gpu or target == "sm_80":
        retarget(TARGETS[target])
    a, b = stored("nt", 20, 18, 70)
    a[3, 69], b[0, 5] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        assert_identical(gs.matmul(a, b), a @ b)
    assert "f64.f64" in str(handle.last_operation)


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        (lambda a, b: a @ b.conj().T, complexes(20, 70), complexes(9, 70)),
        (lambda a, b: gs.matmul(a, b, algorithm="3m"), complexes(20, 70), complexes(70, 9)),
        (lambda a, b, c: a @ b - c @ c.T, whole(9, 70), whole(70, 9), whole(9, 20)),
        (lambda a, b: ((a @ b).max(1), (a @ b).sum(0)), whole(70, 70), whole(70, 35)),
        (np.matmul, whole_numbers(20, 70, dtype="i2"), whole(2, 70, 9)),
        (lambda a, b: gs.grouped_matmul(a, b, ends=[3, 3, 20]), whole(20, 110), whole(3, 110, 8)),
        (lambda a, b: gs.grouped_matmul(a, b, ends=[3, 3, 140]), whole(6, 140), whole(140, 8)),
        (lambda x, w: gs.conv(x, w, padding=1), whole(1, 4, 5, 6), whole(3, 4, 3, 3)),
    ],
    ids=["complex", "3m", "two depths", "reductions", "mixed", "ragged", "ragged K", "conv"],
)
def test_other_kinds_of_product(handle, large_tiles, call):
    check(*call)
    assert "f64.f64" in str(handle.last_operation)


@pytest.mark.parametrize("target", ["sm_90", *slow("sm_80", "sm_120")])
@pytest.mark.parametrize("kind", ["nt", *slow("tn", "odd", "complex")])
def test_a_large_product_assembles_and_fits(kind, target, tmp_path):
    size, dtype = 4095 if kind == "odd" else 4096, "c16" if kind == "complex" else "f8"
    a = np.empty((size, size), dtype)
    plan = gs.fuse(np.matmul).plan(*((a.T, a) if kind == "tn" else (a, a.T)), target=target)
    for launch in plan.launches:
        assert launch.kernel.shared_bytes <= (227 if target == "sm_90" else 99) << 10
        assert launch.kernel.config.interleaves
        assert_assembles(ptx := PRINTER.source(launch, "ptx"), target, tmp_path)
        assert ("m8n8k4" if target == "sm_80" else "m16n8k8") in ptx


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["nt", "tn", "cc"])
@pytest.mark.parametrize("shape", [(2048, 2048, 1024), (1999, 1531, 777), (300, 200, 5000)])
def test_realistic_sizes(layout, shape):
    a, b = stored(layout, *shape)
    with gs.Handle(device="cuda"):
        assert_identical(gs.matmul(a, b), a @ b)


@pytest.mark.gpu
def test_every_bit_counts_and_no_tile_changes_one():
    a, b = (normal(*shape, dtype=np.float64) for shape in [(2048, 700), (700, 2048)])
    z, w = a + 1j * a[::-1], b - 1j * b[::-1]
    with gs.Handle(device="cuda"):
        for left, right in [(a, b), (z, w)]:
            found, wanted = gs.matmul(left, right), left @ right
            assert np.linalg.norm(found - wanted) < 4e-15 * np.linalg.norm(wanted)
            assert_identical(gs.matmul(left[:40], right), found[:40])
