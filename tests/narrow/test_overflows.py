"""A product with a quantised operand is finite wherever that of its values is."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gemmsmith as gs

FORMS = {
    "packed": gs.pack,
    "along N": lambda w: w,
    "along K": lambda w: gs.quantize(w.dequantize().T.copy(), w.format, block=w.block[::-1]).T,
}
ACTIVATIONS = {
    "float32": lambda x: x,
    "bfloat16": lambda x: x.astype(ml_dtypes.bfloat16),
    "int8": lambda x: gs.quantize(x, "int8", block=(1, None)),
    "nvfp4": lambda x: gs.quantize(x, "nvfp4", block=(1, 16)),
}
WEIGHTS = [
    ("int8", (None, 1)),
    ("uint4", (32, 1)),
    ("float8_e4m3fn", (32, 32)),
    ("mxfp4", (32, 1)),
    ("nvfp4", (16, 1)),
]


@pytest.mark.sweep(50)
@pytest.mark.parametrize("rows", [1, 9, 40])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("activations", ACTIVATIONS)
@pytest.mark.parametrize(("format", "block"), WEIGHTS)
def test_huge_activations_times_small_weights(format, block, activations, form, rows):
    rng = np.random.default_rng(0)
    w = FORMS[form](gs.quantize(rng.random((1100, 150), np.float32) / 1000, format, block=block))
    plain = rng.random((rows, 1100), np.float32)
    huge = plain.copy()
    huge[::4] *= 1e37
    huge[4:5, 700] = np.nan
    plain, huge = map(ACTIVATIONS[activations], (plain, huge))
    found = gs.matmul(huge, w, out_dtype="float32")
    assert_allclose(found, np.asarray(huge, np.float64) @ np.asarray(w, np.float64), rtol=1e-5)
    if activations != "nvfp4":  # its rows share a scale
        assert_array_equal(found[1::4], gs.matmul(plain, w, out_dtype="float32")[1::4])


def small_weights(format, block, *batch):
    """With most of their smallness in the global scale."""
    q = gs.quantize(np.random.default_rng(1).random((*batch, 256, 128)), format, block=block)
    parts = q.values, q.scales, q.zero_points
    return gs.Quantized(*parts, format=format, block=block, global_scale=q.global_scale * 1e-6)


USES = {
    "plain": lambda x, w: x @ w,
    "on the left": lambda x, w: (w.T @ x.T).T,
    "halves": lambda x, w: np.maximum(*np.split(x @ w, 2, axis=1)),
    "reduced": lambda x, w: (x @ w).max(axis=1),
    "with an adapter": lambda x, w: x @ w + x[:, :8] @ np.full((8, 128), 1e-5, np.float32),
    "complex": lambda x, w: ((x * 1j) @ w).imag,
}


@pytest.mark.sweep(12)
@pytest.mark.parametrize("rows", [2, 40])
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(("format", "block"), WEIGHTS)
def test_a_global_scale_comes_before_any_overflow(format, block, use, rows):
    w, x = small_weights(format, block), np.full((rows, 256), 1e38, np.float32)
    wanted = USES[use](x.astype(np.float64), np.asarray(w, np.float64))
    assert_allclose(gs.fuse(USES[use])(x, w), wanted, rtol=1e-5)


def test_a_global_scale_of_experts_or_with_split_k():
    w, x = small_weights("nvfp4", (16, 1), 2), np.full((6, 256), 1e38, np.float32)
    wanted = x[0].astype(np.float64) @ np.asarray(w, np.float64)
    assert_allclose(gs.grouped_matmul(x, gs.pack(w), ends=[3, 6]), wanted.repeat(3, 0), rtol=1e-5)
    assert_allclose(gs.matmul(x, w, split_k=3)[:, 0], wanted, rtol=1e-5)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_a_global_scale_keeps_its_own_dtype(dtype):
    w, x = small_weights("nvfp4", (16, 1)), np.full((2, 256), 1e4, dtype)
    wanted = x.astype(np.float64) @ w.dequantize(np.float64)
    assert_allclose(gs.matmul(x, w), wanted, rtol=4 * np.finfo(dtype).resolution)
    plan = str(gs.fuse(USES["plain"]).plan(x, w))
    assert "1 kernel," in plan
    assert "prologue" not in plan
