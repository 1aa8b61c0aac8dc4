"""A traced array follows NumPy's rules for dtypes, views and updates in place."""

import inspect
import itertools
import operator

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

import gemmsmith as gs
from tests.graph.checks import assert_like_numpy
from tests.support import assert_identical, whole_numbers

X, W = whole_numbers(6, 9), whole_numbers(9, 20)
DTYPES = [*"?bBhiIlLefd", ml_dtypes.bfloat16]


def spelling(function):
    return inspect.getsource(function).strip().removeprefix("lambda z: ").rstrip(",")


@pytest.mark.parametrize(
    "operation",
    [
        operator.add,
        operator.sub,
        operator.floordiv,
        operator.lt,
        operator.and_,
        np.maximum,
        np.copysign,
        np.logical_or,
        pytest.param(lambda x, y: np.where([True, False], x, y), id="where"),
        pytest.param(lambda x, y: np.clip(x, y, 3), id="clip"),
    ],
)
def test_promotion(operation):
    arrays = [np.array([1, 2], dtype) for dtype in DTYPES]
    numbers = [True, 2, 2.0, np.int16(2), np.float32(2), np.float64(2)]
    pairs = [*itertools.product(arrays, arrays + numbers), *itertools.product(numbers, arrays)]
    for x, y in pairs:
        try:
            operation(x, y)
        except TypeError:
            with pytest.raises(TypeError):
                gs.fuse(operation).reference(x, y)
        else:
            assert_like_numpy(operation, x, y, runs=False)


EXPRESSIONS = [
    lambda z: (z.T, z.mT, z.transpose(), z.transpose(1, 0), z.swapaxes(0, -1), np.transpose(z)),
    lambda z: (z.reshape(2, -1, 5), z.reshape((120,)), z.T.ravel(), z.flatten(), np.ravel(z)),
    lambda z: (np.expand_dims(z, (0, -1)), z[:1].squeeze(), np.moveaxis(z[None], 0, -1)),
    lambda z: (np.broadcast_to(z[0], (2, 3, 20)), z[2, 3], z[np.int64(-1)], z[4:2], *z[:2]),
    lambda z: (z.clip(-2, 3), z.clip(max=1), np.clip(z, None, z[0]), np.clip(z, 3, -3)),
    lambda z: (np.round(z / 4), (z / 8).round(1), np.round(z, -1), z.astype(int).round(-1)),
    lambda z: (np.nan_to_num(z / 0), np.nan_to_num(z / 0, nan=1, posinf=2), np.isneginf(z / 0)),
    lambda z: (np.zeros_like(z), np.ones_like(z, dtype=bool), np.full_like(z, 2.5, np.int8)),
    lambda z: (np.outer(z[0], z[1]), np.multiply.outer(z[0], z[1]), z.dot(z[0]), np.dot(z, 2.0)),
    lambda z: (z**2, z**3, z**0, z**1, abs(z) ** 0.5, z**-1, z.astype(int) ** 5),
    lambda z: (z * z.shape[1] ** 0.5, z + len(z) + z.size + np.ndim(z), z.real, z.conj()),
    lambda z: (np.add(z, 1, dtype=np.float64), np.divide(z.astype(int), 3, dtype=np.float32)),
    lambda z: (np.less(z, 2, dtype=bool), np.signbit(z, dtype=bool)),
    lambda z: (np.matmul(z.astype("i1"), z.T.astype("i1"), dtype="i1"), np.add(z, 0.1, dtype="d")),
    lambda z: (
        z.astype("i1") < 300,
        z.astype("i1").astype("u1") == -1,
        z.astype("i1").clip(0, 999),
    ),
    lambda z: (z + list(range(20)), np.float32(2) * z, np.float64(2) - z, np.where(z, 1, 0.5)),
]


@pytest.mark.parametrize("expression", EXPRESSIONS, ids=spelling)
def test_functions_and_methods(expression):
    assert_like_numpy(lambda x, w: expression(x @ w), X, W, runs=False)


@settings(max_examples=150)
@given(st.data(), array_shapes(min_dims=1, max_dims=3, min_side=0, max_side=5))
def test_indexing(data, shape):
    key = data.draw(basic_indices(shape, allow_newaxis=True))
    assert_like_numpy(lambda x: x[key], whole_numbers(*shape), runs=False)


def updates(x, w):
    z = x @ w
    alias, kept = z, z.copy()
    z += 1
    z *= w[0].astype(np.float64)
    np.maximum(z, 0, out=z)
    return z, alias, kept


def accumulates(x, w):
    total = np.zeros_like(x @ w)
    for i in range(3):
        total += x[:, i : i + 1] * w[i]
    return total


def updates_a_scalar(x, w):
    kept = scalar = x[0] @ w[:, 0]
    scalar += 1
    element = x.astype(int)[0, 0]
    element /= 2
    return kept, scalar, element


@pytest.mark.parametrize("function", [updates, accumulates, updates_a_scalar])
def test_updates_in_place(function):
    assert_like_numpy(function, X, W)


def test_an_update_through_an_uncopied_cast_is_never_lost():
    def function(x, w):
        z = x @ w
        same = z.astype(np.float32, copy=False)
        same += 1
        return z

    assert_like_numpy(function, X, W, runs=False)


@pytest.mark.parametrize(
    ("expression", "error"),
    [
        (lambda z: z + z.T, ValueError),
        (lambda z: z @ z, ValueError),
        (lambda z: z.reshape(7, -1), ValueError),
        (lambda z: z.reshape(-1, -1), ValueError),
        (lambda z: z.transpose(0, 0), ValueError),
        (lambda z: z.squeeze(0), ValueError),
        (lambda z: np.broadcast_to(z, (20,)), ValueError),
        (lambda z: z.astype(int) ** -1, ValueError),
        (lambda z: operator.iadd(z[0], z), ValueError),
        (lambda z: z[6], IndexError),
        (lambda z: z[0, 0, 0], IndexError),
        (lambda z: z & 1, TypeError),
        (lambda z: z + None, TypeError),
        (lambda z: -(z > 0), TypeError),
        (lambda z: operator.iadd(z.astype(int), 0.5), TypeError),
        (lambda z: np.add(z, z, dtype=np.int32), TypeError),
        (lambda z: z.astype(np.int8) + 300, OverflowError),
        (lambda z: z.shap, AttributeError),
    ],
)
def test_mistakes_raise_what_numpy_raises(expression, error):
    with pytest.raises(error):
        expression(X @ W)
    with pytest.raises(error):
        gs.fuse(lambda x, w: expression(x @ w))(X, W)


@pytest.mark.parametrize(("dtype", "big"), [(np.float16, 2048), (ml_dtypes.bfloat16, 256)])
def test_narrow_floats_are_rounded_only_at_a_cast_or_the_store(dtype, big):
    fused = gs.fuse(lambda x, w: (x @ w - x[:, :1], (x @ w).astype(dtype) - x[:, :1]))
    for call in (fused, fused.reference):
        carried, rounded = call(np.array([[big, 1]], dtype), np.ones((2, 1), dtype))
        assert_identical(carried, np.ones((1, 1), dtype))
        assert_identical(rounded, np.zeros((1, 1), dtype))
