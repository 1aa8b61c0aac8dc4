"""Scans on a GPU. Tiles are shrunk, so that small arrays have every kind of edge and carry."""

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.cuda.plan import scans
from gemmsmith.cuda.simulator.interleaving import Interleaving
from tests.cuda.families import BF16, E4M3, F16
from tests.cuda.test_assembly import assert_assembles
from tests.scans.oracles import expected, ragged_ends
from tests.support import assert_identical, normal, slow, whole_numbers

simulated = pytest.mark.parametrize("handle", ["cuda-sim"], indirect=True)
each_method = pytest.mark.parametrize("method", ["simd", "matmul"])
FORMS = {"forward": {}, "back": {"exclusive": True, "reverse": True}, "totals": {"totals": True}}
LARGE = 2**31 + 12_345


@pytest.fixture
def small(monkeypatch):
    """Two warps with runs of 16: a tile is 1024 values of a line, or 64 of each of 16 lines."""
    monkeypatch.setattr(scans, "THREADS", 64)
    monkeypatch.setattr(scans, "RUN_BYTES", 16)


def fused(axis=None, *, totals=False, **options):
    """A new function, so that no call planned with other tiles is remembered."""
    scan = gs.segment_sum if totals else gs.cumsum
    return gs.fuse(lambda x, **cut: scan(x, axis, **options, **cut))


def check(x, axis=None, forms=FORMS, method="auto", dtype=None, place=lambda x: x, **cut):
    for form in forms:
        found = fused(axis, method=method, out_dtype=dtype, **FORMS[form])(place(x), **cut)
        with np.errstate(invalid="ignore"):
            wanted = expected(x, axis, dtype=dtype, **FORMS[form], **cut)
        assert_identical(np.asarray(found), wanted)


def cut_by(size, length):
    return {"ends": ragged_ends(length, 100)} if size == "ragged" else {"segment_size": size}


@pytest.mark.parametrize("kind", [(F16, "matmul"), *slow((F16, "auto"), ("f4", "auto"))])
@pytest.mark.parametrize("size", [16, *slow(3, 48, 256, 300, "ragged")])
def test_segments(handle, kind, size):
    dtype, method = kind
    x = whole_numbers(2, 530, dtype=dtype)
    x[1, [20, 300]] = np.inf, np.nan
    check(x, 1, method=method, **cut_by(size, 530))


@pytest.mark.parametrize("size", [48, 1500, "ragged", *slow(None, 1, 16, 63, 256, 1024, 2048)])
def test_segments_across_tiles(handle, small, size):
    check(whole_numbers(3100), **cut_by(size, 3100))


@pytest.mark.parametrize("dtype", [BF16, *slow(F16)])
@pytest.mark.parametrize("size", [None, *slow(16, 48, 64, 100, 20_000, "ragged")])
def test_triangular_products(handle, dtype, size):
    x = whole_numbers(8200, dtype=dtype)
    check(x, method="matmul", dtype="f4", **cut_by(size, 8200))


def test_empty_segments_and_ends_at_the_edges_of_tiles(handle, small):
    ends = np.repeat([0, 16, 1023, 1024, 2048, 2049, 4100], [70, 1, 2, 1100, 1, 3, 40])
    check(whole_numbers(4100), ends=ends)


@each_method
def test_a_wild_value_reaches_only_the_rest_of_its_segment(handle, small, method):
    x = np.ones(3200, BF16)
    x[[0, 1029, 2100, 3198]] = np.nan, 2.0**100, np.inf, -np.inf
    check(x, forms=["forward"], method=method, dtype="f4", segment_size=1040)


def test_totals_are_carried_wide(handle):
    assert gs.cumsum(np.ones(20_000, F16))[[5999, -1]].tolist() == [6000, 20_000]
    assert "1 kernel," in str(handle.last_operation)
    assert "look-back over 2 chunks" in str(handle.last_operation)
    x = abs(normal(9000))
    assert_identical(gs.cumsum(x), x.cumsum(dtype=np.float64).astype(np.float32))
    assert gs.cumsum(np.array([2**53 + 1, 2]))[-1] == 2**53 + 3


@pytest.mark.parametrize(
    "dtypes",
    [
        *[("?", None), ("f8", F16)],
        *slow(("i1", None), ("u2", "u1"), ("i4", "i4"), ("i4", "f4"), ("u8", None)),
        *slow(("c8", None), (E4M3, F16), (F16, E4M3)),
    ],
)
def test_dtypes(handle, small, dtypes):
    source, target = dtypes
    check(whole_numbers(1100, dtype=source), dtype=target, segment_size=1050)


LAYOUTS = {
    "columns": (lambda x: x[:150, :20], 0),
    "few columns": (lambda x: x[:, :3], 0),
    "transposed": (lambda x: x[:20, :150].T, 0),
    "short lines": (lambda x: x[:70, 1:21], 1),
    "two rows": (lambda x: x[:2, :300], 0),
    "middle axis": (lambda x: x.reshape(4, 100, 320)[::-2, :, :18], 1),
    "backwards": (lambda x: x.reshape(-1)[1503::-1], 0),
    "every third": (lambda x: x.reshape(-1)[:4000:3], 0),
    "broadcast": (lambda x: np.broadcast_to(x[0, :9], (300, 9)), 0),
}


