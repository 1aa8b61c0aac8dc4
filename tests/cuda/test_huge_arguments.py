"""The functions for which a CPU calls its C library when the argument is huge."""

import mpmath
import numpy as np
import pytest

import gemmsmith as gs
from tests.support import assert_identical, slow

# Among the nearest to a multiple of pi / 2 that each type has.
HARDEST = {"f4": [16367173 * 2.0**72], "f8": [6381956970095103 * 2.0**797]}


def of_every_size(dtype, count=500, seed=0):
    bits = np.random.default_rng(seed).bytes(count * np.dtype(dtype).itemsize)
    limits = np.finfo(dtype)
    special = [0, -0.0, np.inf, -np.inf, np.nan, limits.max, limits.smallest_subnormal, 2**20 + 1]
    return np.concatenate(
        [np.array([*special, *HARDEST[dtype]], dtype), np.frombuffer(bits, dtype)]
    )


@pytest.mark.parametrize("dtype", ["f4", *slow("f8")])
@pytest.mark.parametrize("function", [np.cos, *slow(np.sin, np.tan)])
def test_angles(handle, function, dtype):
    x, exact = of_every_size(dtype), getattr(mpmath, function.__name__)
    found = gs.fuse(lambda x: function(x))(x)
    with mpmath.workprec(80):  # NumPy itself is 8 ULP out at the hardest
        wanted = np.array([float(exact(float(y))) if np.isfinite(y) else np.nan for y in x], dtype)
    assert (np.isnan(found) == np.isnan(wanted)).all()
    np.testing.assert_array_max_ulp(found[found == found], wanted[wanted == wanted], 4)


@pytest.mark.parametrize("dtype", ["f4", *slow("f8")])
@pytest.mark.parametrize("function", [np.fmod, *slow(np.remainder, np.floor_divide)])
def test_remainders(handle, function, dtype):
    x, y = of_every_size(dtype, 20)[:, None], of_every_size(dtype, 7, seed=1)
    with np.errstate(all="ignore"):
        found, wanted = gs.fuse(lambda x, y: function(x, y))(x, y), function(x, y)
    assert_identical(found, wanted)
    assert (np.signbit(found) == np.signbit(wanted))[wanted == wanted].all()


@pytest.mark.slow
def test_a_complex_exponential(handle):
    z = np.array([1 + 2j, -3 + 1e30j, 0.5 - 4e9j], "c8")
    np.testing.assert_allclose(gs.fuse(lambda z: np.exp(z))(z), np.exp(z.astype("c16")), rtol=1e-6)
