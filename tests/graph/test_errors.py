"""A refusal names the operation, shows the user's line and offers a way out."""

import math
import operator

import numpy as np
import pytest

import gemmsmith as gs
from tests.api.layouts import unwritten
from tests.support import assert_identical, whole_numbers

X, W, BIAS = whole_numbers(13, 9), whole_numbers(9, 19), whole_numbers(19)
PACKED = gs.pack(W.T)

REFUSED = [
    (lambda z: np.sort(z), "np.sort"),
    (lambda z: np.linalg.inv(z), "np.linalg.inv"),
    (lambda z: z.tolist(), ".tolist"),
    (lambda z: np.spacing(z), "spacing"),
    (lambda z: np.add(z, 1, where=z > 0), "where="),
    (lambda z: np.where(z), "np.where"),
    (lambda z: np.reshape(z, -1, order="F"), "order"),
    (lambda z: z.reshape(-1, order="F"), "order"),
    (lambda z: z.flatten("F"), "order"),
    (lambda z: z if z[0, 0] > 0 else -z, "branch"),
    (lambda z: max(z, 0), "np.maximum"),
    (lambda z: math.exp(z[0, 0]), "Python number"),
    (lambda z: np.asarray(z), "np.asarray"),
    (lambda z: z[z > 0], "mask"),
    (lambda z: z[[0, 1]], "indexing"),
    (lambda z: operator.setitem(z, 0, 1), "assignment"),
    (lambda z: (operator.iadd(z.T, 1), z + 1), "another view"),
    (lambda z: z + BIAS, "not passed as an argument"),
    (lambda z: BIAS * z, "not passed as an argument"),
    (lambda z: z @ PACKED, "not passed as an argument"),
    (lambda z: gs.matmul(z, W.T), "not passed as an argument"),
]


@pytest.mark.parametrize(("step", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_refusals(step, cause):
    out = unwritten(13, 19)
    with pytest.raises(gs.FusionError) as caught:
        gs.fuse(lambda x, w: step(x @ w))(X, W, out=out)
    operation, place, source, way_out = str(caught.value).splitlines()
    assert cause in operation + way_out
    assert __file__ in place
    assert np.isnan(out).all()
    assert place.endswith(f"line {step.__code__.co_firstlineno}")
    assert "lambda z:" in source


def test_a_fusion_error_is_a_type_error():
    assert issubclass(gs.FusionError, TypeError)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: operator.iadd(x, 1),
        lambda x: operator.iadd(x[0], 1),
        lambda x: operator.iadd(x.astype(x.dtype, copy=False), 1),
        lambda x: np.negative(x, out=x),
    ],
)
def test_arguments_cannot_be_written(write):
    x = X.copy()
    with pytest.raises(gs.FusionError, match="out="):
        gs.fuse(write)(x)
    assert_identical(x, X)


@pytest.mark.parametrize(
    "function", [lambda x: None, lambda x: {"x": x}, lambda x: (x, (x, x)), lambda x: ()]
)
def test_results_must_be_arrays(function):
    with pytest.raises(gs.FusionError, match="returned"):
        gs.fuse(function)(X)


def test_a_traced_array_cannot_outlive_its_call():
    kept = []
    gs.fuse(lambda x: kept.append(x) or x).plan(X)
    with pytest.raises(gs.FusionError, match="another call"):
        gs.fuse(lambda x: x + kept[0])(X)
    with pytest.raises(gs.FusionError):
        np.asarray(kept[0])


def test_a_failed_trace_spoils_nothing():
    fused = gs.fuse(lambda x, w, divisor: x @ w * (1 / divisor))
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            fused(X, W, 0)
    assert_identical(fused(X, W, 2), X @ W / 2)