@pytest.mark.parametrize("size", [None, *slow(16, 70, "ragged")])
@pytest.mark.parametrize("layout", ["columns", *slow(*list(LAYOUTS)[1:])])
def test_any_axis_and_layout(handle, small, resident, layout, size):
    view, axis = LAYOUTS[layout]
    x = view(whole_numbers(400, 320, dtype=F16))
    check(x, axis, place=resident, **cut_by(size, x.shape[axis]))


@pytest.mark.parametrize("form", ["back", *slow("forward", "totals")])
def test_small_matrices_share_a_block(handle, form):
    check(whole_numbers(50, 10, 4), 1, [form])
    assert "blocks   1," in str(handle.last_operation)


@pytest.mark.parametrize("size", ["ragged", *slow(None, 333)])
@pytest.mark.parametrize(("setting", "value"), [("MOST_STATE_BYTES", 1100), ("MANY_STRIPS", 1)])
def test_blocks_that_take_several_tiles(handle, small, monkeypatch, setting, value, size):
    monkeypatch.setattr(scans, setting, value)
    check(whole_numbers(450, 16), 0, **cut_by(size, 450))
    assert f"; {3 if value > 1 else 8} to a block" in str(handle.last_operation)


@pytest.mark.parametrize("method", ["simd", *slow("matmul")])
def test_in_place_and_at_any_alignment_with_the_same_bits(handle, small, resident, method):
    values, results = normal(2104, dtype=F16), []
    for start in (0, 1):
        whole = np.zeros(2112, F16)
        whole[start : start + 2104] = values
        x = resident(whole[start : start + 2104])
        fused(reverse=True, method=method)(x, out=x)
        assert ("scalars" if start else "vectors") in str(handle.last_operation)
        results.append(np.asarray(x))
    assert_identical(*results)
    np.testing.assert_allclose(results[0], expected(values, reverse=True), atol=1e-3, rtol=1e-3)


@simulated
@pytest.mark.parametrize("chunks", [18, *slow(67)])
def test_the_bits_do_not_depend_on_timing(handle, device, small, monkeypatch, chunks):
    """Each node of the look-back has four children, so it has three levels or more."""
    x, scan, results = normal(64 * chunks, 16, dtype=np.float64), fused(0), []
    for seed, resident in enumerate([1, 3, chunks]):
        monkeypatch.setattr(device, "interleaving", Interleaving(resident, seed))
        results.append(scan(x))
        assert_identical(results[-1], results[0])
    assert f"over {chunks} chunks" in str(handle.last_operation)
    np.testing.assert_allclose(results[0], x.cumsum(0), atol=1e-11)


@pytest.mark.parametrize("form", ["totals", *slow("forward", "back")])
def test_no_ends_lead_a_kernel_out_of_its_arrays_or_stall_it(handle, small, resident, form):
    x, scan = resident(np.ones(3100, np.float32)), fused(**FORMS[form])
    wild = np.random.default_rng(0).integers(-500, 4000, 70)
    for ends in (wild, np.sort(wild)[::-1].copy(), wild << 52, np.full(70, -(2**63))):
        assert np.isfinite(np.asarray(scan(x, ends=resident(ends)))).all()


@simulated
@pytest.mark.parametrize("dtype", [F16, np.float32])
def test_whole_tiles_have_no_bank_conflicts(handle, dtype):
    fused()(np.ones(16_384, dtype), segment_size=256)
    assert "with 0 bank conflicts" in str(handle.last_operation)


def huge(*shape, dtype):
    """An array to plan with, which has no memory behind it."""
    strides = np.cumprod([np.dtype(dtype).itemsize, *shape[:0:-1]])[::-1]
    return np.lib.stride_tricks.as_strided(np.empty(16, dtype), shape, strides)


@pytest.mark.parametrize(
    "shape", [(2**34,), (2**28, 64), (2**17, 2**17), (2**10, 2**24), (2**32, 3)]
)
def test_the_workspace_is_bounded(shape):
    plan = fused(0).plan(huge(*shape, dtype=np.float32), target="sm_90")
    assert plan.workspace_bytes < 33 << 20


@pytest.mark.parametrize("kind", [(F16, "auto"), *slow((F16, "matmul"), ("f4", "auto"))])
@pytest.mark.parametrize("size", [None, 16, *slow(256, 1000, 65_536)])
def test_large_scans_move_vectors_and_spill_nothing(kind, size, tmp_path):
    dtype, method = kind
    plan = fused(method=method).plan(huge(LARGE, dtype=dtype), segment_size=size, target="sm_90")
    ptx = plan.source("ptx")
    assert "cp.async.cg" in ptx and "st.global.v4" in ptx
    assert ("mma" in ptx, "ld.relaxed" in ptx) == (method == "matmul", size in (None, 65_536))
    assert_assembles(ptx, "sm_90", tmp_path)


@pytest.mark.parametrize("kind", [("f4", "f4"), *slow(("i4", "i8"), (F16, "f8"))], ids=str)
def test_the_matrix_method_never_rounds_wider_values(handle, kind):
    x = (np.arange(40) + 2049).astype(kind[0])
    found = gs.cumsum(x, method="matmul", out_dtype=kind[1])
    assert np.array_equal(found, x.cumsum(dtype=kind[1]))
