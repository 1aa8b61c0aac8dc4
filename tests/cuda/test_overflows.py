"""Huge and tiny activations give what the dequantised weights would."""

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.cuda.codegen.hopper.config import Tiling
from tests.cuda.families import BF16, E4M3, E5M2
from tests.cuda.test_hopper_types import every_code, slow
from tests.support import assert_identical
from tests.support import whole_numbers as whole

HUGE = 2.0**125


def weight(format, block, k, n, *groups, scale=2.0**-24):
    w = every_code(format, block, k, n, *groups)
    if format == "nvfp4":
        return gs.Quantized(w.values, w.scales, format=format, block=block, global_scale=scale)
    scales = w.scales.astype("f4") * np.float32(scale)
    return gs.Quantized(w.values, scales, w.zero_points, format=format, block=block)


def activations(rows, k, dtype=BF16):
    """Every other row is huge, and the rest must keep their bits beside those."""
    x = whole(rows, k)
    x[::2] *= HUGE
    return x.astype(dtype)


def exact(a, b):
    with gs.Handle(device="cpu"):
        a, b = (x.dequantize() if isinstance(x, gs.Quantized) else x for x in (a, b))
    return (a.astype("f8") @ b.astype("f8")).astype("f4")


def check(a, b, **options):
    found, wanted = gs.matmul(a, b, out_dtype=np.float32, **options), exact(a, b)
    assert np.isfinite(wanted).all() and wanted.any()
    assert_identical(found, wanted)


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    ("format", "block"),
    [
        ("int8", (None, 1)),
        ("nvfp4", (16, 1)),
        *slow(("uint4", (32, 1)), ("uint8", (128, 1)), ("float8_e4m3fn", (128, 128))),
        *slow(("mxfp8", (32, 1)), ("mxfp4", (32, 1))),
    ],
)
def test_a_decoded_weight(handle, uses, format, block):
    check(activations(2, 32), weight(format, block, 32, 8))
    uses("k16.f32.bf16")


@pytest.mark.usefixtures("ampere")
@pytest.mark.parametrize("dtype", [BF16, np.float32])
def test_scales_for_columns_on_the_other_pipeline(handle, dtype):
    check(activations(2, 16, dtype), weight("int8", (None, 1), 16, 3))
    assert ("mma.sync" in str(handle.last_operation)) == (dtype is BF16)


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("is_swapped", [False, True])
@pytest.mark.parametrize("block", [(1, None), (1, 128)], ids=str)
def test_quantised_activations(handle, uses, block, is_swapped):
    scales = np.full((2, 2 if block[1] else 1), HUGE, "f4")
    x = gs.Quantized(whole(2, 144, dtype="i1"), scales, format="int8", block=block)
    w = weight("int8", (None, 1), 144, 1)
    check(*((w.T, x.T) if is_swapped else (x, w)))
    uses("k32")


@pytest.mark.slow
def test_two_global_scales(handle):
    x, w = (weight("nvfp4", (16, 1), 32, 8, scale=x) for x in (2.0**110, 2.0**-40))
    for a, b in ((x.T, w), (w.T, x)):
        np.testing.assert_allclose(gs.matmul(a, b), exact(a, b), rtol=1e-6)


@pytest.mark.usefixtures("hopper")
@pytest.mark.slow
def test_slices_groups_slabs_and_gathered_rows(handle, force):
    check(activations(3, 144), weight("int4", (32, 1), 144, 70), split_k=2)
    x, w = activations(6, 64), weight("int8", (None, 1), 64, 8, 2)
    found = gs.grouped_matmul(x, w, ends=[1, 4], out_dtype=np.float32)
    both = exact(x, w)
    assert_identical(found, np.concatenate([both[0, :1], both[1, 1:4], np.zeros((2, 8), "f4")]))
    w, rows = weight("int4", (32, 1), 64, 8), np.array([4, 1, 0])
    picked = gs.fuse(lambda x, rows, w: gs.matmul(x[rows], w, out_dtype=np.float32))
    assert_identical(picked(x, rows, w), exact(x[rows], w))
    force(Tiling(256, 16, 2), True)
    check(activations(1, 32), weight("int4", (32, 1), 32, 72))


@pytest.mark.usefixtures("hopper")
def test_subnormal_activations_and_huge_scales(handle):
    x = (whole(2, 32) * 2.0**-133).astype(BF16)
    for scale in (1, 2.0**122):
        check(x, weight("int4", (32, 1), 32, 2, scale=scale))


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("dtype", [E4M3, pytest.param(E5M2, marks=pytest.mark.slow)])
def test_true_infinities_and_nan_stay(handle, dtype):
    x = np.ones((4, 16), BF16)
    x[0, 3], x[1, 0], x[2] = np.inf, np.nan, HUGE
    w = gs.Quantized(np.ones((16, 2), dtype), [1, -0.25], format=dtype.__name__, block=(None, 1))
    wanted = [[np.inf, -np.inf], [np.nan, np.nan], [np.inf, -4 * HUGE], [16, -4]]
    assert_identical(gs.matmul(x, w, out_dtype=np.float32), np.float32(wanted))
