"""Every element-wise operation, on every dtype, gives NumPy's answer for special values."""

import warnings

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.graph.operations import UFUNCS
from tests.graph.checks import assert_like_numpy
from tests.support import assert_identical

BF16 = np.dtype(ml_dtypes.bfloat16)
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
FLOATS = [np.dtype(np.float16), BF16, np.dtype(np.float32), np.dtype(np.float64)]
DTYPES = [np.dtype(bool), *INTEGERS, *FLOATS]

APPROXIMATE = [x.name for x in UFUNCS.values() if x.cost == "transcendental"]
APPROXIMATE += ["deg2rad", "rad2deg"]
EXACT = [x.name for x in UFUNCS.values() if x.name not in APPROXIMATE]
EITHER_ZERO = ("maximum", "minimum", "fmax", "fmin")  # NumPy's choice depends on the CPU


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        yield


def special_values(dtype):
    if dtype in FLOATS:
        info = ml_dtypes.finfo(dtype)
        sizes = [0, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 7, 100, 1e4, np.inf]
        sizes += [float(x) for x in (info.max, info.tiny, info.smallest_subnormal)]
        return np.array([np.nan, *sizes, *(-float(size) for size in sizes)]).astype(dtype)
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        values = [0, 1, 2, 3, 7, -1, -2, -7, info.bits - 1, info.bits, info.min, info.max]
        return np.array([value for value in values if value >= info.min], dtype)
    return np.array([False, True])


def every_pair(left, right):
    return [x.ravel() for x in np.meshgrid(special_values(left), special_values(right))]


def apply(name, x, y):
    ufunc = getattr(np, name)
    return ufunc(*(x, y)[: ufunc.nin])


def accepts(name, x):
    try:
        apply(name, x, x)
    except TypeError:
        return False
    return True


def widened(x):
    return x.astype(np.float32) if x.dtype in FLOATS[:2] else x


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.sweep(2)
def test_exact_ufuncs(dtype):
    x, y = every_pair(dtype, dtype)
    names = [name for name in EXACT if accepts(name, x)]
    results = gs.fuse(lambda x, y: [apply(name, x, y) for name in names])(x, y)
    for name, result in zip(names, results, strict=True):
        wanted = apply(name, x, y).dtype
        expected = widened(apply(name, widened(x), widened(y)).astype(wanted))
        assert result.dtype == wanted, name
        defined = x != 0 if name == "reciprocal" and dtype not in FLOATS else ...
        result, expected = widened(result)[defined], expected[defined]
        np.testing.assert_array_equal(result, expected, name)
        if name not in EITHER_ZERO:
            zeros = expected == 0
            np.testing.assert_array_equal(
                np.signbit(result[zeros]), np.signbit(expected[zeros]), name
            )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.sweep(2)
def test_approximate_ufuncs(dtype):
    x, y = every_pair(dtype, dtype)
    info = ml_dtypes.finfo(dtype)
    results = gs.fuse(lambda x, y: [apply(name, x, y) for name in APPROXIMATE])(x, y)
    for name, result in zip(APPROXIMATE, results, strict=True):
        assert result.dtype == apply(name, x, y).dtype, name
        expected = apply(name, x.astype(float), y.astype(float)).astype(dtype)
        # Near its zeros logaddexp cancels, in NumPy too, so there only an absolute bound holds.
        floor = float(info.eps) / 4 if name == "logaddexp" else 4 * float(info.smallest_subnormal)
        np.testing.assert_allclose(
            result.astype(float),
            expected.astype(float),
            rtol=4 * float(info.eps),
            atol=floor,
            err_msg=name,
        )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_casts(dtype):
    x = special_values(dtype)
    results = gs.fuse(lambda x: [x.astype(target) for target in DTYPES])(x)
    for target, result in zip(DTYPES, results, strict=True):
        defined = ...
        if dtype in FLOATS and target in INTEGERS:  # out of range, NumPy's value depends on the CPU
            whole, info = np.trunc(x.astype(float)), np.iinfo(target)
            defined = (whole >= info.min) & (whole < info.max + 1.0)
        assert_identical(result[defined], x.astype(target)[defined])


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_every_narrow_float_and_every_tie_between_two(dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    assert_like_numpy(lambda x: x.astype(np.float32), every)
    ties = (every[:-1].astype(float) + every[1:].astype(float)) / 2
    for wide in (ties, ties.astype(np.float32)):
        near = np.concatenate([wide, np.nextafter(wide, np.inf), np.nextafter(wide, -np.inf)])
        assert_like_numpy(lambda x: x.astype(dtype), near)


@pytest.mark.parametrize(
    ("left", "right"), [("i8", "u8"), ("u8", "i1"), ("u4", "i4"), ("i8", "f4")]
)
def test_mixed_signs_and_kinds(left, right):
    def function(x, y):
        return x < y, x <= y, x == y, x != y, x > y, x >= y, x + y, np.maximum(x, y)

    assert_like_numpy(function, *every_pair(np.dtype(left), np.dtype(right)))


@pytest.mark.parametrize("dtype", ["i1", "u1", "i8", "u8"])
def test_integers_with_python_numbers(dtype):
    top = int(np.iinfo(dtype).max)

    def function(x):
        compared = x < -1, x == top, x >= top + 1, x > -(2**70), x < 2.5
        return *compared, x + top, top - x, x // 0, x % 0, x // 2, x % 2, x << 70, x**5, x * 0.5

    assert_like_numpy(function, special_values(np.dtype(dtype)))


def test_unsigned_powers():
    assert_like_numpy(np.power, *every_pair(np.dtype("u4"), np.dtype("u1")))


def test_floats_with_python_numbers():
    def function(x):
        chosen = np.where(x, x, -1), np.clip(x, -1, 2), np.clip(x, np.nan, 2), np.nan_to_num(x)
        return *chosen, x == 0.1, x * 0.1, x + 1e300, x * 0, x - x, x / 3, x**2, x**0.5, x**-1

    assert_like_numpy(function, special_values(np.dtype(np.float32)))


@pytest.mark.parametrize("rows", [1, 13])
def test_integer_division_after_a_product(rows):
    fused = gs.fuse(lambda a, b, divisor: (a @ b // divisor, a @ b % divisor))
    b = np.int32([[-7, 5, -(2**31)]])
    quotient, rest = fused(np.ones((rows, 1), np.int32), b, np.int32([2, 0, -1]))
    assert quotient.tolist() == [[-4, 0, -(2**31)]] * rows
    assert rest.tolist() == [[1, 0, 0]] * rows
