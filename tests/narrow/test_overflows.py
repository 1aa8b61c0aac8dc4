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
}
WEIGHTS = [("int8", (None, 1)), ("uint4", (32, 1)), ("float8_e4m3fn", (32, 32)), ("mxfp4", (32, 1))]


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
    assert_array_equal(found[1::4], gs.matmul(plain, w, out_dtype="float32")[1::4])
