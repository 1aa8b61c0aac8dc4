import copy
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs
from tests.api.layouts import LAYOUTS
from tests.support import assert_identical, normal, whole_numbers

VERSION_1 = Path(__file__).parent / "data" / "packed_v1.pickle"


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(3, 1), (5, 64), (5, 65), (2, 3, 17), (0, 3), (3, 0), (0, 2, 2)])
def test_unpack_gives_the_values_back(shape, layout):
    b = normal(*shape)
    packed = gs.pack(LAYOUTS[layout](b))
    assert (packed.shape, packed.dtype) == (b.shape, b.dtype)
    assert_identical(packed.unpack(), b)


def test_it_is_a_snapshot():
    a, b = whole_numbers(13, 9), whole_numbers(9, 16)
    packed, expected = gs.pack(b), a @ b
    b[...] = packed.unpack()[...] = np.asarray(packed)[...] = np.nan
    with pytest.raises(ValueError, match="read-only"):
        packed += 1
    assert_identical(gs.matmul(a, packed), expected)


USES = {
    "right operand": lambda x, w: x @ w,
    "left operand": lambda x, w: w @ x.T,
    "both operands": lambda x, w: w @ w,
    "transposed": lambda x, w: x @ w.T + x @ w.mT,
    "sliced": lambda x, w: x @ w[:, 3:],
    "converted": lambda x, w: x @ w.astype(np.float64),
    "reshaped": lambda x, w: x @ w.reshape(1, 19, 19),
    "in the epilogue": lambda x, w: w.T @ w - 2 * w,
    "measured": lambda x, w: x @ w + (len(w) + w.size + w.ndim + w.shape[0]),
    "np.dot": lambda x, w: np.dot(x[0], w),
    "gemm": lambda x, w: gs.gemm(w, w, w),
    "activation": lambda x, w: gs.relu(w),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_it_stands_wherever_the_original_does(use):
    x, w = whole_numbers(13, 19), whole_numbers(19, 19)
    for function in (use, gs.fuse(use), gs.fuse(use).reference):
        assert_identical(function(x, gs.pack(w)), use(x, w))


def test_two_of_one_shape_are_told_apart():
    a = whole_numbers(13, 9)
    for seed in range(3):
        b = whole_numbers(9, 19, seed=seed)
        assert_identical(gs.matmul(a, gs.pack(b)), a @ b)


@pytest.mark.parametrize(("k", "n"), [(2500, 3), (1100, 150), (40, 33)])
def test_a_rows_bits_do_not_depend_on_the_other_rows(k, n):
    a, packed = normal(200, k), gs.pack(normal(k, n))
    expected = gs.matmul(a, packed)
    for rows in (0, np.s_[5:6], np.s_[:2], np.s_[3:10], np.s_[:50]):
        assert_identical(gs.matmul(a[rows], packed), expected[rows])
    assert_identical(gs.matmul(np.asfortranarray(a), packed), expected)
    assert_identical(gs.matmul(a.reshape(4, 50, k), packed).reshape(200, n), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.int8, ml_dtypes.bfloat16])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_it_survives_pickling_and_copying(dtype, clone):
    b = whole_numbers(2, 9, 19, dtype=dtype)
    cloned = clone(gs.pack(b))
    assert type(cloned) is gs.Packed
    assert_identical(cloned.unpack(), b)


def test_a_version_1_pickle_loads():
    """Users keep such files, so this one must never be made again."""
    packed, b = pickle.loads(VERSION_1.read_bytes()), np.arange(57, dtype="f4").reshape(3, 19)
    a = whole_numbers(13, 3)
    assert type(packed) is gs.Packed
    assert_identical(gs.matmul(a, packed), a @ b)


def test_a_pickle_from_the_future_is_refused():
    future = VERSION_1.read_bytes().replace(b"version\x94K\x01", b"version\x94K\x63")
    with pytest.raises(ValueError, match=r"version 99.*newer gemmsmith"):
        pickle.loads(future)


def test_a_vector_cannot_be_packed():
    with pytest.raises(ValueError, match=r"\(K, N\).*\(3,\)"):
        gs.pack(np.ones(3))


def test_on_the_left_of_a_product_that_is_reduced_down_its_columns():
    a, b = whole_numbers(70, 2), whole_numbers(2, 3)
    assert_identical(gs.fuse(lambda a, b: (a @ b).sum(0))(gs.pack(a), b), (a @ b).sum(0))
