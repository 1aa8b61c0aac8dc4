import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs
from tests.api.layouts import unwritten
from tests.support import assert_identical, whole_numbers

BF16 = ml_dtypes.bfloat16


@pytest.fixture(params=[1, 19], ids=["one row", "many rows"])
def abc(request):
    rows = request.param
    return whole_numbers(rows, 9), whole_numbers(9, 19), whole_numbers(rows, 19, seed=1)


@pytest.mark.parametrize("part", [np.s_[:], np.s_[0], np.s_[:, :1], np.s_[0, 0]], ids=str)
def test_c_is_broadcast(abc, part):
    a, b, c = abc
    for alpha, beta in ((2, -3), (0.5, 0.25)):
        result = gs.gemm(a, b, c[part], alpha=alpha, beta=beta)
        assert_identical(result, alpha * a @ b + beta * c[part])


def test_c_may_be_absent_or_a_number(abc):
    a, b, _ = abc
    assert_identical(gs.gemm(a, b, alpha=2, beta=5), 2 * a @ b)
    assert_identical(gs.gemm(a, b, 1.5, beta=2), a @ b + 3)


@pytest.mark.parametrize("zero", [0, -0.0, np.float32(0), np.zeros(())], ids=repr)
def test_a_term_with_a_zero_factor_is_never_read(abc, zero):
    a, b, c = abc
    assert_identical(gs.gemm(a, b, c * np.nan, beta=zero), a @ b)
    assert_identical(gs.gemm(a * np.nan, b * np.nan, c, alpha=zero, beta=2), 2 * c)
    assert_identical(gs.gemm(a * np.nan, b, c * np.nan, alpha=zero, beta=zero), np.zeros_like(c))


def test_a_zero_factor_inside_a_fused_function(abc):
    a, b, c = abc
    fused = gs.fuse(lambda a, b, c, beta: gs.gemm(a, b, c, beta=beta))
    assert_identical(fused(a, b, c * np.nan, 0), a @ b)
    assert_identical(fused(a, b, c, 2), a @ b + 2 * c)


def test_empty_k_leaves_c(abc):
    a, b, c = abc
    assert_identical(gs.gemm(a[:, :0], b[:0], c, beta=2), 2 * c)


@pytest.mark.parametrize("depth", [9, 5000])
def test_accumulating_in_place(abc, depth):
    c = abc[2]
    a, b = whole_numbers(len(c), depth), whole_numbers(depth, 19)
    expected = a @ b + 2 * c
    assert gs.gemm(a, b, c, beta=2, out=c) is c
    assert_identical(c, expected)


@pytest.mark.parametrize(
    "view",
    [np.transpose, np.flip, lambda out: out[0], lambda out: out[:, :1], lambda out: out[0, 0, ...]],
    ids=["transpose", "reversed", "row", "column", "element"],
)
def test_c_may_be_another_view_of_out(view):
    a, b, out = whole_numbers(19, 9), whole_numbers(9, 19), whole_numbers(19, 19)
    expected = a @ b + view(out)
    assert_identical(gs.gemm(a, b, view(out), out=out), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16, np.int32])
def test_factors_and_python_numbers_never_widen_the_result(dtype):
    a, b = whole_numbers(5, 4, dtype=dtype), whole_numbers(4, 3, dtype=dtype)
    c = 1 if dtype is np.int32 else 1.0
    expected = (2 * a.astype(float) @ b.astype(float) + 3).astype(dtype)
    assert_identical(gs.gemm(a, b, c, alpha=np.float64(2), beta=np.int64(3)), expected)


@pytest.mark.parametrize(("dtype", "c_dtype", "result"), [("f4", "f8", "f8"), (BF16, "f2", "f4")])
def test_c_promotes_the_result(dtype, c_dtype, result):
    a, c = whole_numbers(4, 4, dtype=dtype), whole_numbers(4, dtype=c_dtype)
    assert_identical(gs.gemm(a, a, c), a.astype(result) @ a.astype(result) + c)


def test_a_fractional_factor_needs_a_float_result():
    a = whole_numbers(4, 4, dtype=np.int8)
    with pytest.raises(TypeError, match="out_dtype"):
        gs.gemm(a, a, alpha=0.5)
    assert_identical(gs.gemm(a, a, alpha=0.5, out_dtype="f4"), a.astype("f4") @ a / 2)


@pytest.mark.parametrize("beta", [0, 1])
def test_c_of_the_wrong_shape(abc, beta):
    a, b, c = abc
    out = unwritten(*c.shape)
    with pytest.raises(ValueError, match="broadcast"):
        gs.gemm(a, b, c[:, 1:], beta=beta, out=out)
    assert np.isnan(out).all()


def test_a_factor_that_is_no_number(abc):
    with pytest.raises(TypeError, match="alpha"):
        gs.gemm(*abc, alpha="2")
