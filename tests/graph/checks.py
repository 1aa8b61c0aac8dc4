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


def assert_points_at(error, step, name, advice):
    """A refusal has the name, the line of `step`, which is a lambda of `z`, and the advice."""
    operation, place, source, way_out = str(error).splitlines()
    assert operation.startswith(f"cannot fuse {name}")
    assert place == f'  File "{step.__code__.co_filename}", line {step.__code__.co_firstlineno}'
    assert "lambda z:" in source
    assert advice in way_out


def applied(operation, *args):
    """A declared operation, on as many of these traced arrays as it takes."""
    x, *others = args[: operation.arity]
    return operation.ufunc(x, *others) if operation.ufunc else x.activated(operation, *others)
