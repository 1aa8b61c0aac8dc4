"""A matrix times its own transpose."""

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs
from tests.api.layouts import LAYOUTS, unwritten
from tests.support import assert_identical, normal, whole_numbers

gram = gs.fuse(lambda x: x @ x.mT)


def is_triangular(plan):
    return any("tile " in line and "one triangle" in line for line in repr(plan).splitlines()[2:3])


@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(5, 700), (47, 33), (48, 1), (301, 300), (2, 97, 130)])
@pytest.mark.sweep(2)
def test_exactly_symmetric(dtype, shape):
    x = normal(*shape, dtype=dtype)
    actual, wide = gram(x), x.astype(np.float64)
    assert_identical(actual, actual.mT)
    tolerance = 1e-2 if dtype is ml_dtypes.bfloat16 else 1e-4
    np.testing.assert_allclose(actual.astype(np.float64), wide @ wide.mT, tolerance, tolerance)


@pytest.mark.parametrize("shape", [(301, 300), (2, 301, 300)])
def test_one_triangle_is_computed(shape):
    x = whole_numbers(*shape)
    for a, b in ((x, x.mT), (x.mT, x)):
        with gs.Handle() as handle:
            assert_identical(gs.matmul(a, b), a @ b)
        assert is_triangular(handle.last_operation)
    assert is_triangular(gs.fuse(lambda x: x.mT @ x).plan(x))


def test_another_matrix_of_the_same_layout_is_not_mistaken():
    x, y = whole_numbers(301, 300), whole_numbers(301, 300, seed=1)
    for other in (x, y, x):
        assert_identical(gs.matmul(x, other.T), x @ other.T)
    shifted = gs.fuse(lambda x: x[1:] @ x[:-1].T)
    assert_identical(shifted(x), x[1:] @ x[:-1].T)
    pair = np.stack([x, y])
    crossed = gs.fuse(lambda x: x[:, None] @ x.mT)
    assert_identical(crossed(pair), pair[:, None] @ pair.mT)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts(layout):
    x, out = whole_numbers(301, 300), layout(unwritten(301, 301))
    gram(layout(x), out=out)
    assert_identical(out.astype(np.float32), x @ x.T)


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda z, v, c: (np.maximum(z + v, c) - 2 * v[:, None], z > v),
        lambda z, v, c: (z.T - c, z),
        lambda z, v, c: ((z + c).argmax(1), (z * v).min(0)),
    ],
)
def test_epilogues_need_not_be_symmetric(epilogue):
    x, v, c = whole_numbers(301, 300), whole_numbers(301), whole_numbers(301, 301)
    actual = gs.fuse(lambda x, v, c: epilogue(x @ x.T, v, c))(x, v, c)
    for found, expected in zip(actual, epilogue(x @ x.T, v, c), strict=True):
        assert_identical(found, expected)


@pytest.mark.parametrize("view", [np.asarray, np.transpose])
def test_out_may_be_the_addend(view):
    x, c = whole_numbers(301, 300), whole_numbers(301, 301)
    expected = x @ x.T + 2 * c
    assert_identical(gs.gemm(x, x.T, c, beta=2, out=view(c)), expected)


def test_out_may_be_the_operand():
    x = whole_numbers(301, 301)
    expected = x @ x.T
    assert_identical(gs.matmul(x, x.T, out=x), expected)


@pytest.mark.parametrize(
    "options", [{}, {"split_k": 3}, {"split_k": 3, "split_k_mode": "serial"}], ids=str
)
@pytest.mark.parametrize("rows", [20, 120])
def test_split_k(options, rows):
    x = normal(9001, rows)
    actual = gs.matmul(x.T, x, **options)
    assert_identical(actual, actual.T)
    np.testing.assert_allclose(actual, x.T.astype(np.float64) @ x, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("rows", [7, 100])
def test_complex_products_are_symmetric_or_hermitian(rows):
    z = normal(rows, 130) + 1j * normal(rows, 130, seed=1)
    symmetric, hermitian = gram(z), gs.fuse(lambda z: z @ z.conj().T)(z)
    assert_identical(symmetric, symmetric.T)
    assert_identical(hermitian, hermitian.conj().T)
    np.testing.assert_allclose(hermitian, z @ z.conj().T, atol=1e-3)
