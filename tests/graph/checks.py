"""Holds a fused function to its specification: the undecorated function."""

import numpy as np

import gemmsmith as gs
from tests.support import assert_identical


def assert_like_numpy(function, *args, runs=True):
    """With `runs=False` only the traced graph is checked, which compiles nothing."""
    with np.errstate(all="ignore"):
        expected = function(*args)
    fused = gs.fuse(function)
    for call in (fused.reference, fused) if runs else (fused.reference,):
        for result, wanted in zip(_each(call(*args)), _each(expected), strict=True):
            assert_identical(result, wanted)


def _each(results):
    return results if isinstance(results, tuple | list) else [results]
