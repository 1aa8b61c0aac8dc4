"""NumPy's functions mean the same in a trace, for every dtype and special value.

The ufuncs of two arrays are in `tests/kernel/test_operators.py`.
"""

import warnings

import numpy as np
import pytest

import gemmsmith as gs
from tests.kernel.test_operators import DTYPES, FLOATS, special_values

NUMBERS = [True, 0, 2, -1, 300, 0.5, np.nan, np.inf, np.float32(1.5), np.int8(3)]
WITH_A_NUMBER = {
    "where": lambda x, number: np.where(x > 1, x, number),
    "clip": lambda x, number: np.clip(x, 1, number),
    "**": lambda x, number: x**number,
    **{f.__name__: f for f in (np.power, np.add, np.less, np.floor_divide, np.maximum)},
}
OF_ARRAYS = {
    "where": lambda x, y: np.where(x, y, x),
    "clip": lambda x, y: np.clip(x, y, y[::-1]),
    "clip below": lambda x, y: x.clip(y),
    "round to tenths": lambda x, y: np.round(x[:, :1], 1),
    "nan_to_num": lambda x, y: np.nan_to_num(x, nan=np.float64(1), posinf=2, neginf=-np.inf),
    "conj": lambda x, y: x.conj(),
    "split": lambda x, y: np.split(x, [1, -1], -1)[1],
    "split evenly": lambda x, y: np.split(np.repeat(y, 2, 0), 2)[1],
    "repeat": lambda x, y: np.repeat(x, 3),
    "outer": lambda x, y: np.outer(x[0], y[:, 0]),
    "take_along_axis": lambda x, y: np.take_along_axis(x, y.argmax(0)[None] - 1, 1),
}
OF_ONE_ARRAY = [
    *(np.round, np.nan_to_num, np.isposinf, np.isneginf, np.angle, np.real, np.imag),
    *(np.zeros_like, np.ones_like),
]
REDUCTIONS = [
    *(np.sum, np.prod, np.max, np.min, np.argmax, np.argmin, np.any, np.all, np.count_nonzero),
    *(np.mean, np.var, np.std, np.ptp, np.cumsum, np.linalg.norm),
    lambda x, axis: np.linalg.norm(x, 1, axis),
    lambda x, axis: np.linalg.norm(x, np.inf, axis),
]


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        yield


def check(function, *args):
    """The same values and dtype, or an error from both."""
    fused = gs.fuse(lambda *args: function(*args))
    try:
        wanted = np.asarray(function(*args))
    except (TypeError, ValueError, OverflowError):
        with pytest.raises((TypeError, ValueError, OverflowError)):
            fused.reference(*args)
        return
    found = np.asarray(fused.reference(*args))
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), (function, args)
    is_narrow = args[0].dtype in FLOATS[:2] or wanted.dtype in FLOATS[:2]
    if wanted.dtype in FLOATS:
        found, wanted = found.astype(float), wanted.astype(float)
        tolerance = 1e-2 if is_narrow else 1e-6
        np.testing.assert_allclose(found, wanted, tolerance, 1e-7, err_msg=f"{function} {args[1:]}")
    else:
        np.testing.assert_array_equal(found, wanted, f"{function} {args[1:]}")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_element_wise_functions(dtype):
    values = special_values(dtype)
    for function in OF_ONE_ARRAY:
        check(function, values)
    for function in OF_ARRAYS.values():
        check(function, *np.meshgrid(values, values))
    for function in WITH_A_NUMBER.values():
        for number in NUMBERS:
            check(function, values, number)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_reductions(dtype):
    values = special_values(dtype)
    if dtype in FLOATS:  # NumPy's running totals overflow or underflow sooner than ours
        sizes = abs(values.astype(float))
        values = values[~((sizes > 100) & (sizes < np.inf) | (sizes > 0) & (sizes < 0.01))]
    pairs = np.stack(np.meshgrid(values, values), -1)
    for function in REDUCTIONS:
        for x, axis in ((pairs, -1), (pairs[:0], 0), (pairs[:0], 1), (pairs[1, 1, 1, ...], 0)):
            check(lambda x, axis=axis, function=function: function(x, axis=axis), x)
