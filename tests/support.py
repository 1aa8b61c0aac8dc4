"""Arrays and checks that many tests share."""

import inspect
import io
import pickletools
import sys
import zipfile
from contextlib import contextmanager

import numpy as np
import pytest


def whole_numbers(*shape, dtype=np.float32, seed=0):
    """Small whole numbers, whose products and sums are exact in any order."""
    low = 0 if np.dtype(dtype).kind in "ub" else -3
    return np.random.default_rng([seed, *shape]).integers(low, 4, shape).astype(dtype)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


@contextmanager
def shallow_stack(frames=250):
    """Makes a short chain enough to show work that recurses along it."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + frames)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def assert_identical(actual, expected):
    """The same shape, dtype and values, with NaN equal to NaN."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.type.__module__ == "ml_dtypes":  # NumPy does not know that these have NaN
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(actual, expected)


def slow(*values):
    """Parameters that `make test` leaves to `make test-slow`."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def our_modules_in(stored):
    """The modules of gemmsmith that a pickle names, or the one inside a file of `torch.save`."""
    if zipfile.is_zipfile(io.BytesIO(stored)):
        with zipfile.ZipFile(io.BytesIO(stored)) as archive:
            (stored,) = (archive.read(x) for x in archive.namelist() if x.endswith("data.pkl"))
    # A module is GLOBAL's first word, or a string that is pushed for STACK_GLOBAL.
    texts = (argument for _, argument, _ in pickletools.genops(stored) if isinstance(argument, str))
    return {text.split()[0] for text in texts if text.startswith("gemmsmith")}
