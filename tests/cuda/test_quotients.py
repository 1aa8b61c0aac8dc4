"""A product's epilogue divides and takes roots with no branch, and still rounds correctly."""

import numpy as np

import gemmsmith as gs
from tests.cuda.families import F16
from tests.support import assert_identical

SPECIAL = [0, 1e-45, 1e-39, 1.2e-38, 1e-20, 0.1, 1, 3, 1e20, 2e38, 3.4e38, np.inf, np.nan]


@gs.fuse
def after_a_product(a, b, x, y):
    one = gs.matmul(a, b, out_dtype=np.float32)
    return one * x / y, np.reciprocal(one * y), np.sqrt(one * x)


def results(x, y):
    ones = np.ones((len(x), 1), F16), np.ones((1, x.shape[1]), F16)
    with np.errstate(all="ignore"):
        return zip(after_a_product(*ones, x, y), (x / y, 1 / y, np.sqrt(x)), strict=True)


def test_ordinary_values_have_numpys_bits(handle):
    rng, rows = np.random.default_rng(0), 32 if handle._settings.device == "cuda-sim" else 1 << 16
    x, y = np.exp2(rng.uniform(-60, 60, (2, rows, 64))).astype("f4")
    x[:8], y[:8] = rng.integers(1, 2000, (2, 8, 64))
    x[:4] *= y[:4]
    for found, wanted in results(x, y):
        assert_identical(found, wanted)
    assert "div.rn" not in handle.last_operation.source("ptx")


def test_the_functions_that_divide_keep_their_accuracy(handle):
    @gs.fuse
    def functions(a, b, x):
        z = gs.matmul(a, b, out_dtype=np.float32) * x
        return np.tanh(z), gs.sigmoid(z), np.log1p(z), np.arcsinh(z), np.arctan(z)

    x = np.float32([[*SPECIAL, -1e-30, -0.5, -20, -100, -np.inf]])
    ones = np.ones((1, 1), F16), np.ones_like(x, F16)
    with np.errstate(all="ignore"):
        wanted = functions.reference(*ones, x.astype("f8"))
    for found, exact in zip(functions(*ones, x), wanted, strict=True):
        np.testing.assert_allclose(found, exact, rtol=2**-21, atol=3e-45)
    assert "div.rn" not in handle.last_operation.source("ptx")


def test_extreme_values_are_within_a_last_bit(handle):
    x, y = np.meshgrid(*[np.float32([*SPECIAL, *np.negative(np.float32(SPECIAL))])] * 2)
    for found, wanted in results(x, y):
        assert_identical(np.isnan(found), np.isnan(wanted))
        assert_identical(np.isinf(found), np.isinf(wanted))
        bits = (z[~np.isnan(wanted)].view("i4").astype("i8") for z in (found, wanted))
        assert abs(np.subtract(*bits)).max() <= 1
